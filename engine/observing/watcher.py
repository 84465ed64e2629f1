"""A thread of the caller that samples a running graph, for the live view and for the report."""

import collections
import contextlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

from headrace.storage.disk import explained

from ..errors import WorkerDied
from ..planning.plan import Plan
from .stats import Sample
from .view import make_view

_PERIOD_S = 0.25
_WINDOW = 20
"""The live view's rates and shares are over this many periods."""
_MOST_POINTS = 400
"""When the history is this long, every other sample goes."""


class Watcher:
    def __init__(self, plan: Plan, sample: Callable[[], Sample], progress: bool, report: str | None) -> None:
        self._plan, self._sample, self._report = plan, sample, report
        self._recent: collections.deque[Sample] = collections.deque(maxlen=_WINDOW)
        self._history: list[Sample] = []
        self._step_s = _PERIOD_S / 2
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="headrace progress", daemon=True)
        self._screen = contextlib.ExitStack()
        self._show = None
        if progress:
            from .progress import display  # the terminal library is slow to load

            self._show = self._screen.enter_context(display())

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        with self._screen:
            if self._thread is not threading.current_thread():
                self._thread.join()
            with contextlib.suppress(WorkerDied, OSError):
                self._recent.append(self._sample())
            if not self._recent:
                return
            if self._show is not None:
                self._show(make_view(self._plan, self._recent[-1]), True)
        if self._report is not None:
            from .page import make_page

            page = make_page(self._plan, [*self._history, self._recent[-1]])
            with explained(f"write {self._report}"):
                Path(self._report).write_text(page, encoding="utf-8", errors="replace")

    def _watch(self) -> None:
        with contextlib.suppress(WorkerDied, OSError):  # the job's own thread will meet it, and report it
            while not self._stopped.wait(_PERIOD_S):
                now = self._sample()
                if self._recent and _has_started_over(self._recent[-1], now):
                    self._recent = collections.deque([self._recent[-1]], _WINDOW)
                self._recent.append(now)
                if self._show is not None and len(self._recent) > 1:
                    self._show(make_view(self._plan, now, self._recent[0]), False)
                if not self._history or now.running_s - self._history[-1].running_s >= self._step_s:
                    self._history.append(now)
                if len(self._history) > _MOST_POINTS:
                    self._history = self._history[::2]
                    self._step_s = now.running_s / len(self._history)


def _has_started_over(then: Sample, now: Sample) -> bool:
    return any(n.is_source and (n.done or 0) < (then.nodes[name].done or 0) for name, n in now.nodes.items())
