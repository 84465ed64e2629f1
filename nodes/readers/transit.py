"""Batches in the form in which they cross an edge. Each unpickles as the plain value that it stands for.

Making and pickling a Python string costs more than parsing it, so strings are made once, by the receiver. Only
a receiver's `key` function meets these classes, and to it they behave like the plain values.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from ..columns import Columns


class Unsplit(Sequence[str]):
    """Arrives as a list of lines."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __reduce__(self) -> tuple[Any, ...]:
        return str.split, (self._text, "\n")

    @functools.cached_property
    def _lines(self) -> list[str]:
        return self._text.split("\n")

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: Any) -> Any:
        return self._lines[index]


@dataclass
class Coded:
    """Arrives as `values[codes]`, an array of objects."""

    values: list[str | None]
    codes: npt.NDArray[np.int32]

    def __reduce__(self) -> tuple[Any, ...]:
        return decoded, (self.values, self.codes)

    def __getitem__(self, rows: slice) -> "Coded":
        return Coded(self.values, self.codes[rows])

    def __len__(self) -> int:
        return len(self.codes)


Column = npt.NDArray[Any] | Coded


def decoded(values: list[str | None], codes: npt.NDArray[np.int32]) -> npt.NDArray[Any]:
    return np.fromiter(values, object, len(values)).take(codes)


def plain(column: Column) -> npt.NDArray[Any]:
    return decoded(column.values, column.codes) if isinstance(column, Coded) else column


class _Batch(Mapping[str, npt.NDArray[Any]]):
    """Arrives as `Columns`."""

    def __init__(self, columns: dict[str, Column]) -> None:
        self._columns = columns

    def __reduce__(self) -> tuple[Any, ...]:
        return Columns, (self._columns,)

    def __getitem__(self, name: str) -> npt.NDArray[Any]:
        return plain(self._columns[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def in_batches(columns: Mapping[str, Column], size: int) -> Iterator[Mapping[str, npt.NDArray[Any]]]:
    """Equally long columns, as `Columns` of `size` rows."""
    # Each batch carries all the values of a coded column, which pays only if they are few.
    sent = {
        name: plain(column) if isinstance(column, Coded) and len(column.values) > size // 4 else column
        for name, column in columns.items()
    }
    for start in range(0, max(map(len, sent.values()), default=0), size):
        yield _Batch({name: column[start : start + size] for name, column in sent.items()})
