"""From frames in shared memory to items. `codec` describes the format."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ..pickling import Classes
from ..routing.runs import FrameRef, Selection
from .arena import Arena
from .codec import BYTES, PICKLE
from .shapes import ATOM, compiled
from .spares import LEAST_BYTES, Spares

ITEMS_AT_ONCE = 256
"""To make more before they are used would overflow the CPU's cache, and keep the garbage collector busy."""
_OLD_FRAMES = 4
"""Partly read frames that are kept from earlier tasks, for inputs that take turns. Most are never needed again."""

Items = tuple[Iterator[Any], bool]
"""The items, and whether any is sealed: such a one may be large, and may fail or crash when its turn comes."""


class _Frame:
    """A frame that has been unpickled, and whose items are still to be made."""

    def __init__(self, data: memoryview, classes: Classes) -> None:
        self._entries, sealed, *more = classes.loads(data)
        shape, columns, bulks = more or (ATOM, (), ())
        self._columns: Sequence[list[Any]] = columns
        self.size, self.sealed, self._build = len(self._entries), frozenset(sealed), compiled(shape).build
        self._bulks = [(start, stop, classes.loads(pickled)) for start, stop, pickled in bulks]
        if sum([stop - start for start, stop, _ in bulks]) < self.size:
            self._spread_bulks()
        if 0 < len(sealed) < self.size:  # the columns skip the sealed items, so build all rows now
            places = [i for i in range(self.size) if i not in self.sealed]
            built = self._build([self._entries[i] for i in places], *self._columns)
            for place, item in zip(places, built, strict=True):
                self._entries[place] = item

    def items(self, index: Sequence[int], unseal: Callable[[Any], Any]) -> Iterator[Any]:
        entries, sealed = self._entries, self.sealed
        if sealed:
            return (unseal(entries[i]) if i in sealed else entries[i] for i in index)
        if not isinstance(index, range):
            self._spread_bulks()
            return self._build(*[[column[i] for i in index] for column in (entries, *self._columns)])
        if self._bulks:
            return _from_bulks(self._bulks, index.start, index.stop)
        return self._build(*[column[index.start : index.stop] for column in (entries, *self._columns)])

    def _spread_bulks(self) -> None:
        items = _from_bulks(self._bulks, 0, self.size)
        for start, stop, _ in self._bulks:
            self._entries[start:stop] = itertools.islice(items, stop - start)
        self._bulks = []


def _from_bulks(bulks: list[tuple[int, int, Sequence[Any]]], first: int, last: int) -> Iterator[Any]:
    def pieces() -> Iterator[list[Any]]:
        for start, stop, sequence in bulks:
            end = min(stop, last) - start
            for at in range(max(0, first - start), end, ITEMS_AT_ONCE):
                count = min(ITEMS_AT_ONCE, end - at)
                if len(piece := list(sequence[at : at + count])) != count:
                    raise ValueError(
                        f"a slice of {count} from a {type(sequence).__name__} gave {len(piece)} items"
                    )
                yield [row.copy() for row in piece] if _gives_views(sequence) else piece

    return itertools.chain.from_iterable(pieces())


def _gives_views(sequence: object) -> bool:
    """A view that its receiver kept would keep the whole bulk in memory."""
    return isinstance(sequence, np.ndarray) and (sequence.ndim > 1 or sequence.dtype.kind == "V")


class Decoder:
    """Reads the items of a task. They are made one at a time, so that each is used while it is in the CPU's cache."""

    def __init__(self, arena: Arena, classes: Classes, spares: Spares | None = None) -> None:
        self._arena = arena
        self._classes = classes
        self._spares = spares
        self._partly_read: dict[int, tuple[_Frame, int]] = {}

    def read(self, columns: Sequence[Selection], borrow: bool = False, first: int = 0) -> Iterator[Any]:
        return self.open(columns, borrow, first)[0]

    def open(self, columns: Sequence[Selection], borrow: bool = False, first: int = 0) -> Items:
        needed = {frame[0] for frames, _, _ in columns for frame in frames}
        for serial in [serial for serial in self._partly_read if serial not in needed][:-_OLD_FRAMES]:
            del self._partly_read[serial]
        if len(columns) == 1:
            return self._read(columns[0], borrow, first)
        streams, sealed = zip(*[self._read(column, borrow, first) for column in columns], strict=True)
        return zip(*streams, strict=True), any(sealed)

    def _read(self, selection: Selection, borrow: bool, first: int) -> Items:
        frames, which, index = selection
        if isinstance(index, tuple):
            return self._pick(frames[0], range(index[0] + first, index[1]), borrow)
        if which is None:
            return self._pick(frames[0], index[first:].tolist(), borrow)
        which, index = which[first:], index[first:]
        parts = [self._pick(frame, index[which == n].tolist(), borrow) for n, frame in enumerate(frames)]
        streams, sealed = zip(*parts, strict=True)
        return map(next, map(streams.__getitem__, which.tolist())), any(sealed)

    def _pick(self, frame: FrameRef, index: Sequence[int], borrow: bool) -> Items:
        if not index:
            return iter(()), False
        serial, region, offset, length = frame
        # One loading serves several tasks, but gives out each item only once: its receiver may change it.
        loaded, unread_from = self._partly_read.pop(serial, (None, 0))
        if loaded is None or index[0] < unread_from:
            loaded = _Frame(self._arena.view(region, offset, length), self._classes)
        if index[-1] + 1 < loaded.size:
            self._partly_read[serial] = loaded, index[-1] + 1
        return loaded.items(index, functools.partial(self._unseal, region, borrow)), bool(loaded.sealed)

    def _unseal(self, region: int, borrow: bool, record: tuple[Any, ...]) -> Any:
        form = record[0]
        if form == PICKLE:
            buffers = record[2] and [self._buffer(region, offset, size, borrow) for offset, size in record[2]]
            data = record[1] if type(record[1]) is bytes else self._arena.view(region, *record[1])
            return self._classes.loads(data, buffers)
        if form == BYTES:
            return bytes(self._arena.view(region, record[1], record[2]))
        _, where, size, shape, dtype, order = record
        if size >= LEAST_BYTES and self._spares is not None:
            return np.ndarray(shape, dtype, self._buffer(region, where, size, borrow), 0, None, order)
        buffer = where if type(where) is bytes else self._arena.view(region, where, size).toreadonly()
        array: npt.NDArray[Any] = np.ndarray(shape, dtype, buffer, 0, None, order)
        return array if borrow else array.copy(order)

    def _buffer(self, region: int, offset: int, size: int, borrow: bool) -> npt.NDArray[np.uint8]:
        view = np.frombuffer(self._arena.view(region, offset, size).toreadonly(), np.uint8)
        if borrow:
            return view
        return view.copy() if self._spares is None or size < LEAST_BYTES else self._spares.copy(view)
