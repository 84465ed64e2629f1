"""The shapes that `TreeSample` takes and gives: telling a batch from a record, and copying a record."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from ..columns import Columns, to_rows
from .errors import TreeError
from .lookup import Array

_IMMUTABLE = (int, float, str, bytes, type(None), Number)


def is_batch(slots: Mapping[Any, Any], target: Any) -> bool:
    """Whether the slots are shaped as `Batch(collate=True)` makes them."""
    targets = slots[target]
    if isinstance(targets, list):
        return bool(targets) and isinstance(targets[0], list)
    if not isinstance(targets, np.ndarray) or not targets.ndim:
        return False
    return targets.ndim > 1 or _has_rows(slots, len(targets))


def _has_rows(value: Any, count: int) -> bool:
    if isinstance(value, Mapping | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return bool(value) and all(_has_rows(part, count) for part in parts)
    return bool(isinstance(value, list) or getattr(value, "ndim", 0)) and len(value) == count


def as_columns(batch: Mapping[Any, Any]) -> Columns:
    for slot, values in batch.items():
        lengths = {len(row) for row in values if isinstance(row, list)} if isinstance(values, list) else ()
        if len(lengths) > 1 or isinstance(values, Mapping | tuple):
            raise TreeError(
                f"in this batch the slot {slot!r} is nested or holds lists of several lengths; "
                "make it one padded array, or put TreeSample before Batch"
            )
    return Columns(batch)


def holds_integers(value: Any) -> bool:
    array = np.asarray(value)
    if array.dtype.hasobject:
        return any(np.asarray(part).dtype.kind in "iu" for part in array.flat)
    return array.dtype.kind in "iu"


@dataclass(slots=True)
class Samples(Sequence[Any]):
    """Copies of a record that differ in the slots that were `drawn`, as dicts, lists or tuples.

    They are made when iterated over, so an edge carries the record once, and its reader makes the copies.
    """

    kind: type
    record: dict[Any, Any]
    drawn: dict[Any, Array]

    def __len__(self) -> int:
        return len(next(iter(self.drawn.values())))

    def __getitem__(self, part: Any) -> Any:
        if not isinstance(part, slice):
            return next(iter(self[part : part + 1 or None]))
        return Samples(self.kind, self.record, {slot: column[part] for slot, column in self.drawn.items()})

    def __iter__(self) -> Iterator[Any]:
        columns = [
            _like(value, self.drawn[slot]) if slot in self.drawn else _copies(value, len(self))
            for slot, value in self.record.items()
        ]
        if self.kind is dict:
            return iter(to_rows(list(self.record), columns))
        return map(self.kind, zip(*columns, strict=True))


def _like(original: Any, column: Array) -> list[Any]:
    """The rows of a column, in the kind of container that the record used."""
    if isinstance(original, np.ndarray) and original.ndim:
        return list(map(np.array, column))
    return list(map(tuple, column.tolist())) if isinstance(original, tuple) else list(column.tolist())


def _copies(value: Any, count: int) -> list[Any]:
    flat = type(value) in (list, tuple) and all(
        issubclass(kind, _IMMUTABLE) for kind in set(map(type, value))
    )
    if isinstance(value, _IMMUTABLE) or (flat and type(value) is tuple):
        return [value] * count
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [value.copy() for _ in range(count)]
    if flat:
        return list(map(list.copy, itertools.repeat(value, count)))
    return [copy.deepcopy(value) for _ in range(count)]
