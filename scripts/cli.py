"""The `headrace` command: its subcommands, and how their errors are shown."""

from typing import Any

import click

from headrace.storage import HeadraceError

from .attrs import attrs
from .checkpoint import checkpoint
from .graph import graph
from .kinds import kinds
from .run import run
from .tree import tree


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except HeadraceError as error:
            raise click.ClickException("\n".join([str(error), *getattr(error, "__notes__", [])])) from error


@click.group(cls=_Commands, commands=[run, graph, checkpoint, kinds, attrs, tree])
@click.version_option(package_name="headrace")
def main() -> None:
    """Run graphs of Python steps on all cores."""
