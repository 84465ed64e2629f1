"""Handing an item to the next step of a chain as an edge would: the receiver may change it, and keep it.

An item passes as it is if nothing else refers to it or to its mutable parts. Any other is copied.
"""

import gc
import sys
from typing import Any

import numpy as np

from ..graph.node import SIGNALS
from ..pickling import Classes
from .atoms import NUMBERS, object_bytes
from .shapes import is_record_class

SCALARS = NUMBERS | {str, bytes}
_MOST_DEPTH = 16
_FEW = 8


def _references_to_a_part() -> int:
    whole: list[object] = [[]]
    return next(sys.getrefcount(part) for part in gc.get_referents(whole))


_ONLY_ITS_WHOLE = _references_to_a_part()
"""What `_has_own_parts` counts for a part that only its container holds."""


class Ownership:
    """Makes items private for the steps of one chain."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self.only_plain = True
        """No item so far had an array or an unknown object, of which a step could make a view."""

    def take(self, item: Any, is_alone: bool) -> Any:
        """Return the item or a copy of it. `is_alone` says that only the caller refers to the item itself."""
        if type(item) in SIGNALS:
            kind = type(item).__name__
            raise TypeError(
                f"a step that shares its process cannot return {kind}; pass chain=False to the carrier"
            )
        if self._is_private(item, is_alone, _MOST_DEPTH):
            return item
        if type(item) in (dict, list) and SCALARS.issuperset(map(type, gc.get_referents(item))):
            return item.copy()
        self.only_plain = False
        if type(item) is np.ndarray and not item.dtype.hasobject:
            return item.copy("F" if item.flags.fnc else "C")
        return self._classes.copy(item)

    def _is_private(self, value: Any, is_alone: bool, depth: int) -> bool:
        kind: type = type(value)
        if kind is dict or kind is list:
            return is_alone and self._has_own_parts(value, True, depth)
        if kind is np.ndarray:
            self.only_plain = False
            return is_alone and value.flags.writeable and value.flags.forc and _has_own_memory(value)
        if kind is tuple or is_record_class(kind):
            return (is_alone or issubclass(kind, tuple)) and self._has_own_parts(value, is_alone, depth)
        return kind in SCALARS or isinstance(value, type) or object_bytes(value) > 0

    def _has_own_parts(self, whole: object, is_alone: bool, depth: int) -> bool:
        parts = gc.get_referents(whole)
        if len(parts) > _FEW and SCALARS.issuperset(map(type, parts)):
            return True
        for part in parts:
            if type(part) not in SCALARS:
                is_held_once = is_alone and sys.getrefcount(part) == _ONLY_ITS_WHOLE
                if not (depth and self._is_private(part, is_held_once, depth - 1)):
                    return False
        return True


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
