"""From the selections in a command to items, with each frame loaded as seldom as may be."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..pickling import Classes
from ..pickling.encoded import EncodedRows
from ..protocol.selections import FrameRef, Selection
from .arena import Arena
from .codec import (
    Contents,
    Parts,
    encoded_rows,
    has_blocks,
    may_be_owned,
)
from .keys import SentKeys
from .loaded import DividedFrame, LoadedFrame, Places, ValueMaker, frame_of, in_turn
from .loans import Loans

_OLD_FRAMES = 4
"""Partly read frames that are kept from earlier tasks, for inputs that take turns. Most are never needed again."""

Items = tuple[Iterator[Any], bool]
"""The items, and whether to take them one by one: any may be large, or may fail or crash when its turn comes."""


class Decoder:
    """Reads the items of a task. They are made one at a time, so that each is used while it is in the CPU's cache."""

    def __init__(
        self, arena: Arena, classes: Classes, loans: Loans | None = None, sent_keys: SentKeys | None = None
    ) -> None:
        """With `loans`, the items own their large blocks, so no other reader may need those."""
        self._arena = arena
        self._classes = classes
        self._loans, self._sent_keys = loans, sent_keys
        self._partly_read: dict[int, tuple[LoadedFrame | DividedFrame, int]] = {}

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
            frame_of(contents, True, self._classes),
            ValueMaker(self._arena, region, self._classes, None, True),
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
        return in_turn(streams, which), any(one_by_one)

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
            loaded = frame_of(contents, has_blocks(data), self._classes)
        if index[-1] + 1 < loaded.size:
            self._partly_read[serial] = loaded, index[-1] + 1
        loans = self._loans if may_be_owned(data) else None
        source = ValueMaker(self._arena, region, self._classes, loans, borrow, self._sent_keys)
        return loaded.items(index, source), loaded.one_by_one
