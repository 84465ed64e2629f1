"""An edge as the router keeps it: the runs that its reader has not been given yet, in their final order."""

import collections

from ..failure import Failure
from ..plan import Inlet
from .runs import Run

Error = Failure | Exception


class Edge:
    def __init__(self, inlet: Inlet, reader: int, label: str, workers: int) -> None:
        self.writer, self.port, self.key_slot = inlet.stage, inlet.port, inlet.key_slot
        self.reader = reader
        self.label = label
        self.buffer, self.in_cycle = inlet.buffer, inlet.in_cycle
        self.runs: collections.deque[Run] = collections.deque()
        self.queued = 0
        self.load = 0
        """Items that were sent and are not yet fully processed."""
        self.finished = 0
        self.is_watched = inlet.buffer is not None
        """Its writer needs to hear of each processed item."""
        self.demand = workers
        """How many items the reader would like to have waiting."""
        self._most_runs = 2 * workers + 1
        self.ended = False
        self.error: Error | None = None
        """What comes after the last run, if the edge has ended badly."""
        self.cancelled = False

    @property
    def hungry(self) -> bool:
        if self.buffer is not None or self.in_cycle:
            return not self.cancelled
        return self.queued < self.demand and len(self.runs) < self._most_runs and not self.cancelled

    @property
    def room(self) -> int:
        """How many more items `buffer` allows."""
        assert self.buffer is not None
        return self.buffer - self.load

    @property
    def drained(self) -> bool:
        return self.ended and not self.runs

    def put(self, run: Run) -> None:
        if not self.cancelled:
            self.runs.append(run)
            self.queued += len(run)
            self.load += len(run)

    def take(self, count: int) -> Run:
        """Take from the first run, which holds at least `count` items."""
        run = self.runs[0]
        self.queued -= count
        if count == len(run):
            return self.runs.popleft()
        self.runs[0] = run[count:]
        return run[:count]

    def cancel(self) -> None:
        self.cancelled = True
        self.runs.clear()
        self.queued = 0
