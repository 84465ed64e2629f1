"""`headrace kinds`."""

import inspect

import click


@click.command()
def kinds() -> None:
    """List the node kinds, with those of other installed packages."""
    from headrace.nodes import find_kind, kind_names

    for name in kind_names():
        try:
            summary = " ".join((inspect.getdoc(find_kind(name)) or "").partition("\n\n")[0].split())
        except Exception as error:  # one broken package must not hide the rest
            summary = f"(cannot be loaded: {error})"
        click.echo(f"{name:<24}{summary}")
