"""Handing an item to the next step of a chain as an edge would: the receiver may change it, and keep it.

An item passes as it is if nothing else refers to it or to its mutable parts. What is shared is copied.
"""

import sys
from typing import Any

import numpy as np

from ..graph.node import SIGNALS
from ..pickling import Classes, Pickler
from .atoms import NUMBERS, object_bytes
from .records import is_record_class

SCALARS = NUMBERS | {str, bytes}
_MOST_DEPTH = 16
_VALUE_MODULES = {"datetime", "decimal", "uuid"}


class _Unknown(Exception):
    """The item has a part that only a pickle can copy."""


def _references_to_a_part() -> int:
    whole: list[object] = [[]]
    for _, part in enumerate(whole):
        count = sys.getrefcount(part)
    return count


def _references_to_a_value() -> int:
    whole: dict[int, object] = {0: []}
    for _, part in whole.items():
        count = sys.getrefcount(part)
    return count


_IN_A_SEQUENCE, _IN_A_DICT = _references_to_a_part(), _references_to_a_value()
"""What the loops below count for a part that only its container holds."""


class Ownership:
    """Makes items private for the steps of one chain."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self._pickler = Pickler(classes)
        self._copies: dict[int, Any] = {}
        """By the id of the original, so that what an item has twice stays one object."""
        self._originals: list[Any] = []
        self.plain = {*SCALARS, dict, list, tuple}
        """The types of item that need no check after a closed step. It is emptied when an item has an array, of
        which such a step could make a view, or an object whose class it could take something from."""

    def take(self, item: Any, is_alone: bool) -> Any:
        """Return the item, with copies for its shared parts. `is_alone` says that only the caller refers to it."""
        if type(item) in SIGNALS:
            kind = type(item).__name__
            raise TypeError(
                f"a step that shares its process cannot return {kind}; pass chain=False to the carrier"
            )
        try:
            return self._private(item, is_alone, _MOST_DEPTH)
        except _Unknown:
            self.plain.clear()
        finally:
            if self._copies:
                self._copies.clear()
                self._originals.clear()
        self._pickler = self._pickler if self._pickler.is_current else Pickler(self._classes)
        return self._classes.loads(self._pickler.dumps(item))

    def _private(self, value: Any, is_alone: bool, depth: int) -> Any:
        kind: type = type(value)
        if not depth:
            raise _Unknown
        if not is_alone and id(value) in self._copies:
            return self._copies[id(value)]
        if kind is dict:
            value = value if is_alone else self._note(value, value.copy())
            for key, part in value.items():
                if type(part) not in SCALARS:
                    is_held_once = sys.getrefcount(part) == _IN_A_DICT
                    value[key] = self._private(part, is_held_once, depth - 1)
            return value
        if kind is list:
            value = value if is_alone else self._note(value, value.copy())
            if not SCALARS.issuperset(map(type, value)):
                for place, part in enumerate(value):
                    if type(part) not in SCALARS:
                        is_held_once = sys.getrefcount(part) == _IN_A_SEQUENCE
                        value[place] = self._private(part, is_held_once, depth - 1)
            return value
        return self._private_other(value, is_alone, depth)

    def _private_other(self, value: Any, is_alone: bool, depth: int) -> Any:
        kind: type = type(value)
        if kind is not tuple and kind not in SCALARS and kind.__module__ not in _VALUE_MODULES:
            self.plain.clear()
        if kind is np.ndarray and not value.dtype.hasobject:
            if is_alone and value.flags.writeable and value.flags.forc and _has_own_memory(value):
                return value
            return self._note(value, value.copy("F" if value.flags.fnc else "C"))
        if issubclass(kind, tuple) and (kind is tuple or is_record_class(kind)):
            if SCALARS.issuperset(map(type, value)):
                return value
            parts = []
            for _, part in enumerate(value):
                is_held_once = is_alone and sys.getrefcount(part) == _IN_A_SEQUENCE
                parts.append(part if type(part) in SCALARS else self._private(part, is_held_once, depth - 1))
            return tuple.__new__(kind, parts)
        if is_record_class(kind) and is_alone:
            is_held_once = sys.getrefcount(value.__dict__) == 2  # the object's, and the argument's
            object.__setattr__(value, "__dict__", self._private(value.__dict__, is_held_once, depth - 1))
            return value
        if kind in SCALARS or isinstance(value, type) or object_bytes(value):
            return value
        raise _Unknown

    def _note(self, original: Any, copy: Any) -> Any:
        self._originals.append(original)  # so that its id is not used again
        self._copies[id(original)] = copy
        return copy


def _has_own_memory(array: np.ndarray[Any, Any]) -> bool:
    """A view counts if it is the only way to its base, and covers so much of it that it may be kept for ever."""
    if array.base is None:
        return array.flags.owndata and not array.dtype.hasobject
    return (
        type(array.base) is np.ndarray
        and sys.getrefcount(array.base) == 2  # the view's, and the argument's
        and array.base.nbytes <= 2 * array.nbytes
        and _has_own_memory(array.base)
    )
