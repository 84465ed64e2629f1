"""The forms that a specification gives its features.

A `FixedLen` is read together with others of its shape, in `fixed.py`. Every other form reads its features as a
`RaggedArray` with a row for each record, and then says how that looks as a batch and as single records.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from .arrays import RaggedArray, SparseArray
from .cells import BadRecord, Cells
from .partitions import KeyedPartition, Partition
from .wire import Array, as_values, dtype_name


def _shape(given: int | Sequence[int]) -> tuple[int, ...]:
    shape = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    if any(size < 0 for size in shape):
        raise ValueError(
            f"a feature's shape has no unknown sizes, unlike {given}; use Ragged or FixedLenSequence"
        )
    return shape


@dataclass
class FixedLen:
    """Exactly the values that fill `shape`. A record without the feature gets `default`, or is an error."""

    shape: int | Sequence[int]
    dtype: str
    default: Any = None

    def __post_init__(self) -> None:
        self.shape, self.dtype = _shape(self.shape), dtype_name(self.dtype)
        if self.default is not None:
            values = as_values(self.default, self.dtype)[0]
            if values.ndim and values.size != math.prod(self.shape):
                raise ValueError(f"a default of {values.size} values does not fill the shape {self.shape}")
            filled = values.reshape(self.shape) if values.ndim else np.broadcast_to(values, self.shape)
            self.default = filled.tolist()


class Varying:
    """A form whose size differs from record to record."""

    def keys(self, name: str) -> list[str]:
        """The features to read, for the form that a specification has under `name`."""
        return [name]

    def read(self, name: str, cells: Cells) -> Any:
        raise NotImplementedError

    def as_batch(self, read: Any) -> Any:
        return read

    def as_rows(self, read: Any) -> Iterable[Any]:
        return read  # type: ignore[no-any-return]


@dataclass
class FixedLenSequence(Varying):
    """Any number of rows of `shape`. A batch is padded to its longest record with `pad`, or 0 or empty bytes."""

    shape: int | Sequence[int]
    dtype: str
    allow_missing: bool = False
    pad: Any = None

    def __post_init__(self) -> None:
        self.shape, self.dtype = _shape(self.shape), dtype_name(self.dtype)
        if 0 in self.shape:
            raise ValueError(f"FixedLenSequence cannot count rows of the empty shape {self.shape}")
        if self.pad is not None:
            self.pad = as_values(self.pad, self.dtype)[0].item()

    def read(self, name: str, cells: Cells) -> RaggedArray:
        column, shape = cells.column(name, self.dtype), _shape(self.shape)
        size, counts = math.prod(shape), column.cells().row_lengths()
        if column.step_splits is None:
            column.refuse(counts % size != 0, lambda i: f"has {counts[i]} values, not a multiple of {size}")
            return RaggedArray(column.values.reshape(-1, *shape), column.splits // size)
        if not self.allow_missing and (absent := cells.absent(name)).any():
            raise BadRecord(
                int(absent.argmax()), f"feature list {name!r} is missing, and allow_missing is not set"
            )
        column.refuse(counts != size, lambda i: f"has {counts[i]} values, but the shape {shape} takes {size}")
        return column.by_record(column.values.reshape(-1, *shape))

    def as_batch(self, read: RaggedArray) -> Array:
        return read.to_dense(self.pad)


@dataclass
class VarLen(Varying):
    """Any number of values, as a `SparseArray` indexed by record, (step,) and position."""

    dtype: str

    def __post_init__(self) -> None:
        self.dtype = dtype_name(self.dtype)

    def read(self, name: str, cells: Cells) -> RaggedArray:
        column = cells.column(name, self.dtype)
        return column.by_record(column.cells())

    def as_batch(self, read: RaggedArray) -> SparseArray:
        return SparseArray.of(read)

    def as_rows(self, read: RaggedArray) -> Iterable[SparseArray]:
        return map(SparseArray.of, read)


@dataclass
class Ragged(Varying):
    """Any number of values, as a `RaggedArray`. Each of `partitions`, outermost first, adds a dimension."""

    dtype: str
    _: KW_ONLY
    value_key: str | None = None
    partitions: Sequence[Partition] = ()
    row_splits_dtype: str = "int32"

    def __post_init__(self) -> None:
        self.dtype, self.partitions = dtype_name(self.dtype), tuple(self.partitions)
        self.row_splits_dtype = np.dtype(self.row_splits_dtype).name
        if self.row_splits_dtype not in ("int32", "int64"):
            raise ValueError(f'row_splits_dtype is "int32" or "int64", not {self.row_splits_dtype!r}')
        if not all(isinstance(partition, Partition) for partition in self.partitions):
            raise TypeError(
                f"partitions are such as RowLengths(key) and UniformRowLength(n), not {self.partitions}"
            )

    def keys(self, name: str) -> list[str]:
        marks = [partition.key for partition in self.partitions if isinstance(partition, KeyedPartition)]
        return [name if self.value_key is None else self.value_key, *marks]

    def read(self, name: str, cells: Cells) -> RaggedArray:
        column = cells.column(self.keys(name)[0], self.dtype)
        rows = column.cells()
        for partition in reversed(self.partitions):
            rows = partition.cut(rows, column, cells)
        rows = column.by_record(rows)
        level: Array | RaggedArray = rows
        while isinstance(level, RaggedArray) and self.row_splits_dtype == "int32":
            if len(level.values) >= 1 << 31:
                raise OverflowError(
                    f'feature {name!r} has so many values that it needs row_splits_dtype="int64"'
                )
            level.row_splits, level = level.row_splits.astype(np.int32), level.values
        return rows


@dataclass
class Sparse(Varying):
    """A `SparseArray` of `size`, from a feature of values and an int64 feature of indices for each dimension."""

    index_key: str | Sequence[str]
    value_key: str
    dtype: str
    size: int | Sequence[int]
    already_sorted: bool = False

    def __post_init__(self) -> None:
        self.index_key = (self.index_key,) if isinstance(self.index_key, str) else tuple(self.index_key)
        self.size, self.dtype = _shape(self.size), dtype_name(self.dtype)
        if not self.size or len(self.size) != len(self.index_key):
            raise ValueError(
                f"Sparse takes one size for each index key, not {self.size} for {self.index_key}"
            )

    def keys(self, name: str) -> list[str]:
        return [self.value_key, *self.index_key]

    def read(self, name: str, cells: Cells) -> SparseArray:
        column, shape = cells.column(self.value_key, self.dtype), _shape(self.size)
        owners = column.cells().row_ids()
        axes = [owners]
        for key, size in zip(self.index_key, shape, strict=True):
            index = cells.column(key, "int64")
            index.refuse(
                (index.splits != column.splits)[1:], lambda _: f"is not as long as {self.value_key!r}"
            )
            outside = (index.values < 0) | (index.values >= size)
            if outside.any():
                at = outside.argmax()
                raise BadRecord(
                    int(owners[at]),
                    f"feature {key!r} has the index {index.values[at]}, but the size is {size}",
                )
            axes.append(index.values)
        order = slice(None) if self.already_sorted else np.lexsort(axes[::-1])
        return SparseArray(
            np.column_stack(axes)[order], column.values[order], np.array([cells.num_records, *shape])
        )


Form = FixedLen | Varying
