"""Items whose encoding can wait for their frame, because nothing else can reach them to change them.

One pickle for many items is several times faster than one for each, whatever their shapes.
"""

import functools
import gc
import sys
import weakref
from typing import Any

import cloudpickle
import numpy as np

from .atoms import LARGE_BYTES, NUMBERS, is_atom, object_bytes
from .records import is_plain, is_record_class

FIELD_BYTES = 12
"""An estimate of what a number or a reference takes in a pickle."""
_SEQUENCES = frozenset({list, tuple})
_CONTAINERS = _SEQUENCES | {set, frozenset}
_MOST_DEPTH = 16
_ARRAY_BYTES = 100


def references_to_a_variable() -> int:
    """What `sys.getrefcount` gives for a value that only a local variable holds."""
    item: list[object] = []
    return sys.getrefcount(item)


def _references_to_a_part() -> int:
    whole: list[object] = [[]]
    parts = gc.get_referents(whole)
    for part in parts:
        count = sys.getrefcount(part)
    return count


_HELD_ONCE = _references_to_a_part()
"""What the loop below counts for a part that only its container holds."""


def private_bytes(item: Any) -> int:
    """About what a small item takes in a pickle, or 0 if a mutable part is shared, or might fail to pickle.

    It goes down a level at a time. The caller must hold the only reference to the item itself.
    """
    kind: Any
    size, depth, parts = 0, 0, [item]
    while depth < _MOST_DEPTH and (size := size + FIELD_BYTES * len(parts)) < LARGE_BYTES:
        level = []
        for part in parts:
            if (kind := type(part)) in NUMBERS:
                continue
            if kind is str or kind is bytes:
                size += len(part)
                continue
            if not depth or sys.getrefcount(part) == _HELD_ONCE:
                if kind is dict:
                    level.append(part)
                    for key in part:  # the collector does not list keys that are strings
                        if type(key) is str:
                            size += len(key)
                    continue
                if kind not in _SEQUENCES and weakref.getweakrefcount(part):
                    return 0
                if kind in _CONTAINERS or _is_open(kind):
                    level.append(part)
                    continue
                if kind is np.ndarray and part.base is None and part.dtype.kind in "biufc":
                    size += _ARRAY_BYTES + part.nbytes
                    continue
            if not (constant_bytes := _constant_bytes(part)):
                return 0
            size += constant_bytes
        if not level:
            return size if size < LARGE_BYTES else 0
        depth, parts = depth + 1, gc.get_referents(*level)
    return 0


def is_constant(value: Any) -> bool:
    return is_atom(value) or _constant_bytes(value) > 0


def _constant_bytes(value: Any) -> int:
    """The same for a value that may be shared, since it cannot change."""
    if type(value) is type:
        return FIELD_BYTES * _is_open(value)
    if type(value) is not tuple:
        return object_bytes(value)
    size = FIELD_BYTES * (len(value) + 1)
    if not NUMBERS.issuperset(map(type, value)):
        if not all(map(is_atom, value)):
            return 0
        size += sum([len(part) for part in value if type(part) in (str, bytes)])
    return size


@functools.lru_cache(maxsize=256)
def _is_open(kind: type) -> bool:
    """Whether the collector lists all that a pickle of an instance would hold, and the class is sure to pickle."""
    try:
        if issubclass(kind, tuple):
            return is_record_class(kind) and bool(cloudpickle.dumps(kind))
        hooks = "__new__", "__getnewargs__", "__getnewargs_ex__", "__getattr__", "__getattribute__"
        return kind is not object and is_plain(kind, *hooks) and bool(cloudpickle.dumps(object.__new__(kind)))
    except Exception:
        return False
