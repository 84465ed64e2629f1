"""The next frame of an interceptor, while its outputs gather.

The node's thread appends rows to `columns` without a lock. All else needs the outbox's lock, and `write` only takes
a prefix of them, so a second thread may call it meanwhile.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..graph.node import SIGNALS, SKIP, divide
from ..pickling.encoded import EncodedRow
from ..planning.plan import Step
from ..protocol.messages import DEAD_LETTER
from ..transport.arena import Block
from ..transport.codec import Contents, Encoder, Holding, Parts
from ..transport.privacy import FIELD_BYTES
from ..transport.shapes import ATOM, BYTES, EXHAUSTED, Rooms, Shape, compiled
from .grouping import Keys, keys_of_item, keys_of_items, owners_of, part_of

NOT_ITEMS = SIGNALS | {object}
"""Signals, such as that of a pause, are plain objects."""


class PickledItem(NamedTuple):
    """An output that was encoded on its own."""

    record: object
    size: int
    port: int
    keys: Sequence[Any]
    """Its key for each keyed reader."""
    holdings: list[Holding]
    letter: dict[str, Any] | None = None


class Bulk(NamedTuple):
    """Part of a `Many`, which was pickled as a sequence."""

    size: int
    pickles: list[bytes]
    """One for each part of the frame."""
    keys: Keys | None


class Written(NamedTuple):
    """The fields of `Published` that describe a frame."""

    frame: tuple[int, int, int, int] | None = None
    ports: bytes | None = None
    groups: tuple[bytes, ...] = ()
    letters: dict[int, dict[str, Any]] | None = None


class FrameBuilder:
    """Owns the outputs that are in no frame yet, and writes every frame of a node's outputs."""

    def __init__(self, encoder: Encoder, step: Step) -> None:
        self._encoder = encoder
        self.items: list[Any] = []
        """For each output the first cell of its row, its pickled record, or a stand-in if it is part of a bulk."""
        self.sent = 0
        """How many of `items` are in earlier frames."""
        self._held: list[tuple[int, Holding]] = []
        """What the unsent outputs have beside the frame, each after its place in `items`."""
        self._start_frame()
        self.reshape(ATOM)
        self.write_for(step)

    @property
    def has_rows(self) -> bool:
        return len(self.items) - self.sent > len(self._pickled)

    def write_for(self, step: Step) -> None:
        """The outputs are this step's from now on. Only while it is empty."""
        self.reader_keys, self.encodes = step.reader_keys, step.encoder is not None
        self._divides = any(key.workers > 1 for key in step.reader_keys)
        if self.encodes and self.shape == ATOM:
            self.reshape(BYTES)

    def as_sent(self, item: Any) -> Any:
        return EncodedRow(item) if self.encodes and type(item) is bytes else item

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
        keys = keys_of_item(self.reader_keys, item, port) if self.reader_keys else ()
        with self._encoder.lock:
            record, size, holdings = self._encoder.pickle_item(self.as_sent(item))
        return tuple.__new__(PickledItem, (record, size, port, keys, holdings, None))

    def take_pickled(self, outputs: Iterable[Any], rooms: Rooms) -> Any:
        """Pickle and add small outputs while they fit the room, with fewer steps than `pickle_item` and `add` take.

        Return `EXHAUSTED`, or the first other output: as it is if it is no item, and otherwise pickled.
        """
        items, pickle_item, lock = self.items, self._encoder.pickle_item, self._encoder.lock
        for item in outputs:
            if item is SKIP:
                continue
            if type(item) in NOT_ITEMS:
                return item
            keys = keys_of_item(self.reader_keys, item, 0) if self.reader_keys else ()
            with lock:
                record, size, holdings = pickle_item(self.as_sent(item))
                if holdings or size >= rooms.room:
                    return PickledItem(record, size, 0, keys, holdings)
                rooms.room -= size + FIELD_BYTES
                self._pickled.append(len(items) - self.sent)
                self._pickled_keys += keys
                items.append(record)
        return EXHAUSTED

    def dead_letter(self, letter: dict[str, Any]) -> PickledItem:
        return PickledItem(None, 0, DEAD_LETTER, [None] * len(self.reader_keys), [], letter)

    def add(self, pickled: PickledItem) -> None:
        record, _, port, keys, holdings, letter = pickled
        self._pickled.append(place := len(self.items) - self.sent)
        if port:
            self._ports[place] = port
        if letter is not None:
            self._letters[place] = letter
        self._pickled_keys += keys
        for holding in holdings:
            self._held.append((len(self.items), holding))
        self.items.append(record)

    def pickle_bulk(self, items: Sequence[Any]) -> Bulk:
        keys = keys_of_items(self.reader_keys, len(items), lambda: items) if self.reader_keys else None
        parts = (
            divide(items, owners_of(self.reader_keys, keys.groups)[1]) if keys and self._divides else [items]
        )
        with self._encoder.lock:
            return Bulk(len(items), list(map(self._encoder.classes.dumps, parts)), keys)

    def add_bulk(self, bulk: Bulk) -> None:
        """Needs the shape ATOM."""
        self._bulks.append((len(self.items) - self.sent, bulk))
        self.items.extend([None] * bulk.size)

    def discard(self, pickled: PickledItem) -> None:
        self._encoder.release(pickled.holdings)

    def abandon(self) -> list[int]:
        """Drop the unwritten pickled outputs, and return their ports. `clear` must follow."""
        ports = [self._ports.get(place, 0) for place in self._pickled]
        self._start_frame()
        return ports

    def write(self, count: int) -> tuple[Written, Contents | Parts | list[bytes]]:
        """Make a frame of the unsent ones among the first `count` of `items`. A list holds its encoded rows."""
        items = self.items[self.sent : count]
        rows = len(items) - len(self._pickled)
        others = [column[:rows] for column in self.columns[1:]]
        ports = bytes(map(self._ports.get, range(len(items)), itertools.repeat(0))) if self._ports else None
        letters = self._letters or None
        keys = self._keys(items, others) if self.reader_keys else None
        held = [(place - self.sent, holding) for place, holding in self._held if place < count]
        contents = self._contents(items, others, keys)
        if isinstance(contents, list):
            frame = *self._encoder.write_rows(contents), len(items)
        else:
            frame = *self._encoder.write(contents, held), len(items)
        for column in self.columns[1:]:  # only now, because a write that fails is tried again
            del column[:rows]
        del self._held[: len(held)]
        self.sent = count
        self._start_frame()
        by_reader = () if keys is None else tuple(map(bytes, keys.groups))
        return tuple.__new__(Written, (frame, ports, by_reader, letters)), contents

    def clear(self) -> None:
        for column in self.columns:
            column.clear()
        if self._held:  # of abandoned outputs, or of a row whose next array could not be placed
            self._encoder.release([holding for _, holding in self._held])
            self._held = []
        self.sent = 0

    def _start_frame(self) -> None:
        self._pickled: list[int] = []
        self._pickled_keys: list[Any] = []
        """For one item after another, its key for each reader."""
        self._ports: dict[int, int] = {}
        """By place in the frame, unless it is the first port."""
        self._letters: dict[int, dict[str, Any]] = {}
        self._bulks: list[tuple[int, Bulk]] = []
        """Each after its place in the frame."""

    def _contents(
        self, items: list[Any], others: list[list[Any]], keys: Keys | None
    ) -> Contents | Parts | list[bytes]:
        def bulks(part: int) -> list[tuple[int, int, bytes]]:
            return [(start, start + bulk.size, bulk.pickles[part]) for start, bulk in self._bulks]

        if self.encodes and self.shape[0] in ("atom", "private"):
            if not self._pickled and set(map(type, items)) == {bytes}:
                return items
            pickled = set(self._pickled)
            items = [cell if place in pickled else self.as_sent(cell) for place, cell in enumerate(items)]
        classes = self._encoder.classes
        if keys is None or not self._divides:
            sent = {} if keys is None else keys.to_send(slice(None), classes)
            return items, self._pickled, self.shape, others, bulks(0), sent
        owners, shares = owners_of(self.reader_keys, keys.groups)
        is_pickled = np.zeros(len(items), bool)
        is_pickled[self._pickled] = True
        return owners.tobytes(), [
            part_of(places, items, is_pickled, self.shape, others, bulks(part), keys.to_send(places, classes))
            for part, places in enumerate(shares)
        ]

    def _keys(self, items: list[Any], others: list[list[Any]]) -> Keys:
        """Those of pickled items and of bulks are known. The rows are made again, to find theirs."""
        readers, is_row = self.reader_keys, np.ones(len(items), bool)
        pieces: list[tuple[Any, Keys]] = [
            (slice(start, start + bulk.size), bulk.keys) for start, bulk in self._bulks if bulk.keys
        ]
        if self._pickled:
            values = [self._pickled_keys[slot :: len(readers)] for slot in range(len(readers))]
            pieces.append((self._pickled, Keys.of(values)))
        for places, _ in pieces:
            is_row[places] = False
        if is_row.any():
            firsts = list(itertools.compress(items, is_row.tolist())) if pieces else items
            build, peek = compiled(self.shape).build, self._encoder.peek
            views = functools.partial(build, peek, firsts, *others)
            # The key function may refuse read-only arrays.
            copies = functools.partial(build, lambda *cell: peek(*cell).copy(), firsts, *others)
            pieces.append((is_row, keys_of_items(readers, len(firsts), views, copies)))
        return Keys.merge(readers, len(items), pieces)
