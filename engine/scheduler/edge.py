"""An edge as the router keeps it: the ranges that its reader has not been given yet, in their final order."""

import collections
import itertools

from ..planning.plan import Inlet
from ..protocol.failure import Failure
from .ranges import ItemRange

Error = Failure | Exception


class Edge:
    """Owns the items that wait between one writer's port and one reader, and knows how many it wants."""

    def __init__(self, inlet: Inlet, reader: int, label: str, workers: int) -> None:
        self.writer, self.port, self.key_slot = inlet.stage, inlet.port, inlet.key_slot
        self.reader = reader
        self.label = label
        self.buffer, self.in_cycle = inlet.buffer, inlet.in_cycle
        self.ranges: collections.deque[ItemRange] = collections.deque()
        self.queued = 0
        """Items that wait in `ranges`."""
        self.load = 0
        """Items that were sent and are not yet fully processed."""
        self.finished = 0
        """Items that have been fully processed."""
        self.is_watched = inlet.buffer is not None
        """Its writer needs to hear of each processed item."""
        self.demand = workers
        """How many items the reader would like to have waiting."""
        self.least = 0
        """How many it would like however they are cut, since it takes them by whole batches."""
        self._most_ranges = 2 * workers + 1
        self.ended = False
        self.error: Error | None = None
        """What comes after the last range, if the edge has ended badly."""
        self.cancelled = False
        """Its reader wants nothing more."""

    @property
    def hungry(self) -> bool:
        if self.buffer is not None or self.in_cycle:
            return not self.cancelled
        wants = self.queued < self.least or (
            self.queued < self.demand and len(self.ranges) < self._most_ranges
        )
        return wants and not self.cancelled

    @property
    def room(self) -> int:
        """How many more items `buffer` allows."""
        assert self.buffer is not None
        return self.buffer - self.load

    @property
    def drained(self) -> bool:
        return self.ended and not self.ranges

    @property
    def ready(self) -> int:
        """How many items can be taken without joining ranges."""
        return len(self.ranges[0]) if self.ranges else 0

    def portion(self, most: int) -> int:
        """How many items, up to `most`, make a good task."""
        count = self.ready
        if count > most:
            return -(count // (count // -most))  # equal slices, rather than a scrap at the end
        # A keyed task costs a command to every replica, so it takes in all the ranges that fit.
        for item_range in itertools.islice(self.ranges, 1, None) if self.key_slot is not None else ():
            if count + len(item_range) > most:
                break
            count += len(item_range)
        return count

    def put(self, item_range: ItemRange) -> None:
        if not self.cancelled:
            item_range.hold(leased=True)
            self.ranges.append(item_range)
            self.queued += len(item_range)
            self.load += len(item_range)

    def take(self, count: int) -> ItemRange:
        """Take the next items. Their hold and their lease pass to the taker."""
        self.queued -= count
        taken = []
        while count:
            taken.append(item_range := self.ranges.popleft())
            if count < len(item_range):
                taken[-1] = item_range[:count]
                self.ranges.appendleft(item_range[count:])
            count -= len(taken[-1])
        return ItemRange.join(taken)

    def cancel(self) -> None:
        self.cancelled, self.queued = True, 0
        while self.ranges:
            self.ranges.pop().release(leased=True)
