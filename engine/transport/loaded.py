"""A frame that has been unpickled, and the making of its items. `codec` describes the format."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from ..pickling import Classes
from ..protocol.selections import Indices
from .arena import Arena, Block
from .atoms import LARGE_BYTES
from .codec import (
    ARRAY,
    BYTES,
    ITEMS_AT_ONCE,
    Parts,
    Record,
)
from .keys import NO_KEY, SentKeys
from .loans import LEAST_BYTES, Loans
from .shapes import ATOM, compiled

Places = Indices | range
"""Rising places in a frame."""


@dataclass(slots=True)
class ValueMaker:
    """Makes values from the records and blocks of one region."""

    arena: Arena
    region: int
    classes: Classes
    loans: Loans | None
    borrow: bool
    sent_keys: SentKeys | None = None

    def unpickle(self, record: Record) -> Any:
        if isinstance(record, bytes):
            return self.classes.loads(record)
        form, where = record[:2]
        if form == ARRAY:
            return self.array(*record[1:])
        data = where if type(where) is bytes else self.arena.view(self.region, *where)
        if form == BYTES:
            return bytes(data)
        return self.classes.loads(data, list(map(self._buffer, record[2])))

    def array(self, where: Block | bytes, shape: tuple[int, ...], dtype: Any, order: Any = "C") -> Any:
        if isinstance(where, bytes):
            buffer: bytes | memoryview = where
        elif where[1] >= LEAST_BYTES and self.loans is not None:
            return np.ndarray(shape, dtype, self._buffer(where), 0, None, order)
        else:
            buffer = self.arena.view(self.region, *where).toreadonly()
        array: npt.NDArray[Any] = np.ndarray(shape, dtype, buffer, 0, None, order)
        return array if self.borrow and array.nbytes >= LARGE_BYTES else array.copy(order)

    def _buffer(self, block: Block) -> npt.NDArray[np.uint8]:
        if (
            self.loans
            and block[1] >= LEAST_BYTES
            and (owner := self.loans.lend(self.region, block)) is not None
        ):
            return owner
        view = np.frombuffer(self.arena.view(self.region, *block).toreadonly(), np.uint8)
        return view if self.borrow else view.copy()


@dataclass(slots=True)
class _Bulk:
    """It is unpickled when its turn comes, which may be never, and kept only while some of it is unread."""

    start: int
    stop: int
    pickled: bytes
    classes: Classes
    sequence: Any = None

    def pieces(self, first: int, last: int) -> Iterator[list[Any]]:
        """Its items from `first` up to `last`, which are places in the frame."""
        sequence = self.classes.loads(self.pickled) if self.sequence is None else self.sequence
        self.sequence, end = sequence if last < self.stop else None, min(self.stop, last) - self.start
        for at in range(max(0, first - self.start), end, ITEMS_AT_ONCE):
            count = min(ITEMS_AT_ONCE, end - at)
            if len(piece := list(sequence[at : at + count])) != count:
                raise ValueError(
                    f"a slice of {count} from a {type(sequence).__name__} gave {len(piece)} items"
                )
            yield [row.copy() for row in piece] if _gives_views(sequence) else piece


class LoadedFrame:
    """A frame that has been unpickled, and whose items are still to be made."""

    def __init__(self, contents: tuple[Any, ...], with_blocks: bool, classes: Classes) -> None:
        self._entries, pickled, *more = contents
        shape, columns, bulks, keys = more or (ATOM, (), (), ())
        self._keys = dict[int, Any](keys)
        self._columns: Sequence[list[Any]] = columns
        self.size, self._pickled, self._build = len(self._entries), frozenset(pickled), compiled(shape).build
        self.one_by_one = bool(pickled) or with_blocks
        self._bulks = [_Bulk(start, stop, pickled, classes) for start, stop, pickled in bulks]
        if sum([stop - start for start, stop, _ in bulks]) < self.size:
            self._spread_bulks()
        for place in pickled if len(pickled) < self.size else ():  # only the first column has cells for those
            for column in columns:
                column.insert(place, None)

    def items(self, places: Places, source: ValueMaker) -> Iterator[Any]:
        index = places if isinstance(places, range) else places.tolist()
        if (sent := source.sent_keys) is None:
            return self._items(index, source)
        if isinstance(keys := self._keys.get(sent.slot, [NO_KEY] * self.size), bytes):
            keys = self._keys[sent.slot] = source.classes.loads(keys)
        return map(sent.note, self._items(index, source), map(keys.__getitem__, index), strict=False)

    def _items(self, index: Sequence[int], source: ValueMaker) -> Iterator[Any]:
        entries, pickled = self._entries, self._pickled
        if len(pickled) == self.size:
            return (source.unpickle(entries[i]) for i in index)
        if pickled:
            rows = self._rows([i for i in index if i not in pickled], source)
            return (source.unpickle(entries[i]) if i in pickled else next(rows) for i in index)
        return self._rows(index, source)

    def _rows(self, index: Sequence[int], source: ValueMaker) -> Iterator[Any]:
        columns = self._entries, *self._columns
        if not isinstance(index, range):
            self._spread_bulks()
            return self._build(source.array, *[[column[i] for i in index] for column in columns])
        if self._bulks:
            return _from_bulks(self._bulks, index.start, index.stop)
        return self._build(source.array, *[column[index.start : index.stop] for column in columns])

    def _spread_bulks(self) -> None:
        items = _from_bulks(self._bulks, 0, self.size)
        for bulk in self._bulks:
            self._entries[bulk.start : bulk.stop] = itertools.islice(items, bulk.stop - bulk.start)
        self._bulks = []


class DividedFrame:
    """A frame with a part for each replica of a keyed reader. A part is loaded when one of its items is asked for."""

    def __init__(self, contents: Parts, with_blocks: bool, classes: Classes) -> None:
        self._owners, self._parts = np.frombuffer(contents[0], np.uint8), list(contents[1])
        self._with_blocks, self._classes = with_blocks, classes
        self.size, self.one_by_one = len(self._owners), with_blocks

    def items(self, places: Places, source: ValueMaker) -> Iterator[Any]:
        index = np.arange(places.start, places.stop) if isinstance(places, range) else places
        owners, streams = self._owners.take(index), [iter(())] * len(self._parts)
        for owner in np.flatnonzero(np.bincount(owners)).tolist():
            own, wanted = np.flatnonzero(self._owners == owner), index.compress(owners == owner)
            first = int(own.searchsorted(wanted[0]))
            span = range(first, first + len(wanted))
            ranks = span if own[span.stop - 1] == wanted[-1] else own.searchsorted(wanted)
            streams[owner] = self._part(owner).items(ranks, source)
        return in_turn(streams, owners)

    def _part(self, owner: int) -> LoadedFrame:
        if not isinstance(part := self._parts[owner], LoadedFrame):
            contents = self._classes.loads(part) if isinstance(part, bytes) else part
            part = self._parts[owner] = LoadedFrame(contents, self._with_blocks, self._classes)
            self.one_by_one |= part.one_by_one
        return part


def frame_of(contents: Any, with_blocks: bool, classes: Classes) -> LoadedFrame | DividedFrame:
    return (DividedFrame if isinstance(contents[0], bytes) else LoadedFrame)(contents, with_blocks, classes)


def in_turn(streams: Sequence[Iterator[Any]], turns: Indices) -> Iterator[Any]:
    """All items of the streams. `turns` has the number of each item's stream."""
    if (turns[1:] >= turns[:-1]).all():
        return streams[turns[0]] if len(turns) and turns[0] == turns[-1] else itertools.chain(*streams)
    return map(next, map(streams.__getitem__, turns.tolist()))


def _from_bulks(bulks: list[_Bulk], first: int, last: int) -> Iterator[Any]:
    needed = [bulk for bulk in bulks if bulk.start < last and first < bulk.stop]
    return itertools.chain.from_iterable(piece for bulk in needed for piece in bulk.pieces(first, last))


def _gives_views(sequence: object) -> bool:
    """A view that its receiver kept would keep the whole bulk in memory."""
    return isinstance(sequence, np.ndarray) and (sequence.ndim > 1 or sequence.dtype.kind == "V")
