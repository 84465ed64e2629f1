"""Where the wanted features lie in a batch of records, and their values as flat arrays."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from .arrays import RaggedArray, splits_of
from .records import Records
from .wire import ABSENT, FIRST, LIST_TAGS, SECOND, Array

_STORED: dict[str, Any] = {"int64": np.int64, "float32": np.float32, "bytes": np.dtype((np.int64, 2))}


class BadRecord(Exception):
    """Its arguments are a position in the batch, and what is wrong with the record there."""


@functools.cache
def _kernels() -> ModuleType:
    from . import reading

    return reading


class Names:
    """The features to look for, numbered in order, with the hash table that the kernel searches."""

    def __init__(self, names: Iterable[str]) -> None:
        self.listed = list(dict.fromkeys(names))
        self.numbers = {name: number for number, name in enumerate(self.listed)}

    @functools.cached_property
    def table(self) -> tuple[Array, Array, Array]:
        packed = Records.pack([name.encode() for name in self.listed])
        slots = np.full(8 << len(packed).bit_length(), -1)
        for number in range(len(packed)):
            slot = _kernels().name_hash(packed.data, *packed.offsets[number : number + 2])
            while slots[slot % len(slots)] >= 0:
                slot += 1
            slots[slot % len(slots)] = number
        return packed.data, packed.offsets, slots


@dataclass(slots=True)
class Column:
    """One feature of a batch. It has a cell for each record or, in a feature list, for each step."""

    name: str
    values: Array
    splits: Array
    """Where each cell's values start."""
    step_splits: Array | None
    """Where each record's cells start, in a feature list."""

    def cells(self) -> RaggedArray:
        return RaggedArray(self.values, self.splits)

    def by_record(self, cells: Array | RaggedArray) -> RaggedArray:
        """Group what has a row for each cell into what has a row for each record."""
        if self.step_splits is not None:
            return RaggedArray(cells, self.step_splits)
        assert isinstance(cells, RaggedArray)
        return cells

    def refuse(self, faulty: Array, what: Callable[[int], str]) -> None:
        """Raise for the first cell that is `faulty`, if there is one."""
        if faulty.any():
            cell = int(faulty.argmax())
            _fail(self.name, self.step_splits, cell, what(cell))


def _fail(name: str, step_splits: Array | None, cell: int, what: str) -> NoReturn:
    if step_splits is None:
        raise BadRecord(cell, f"feature {name!r} {what}")
    record = int(step_splits.searchsorted(cell, "right")) - 1
    raise BadRecord(record, f"step {cell - step_splits[record]} of feature list {name!r} {what}")


class Cells:
    """The features of each record in a batch or, with `lists`, its feature lists."""

    def __init__(self, data: Array, offsets: Array, names: Names, lists: bool) -> None:
        self.num_records = len(offsets) - 1
        self._data, self._names, self._lists = data, names, lists
        self._cells = np.empty((len(names.listed), 2 * self.num_records), np.int64)
        self._cells.fill(ABSENT)
        bad = _kernels().locate(data, offsets, SECOND if lists else FIRST, *names.table, self._cells)
        if bad >= 0:
            raise BadRecord(bad, "its bytes are not a well-formed Example")

    def absent(self, name: str) -> Array:
        return self._cells[self._names.numbers[name], ::2] < 0

    def block(self, numbers: slice, dtype: str, size: int) -> tuple[Array, Array]:
        """The values of several features, each expected to have `size`, and their counts by feature and record."""

        def fail(cell: int, what: str) -> NoReturn:
            feature, record = divmod(cell, self.num_records)
            _fail(self._names.listed[numbers][feature], None, record, what)

        return self._read(self._cells[numbers].ravel(), dtype, size, fail)

    def column(self, name: str, dtype: str) -> Column:
        cells, step_splits = self._cells[self._names.numbers[name]], None
        if self._lists:
            counts = np.empty(self.num_records, np.int64)
            total, bad = _kernels().split_steps(self._data, cells, counts, counts[:0])
            if bad >= 0:
                raise BadRecord(bad, f"feature list {name!r} is malformed")
            steps = np.empty(2 * total, np.int64)
            _kernels().split_steps(self._data, cells, counts, steps)
            cells, step_splits = steps, splits_of(np.maximum(counts, 0))
        values, counts = self._read(cells, dtype, 0, functools.partial(_fail, name, step_splits))
        return Column(name, values, splits_of(np.maximum(counts, 0)), step_splits)

    def _read(
        self, cells: Array, dtype: str, guess: int, fail: Callable[[int, str], NoReturn]
    ) -> tuple[Array, Array]:
        counts = np.empty(len(cells) // 2, np.int64)
        room, total = -1, min(guess * len(counts), len(self._data))
        while room < total:
            room = total
            values = np.empty(room, _STORED[dtype])
            total, bad = _kernels().read_values(
                self._data,
                cells,
                FIRST if self._lists else SECOND,
                LIST_TAGS[dtype],
                counts,
                values.ravel().view(np.uint8),
                room,
            )
            if bad >= 0:
                held = [name for name, tag in LIST_TAGS.items() if tag == counts[bad]]
                fail(bad, f"holds {held[0]}, not {dtype}" if held else "is malformed")
        if dtype != "bytes":
            return values[:total], counts
        text = self._text
        strings = [text[start:end] for start, end in zip(*values[:total].T.tolist(), strict=True)]
        return np.fromiter(strings, object, total), counts

    @functools.cached_property
    def _text(self) -> bytes:
        return self._data.tobytes()
