"""`headrace checkpoint`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from headrace.engine import DeadLetter

_LISTED = 20


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--letters", is_flag=True, help="Show every dead letter, with its traceback.")
@click.option(
    "--items", is_flag=True, help="Show their items too. This loads pickles: use it on your own jobs."
)
def checkpoint(folder: Path, letters: bool, items: bool) -> None:
    """Show how far the job in DIR got, and its dead letters. The job may be running."""
    from headrace.engine import letter_files, read_checkpoint, read_letter
    from headrace.engine.observing.view import printable

    job = read_checkpoint(folder)
    state = (
        "has finished" if job.finished else "is running" if job.running else "has stopped, and can be resumed"
    )
    click.echo(f"Job {job.id} {state}. Saved {job.saved_at:%Y-%m-%d %H:%M:%S %Z}; seed {job.seed}.\n")
    width = max(len(printable(name)) for name in ("node", *job.nodes))
    click.echo(f"{'node':<{width}} {'inputs':>14}  done")
    for name, node in job.nodes.items():
        done = "" if node.done is None else f"{int(node.done * 100):>5}%"
        click.echo(f"{printable(name):<{width}} {node.items_in:>14,}{done}")

    stored = {}  # a letter's own file also has the classes that its item needs
    if items and (folder / "dead_letters").is_dir():
        stored = {
            (each.node, each.pickled): each
            for each in map(read_letter, letter_files(folder / "dead_letters"))
        }
    click.echo(f"\nDead letters: {len(job.dead_letters):,}")
    listed = job.dead_letters[: None if letters or items else _LISTED]
    for letter in listed:
        lines = [f"node {letter.node!r}, item {letter.position}: {letter.error}"]
        lines += [f"  item: {_item(stored.get((letter.node, letter.pickled), letter))}"] if items else []
        lines += [f"  {line}" for line in letter.traceback.splitlines()] if letters else []
        click.echo("\n".join(map(printable, lines)))
    if len(listed) < len(job.dead_letters):
        click.echo(f"and {len(job.dead_letters) - len(listed):,} more; --letters shows all")


def _item(letter: DeadLetter) -> str:
    from headrace.engine.protocol.failure import brief

    try:
        return brief(letter.item)
    except Exception as error:
        return f"(cannot be loaded here: {error!r})"
