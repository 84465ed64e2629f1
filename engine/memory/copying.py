"""Private copies of small items.

An item must be taken as it is when emitted. Copying a small one, and pickling a frame of copies at once, is several
times faster than pickling each.
"""

import copyreg
import dataclasses
import functools
from typing import Any

import numpy as np

NUMBERS = frozenset({int, float, bool, type(None), complex, np.int64, np.int32, np.float64, np.float32})
FIELD_BYTES = 12
"""An estimate of what a number or a reference takes in a pickle."""

_MOST_FIELDS = 128
_MOST_CONTAINERS = 64
_MOST_ARRAY_BYTES = 16 << 10
_PICKLING_HOOKS = (
    "__reduce__",
    "__reduce_ex__",
    "__getstate__",
    "__setstate__",
    "__new__",
    "__del__",
    "__slots__",
)


class _Unfit(Exception):
    pass


@functools.lru_cache(maxsize=1024)
def _is_plain_dataclass(kind: type) -> bool:
    """Whether an instance is pickled as nothing but its class and its `__dict__`."""
    hooked = any(hook in vars(base) for base in kind.__mro__[:-1] for hook in _PICKLING_HOOKS)
    return dataclasses.is_dataclass(kind) and not hooked and kind not in copyreg.dispatch_table  # type: ignore[attr-defined, unused-ignore]


class Copier:
    def __init__(self) -> None:
        self._size = 0
        self._seen: set[int] = set()

    def copy(self, item: Any, room: int) -> tuple[Any, int]:
        """A copy and the room that is left after it, which is 0 if the item has to be pickled instead."""
        self._size = 0
        self._seen.clear()
        try:
            return self._copy(item), room - self._size
        except _Unfit:
            return None, 0

    def _copy(self, value: Any) -> Any:
        kind, seen = type(value), self._seen
        if kind is bytes:
            self._size += len(value)
            if len(value) >= _MOST_ARRAY_BYTES:
                raise _Unfit
            return value
        if kind is tuple and len(value) <= _MOST_FIELDS and NUMBERS.issuperset(map(type, value)):
            self._size += FIELD_BYTES * len(value)
            return value
        if id(value) in seen or len(seen) > _MOST_CONTAINERS:  # a pickle keeps shared parts shared
            raise _Unfit
        seen.add(id(value))
        if kind is np.ndarray and 0 < value.nbytes < _MOST_ARRAY_BYTES and not value.dtype.hasobject:
            self._size += value.nbytes + 4 * FIELD_BYTES
            return value.copy("K")
        if kind is dict:
            return self._fill(value.copy(), value.items())
        if kind is list:
            return self._fill(value.copy(), enumerate(value))
        if kind is tuple:
            return tuple(self._fill(list(value), enumerate(value)))
        if _is_plain_dataclass(kind):  # type: ignore[arg-type]
            twin = object.__new__(kind)
            object.__setattr__(twin, "__dict__", self._fill(vars(value).copy(), vars(value).items()))
            return twin
        raise _Unfit

    def _fill(self, shallow: Any, fields: Any) -> Any:
        if len(shallow) > _MOST_FIELDS:
            raise _Unfit
        size = FIELD_BYTES * (len(shallow) + 1)
        for place, field in fields:
            if type(field) not in NUMBERS:
                if type(field) is str:
                    size += len(field)
                else:
                    shallow[place] = self._copy(field)
        self._size += size
        return shallow
