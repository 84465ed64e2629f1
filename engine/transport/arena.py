"""The shared memory of one carrier.

One sparse anonymous file is cut into regions. Each region has one writer, which allocates in it without asking
anybody; every process may read it. No lock or cursor lives here: a block becomes visible through a message that
names it, so a writer that dies halfway leaves only bytes that nobody will look at.

Region 0 holds a `Heartbeat` for each interceptor.
"""

import bisect
import os

from .. import system
from ..protocol.heartbeat import Heartbeat

_REGION_BYTES = 1 << 40
_REGIONS = 1 << 20
_FIRST_MAPPING_BYTES = 64 << 20
_ALIGNMENT = 64

Block = tuple[int, int]
"""Offset and size within a region."""


def padded(size: int) -> int:
    """How much of its region a block of this size takes."""
    return (size // _ALIGNMENT + 1) * _ALIGNMENT


class Arena:
    """Owns this process's descriptor of the shared file, and its mappings of the regions."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = system.anonymous_file("headrace", _REGIONS * _REGION_BYTES) if fd is None else fd
        self._views: dict[int, memoryview] = {}
        self._private: set[object] = set()

    def view(self, region: int, offset: int, size: int) -> memoryview:
        end = offset + size
        mapped = self._views.get(region)
        if mapped is None or len(mapped) < end:
            length = max(_FIRST_MAPPING_BYTES, 2 << end.bit_length())
            mapped = self._views[region] = system.map_shared(self.fd, region * _REGION_BYTES, length)
        return mapped[offset:end]

    def make_private(self, region: int, view: memoryview) -> None:
        """From now on, what is written through the mapping that has this view stays in this process."""
        if view.obj not in self._private:
            system.remap_private(view.obj, self.fd, region * _REGION_BYTES)
            self._private.add(view.obj)

    def heartbeat(self, index: int) -> Heartbeat:
        return self.view(0, index * _ALIGNMENT, 24).cast("q")

    def discard(self, region: int, offset: int = 0, size: int = _REGION_BYTES) -> None:
        if self.fd >= 0:
            system.discard_pages(self.fd, region * _REGION_BYTES + offset, size)

    def close(self) -> None:
        """Give all memory back. A view that somebody still holds reads as zeros instead of crashing."""
        if self.fd >= 0:
            self.discard(0, 0, _REGIONS * _REGION_BYTES)
            self._views.clear()
            os.close(self.fd)
            self.fd = -1


class Heap:
    """Allocates in one region, lowest address first, because reused pages are eight times faster."""

    def __init__(self, arena: Arena, region: int) -> None:
        self.arena = arena
        self.region = region
        self._gaps = [[0, _REGION_BYTES]]

    def allocate(self, size: int) -> Block:
        taken = padded(size)
        for index, gap in enumerate(self._gaps):
            start, end = gap
            if end - start > taken:
                gap[0] += taken
                return start, size
            if end - start == taken:
                del self._gaps[index]
                return start, size
        raise MemoryError(f"no room for {size} bytes of edge memory")

    def view(self, block: Block) -> memoryview:
        return self.arena.view(self.region, *block)

    def store(self, data: bytes | memoryview) -> Block:
        block = self.allocate(len(data))
        self.view(block)[:] = data
        return block

    def free(self, block: Block) -> None:
        gaps = self._gaps
        gap = [block[0], block[0] + padded(block[1])]
        index = bisect.bisect(gaps, gap)
        if index < len(gaps) and gaps[index][0] == gap[1]:
            gap[1] = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == gap[0]:
            gaps[index - 1][1] = gap[1]
        else:
            gaps.insert(index, gap)

    def trim(self, least: int) -> None:
        """Give the pages of all gaps of at least this size back to the system."""
        for start, end in self._gaps:
            if end - start >= least:
                self.arena.discard(self.region, start, end - start)
