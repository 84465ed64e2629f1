"""Progress for each node on standard error: a live table on a terminal, plain lines otherwise."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from .errors import WorkerDied
from .stats import NodeStats

_TERMINAL_S = 0.25
_PLAIN_S = 5.0


def _counts(node: NodeStats) -> int:
    return node.items_out or node.items_in


def table(nodes: dict[str, NodeStats], elapsed_s: float) -> Table:
    shown = Table(box=None, pad_edge=False)
    shown.add_column("node")
    for heading in ("workers", "in", "out", "items/s", "busy", "restarts", "skipped"):
        shown.add_column(heading, justify="right")
    for name, node in nodes.items():
        taken = "" if node.is_source else f"{node.items_in:,}"
        shown.add_row(
            Text(name),
            str(node.workers),
            f"{node.items_in / node.total:.0%}" if node.total else taken,
            f"{node.items_out:,}",
            f"{_counts(node) / elapsed_s:,.0f}",
            f"{node.busy_s / node.workers / elapsed_s:.0%}",
            str(node.restarts),
            str(node.dead_letters),
        )
    return shown


def _line(nodes: dict[str, NodeStats], elapsed_s: float) -> str:
    return f"[{elapsed_s:.0f} s] " + ", ".join(f"{name} {_counts(node):,}" for name, node in nodes.items())


class Progress:
    def __init__(self, stats: Callable[[], dict[str, NodeStats]]) -> None:
        self._stats = stats
        self._console = Console(stderr=True)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._show, name="headrace progress", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _samples(self, every_s: float) -> Iterator[tuple[dict[str, NodeStats], float]]:
        began = time.monotonic()
        while not self._stopped.wait(every_s):
            try:
                yield self._stats(), time.monotonic() - began
            except WorkerDied:
                return

    def _show(self) -> None:
        if not self._console.is_terminal:
            for sample in self._samples(_PLAIN_S):
                self._console.out(_line(*sample), highlight=False)
            return
        with Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
            for sample in self._samples(_TERMINAL_S):
                live.update(table(*sample), refresh=True)
