"""From frames in shared memory to items. `codec` describes the format."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from ..pickling import Classes
from ..pickling.encoded import EncodedRows
from ..protocol.selections import FrameRef, Indices, Selection
from .arena import Arena, Block
from .atoms import LARGE_BYTES
from .codec import (
    ARRAY,
    BYTES,
    ITEMS_AT_ONCE,
    Contents,
    Parts,
    Record,
    encoded_rows,
    has_blocks,
    may_be_owned,
)
from .keys import NO_KEY, SentKeys
from .loans import LEAST_BYTES, Loans
from .shapes import ATOM, compiled

_OLD_FRAMES = 4
"""Partly read frames that are kept from earlier tasks, for inputs that take turns. Most are never needed again."""

Places = Indices | range
"""Rising places in a frame."""
Items = tuple[Iterator[Any], bool]
"""The items, and whether to take them one by one: any may be large, or may fail or crash when its turn comes."""


@dataclass(slots=True)
class _Source:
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


class _Frame:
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

    def items(self, places: Places, source: _Source) -> Iterator[Any]:
        index = places if isinstance(places, range) else places.tolist()
        if (sent := source.sent_keys) is None:
            return self._items(index, source)
        if isinstance(keys := self._keys.get(sent.slot, [NO_KEY] * self.size), bytes):
            keys = self._keys[sent.slot] = source.classes.loads(keys)
        return map(sent.note, self._items(index, source), map(keys.__getitem__, index), strict=False)

    def _items(self, index: Sequence[int], source: _Source) -> Iterator[Any]:
        entries, pickled = self._entries, self._pickled
        if len(pickled) == self.size:
            return (source.unpickle(entries[i]) for i in index)
        if pickled:
            rows = self._rows([i for i in index if i not in pickled], source)
            return (source.unpickle(entries[i]) if i in pickled else next(rows) for i in index)
        return self._rows(index, source)

    def _rows(self, index: Sequence[int], source: _Source) -> Iterator[Any]:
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


class _DividedFrame:
    """A frame with a part for each replica of a keyed reader. A part is loaded when one of its items is asked for."""

    def __init__(self, contents: Parts, with_blocks: bool, classes: Classes) -> None:
        self._owners, self._parts = np.frombuffer(contents[0], np.uint8), list(contents[1])
        self._with_blocks, self._classes = with_blocks, classes
        self.size, self.one_by_one = len(self._owners), with_blocks

    def items(self, places: Places, source: _Source) -> Iterator[Any]:
        index = np.arange(places.start, places.stop) if isinstance(places, range) else places
        owners, streams = self._owners.take(index), [iter(())] * len(self._parts)
        for owner in np.flatnonzero(np.bincount(owners)).tolist():
            own, wanted = np.flatnonzero(self._owners == owner), index.compress(owners == owner)
            first = int(own.searchsorted(wanted[0]))
            span = range(first, first + len(wanted))
            ranks = span if own[span.stop - 1] == wanted[-1] else own.searchsorted(wanted)
            streams[owner] = self._part(owner).items(ranks, source)
        return _in_turn(streams, owners)

    def _part(self, owner: int) -> _Frame:
        if not isinstance(part := self._parts[owner], _Frame):
            contents = self._classes.loads(part) if isinstance(part, bytes) else part
            part = self._parts[owner] = _Frame(contents, self._with_blocks, self._classes)
            self.one_by_one |= part.one_by_one
        return part


def _frame_of(contents: Any, with_blocks: bool, classes: Classes) -> _Frame | _DividedFrame:
    return (_DividedFrame if isinstance(contents[0], bytes) else _Frame)(contents, with_blocks, classes)


def _in_turn(streams: Sequence[Iterator[Any]], turns: Indices) -> Iterator[Any]:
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


class Decoder:
    """Reads the items of a task. They are made one at a time, so that each is used while it is in the CPU's cache."""

    def __init__(
        self, arena: Arena, classes: Classes, loans: Loans | None = None, sent_keys: SentKeys | None = None
    ) -> None:
        """With `loans`, the items own their large blocks, so no other reader may need those."""
        self._arena = arena
        self._classes = classes
        self._loans, self._sent_keys = loans, sent_keys
        self._partly_read: dict[int, tuple[_Frame | _DividedFrame, int]] = {}

    def read(self, columns: Sequence[Selection], borrow: bool = False, first: int = 0) -> Iterator[Any]:
        return self.open(columns, borrow, first)[0]

    def open(self, columns: Sequence[Selection], borrow: bool = False, first: int = 0) -> Items:
        needed = {frame[0] for frames, _, _ in columns for frame in frames}
        for serial in [serial for serial in self._partly_read if serial not in needed][:-_OLD_FRAMES]:
            del self._partly_read[serial]
        if len(columns) == 1:
            return self._read(columns[0], borrow, first)
        streams, one_by_one = zip(*[self._read(column, borrow, first) for column in columns], strict=True)
        return zip(*streams, strict=True), any(one_by_one)

    def read_all(self, columns: Sequence[Selection], borrow: bool) -> Sequence[Any]:
        """The items at once. Encoded rows stay in one buffer, if there are no others."""
        (frames, which, index), *others = columns
        found = [encoded_rows(self._arena.view(*frame[1:])) for frame in frames]
        if others or len(parts := [rows for rows in found if rows is not None]) < len(frames):
            return list(self.read(columns, borrow))
        if isinstance(index, tuple):
            return parts[0][slice(*index)]  # type: ignore[no-any-return]
        starts = np.cumsum([0, *map(len, parts)])
        return EncodedRows.join(parts).pick(index if which is None else starts[which] + index)

    def peek(self, contents: Contents | Parts, region: int) -> Callable[[range], Iterator[Any]]:
        """For the writer of a frame: a function that makes some of its items, with views for large arrays."""
        frame, source = (
            _frame_of(contents, True, self._classes),
            _Source(self._arena, region, self._classes, None, True),
        )
        return lambda index: frame.items(index, source)

    def _read(self, selection: Selection, borrow: bool, first: int) -> Items:
        frames, which, index = selection
        if isinstance(index, tuple):
            return self._pick(frames[0], range(index[0] + first, index[1]), borrow)
        if which is None:
            return self._pick(frames[0], index[first:], borrow)
        which, index = which[first:], index[first:]
        parts = [self._pick(frame, index.compress(which == n), borrow) for n, frame in enumerate(frames)]
        streams, one_by_one = zip(*parts, strict=True)
        return _in_turn(streams, which), any(one_by_one)

    def _pick(self, frame: FrameRef, index: Places, borrow: bool) -> Items:
        if not len(index):
            return iter(()), False
        serial, region, offset, length = frame
        # One loading serves several tasks, but gives out each item only once: its receiver may change it.
        loaded, unread_from = self._partly_read.pop(serial, (None, 0))
        data = self._arena.view(region, offset, length)
        if loaded is None or index[0] < unread_from:
            rows = encoded_rows(data)
            contents = self._classes.loads(data) if rows is None else (list(rows), ())
            loaded = _frame_of(contents, has_blocks(data), self._classes)
        if index[-1] + 1 < loaded.size:
            self._partly_read[serial] = loaded, index[-1] + 1
        loans = self._loans if may_be_owned(data) else None
        source = _Source(self._arena, region, self._classes, loans, borrow, self._sent_keys)
        return loaded.items(index, source), loaded.one_by_one
