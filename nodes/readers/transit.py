"""Rows and batches in the form in which they cross an edge. Each unpickles as the plain value that it stands for.

Making and pickling a Python string or dict costs more than parsing it, so the receiver makes them. Only a
receiver's `key` function meets these classes, and to it they behave like the plain values.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import orjson

from headrace.engine import Many, divide

from ..columns import Columns, Rows


class _Standing(Sequence[Any]):
    """Stands for the sequence that its `__reduce__` makes."""

    def __iter__(self) -> Iterator[Any]:
        values: Iterable[Any] = plain(self)
        return iter(values)

    def __getitem__(self, index: Any) -> Any:
        picked = range(len(self))[index]
        if isinstance(picked, int):
            return plain(self._part(picked, picked + 1))[0]
        return self._part(picked.start, picked.stop) if picked and picked.step == 1 else plain(self)[index]

    def _part(self, start: int, stop: int) -> Any:
        raise NotImplementedError


Column = npt.NDArray[Any] | _Standing


def plain(column: Column) -> Any:
    if not isinstance(column, _Standing):
        return column
    reduction: Any = column.__reduce__()
    return reduction[0](*reduction[1])


@dataclass(eq=False)
class Lines(_Standing):
    """Arrives as a list. Line `i` is the UTF-8 from `bounds[i]` to the `end` just before `bounds[i + 1]`."""

    data: bytes
    bounds: npt.NDArray[np.int64]
    end: str = "\n"

    def __reduce__(self) -> tuple[Any, ...]:
        return str.split, (
            str(memoryview(self.data)[self.bounds[0] : self.bounds[-1] - 1], "utf-8"),
            self.end,
        )

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def checked(self) -> Lines:
        """Bytes that are not UTF-8 must be an error here, and not at the receiver."""
        if not self.data.isascii():
            self.data.decode()
        return self

    def joined(self, between: bytes) -> bytes:
        return self.data[self.bounds[0] : self.bounds[-1] - 1].replace(self.end.encode(), between)

    def _part(self, start: int, stop: int) -> Lines:
        return replace(self, bounds=self.bounds[start : stop + 1])


class TextColumn(Lines):
    """Arrives as an array of objects."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _objects, (Lines(self.data, self.bounds, self.end),)


def _objects(texts: Sequence[str]) -> npt.NDArray[Any]:
    return np.fromiter(texts, object, len(texts))


class JsonValues(Lines):
    """Arrives as the values of lines that are known to be JSON. To parse them again is faster than to pickle them."""

    parsed: list[Any] | None = None
    """The values that were made to check the lines. A step in the same process takes these, once."""

    def __iter__(self) -> Iterator[Any]:
        if (values := self.parsed) is None:
            return super().__iter__()
        self.parsed = None
        values.reverse()
        return map(values.pop, itertools.repeat(-1, len(values)))  # so that nothing else refers to a row

    def __reduce__(self) -> tuple[Any, ...]:
        return orjson.loads, (b"[%b]" % self.joined(b","),)

    def divided(self, shares: Sequence[npt.NDArray[Any]]) -> list[_JsonArray]:
        lines = self.data[self.bounds[0] : self.bounds[-1] - 1].split(b"\n")
        return [_JsonArray(b"[%b]" % b",".join(part)) for part in divide(lines, shares)]

    def _part(self, start: int, stop: int) -> JsonValues:
        part = JsonValues(self.data, self.bounds[start : stop + 1])
        part.parsed = self.parsed and self.parsed[start:stop]
        return part


@dataclass
class _JsonArray:
    """Arrives as a list."""

    text: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return orjson.loads, (self.text,)


@dataclass(eq=False)
class Coded(_Standing):
    """Arrives as `values[codes]`, an array of objects."""

    values: npt.NDArray[Any]
    codes: npt.NDArray[np.int32]

    def __reduce__(self) -> tuple[Any, ...]:
        return np.take, (self.values, self.codes)

    def __len__(self) -> int:
        return len(self.codes)

    def _part(self, start: int, stop: int) -> Column:
        """It would carry all the values, which pays only if they are few."""
        codes = self.codes[start:stop]
        return Coded(self.values, codes) if len(self.values) <= len(codes) // 4 else self.values.take(codes)


@dataclass(eq=False)
class Times(_Standing):
    """Arrives as a list of Python's dates or datetimes, with None for NaT."""

    values: npt.NDArray[np.datetime64]

    def __reduce__(self) -> tuple[Any, ...]:
        return np.ndarray.tolist, (self.values,)

    def __len__(self) -> int:
        return len(self.values)

    def _part(self, start: int, stop: int) -> Times:
        return Times(self.values[start:stop])


class _Batch(Mapping[str, npt.NDArray[Any]]):
    """Arrives as `Columns`."""

    def __init__(self, columns: dict[str, Column]) -> None:
        self._columns = columns

    def __reduce__(self) -> tuple[Any, ...]:
        return Columns, (self._columns,)

    def __getitem__(self, name: str) -> Any:
        return plain(self._columns[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def emitted(columns: Mapping[str, Any], size: int | None) -> Iterable[Any]:
    """The outputs for equally long columns: `Columns` of `size` rows, or without one a dict for each row."""
    if size is None:
        return [Many(Rows(list(columns), list(columns.values())))]
    starts = range(0, max(map(len, columns.values()), default=0), size)
    return (_Batch({name: column[at : at + size] for name, column in columns.items()}) for at in starts)
