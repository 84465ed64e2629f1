"""How items become a frame in shared memory.

A frame is one pickle of `Contents`, whose list has an entry for each item. An item is in one of three forms:

- A *row* of the frame's shape (see `shapes`). Its entry is its first cell, and the other columns hold the rest.
- *Pickled*: encoded on its own, the moment it was emitted. Its entry is a record.
- Part of a *bulk*, the pickle of a sequence that came in a `Many`. Its entry is None.

Large buffers lie in blocks beside the frame, which a cell or record names. They are copied once on the way in, and once
on the way out unless the reader borrows them. A table of them follows the pickle, so that `blocks_of` can tell where a
frame's items lie without loading them: (item, offset, size) for each block, and their number, all as 64-bit integers.
The last byte of that number is 1 if the writer can still see some block, so that no reader may change any.

For a keyed reader the pickle is of `Parts`, so that each replica loads only its own items. A frame of nothing but
encoded rows has no pickle: the rows, the end of each and their number as 64-bit integers, and the letter R.

Saved state holds frames of the form `(items, ())`, made by `plain_frame`.
"""

import itertools
import pickle
import struct
import sys
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from ..pickling import Classes, Pickler, describe_array, is_plain_array
from ..pickling.encoded import EncodedRows
from ..pickling.sharing import new_segment
from ..protocol.selections import Indices
from .arena import Block, Heap
from .atoms import LARGE_BYTES
from .lending import Lender
from .shapes import ATOM, PRIVATE, Shape

ITEMS_AT_ONCE = 256
"""To make more before they are used would overflow the CPU's cache, and keep the garbage collector busy."""
ARRAY, BYTES, PICKLE = range(3)
Record = bytes | tuple[Any, ...]
"""A pickled item: a small pickle that needs nothing else, or one of the forms above with its details."""


Holding = tuple[Block, object]
"""Bytes beside a frame and, if they are an array from `empty`, the buffer that owns them. Otherwise the frame does."""
Contents = tuple[list[Any], list[int], Shape, list[list[Any]], list[tuple[int, int, bytes]], dict[int, bytes]]
"""The entries, the pickled ones' indices, the rows' shape and other columns, each bulk after its start and stop, and
for some keyed readers a pickle of the items' keys."""
Parts = tuple[bytes, list[Any]]
"""The number of each item's part, and the `Contents` of each part, which in a frame are pickled one by one."""
_ROWS_MARK = b"R"


