"""`Columns`: many rows, held as one array for each field."""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from headrace.engine import divide

_SMALL_ROW_BYTES = 4096
type _Make = Callable[[tuple[int, ...], np.dtype[Any]], npt.NDArray[Any]]


class Columns(Mapping[str, npt.NDArray[Any]]):
    """A mapping of equally long arrays, which sinks and `Unbatch` treat as rows."""

    __slots__ = ("_arrays", "num_rows")

    def __init__(self, arrays: Mapping[str, npt.ArrayLike] | None = None, /, **more: npt.ArrayLike) -> None:
        self._arrays = {name: np.asanyarray(array) for name, array in {**(arrays or {}), **more}.items()}
        lengths = {name: len(array) if array.ndim else None for name, array in self._arrays.items()}
        if len(set(lengths.values())) > 1 or None in lengths.values():
            raise ValueError(f"Columns takes equally long arrays, but their lengths are {lengths}")
        self.num_rows: int = next(iter(lengths.values()), 0) or 0

    @classmethod
    def concatenate(cls, parts: Sequence[Columns], make: _Make = np.empty) -> Self:
        """`make` gives each new array, as `numpy.empty` does."""
        for part in parts:
            if part.keys() != parts[0].keys():
                raise ValueError(f"cannot join Columns with the fields {list(parts[0])} and {list(part)}")
        return cls({name: join_arrays([part[name] for part in parts], repr(name), make) for name in parts[0]})

    def take(self, rows: slice | npt.NDArray[Any]) -> Self:
        """The rows that a slice, an array of indices or a mask picks."""
        return type(self)({name: array[rows] for name, array in self._arrays.items()})

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each row, with Python values for one-dimensional columns."""
        return to_rows(list(self), [a.tolist() if _has_python_values(a) else a for a in self.values()])

    def __getitem__(self, name: str) -> npt.NDArray[Any]:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        return self.keys() == other.keys() and all(_equal(self[name], other[name]) for name in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._arrays,)

    def __repr__(self) -> str:
        return f"Columns({self._arrays!r})"


class Rows(Sequence[dict[str, Any]]):
    """Dicts that are still in columns. Inside a `Many` they cross an edge like that, and are made by the reader.

    A column is a list or an array. One-dimensional arrays give Python values, unless they hold times.
    """

    def __init__(self, names: Sequence[str], columns: Sequence[Any]) -> None:
        self._names, self._columns = names, columns

    def __len__(self) -> int:
        return len(self._columns[0]) if self._columns else 0

    def __getitem__(self, places: Any) -> Any:
        if isinstance(places, slice):
            return type(self)(self._names, [column[places] for column in self._columns])
        return next(iter(self[range(len(self))[places] :][:1]))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(to_rows(self._names, list(map(_own_values, self._columns))))

    def divided(self, shares: Sequence[npt.NDArray[Any]]) -> list[Rows]:
        parts = zip(*[divide(column, shares) for column in self._columns], strict=True)
        return [type(self)(self._names, columns) for columns in parts]


def _equal(one: npt.NDArray[Any], other: Any) -> bool:
    if np.ma.isMaskedArray(one) or np.ma.isMaskedArray(
        other
    ):  # `array_equal` compares what lies under the masks
        return bool(one.tolist() == np.asanyarray(other).tolist())
    return np.array_equal(one, other)


def _has_python_values(array: npt.NDArray[Any]) -> bool:
    return array.ndim == 1 and array.dtype.kind not in "mM"


def _own_values(column: Any) -> Any:
    """Copies, because a view that is kept would keep the whole column in memory."""
    if not isinstance(column, np.ndarray):
        return column
    return column.tolist() if _has_python_values(column) else [value.copy() for value in column]


def in_bulk(array: object) -> bool:
    """Whether this is an array whose rows may go into a `Many`: they are small, and share nothing."""
    if not isinstance(array, np.ndarray) or type(array) not in (np.ndarray, np.memmap):
        return False
    return array.ndim > 0 and not array.dtype.hasobject and array[:1].nbytes <= _SMALL_ROW_BYTES


def common_dtype(dtypes: set[np.dtype[Any]], what: str) -> np.dtype[Any]:
    """The one dtype of several arrays. Only strings may differ, in their widths."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if {dtype.kind for dtype in dtypes} in ({"U"}, {"S"}):
        return np.result_type(*dtypes)
    raise ValueError(f"{what} has the dtypes {sorted(map(str, dtypes))}; convert them to one")


def join_arrays(arrays: Sequence[npt.NDArray[Any]], what: str, make: _Make = np.empty) -> npt.NDArray[Any]:
    arrays = [array for array in arrays if len(array)] or arrays[:1]
    dtype = common_dtype({array.dtype for array in arrays}, what)
    if any(isinstance(array, np.ma.MaskedArray) for array in arrays):
        return np.ma.concatenate(arrays)
    shape = sum(map(len, arrays)), *arrays[0].shape[1:]
    return np.concatenate(arrays, out=make(shape, dtype))


def dataclass_values(instance: Any) -> dict[str, Any]:
    """Unlike `dataclasses.asdict`, it neither copies the values nor looks inside them."""
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def to_fields(rows: Sequence[dict[str, Any]], names: Iterable[str] | None = None) -> dict[str, list[Any]]:
    """The values for each of `names`, or else for each key in the order of appearance. A missing one is None."""
    if names is None:
        if rows and sum(map(len, rows)) == len(rows) * len(rows[0]):
            with contextlib.suppress(KeyError):
                return {name: list(map(operator.itemgetter(name), rows)) for name in rows[0]}
        names = dict.fromkeys(itertools.chain.from_iterable(rows))
    return {name: list(map(dict.get, rows, itertools.repeat(name))) for name in names}


def to_rows(names: Sequence[str], columns: Sequence[Iterable[Any]]) -> list[dict[str, Any]]:
    return _row_maker(len(names))(*names, zip(*columns, strict=True))


@functools.cache
def _row_maker(width: int) -> Callable[..., list[dict[str, Any]]]:
    """A dict display is three times as fast as `dict(zip(...))`. Only the width goes into the code."""
    keys, values = ("".join(f"{letter}{n}, " for n in range(width)) for letter in "kv")
    pairs = ", ".join(f"k{n}: v{n}" for n in range(width))
    return eval(f"lambda {keys} rows: [{{{pairs}}} for ({values}) in rows]")  # type: ignore[no-any-return]
