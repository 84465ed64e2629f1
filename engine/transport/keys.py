"""Key groups: equal keys fall into the same group in every process and on every run.

Saved state is filed by group, so this mapping must never change.
"""

import contextlib
import dataclasses
import datetime
import enum
import functools
import numbers
import pathlib
import sys
import uuid
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

KEY_GROUPS = 128
NO_GROUP = KEY_GROUPS
"""For an item whose key could not be computed. The keyed node raises that error at the item's position."""

_CACHE_BYTES = 16 << 20
_ENTRY_BYTES = 64
_EPOCH = datetime.datetime(1970, 1, 1)


def _stable_hash(key: Any) -> int:
    if isinstance(key, np.datetime64 | np.timedelta64):  # equal moments in any unit
        key = key.astype(f"{key.dtype.kind}8[us]")
    if isinstance(key, np.generic):
        key = key.item()
    match key:
        case None:
            return 0
        case str():
            return zlib.crc32(key.encode(errors="surrogatepass"))
        case bytes():
            return zlib.crc32(key)
        case numbers.Number():
            return hash(key) if key == key else 0  # Python specifies numeric hashes, except NaN's
        case tuple():
            return functools.reduce(
                lambda total, part: (total * 1000003 + _stable_hash(part)) % 2**61, key, 1
            )
        case frozenset():
            return sum(map(_stable_hash, key))
        case Mapping():  # one that can be hashed, such as a frozendict
            return sum(map(_stable_hash, key.items()))
        case enum.Enum():
            return _stable_hash(key.name)
        case datetime.datetime():
            if key != key:  # pandas has such a missing one
                return 0
            offset = key.replace(fold=0).utcoffset()  # times that differ only in `fold` are equal
            return _stable_hash(key.replace(tzinfo=None) - _EPOCH - (offset or datetime.timedelta()))
        case datetime.date():
            return key.toordinal()
        case datetime.timedelta():
            return _stable_hash(key.total_seconds())
        case uuid.UUID() | pathlib.PurePath():
            return _stable_hash(str(key))
    if dataclasses.is_dataclass(key):
        return _stable_hash(tuple(getattr(key, f.name) for f in dataclasses.fields(key) if f.compare))
    raise TypeError(
        f"a key of type {type(key).__name__} has no hash that processes agree on; "
        "use numbers, strings, bytes, or tuples of them"
    )


class _Groups(dict[Any, int]):
    """The groups of recent keys, within a bound on the memory that those take."""

    _bytes = 0

    def __missing__(self, key: Any) -> int:
        group = zlib.crc32((_stable_hash(key) % 2**64).to_bytes(8, "little")) % KEY_GROUPS
        self._bytes += _ENTRY_BYTES + _size(key)
        if self._bytes > _CACHE_BYTES:
            self.clear()
            self._bytes = 0
        else:
            self[key] = group
        return group


def _size(key: Any) -> int:
    if type(key) in (str, int, bytes):
        return sys.getsizeof(key)
    return sum(map(_size, key)) if type(key) is tuple else len(repr(key))


group_of = _Groups().__getitem__


def group_or_none(key: Callable[[Any], Any], item: Any) -> int:
    try:
        return group_of(key(item))
    except Exception:
        return NO_GROUP


def groups_of(key: Callable[[Any], Any], items: Callable[[], Iterable[Any]], count: int) -> bytes:
    """The groups of the `count` items that `items` gives on each call."""
    with contextlib.suppress(Exception):
        if len(groups := bytes(map(group_of, map(key, items())))) == count:  # a StopIteration cuts it short
            return groups
    return bytes(group_or_none(key, item) for item in items())
