"""Stacking a list of like items into one item of arrays, and back."""

import copy
import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from headrace.engine import empty

from .columns import Columns, common_dtype, dataclass_values

_LARGE_BYTES = 16 << 10
_NUMBER_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


def collate(items: Sequence[Any], what: str = "the item", stacks: _Stacks | None = None) -> Any:
    """Arrays and numbers become arrays, also inside dicts, tuples and dataclasses. All else becomes a list.

    Nothing is cut or cast: unequal shapes and dtypes are errors.
    """
    first, kinds = items[0], set(map(type, items))
    if all(issubclass(kind, np.ndarray | np.generic) for kind in kinds):
        stack = stacks and stacks.made_of(items)
        return _stack(items, kinds, what) if stack is None else stack
    if all(issubclass(kind, (*_NUMBER_DTYPES, np.number, np.bool_)) for kind in kinds):
        return _numbers(items, kinds, what)
    if all(issubclass(kind, Mapping) for kind in kinds):
        _check_alike({frozenset(item) for item in items}, what, "keys")
        return {key: collate([item[key] for item in items], f"{what}[{key!r}]", stacks) for key in first}
    if len(kinds) == 1 and isinstance(first, tuple):
        _check_alike(set(map(len, items)), what, "lengths")
        fields = [
            collate(column, f"{what}[{n}]", stacks) for n, column in enumerate(zip(*items, strict=True))
        ]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if len(kinds) == 1 and dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in dataclasses.fields(first)]
        return _instance(
            type(first), {n: collate([getattr(item, n) for item in items], f"{what}.{n}") for n in names}
        )
    return list(items)


def collate_as_they_come(count: int, items: Iterator[Any]) -> Any:
    """Do as `collate` does, but stack each large array when its item comes, while it is still in the cache.

    Fewer items than `count` are returned as a list.
    """
    stacks = _Stacks(count)
    taken = [stacks.take(0, next(items))]
    taken += map(stacks.take, itertools.count(1), items) if stacks.by_path else items
    return collate(taken, stacks=stacks) if len(taken) == count else taken


class _Stacks:
    """The arrays of one batch that are filled a row at a time."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.by_path: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}
        """Each with the views of its rows so far."""

    def take(self, row: int, value: Any, path: tuple[Any, ...] = ()) -> Any:
        """Return the value with a view of a row in place of each large array that fits its stack."""
        if type(value) is dict:
            return {key: self.take(row, part, (*path, key)) for key, part in value.items()}
        if type(value) is tuple:
            return tuple([self.take(row, part, (*path, place)) for place, part in enumerate(value)])
        if type(value) is not np.ndarray or value.nbytes < _LARGE_BYTES or value.dtype.hasobject:
            return value
        if not row:
            self.by_path[path] = empty((self._count, *value.shape), value.dtype), []
        stack, views = self.by_path.get(path, (None, []))
        if stack is None or (stack.shape[1:], stack.dtype) != (value.shape, value.dtype):
            return value
        stack[row] = value
        views.append(stack[row, ...])
        return views[-1]

    def made_of(self, arrays: Sequence[Any]) -> Any:
        """The stack whose rows these are, if there is one."""
        for stack, views in self.by_path.values():
            if len(views) == len(arrays) == self._count and all(
                map(operator.is_, views, arrays, strict=True)
            ):
                return stack
        return None


def uncollate(batch: Any) -> Iterable[Any]:
    """The items of a list or an array, or the rows of `Columns` or of what `collate` made."""
    if isinstance(batch, Columns):
        return batch.rows()
    if isinstance(batch, Mapping):
        return (dict(zip(batch, row, strict=True)) for row in _rows(list(batch.values())))
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return (type(batch)(*row) for row in _rows(batch))
    if isinstance(batch, tuple) and _is_collated(batch):
        return _rows(batch)
    if dataclasses.is_dataclass(batch):
        return (_instance(type(batch), row) for row in uncollate(dataclass_values(batch)))
    if isinstance(batch, str | bytes):
        raise TypeError(f"a batch is a list, an array or Columns, not {type(batch).__name__}")
    return batch  # type: ignore[no-any-return]


def _rows(parts: Sequence[Any]) -> Iterable[tuple[Any, ...]]:
    filled = [uncollate(part) for part in parts if not _is_blank(part)]
    rows = zip(*filled, strict=True)
    if len(filled) == len(parts):
        return rows
    return (tuple(copy.deepcopy(p) if _is_blank(p) else next(row) for p in parts) for row in map(iter, rows))


def _instance(kind: type, fields: Mapping[str, Any]) -> Any:
    """A dataclass instance, made without the checks that its constructor applies to single values."""
    instance: Any = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def _is_blank(value: object) -> bool:
    """Empty dicts and tuples, and those that hold only such, tell nothing of the number of rows."""
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else None
    return parts is not None and all(map(_is_blank, parts))


def _is_collated(value: Any) -> bool:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclass_values(value)
    if isinstance(value, tuple | dict):
        parts = [
            part for part in (value.values() if isinstance(value, dict) else value) if not _is_blank(part)
        ]
        return bool(parts) and all(map(_is_collated, parts))
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _check_alike(found: set[Any], what: str, aspect: str) -> None:
    if len(found) > 1:
        shown = sorted(str(sorted(each, key=str) if isinstance(each, frozenset) else each) for each in found)
        raise ValueError(f"cannot collate: {what} has the {aspect} {' and '.join(shown[:4])} in one batch")


def _stack(arrays: Sequence[Any], kinds: set[type], what: str) -> Any:
    _check_alike({array.shape for array in arrays}, what, "shapes")
    dtype = common_dtype({array.dtype for array in arrays}, f"cannot collate: {what}")
    if kinds != {np.ndarray} and any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        return np.ma.stack(arrays)
    stacked = empty((len(arrays), *arrays[0].shape), dtype)
    if dtype.hasobject:  # numpy would look for more dimensions inside the objects
        for row, array in enumerate(arrays):
            stacked[row, ...] = array
    else:
        stacked[...] = list(arrays)  # a tuple would be taken for one record
    return stacked


def _numbers(numbers: Sequence[Any], kinds: set[type], what: str) -> Any:
    if len(kinds) == 1 and kinds != {int} and (dtype := _NUMBER_DTYPES.get(next(iter(kinds)))):
        return np.array(numbers, dtype)
    array = np.array(numbers)
    exact = [number.item() if isinstance(number, np.generic) else number for number in numbers]
    if any(new != old and old == old for new, old in zip(array.tolist(), exact, strict=True)):
        raise ValueError(f"cannot collate: no dtype holds all the numbers in {what} exactly")
    return array
