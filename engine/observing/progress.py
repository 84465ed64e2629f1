"""The places where progress is shown: a terminal, a notebook's cell, or a plain stream."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from .view import View, as_html, duration

_PLAIN_S = 5.0
_SPARED_FIRST = ("MiB", "fill", "blocked", "starved", "done")
"""What a narrow terminal does without."""
_NAME_WIDTH = 14

Show = Callable[[View, bool], None]
"""Takes a view, and whether it is the last."""


def display() -> contextlib.AbstractContextManager[Show]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return contextlib.nullcontext(_notebook())
    console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    return _terminal(console) if console.is_interactive else contextlib.nullcontext(_plain(console))


def _render(view: View, width: int) -> Group:
    sizes = [
        max(len(row[n]) for row in (view.headings, *view.rows.values())) for n in range(len(view.headings))
    ]
    shown = dict(zip(view.headings[1:], sizes[1:], strict=True))
    for heading in _SPARED_FIRST:
        if min(sizes[0], _NAME_WIDTH) + sum(shown.values()) + len(shown) > width:
            shown.pop(heading, None)
    room = width - sum(shown.values())
    gap = 2 if sizes[0] + 2 * len(shown) <= room else 1
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, gap))
    table.add_column("node", no_wrap=True, overflow="ellipsis", max_width=max(4, room - gap * len(shown)))
    for heading in shown:
        table.add_column(heading, justify="right", no_wrap=True)
    for name, row in view.rows.items():
        cells = [Text(cell) for key, cell in zip(view.headings, row, strict=True) if key in ("node", *shown)]
        table.add_row(*cells, style="bold yellow" if name == view.verdict.node else None)
    return Group(table, Text(view.verdict.words, no_wrap=False, overflow="fold"))


@contextlib.contextmanager
def _terminal(console: Console) -> Iterator[Show]:
    """While the table is up, what is printed or logged to the terminal goes above it."""
    last: list[View] = []

    def show(view: View, is_last: bool) -> None:
        if is_last:
            last.append(view)
        else:
            live.update(_render(view, console.width), refresh=True)

    real = sys.stdout, sys.stderr
    shares_screen = sys.stdout is not None and sys.stdout.isatty()
    live = Live(Text(), console=console, auto_refresh=False, transient=True, redirect_stdout=shares_screen)
    with live, contextlib.ExitStack() as undo:
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        for handler in (each for logger in loggers for each in getattr(logger, "handlers", ())):
            for stream, proxy in zip(real, (sys.stdout, sys.stderr), strict=True):
                if isinstance(handler, logging.StreamHandler) and handler.stream is stream:
                    handler.setStream(proxy)
                    undo.callback(handler.setStream, stream)
        yield show
    for view in last:
        console.print(_render(view, console.width))


def _plain(console: Console) -> Show:
    began = shown_at = time.monotonic()

    def show(view: View, is_last: bool) -> None:
        nonlocal shown_at
        if is_last:
            console.width = 200
            console.print(_render(view, console.width))
        elif time.monotonic() - shown_at >= _PLAIN_S:
            shown_at, nodes = time.monotonic(), []
            for row in view.rows.values():
                cells = dict(zip(view.headings, row, strict=True))
                facts = [f"{cells[key]} {key}" for key in ("per s", "done", "left") if cells.get(key)]
                nodes += [f"{cells['node']} {cells['items']} ({', '.join(facts)})"] if facts else []
            console.out(f"[{duration(shown_at - began)}] {'; '.join(nodes)}. {view.verdict.words}")

    return show


def _notebook() -> Show:
    shown: dict[str, Any] = {"text/plain": "Starting."}
    handle = sys.modules["IPython"].display.display(shown, raw=True, display_id=True)
    console = Console(force_jupyter=False, width=200, color_system=None)

    def show(view: View, _is_last: bool) -> None:
        nonlocal shown
        if (page := as_html(view)) != shown.get("text/html"):
            with console.capture() as text:
                console.print(_render(view, console.width))
            shown = {"text/html": page, "text/plain": text.get()}
            handle.update(shown, raw=True)

    return show
