"""The next frame of an interceptor, while its outputs gather.

The node's thread appends rows to `columns` without a lock. All else needs the outbox's lock, and `write` only takes
a prefix of them, so a second thread may call it meanwhile.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..graph.node import SIGNALS, SKIP
from ..protocol.messages import DEAD_LETTER
from ..transport.arena import Block
from ..transport.codec import Contents, Encoder, Holding
from ..transport.shapes import ATOM, EXHAUSTED, FIELD_BYTES, Rooms, Shape, compiled
from .grouping import ReaderKeys, groups_of_frame, groups_of_item

_NO_ITEMS = SIGNALS | {object}
"""Signals, such as that of a pause, are plain objects."""


class PickledItem(NamedTuple):
    """An output that was encoded on its own."""

    record: object
    size: int
    port: int
    groups: bytes
    """Its key group for each keyed reader."""
    holdings: list[Holding]
    letter: dict[str, Any] | None = None


class Written(NamedTuple):
    """The fields of `Published` that describe a frame."""

    frame: tuple[int, int, int, int] | None = None
    ports: bytes | None = None
    groups: tuple[bytes, ...] = ()
    letters: dict[int, dict[str, Any]] | None = None


class FrameBuilder:
    """Owns the outputs that are in no frame yet, and writes every frame of a node's outputs."""

    def __init__(self, encoder: Encoder, reader_keys: ReaderKeys) -> None:
        self._encoder = encoder
        self.reader_keys = reader_keys
        self.items: list[Any] = []
        """For each output the first cell of its row, its pickled record, or a stand-in if it is part of a bulk."""
        self.sent = 0
        """How many of `items` are in earlier frames."""
        self._held: list[tuple[int, Holding]] = []
        """What the unsent outputs have beside the frame, each after its place in `items`."""
        self._start_frame()
        self.reshape(ATOM)

    @property
    def has_rows(self) -> bool:
        return len(self.items) - self.sent > len(self._pickled)

    def reshape(self, shape: Shape) -> None:
        """Only while it has no rows."""
        self.shape, self.take_rows = shape, compiled(shape).take
        self.columns = [self.items, *([] for _ in range(compiled(shape).width - 1))]

    def place(self, array: np.ndarray[Any, Any]) -> Block:
        """Copy a large array of the row that is about to be added."""
        with self._encoder.lock:
            self._held.append((len(self.items), holding := self._encoder.place(array)))
        return holding[0]

    def pickle_item(self, item: Any, port: int) -> PickledItem:
        """Encode an item as it is now. The result must be given to `add` or `discard`."""
        groups = groups_of_item(self.reader_keys, item, port) if self.reader_keys else b""
        with self._encoder.lock:
            record, size, holdings = self._encoder.pickle_item(item)
        return tuple.__new__(PickledItem, (record, size, port, groups, holdings, None))

    def take_pickled(self, outputs: Iterable[Any], rooms: Rooms) -> Any:
        """Pickle and add small outputs while they fit the room, with fewer steps than `pickle_item` and `add` take.

        Return `EXHAUSTED`, or the first other output: as it is if it is no item, and otherwise pickled.
        """
        items, pickle_item, lock = self.items, self._encoder.pickle_item, self._encoder.lock
        for item in outputs:
            if item is SKIP:
                continue
            if type(item) in _NO_ITEMS:
                return item
            groups = groups_of_item(self.reader_keys, item, 0) if self.reader_keys else b""
            with lock:
                record, size, holdings = pickle_item(item)
                if holdings or size >= rooms.room:
                    return PickledItem(record, size, 0, groups, holdings)
                rooms.room -= size + FIELD_BYTES
                self._pickled.append(len(items) - self.sent)
                self._pickled_groups += groups
                items.append(record)
        return EXHAUSTED

    def dead_letter(self, letter: dict[str, Any]) -> PickledItem:
        return PickledItem(None, 0, DEAD_LETTER, bytes(len(self.reader_keys)), [], letter)

    def add(self, pickled: PickledItem) -> None:
        record, _, port, groups, holdings, letter = pickled
        self._pickled.append(place := len(self.items) - self.sent)
        if port:
            self._ports[place] = port
        if letter is not None:
            self._letters[place] = letter
        self._pickled_groups += groups
        for holding in holdings:
            self._held.append((len(self.items), holding))
        self.items.append(record)

    def add_bulk(self, items: Sequence[Any], data: bytes) -> None:
        """Take a sequence as its pickle, `data`, for the reader to iterate over. Needs the shape ATOM."""
        start = len(self.items) - self.sent
        self._bulks.append((start, start + len(items), data))
        self.items.extend(items if self.reader_keys else [None] * len(items))

    def discard(self, pickled: PickledItem) -> None:
        self._encoder.release(pickled.holdings)

    def abandon(self) -> list[int]:
        """Drop the unwritten pickled outputs, and return their ports. `clear` must follow."""
        ports = [self._ports.get(place, 0) for place in self._pickled]
        self._start_frame()
        return ports

    def write(self, count: int) -> tuple[Written, Contents]:
        """Make a frame of the unsent ones among the first `count` of `items`."""
        items, pickled = self.items[self.sent : count], self._pickled
        rows = len(items) - len(pickled)
        others = [column[:rows] for column in self.columns[1:]]
        ports = bytes(map(self._ports.get, range(len(items)), itertools.repeat(0))) if self._ports else None
        letters = self._letters or None
        groups: tuple[bytes, ...] = ()
        if self.reader_keys:
            groups = self._groups(items, others)
            for start, stop, _ in self._bulks:
                items[start:stop] = [None] * (stop - start)
        held = [(place - self.sent, holding) for place, holding in self._held if place < count]
        contents = items, pickled, self.shape, others, self._bulks
        frame = *self._encoder.write(contents, held), len(items)
        for column in self.columns[1:]:  # only now, because a write that fails is tried again
            del column[:rows]
        del self._held[: len(held)]
        self.sent = count
        self._start_frame()
        return tuple.__new__(Written, (frame, ports, groups, letters)), contents

    def clear(self) -> None:
        for column in self.columns:
            column.clear()
        if self._held:  # of abandoned outputs, or of a row whose next array could not be placed
            self._encoder.release([holding for _, holding in self._held])
            self._held = []
        self.sent = 0

    def _start_frame(self) -> None:
        self._pickled: list[int] = []
        self._pickled_groups = bytearray()
        self._ports: dict[int, int] = {}
        """By place in the frame, unless it is the first port."""
        self._letters: dict[int, dict[str, Any]] = {}
        self._bulks: list[tuple[int, int, bytes]] = []

    def _groups(self, items: list[Any], others: list[list[Any]]) -> tuple[bytes, ...]:
        firsts, build, peek = items, compiled(self.shape).build, self._encoder.peek
        if pickled := set(self._pickled):
            firsts = [cell for place, cell in enumerate(items) if place not in pickled]
        views = functools.partial(build, peek, firsts, *others)
        copies = functools.partial(build, lambda *cell: peek(*cell).copy(), firsts, *others)
        return groups_of_frame(
            self.reader_keys, len(items), self._pickled, self._pickled_groups, views, copies
        )
