"""The router's view of items: where they lie, never what they are.

Whatever stores a range calls `hold`, and later `release`. A frame's memory is freed when none of its items is held.
A hold may come with a *lease*, which says that a reader has yet to process the items; the writer gets its credit back
when the last lease ends. Both count items, so cutting a range in two, or joining ranges, needs no call.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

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
        self._on_unused, self._is_closed = on_unused, False

    def free(self, offset: int, size: int) -> None:
        self.freed.append(offset)
        self.freed_bytes += size
        self.live_bytes -= size
        if self._is_closed:
            self.close()

    def close(self) -> None:
        """Note that nothing more will be written to it."""
        self._is_closed = True
        if not self.live_bytes:
            self._on_unused(self.number)


class Frame:
    """Items that were published together. It begins with each of them held and leased once, by its maker."""

    __slots__ = ("_held", "_leased", "count", "groups", "on_free", "on_read", "ref", "region", "size")

    def __init__(
        self, region: Region, offset: int, length: int, size: int, count: int, groups: Sequence[bytes] = ()
    ) -> None:
        self.ref: FrameRef = (next(_serials), region.number, offset, length)
        self.region = region
        self.size = size
        self.count = self._held = self._leased = count
        self.groups = groups
        """For each keyed reader, the key group of each item."""
        self.on_read: Callable[[Frame], None] | None = None
        self.on_free: tuple[Callable[[], None], ...] = ()
        region.live_bytes += size

    def adjust(self, held: int, leased: int = 0) -> None:
        """Add to the numbers of held and leased items, or take from them."""
        assert self._held > 0, "a frame was used after it had been freed"
        self._held += held
        self._leased += leased
        if leased and not self._leased and self.on_read is not None:
            self.on_read(self)
        if not self._held:
            for call in self.on_free:
                call()
            self.region.free(self.ref[2], self.size)


class ItemRange:
    """Consecutive items of a stream. Within each frame their indices rise."""

    __slots__ = ("_counts", "frames", "index", "which")

    def __init__(self, frames: tuple[Frame, ...], which: Indices | None, index: Indices | range) -> None:
        self.frames = frames
        self.which = which
        self.index = index
        self._counts: list[int] | None = None
        """How many of its items each frame has."""

    @classmethod
    def of(cls, frame: Frame) -> ItemRange:
        return cls((frame,), None, range(frame.count))

    @classmethod
    def interleave(cls, ranges: Sequence[ItemRange], turns: Indices) -> ItemRange:
        """All items of `ranges`, where `turns` gives for each place the number of the range that fills it."""
        if len(ranges) == 1:
            return ranges[0]
        order = np.empty(len(turns), np.intp)
        order[np.argsort(turns, kind="stable")] = np.arange(len(turns))
        return cls.join(ranges)[order]

    @classmethod
    def join(cls, ranges: Sequence[ItemRange]) -> ItemRange:
        """All items of `ranges`, one range after the other."""
        if len(ranges) == 1:
            return ranges[0]
        frames: tuple[Frame, ...] = ()
        whiches = []
        for each in ranges:
            whiches.append(
                np.full(len(each), len(frames), np.int32) if each.which is None else each.which + len(frames)
            )
            frames += each.frames
        return cls(frames, np.concatenate(whiches), np.concatenate([each._indices() for each in ranges]))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, places: slice | Indices) -> ItemRange:
        if isinstance(places, slice):
            return ItemRange(
                self.frames, None if self.which is None else self.which[places], self.index[places]
            )
        return ItemRange(
            self.frames, None if self.which is None else self.which.take(places), self._indices().take(places)
        )

    def hold(self, leased: bool = False) -> None:
        self._adjust(1, leased)

    def end_lease(self) -> None:
        self._adjust(0, -1)

    def release(self, leased: bool = False) -> None:
        self._adjust(-1, -leased)

    @property
    def item_bytes(self) -> float:
        frames = self.frames
        if len(frames) == 1:
            return frames[0].size / frames[0].count
        return sum(frame.size for frame in frames) / sum(frame.count for frame in frames)

    def groups(self, reader: int) -> Indices:
        joined = np.frombuffer(b"".join(frame.groups[reader] for frame in self.frames), np.uint8)
        if isinstance(self.index, range):
            return joined[self.index.start : self.index.stop]
        if self.which is None:
            return joined.take(self.index)
        starts = np.cumsum([0, *(frame.count for frame in self.frames)])
        return joined.take(starts.take(self.which) + self.index)  # type: ignore[no-any-return]

    def selection(self) -> Selection:
        index = (self.index.start, self.index.stop) if isinstance(self.index, range) else self.index
        return tuple([frame.ref for frame in self.frames]), self.which, index

    def _adjust(self, held: int, leased: int) -> None:
        if self._counts is None:
            self._counts = [len(self.index)] if self.which is None else np.bincount(self.which).tolist()
        for frame, count in zip(self.frames, self._counts, strict=False):
            if count:
                frame.adjust(held * count, leased * count)

    def _indices(self) -> Indices:
        index = self.index
        return np.arange(index.start, index.stop, dtype=np.int32) if isinstance(index, range) else index


NO_ITEMS = ItemRange((), None, range(0))


def replace_held(old: Iterable[ItemRange], new: Iterable[ItemRange]) -> list[ItemRange]:
    """Hold the `new` ranges in place of the `old` ones, and return them."""
    new = list(new)
    for item_range in new:
        item_range.hold()
    for item_range in old:
        item_range.release()
    return new
