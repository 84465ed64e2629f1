"""The router's view of items: where they lie, never what they are.

A frame's memory is freed when the last run that refers to it is dropped, and its writer gets the credit back
when the last lease on it is dropped. Both rest on reference counts, so nothing here may be part of a cycle.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from ..protocol.selections import FrameRef, Indices, Selection

_serials = itertools.count()


class Region:
    """Part of the arena. It is given up when its writer is gone and no frame in it is left."""

    def __init__(self, number: int, on_unused: Callable[[int], None]) -> None:
        self.number = number
        self.host = ""
        self.freed: list[int] = []
        """Offsets of frames that the writer may reuse, and has not been told of."""
        self.freed_bytes = 0
        self.live_bytes = 0
        self._on_unused = on_unused

    def __del__(self) -> None:
        self._on_unused(self.number)


class Frame:
    __slots__ = ("__weakref__", "count", "groups", "ref", "region", "size")

    def __init__(
        self, region: Region, offset: int, length: int, size: int, count: int, groups: Sequence[bytes] = ()
    ) -> None:
        self.ref: FrameRef = (next(_serials), region.number, offset, length)
        self.region = region
        self.size = size
        self.count = count
        self.groups = groups
        """For each keyed reader, the key group of each item."""
        region.live_bytes += size

    def __del__(self) -> None:
        self.region.freed.append(self.ref[2])
        self.region.freed_bytes += self.size
        self.region.live_bytes -= self.size


class Lease:
    """Counts a frame against its writer's credit while some reader has yet to process it."""

    __slots__ = ("_on_read", "_size")

    def __init__(self, size: int, on_read: Callable[[int], None]) -> None:
        self._size = size
        self._on_read = on_read

    def __del__(self) -> None:
        self._on_read(self._size)


class ItemRange:
    """Consecutive items of a stream. Within each frame their indices rise."""

    __slots__ = ("frames", "index", "leases", "which")

    def __init__(
        self,
        frames: tuple[Frame, ...],
        which: Indices | None,
        index: Indices | range,
        leases: tuple[Lease, ...] = (),
    ) -> None:
        self.frames = frames
        self.which = which
        self.index = index
        self.leases = leases

    @classmethod
    def of(cls, frame: Frame, *leases: Lease) -> ItemRange:
        return cls((frame,), None, range(frame.count), leases)

    @classmethod
    def interleave(cls, ranges: Sequence[ItemRange], turns: Indices) -> ItemRange:
        """All items of `ranges`, where `turns` gives for each place the number of the run that fills it."""
        if len(ranges) == 1:
            return ranges[0]
        which, index = np.empty((2, len(turns)), np.int32)
        frames: tuple[Frame, ...] = ()
        for number, item_range in enumerate(ranges):
            places = turns == number
            which[places] = len(frames) if item_range.which is None else item_range.which + len(frames)
            index[places] = item_range._indices()
            frames += item_range.frames
        return cls(frames, which, index, tuple(lease for item_range in ranges for lease in item_range.leases))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, places: slice | Indices) -> ItemRange:
        index = self.index[places] if isinstance(places, slice) else self._indices()[places]
        return ItemRange(self.frames, None if self.which is None else self.which[places], index, self.leases)

    def unleased(self) -> ItemRange:
        return ItemRange(self.frames, self.which, self.index)

    @property
    def item_bytes(self) -> float:
        frames = self.frames
        if len(frames) == 1:
            return frames[0].size / frames[0].count
        return sum(frame.size for frame in frames) / sum(frame.count for frame in frames)

    def groups(self, reader: int) -> Indices:
        joined = np.frombuffer(b"".join(frame.groups[reader] for frame in self.frames), np.uint8)
        if self.which is None:
            return joined[self._indices()]
        starts = np.cumsum([0, *(frame.count for frame in self.frames)])
        return joined.take(starts[self.which] + self.index)  # type: ignore[no-any-return]

    def selection(self) -> Selection:
        index = (self.index.start, self.index.stop) if isinstance(self.index, range) else self.index
        return tuple([frame.ref for frame in self.frames]), self.which, index

    def _indices(self) -> Indices:
        index = self.index
        return np.arange(index.start, index.stop, dtype=np.int32) if isinstance(index, range) else index


NO_ITEMS = ItemRange((), None, range(0))