def share[T](value: T) -> T:
    """A copy of `value` whose large arrays are read-only, and in memory once however many workers hold them."""
    classes = Classes()
    pickler = _BlockPickler(classes)
    data = pickler.dumps(value)
    starts = np.cumsum([0, *(-(array.nbytes // -64) * 64 for array in pickler.buffers)]).tolist()
    segment = new_segment(starts[-1])[1] if pickler.buffers else np.empty(0, np.uint8)
    for array, start in zip(pickler.buffers, starts, strict=False):
        _copy_into(segment[start:].data, array)
    segment.flags.writeable = False
    buffers = [segment[start : start + a.nbytes] for a, start in zip(pickler.buffers, starts, strict=False)]
    return classes.loads(data, buffers)  # type: ignore[no-any-return]


def _copy_into(memory: memoryview, array: npt.NDArray[Any]) -> None:
    np.ndarray(array.shape, array.dtype, memory, 0, None, "F" if array.flags.fnc else "C")[...] = array


def plain_frame(classes: Classes, items: list[Any]) -> bytes:
    return classes.dumps((items, ()))


def has_blocks(frame: memoryview) -> bool:
    return frame[-1] <= 1


def may_be_owned(frame: memoryview) -> bool:
    return frame[-1] == 0


def encoded_rows(frame: memoryview) -> EncodedRows | None:
    """The frame's rows, if it holds nothing but encoded ones."""
    if frame[-1:] != _ROWS_MARK:
        return None
    start = -9 - 8 * int.from_bytes(frame[-9:-1], "little")
    return EncodedRows(frame[:start].toreadonly(), np.frombuffer(frame[start:-9], "<i8").copy())


def blocks_of(frame: memoryview, items: Indices | range) -> list[Block]:
    """The blocks that these items of the frame need beside it."""
    table = _table_of(frame)
    return table[np.isin(table[:, 0], items), 1:].tolist() if len(table) else []


def size_with_blocks(frame: memoryview) -> int:
    return len(frame) + sum(_table_of(frame)[:, 2].tolist())


def _table_of(frame: memoryview) -> npt.NDArray[np.int64]:
    rows = int.from_bytes(frame[-8:-1], "little") if has_blocks(frame) else 0
    return np.frombuffer(frame[-8 - 24 * rows : -8], "<i8").reshape(rows, 3)


def _is_seen(holding: Holding) -> bool:
    """Whether anything but this holding refers to an array from `empty`."""
    return holding[1] is not None and sys.getrefcount(holding[1]) > 2  # the holding's, and the argument's


class _BlockPickler(Pickler):
    """Leaves large buffers out of the pickle, and collects them in `buffers`."""

    def __init__(self, classes: Classes) -> None:
        self.buffers: list[npt.NDArray[Any]] = []
        self._arrays: dict[int, npt.NDArray[Any]] = {}
        super().__init__(classes, buffer_callback=self._collect)

    def array_buffer(self, array: npt.NDArray[Any], order: Any) -> object:
        if array.nbytes < LARGE_BYTES:
            return super().array_buffer(array, order)
        # The array's own buffer may be strided, or would carry a read-only flag to the reader.
        stand_in = pickle.PickleBuffer(bytearray())
        self._arrays[id(stand_in)] = array
        return stand_in

    def _collect(self, buffer: pickle.PickleBuffer) -> bool:
        array = self._arrays.pop(id(buffer), None)
        if array is None:
            if buffer.raw().nbytes < LARGE_BYTES:
                return True
            array = np.frombuffer(buffer.raw(), np.uint8)
        self.buffers.append(array)
        return False


class Encoder:
    """Writes frames into one region. Its caller holds `lock`."""

    def __init__(self, heap: Heap, classes: Classes, oversize_bytes: int) -> None:
        self.heap = heap
        self.lock = threading.RLock()
        self.lender = Lender(heap, self.lock)
        self.classes = classes
        self._pickler = _BlockPickler(classes)
        self._frames: dict[int, tuple[list[Holding], bool]] = {}
        self._oversize_bytes = oversize_bytes
        self._oversize_streak = 0
        self._untrimmed = False

    def pickle_item(self, item: Any) -> tuple[Record, int, list[Holding]]:
        """Encode an item as it is now. Return its record, its size, and what it needs beside the frame."""
        if isinstance(item, np.ndarray) and is_plain_array(item) and item.nbytes:
            shape, dtype, order = describe_array(item)
            holdings = [self.place(item)] if item.nbytes >= LARGE_BYTES else []
            where = holdings[0][0] if holdings else item.tobytes(order)
            return (ARRAY, where, shape, dtype, order), item.nbytes, holdings
        if type(item) is bytes and len(item) >= LARGE_BYTES:
            return (BYTES, block := self.heap.store(item)), len(item), [(block, None)]
        if not self._pickler.is_current:
            self._pickler = _BlockPickler(self.classes)
        arrays = self._pickler.buffers
        try:
            data = self._pickler.dumps(item)
            if arrays or len(data) > LARGE_BYTES:
                return self._pickle_large(data, arrays)
            return data, len(data), []
        finally:
            arrays.clear()

    def place(self, array: npt.NDArray[Any]) -> Holding:
        if array.base is not None and (block := self.lender.adopt(array)) is not None:
            return block, array.base
        block = self.heap.allocate(array.nbytes)
        _copy_into(self.heap.view(block), array)
        return block, None

    def peek(self, block: Block, shape: tuple[int, ...], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        """A read-only view of an array that has been placed in C order."""
        return np.ndarray(shape, dtype, self.heap.view(block).toreadonly())

    def write(self, contents: Contents | Parts, held: list[tuple[int, Holding]]) -> tuple[int, int, int]:
        """Store a frame, which keeps each item's holdings until it is freed.

        Return its offset, its length, and its size with those.
        """
        if len(contents) == 2:
            data = self.classes.dumps((contents[0], list(map(self._pickle_contents, contents[1]))))
        else:
            data = self._pickle_contents(contents)
        table = list[int]()
        for item, holding in held:
            table += item, *holding[0]
        if held:
            is_seen = any(_is_seen(holding) for _, holding in held)
            data += struct.pack(f"<{len(table) + 1}q", *table, len(held) | is_seen << 56)
        return self._store(data, len(data) + sum(table[2::3]), [holding for _, holding in held])

    def _pickle_contents(self, contents: Contents) -> bytes:
        """Private items go as bulks, so that their reader need not make them all at once."""
        entries, pickled, shape, _, _, keys = contents
        if shape == PRIVATE and not pickled:
            spans = itertools.pairwise([*range(0, len(entries), ITEMS_AT_ONCE), len(entries)])
            bulks = [(start, stop, self.classes.dumps(entries[start:stop])) for start, stop in spans]
            contents = [None] * len(entries), [], ATOM, [], bulks, keys
        return self.classes.dumps(contents)

    def write_rows(self, rows: list[bytes]) -> tuple[int, int, int]:
        """Store a frame of encoded rows."""
        ends = np.fromiter(map(len, rows), "<i8", len(rows)).cumsum()
        data = b"".join([*rows, ends.tobytes(), len(rows).to_bytes(8, "little"), _ROWS_MARK])
        return self._store(data, len(data), [])

    def _store(self, data: bytes, size: int, holdings: list[Holding]) -> tuple[int, int, int]:
        block = self.heap.store(data)
        oversize = size > self._oversize_bytes
        self._oversize_streak = self._oversize_streak + 1 if oversize else 0
        self._frames[block[0]] = [(block, None), *holdings], oversize
        return *block, size

    def write_one(self, item: Any) -> tuple[int, int, int]:
        record, _, holdings = self.pickle_item(item)
        return self.write(([record], [0], ATOM, [], [], {}), [(0, holding) for holding in holdings])

    def free(self, offsets: Iterable[int]) -> None:
        for offset in offsets:
            holdings, oversize = self._frames.pop(offset)
            self.release(holdings)
            self._untrimmed |= oversize
        self.lender.reclaim()
        # An oversize frame gives its pages back, unless it is one of a stream that will reuse them.
        if self._untrimmed and self._oversize_streak < 2:
            self.heap.trim(self._oversize_bytes)
            self._untrimmed = False

    def release(self, holdings: list[Holding]) -> None:
        for block, owner in holdings:
            if owner is None:
                self.heap.free(block)
        holdings.clear()

    def _pickle_large(self, data: bytes, arrays: list[npt.NDArray[Any]]) -> tuple[Record, int, list[Holding]]:
        holdings = list(map(self.place, arrays))
        blocks = [block for block, _ in holdings]
        where: bytes | Block = data
        if len(data) > LARGE_BYTES:  # clearing a memo that has grown would slow every later item
            self._pickler = _BlockPickler(self.classes)
            where = self.heap.store(data)
            holdings.append((where, None))
        return (PICKLE, where, blocks), len(data) + sum([size for _, size in blocks]), holdings
