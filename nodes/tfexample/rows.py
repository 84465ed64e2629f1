"""A dict of numpy scalars that crosses an edge quickly.

Pickle takes microseconds for each numpy scalar, many times what it takes to parse one. A `PackedRow` sends its
scalars as two runs of bytes instead, and arrives as a plain dict.
"""

import functools
from typing import Any

import numpy as np

Layout = tuple[tuple[str, ...], ...]
"""All the names; then those of the int64 scalars, of the float32 scalars, and of the other values."""


class PackedRow(dict[str, Any]):
    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        layout = _layout(tuple(self), tuple(map(type, self.values())))
        ints, floats, others = (map(self.__getitem__, names) for names in layout[1:])
        return unpack_row, (layout, b"".join(ints), b"".join(floats), list(others))


@functools.lru_cache(64)
def _layout(names: tuple[str, ...], kinds: tuple[type, ...]) -> Layout:
    groups: dict[type, list[str]] = {np.int64: [], np.float32: [], object: []}
    for name, kind in zip(names, kinds, strict=True):
        groups.get(kind, groups[object]).append(name)
    return names, *map(tuple, groups.values())


def unpack_row(layout: Layout, ints: bytes, floats: bytes, others: list[Any]) -> dict[str, Any]:
    row: dict[str, Any] = dict.fromkeys(layout[0])
    row.update(zip(layout[1], np.frombuffer(ints, np.int64).flat, strict=True))
    row.update(zip(layout[2], np.frombuffer(floats, np.float32).flat, strict=True))
    row.update(zip(layout[3], others, strict=True))
    return row
