"""Committed files are converted on threads, beside the sink's work, and come into view in order."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from headrace.engine import usable_cpus

from .folder import OutputFolder


class Publisher:
    def __init__(self, output: OutputFolder, convert: Callable[[Path, Path], None] | None) -> None:
        self._output = output
        self._convert = convert
        self._threads = max(2, usable_cpus())
        self._pool = ThreadPoolExecutor(self._threads, "headrace-sink")
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._begun = 0

    @property
    def published(self) -> int:
        """How many of the epoch's files are known to have no spool any more."""
        return self._begun - len(self._pending)

    def commit(self, epoch: int, files: int, ended: bool) -> None:
        """Publish the epoch's first `files`. Waits only if the epoch has ended, or the threads are behind."""
        pending = self._pending
        for number in range(self._begun, files):
            pending.append(self._pool.submit(self._publish, epoch, number, pending[-1] if pending else None))
        self._begun = max(self._begun, files)
        while pending and (ended or len(pending) > self._threads or pending[0].done()):
            pending.popleft().result()
        if ended:
            self._output.end_epoch(epoch, files)

    def reset(self) -> None:
        """Wait for the threads. What has failed there will be committed again."""
        while self._pending:
            self._pending.popleft().exception()
        self._begun = 0

    def close(self) -> None:
        self._pool.shutdown()

    def _publish(self, epoch: int, number: int, previous: Future[None] | None) -> None:
        self._output.complete(epoch, number, self._convert)
        if previous is not None:
            previous.result()
        self._output.publish(epoch, number)
