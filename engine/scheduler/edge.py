"""An edge as the router keeps it: the runs that its reader has not been given yet, in their final order."""

import collections

from ..planning.plan import Inlet
from ..protocol.failure import Failure
from .ranges import ItemRange

Error = Failure | Exception


class Edge:
    def __init__(self, inlet: Inlet, reader: int, label: str, workers: int) -> None:
        self.writer, self.port, self.key_slot = inlet.stage, inlet.port, inlet.key_slot
        self.reader = reader
        self.label = label
        self.buffer, self.in_cycle = inlet.buffer, inlet.in_cycle
        self.ranges: collections.deque[ItemRange] = collections.deque()
        self.queued = 0
        self.load = 0
        """Items that were sent and are not yet fully processed."""
        self.finished = 0
        self.is_watched = inlet.buffer is not None
        """Its writer needs to hear of each processed item."""
        self.demand = workers
        """How many items the reader would like to have waiting."""
        self._most_ranges = 2 * workers + 1
        self.ended = False
        self.error: Error | None = None
        """What comes after the last run, if the edge has ended badly."""
        self.cancelled = False

    @property
    def hungry(self) -> bool:
        if self.buffer is not None or self.in_cycle:
            return not self.cancelled
        return self.queued < self.demand and len(self.ranges) < self._most_ranges and not self.cancelled

    @property
    def room(self) -> int:
        """How many more items `buffer` allows."""
        assert self.buffer is not None
        return self.buffer - self.load

    @property
    def drained(self) -> bool:
        return self.ended and not self.ranges

    def put(self, item_range: ItemRange) -> None:
        if not self.cancelled:
            self.ranges.append(item_range)
            self.queued += len(item_range)
            self.load += len(item_range)

    def take(self, count: int) -> ItemRange:
        """Take from the first run, which holds at least `count` items."""
        item_range = self.ranges[0]
        self.queued -= count
        if count == len(item_range):
            return self.ranges.popleft()
        self.ranges[0] = item_range[count:]
        return item_range[:count]

    def cancel(self) -> None:
        self.cancelled = True
        self.ranges.clear()
        self.queued = 0
