"""Frames on their way between hosts.

Every host has an arena of its own, and a region belongs to one of them. Another host that reads from the region gets
a copy of the bytes at the very same place in its arena, so a task's descriptors mean the same everywhere. Copying
something twice does no harm. The supervisor holds a frame until its copy has landed, and so it cannot land on top
of a newer one.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ..memory.arena import Arena
from ..memory.codec import blocks_of
from ..routing.runs import FrameRef, Indices

_PARCEL_BYTES = 4 << 20

Parcel = list[tuple[int, int, npt.NDArray[Any]]]
"""Region, offset and bytes. Ray sends arrays without pickling their contents."""


class Want(NamedTuple):
    frame: FrameRef
    size: int
    """Of the frame with all its blocks."""
    items: Indices | range
    about_bytes: int


def loads(wants: Iterable[Want]) -> Iterator[list[Want]]:
    """Cut into parcels. Ray copies each several times, which is much slower once it needs fresh pages."""
    load, size = [], 0
    for want in wants:
        load.append(want)
        if (size := size + want.about_bytes) >= _PARCEL_BYTES:
            yield load
            load, size = [], 0
    if load:
        yield load


def gather(arena: Arena, wants: Iterable[Want]) -> Parcel:
    spans = set()
    for (_, region, offset, length), size, items, _ in wants:
        blocks = blocks_of(arena.view(region, offset, length), items)
        if not all(0 < taken <= size for _, taken in blocks):
            raise ValueError("the frame has been reused, so this is a late repeat of a call")
        spans |= {(region, *block) for block in ((offset, length), *blocks)}
    return [
        (region, offset, np.frombuffer(arena.view(region, offset, size), np.uint8))
        for region, offset, size in spans
    ]


def scatter(arena: Arena, parcel: Parcel) -> None:
    for region, offset, data in parcel:
        np.frombuffer(arena.view(region, offset, len(data)), np.uint8)[:] = data
