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
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from isal.isal_zlib import crc32

KEY_GROUPS = 128
NO_GROUP = KEY_GROUPS
"""For an item whose key could not be computed. The keyed node raises that error at the item's position."""
NO_KEY: Any = Ellipsis
"""Stands for such a key, and for one that was not sent along. It has no group."""

_FEW = 200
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
            return crc32(key.encode(errors="surrogatepass"))
        case bytes():
            return crc32(key)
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


def _group_of_hash(value: int) -> int:
    return crc32((value % 2**64).to_bytes(8, "little")) % KEY_GROUPS


class _Groups(dict[Any, int]):
    """The groups of recent keys, within a bound on the memory that those take."""

    _bytes = 0

    def __missing__(self, key: Any) -> int:
        group = _group_of_hash(_stable_hash(key))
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


class SentKeys:
    """Gives a keyed node the key of the item in hand as its writer found it, so that it is computed once."""

    def __init__(self, key: Callable[[Any], Any], slot: int) -> None:
        self._compute, self.slot = key, slot
        self._item_id, self._key = 0, NO_KEY

    def note(self, item: Any, key: Any) -> Any:
        self._item_id, self._key = id(item), key
        return item

    def key_of(self, item: Any) -> Any:
        return self._key if id(item) == self._item_id and self._key is not NO_KEY else self._compute(item)


def groups_of(keys: Sequence[Any]) -> npt.NDArray[np.uint8]:
    """The group of each key. Those of numbers and strings are found together, which beats the cache."""
    kinds = set(map(type, keys)) if len(keys) > _FEW else None
    with contextlib.suppress(OverflowError, UnicodeEncodeError):
        if kinds == {str}:
            return _groups_of_hashes(np.fromiter(map(crc32, map(str.encode, keys)), "<i8", len(keys)))
        if kinds == {int}:
            hashes = np.fromiter(keys, "<i8", len(keys))
            if hashes.min() >= 0 and hashes.max() < sys.hash_info.modulus:
                return _groups_of_hashes(hashes)
    try:
        return np.frombuffer(bytes(map(group_of, keys)), np.uint8)
    except Exception:
        return np.fromiter(map(_group_or_none, keys), np.uint8, len(keys))


def _group_or_none(key: Any) -> int:
    try:
        return group_of(key)
    except Exception:
        return NO_GROUP


def _groups_of_hashes(hashes: npt.NDArray[np.int64]) -> npt.NDArray[np.uint8]:
    """A CRC is affine, so each byte of a hash flips the same bits of the group whatever the others are."""
    groups = np.full(len(hashes), _group_of_hash(0), np.uint8)
    for place, column in enumerate(
        hashes.view(np.uint8).reshape(-1, 8).T[: int(hashes.max()).bit_length() // 8 + 1]
    ):
        groups ^= _flips(place).take(column)
    return groups


@functools.cache
def _flips(place: int) -> npt.NDArray[np.uint8]:
    return np.array([_group_of_hash(byte << 8 * place) ^ _group_of_hash(0) for byte in range(256)], np.uint8)
