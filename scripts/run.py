"""`headrace run`."""

import logging
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from headrace.engine import Report

_FOLDER = click.Path(file_okay=False, path_type=Path)
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--checkpoint", type=_FOLDER, help="Save progress here; the same command then carries on.")
@click.option("--checkpoint-every", default=5.0, show_default=True, metavar="SECONDS")
@click.option("--allow-changes", is_flag=True, help="Resume though inputs, values or folders differ.")
@click.option("--restart", is_flag=True, help="Discard the checkpoint and its output, and start afresh.")
@click.option("--dead-letters", type=_FOLDER, help="Keep skipped items here.")
@click.option("--max-errors", default=100, show_default=True, help="Fail when more items are skipped.")
@click.option("--seed", type=click.IntRange(min=0))
@click.option("--memory", type=int, metavar="BYTES", help="Bound the unread frames of all edges.")
@click.option("--initializer", metavar="NAME", help="A function of FILE that each worker calls first.")
@click.option("--inline", is_flag=True, help="Run in this process, for a debugger.")
@click.option("--chain/--no-chain", default=True, help="Let cheap steps share their processes.")
@click.option("--executor", type=click.Choice(["local", "ray"]), default="local", show_default=True)
@click.option("--address", help="Of the Ray cluster. Ray finds or starts one if this is left out.")
@click.option("--attributes", type=_FOLDER, help="An attribute store that describes hosts, for where=.")
@click.option("--trace", type=_FILE, help="Write a timeline that Perfetto opens.")
@click.option("--report", type=_FILE, help="Write an HTML page with the graph and its throughput.")
@click.option("--quiet", is_flag=True, help="Show no progress and no summary.")
def run(file: Path, arguments: tuple[str, ...], quiet: bool, initializer: str | None, **options: Any) -> None:
    """Run the `flow` of FILE: a flow, several, or a function of ARGUMENTS that returns them.

    The exit status is 0 if the job finished, 1 if it failed, 2 if the command or the graph was refused, and
    128 plus the signal's number if it was stopped. SIGUSR1 shows each worker's item and stack.
    """
    from headrace.engine import Carrier

    from .jobfile import find_function, load_flows, reporting_errors

    _log_to_stderr()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    signal.signal(signal.SIGUSR1, lambda *_: click.echo("The job has not started yet.", err=True))

    def dump() -> None:
        print(carrier.dump(), file=sys.stderr)

    try:
        with reporting_errors(file):
            flows = load_flows(file, arguments)
            first = None if initializer is None else find_function(initializer, file)
            carrier = Carrier(*flows, initializer=first, progress=not quiet, **options)
            # The handler itself might have interrupted a write to the same stream.
            signal.signal(signal.SIGUSR1, lambda *_: threading.Thread(target=dump, daemon=True).start())
            report = carrier.run()
    except (KeyboardInterrupt, SystemExit) as stop:
        status = 128 + signal.SIGINT if isinstance(stop, KeyboardInterrupt) else stop.code
        if status in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            again = f" The same command{' without --restart' * options['restart']} carries on."
            click.echo("Stopped." + (again if options["checkpoint"] else ""), err=True)
        sys.exit(status)
    if not quiet and not report.already_finished:
        _summarise(report)


class _Stderr(logging.Handler):
    """Looks up the stream for each line, because the live table redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"headrace: {self.format(record)}", file=sys.stderr)


def _log_to_stderr() -> None:
    log = logging.getLogger("headrace")
    log.addHandler(_Stderr())
    log.propagate = False


def _summarise(report: Report) -> None:
    facts = [f"Finished in {report.elapsed_s:.1f} s"]
    facts += ["resumed from the checkpoint"] if report.resumed else []
    facts += [f"restarts: {report.restarts}"] if report.restarts else []
    facts += [f"items skipped: {len(report.dead_letters)}"] if report.dead_letters else []
    click.echo("; ".join(facts) + ".", err=True)
