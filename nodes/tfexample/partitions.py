"""The ways to cut a ragged feature's values into rows.

Each is checked, always: in a batch, a partition that does not fit would move values from one record to another.
"""

from dataclasses import dataclass

import numpy as np

from headrace.engine import check_count

from .arrays import RaggedArray, splits_of
from .cells import Cells, Column
from .wire import Array

MAX_EMPTY_ROWS = 1 << 16
"""How far a row id may pass the number of values, since a few bytes could otherwise ask for any number of rows."""

_Rows = tuple[Array, Array, Array | bool]
"""The length of each new row, where each cell's rows start, and cells with faults that lengths do not show."""


@dataclass(frozen=True)
class UniformRowLength:
    """Rows of `length` values each."""

    length: int

    def __post_init__(self) -> None:
        check_count("UniformRowLength", "length", self.length)

    def cut(self, rows: RaggedArray, column: Column, cells: Cells) -> RaggedArray:
        """Cut each of `rows`, which are the cells of `column`, into rows of its own."""
        sizes, values = rows.row_lengths(), rows.values
        column.refuse(
            sizes % self.length != 0,
            lambda i: f"has {sizes[i]} values, which do not make rows of {self.length}",
        )
        if isinstance(values, RaggedArray):
            values = RaggedArray(values, np.arange(0, len(values) + 1, self.length))
        else:
            values = values.reshape(-1, self.length, *values.shape[1:])
        return RaggedArray(values, rows.row_splits // self.length)


@dataclass(frozen=True)
class KeyedPartition:
    """A partition that is read from the int64 feature `key`."""

    key: str

    def cut(self, rows: RaggedArray, column: Column, cells: Cells) -> RaggedArray:
        marks = cells.column(self.key, "int64")
        if column.step_splits is not None and marks.step_splits is not None:
            by_record = Column(column.name, column.values, column.step_splits, None)
            unequal = np.diff(column.step_splits) != np.diff(marks.step_splits)
            by_record.refuse(unequal, lambda _: f"and its partition {self.key!r} differ in their steps")
        sizes, owners = rows.row_lengths(), marks.cells().row_ids()

        def refuse(faulty_cells: Array) -> None:
            column.refuse(faulty_cells, lambda i: f"has {sizes[i]} values, which {self} does not fit")

        refuse(_in_cells((marks.values < 0) | (marks.values > self.highest(sizes)[owners]), owners, sizes))
        lengths, splits, faulty_cells = self.lengths(marks.values, marks.splits, owners, sizes)
        bounds = splits_of(lengths)
        cut = RaggedArray(RaggedArray(rows.values, bounds), splits)
        refuse(
            faulty_cells | (np.diff(bounds[splits]) != sizes) | _in_cells(lengths < 0, cut.row_ids(), sizes)
        )
        return cut

    def highest(self, sizes: Array) -> Array:
        return sizes

    def lengths(self, marks: Array, splits: Array, owners: Array, sizes: Array) -> _Rows:
        """`marks` are the feature's values, `splits` divides them into cells, and `owners` gives the cell of each."""
        raise NotImplementedError


def _in_cells(faulty: Array, owners: Array, sizes: Array) -> Array:
    """Which cells own something that is `faulty`."""
    return np.bincount(owners[faulty], minlength=len(sizes)) > 0


def _rises(marks: Array, owners: Array) -> tuple[Array, Array]:
    """Each mark less the one before it in its cell, or less 0; and which marks are the first of their cells."""
    first = np.diff(owners, prepend=-1) != 0
    return np.where(first, marks, np.diff(marks, prepend=0)), first


class RowLengths(KeyedPartition):
    """`key` holds the length of each row."""

    def lengths(self, marks: Array, splits: Array, owners: Array, sizes: Array) -> _Rows:
        return marks, splits, False


class RowLimits(KeyedPartition):
    """`key` holds where each row ends."""

    def lengths(self, marks: Array, splits: Array, owners: Array, sizes: Array) -> _Rows:
        return _rises(marks, owners)[0], splits, False


class RowSplits(KeyedPartition):
    """`key` holds 0, and then where each row ends."""

    def lengths(self, marks: Array, splits: Array, owners: Array, sizes: Array) -> _Rows:
        rises, first = _rises(marks, owners)
        late = _in_cells(first & (marks > 0), owners, sizes)
        return rises[~first], splits_of(np.maximum(np.diff(splits) - 1, 0)), late


class RowStarts(KeyedPartition):
    """`key` holds where each row starts."""

    def lengths(self, marks: Array, splits: Array, owners: Array, sizes: Array) -> _Rows:
        last = np.diff(owners, append=-1) != 0
        return np.where(last, sizes[owners], np.roll(marks, -1)) - marks, splits, False


class ValueRowIds(KeyedPartition):
    """`key` holds the row of each value, in rising order."""

    def highest(self, sizes: Array) -> Array:
        return sizes + MAX_EMPTY_ROWS

    def lengths(self, marks: Array, splits: Array, owners: Array, sizes: Array) -> _Rows:
        row_counts = np.zeros(len(sizes), np.int64)
        np.maximum.at(row_counts, owners, marks + 1)
        starts = splits_of(row_counts)
        falling = _in_cells(_rises(marks, owners)[0] < 0, owners, sizes)
        return np.bincount(starts[owners] + marks, minlength=starts[-1]), starts, falling


Partition = UniformRowLength | KeyedPartition
