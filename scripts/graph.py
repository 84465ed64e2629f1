"""`headrace graph`."""

import contextlib
import sys
from pathlib import Path

import click


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--format", "form", type=click.Choice(["text", "svg", "dot"]), default="text", show_default=True
)
def graph(file: Path, arguments: tuple[str, ...], form: str) -> None:
    """Check and draw the `flow` of FILE, without running it. ARGUMENTS are as for `run`."""
    from headrace.engine import draw

    from .jobfile import load_flows, reporting_errors

    with reporting_errors(file), contextlib.redirect_stdout(sys.stderr):
        drawing = draw(*load_flows(file, arguments))
    click.echo({"text": drawing.__repr__, "svg": drawing.svg, "dot": drawing.dot}[form]())
