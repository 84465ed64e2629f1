"""Values that may be pickled long after they were emitted, because they cannot change and are sure to pickle."""

import datetime
import decimal
import enum
import functools
import pickle
import uuid
from typing import Any

import cloudpickle
import numpy as np

LARGE_BYTES = 16 << 10
"""A buffer of this size belongs in a block of its own, and not in a pickle."""
NUMBERS = frozenset(
    {int, float, bool, type(None), complex, *(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")}
)
_FIXED = frozenset({datetime.date, datetime.timedelta, uuid.UUID, np.datetime64, np.timedelta64})
_OBJECT_BYTES = 40


def is_atom(value: Any) -> bool:
    is_text = type(value) is str or (type(value) is bytes and len(value) < LARGE_BYTES)
    return type(value) in NUMBERS or is_text or object_bytes(value) > 0


def object_bytes(value: Any) -> int:
    """For an atom other than a number or text, about what it takes in a pickle. For anything else 0."""
    kind: type = type(value)
    if kind is datetime.datetime or kind is datetime.time:
        return _OBJECT_BYTES if value.tzinfo is None or _is_plain_zone(value.tzinfo) else 0
    if kind is decimal.Decimal:
        return _OBJECT_BYTES + len(str(value))
    return _OBJECT_BYTES if kind in _FIXED or (type(kind) is enum.EnumType and _is_plain_enum(kind)) else 0


def _is_plain_zone(zone: datetime.tzinfo) -> bool:
    try:
        return type(zone) is datetime.timezone or (
            type(zone).__module__ == "zoneinfo" and bool(zone.__reduce__())
        )
    except pickle.PicklingError:  # it was read from a file
        return False


@functools.lru_cache(maxsize=256)
def _is_plain_enum(kind: type[enum.Enum]) -> bool:
    """A member is pickled as its value, and found again by an equal one."""
    try:
        cloudpickle.dumps(kind)  # a class that a step made travels with its members
    except Exception:
        return False
    values = tuple(member._value_ for member in kind.__members__.values())
    return kind.__reduce_ex__ is enum.Enum.__reduce_ex__ and _equals_its_copy(values)


def _equals_its_copy(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_equals_its_copy, value))
    return type(value) in (int, float, bool, str, bytes, type(None)) and value == value
