"""Frames on their way between hosts.

Every host has an arena of its own, and a region belongs to one of them. Another host that reads from the region gets
a copy of the bytes at the very same place in its arena, so a task's descriptors mean the same everywhere. Copying
something twice does no harm. The supervisor holds a frame until its copy has landed, and so it cannot land on top
of a newer one.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from ..memory.arena import Arena
from ..memory.codec import blocks_of
from ..routing.runs import FrameRef, Indices

Want = tuple[FrameRef, Indices | range]
"""A frame, and the items whose own blocks are needed with it."""
Parcel = list[tuple[int, int, npt.NDArray[Any]]]
"""Region, offset and bytes. Ray copies arrays straight into its object store, and hands out views."""


def gather(arena: Arena, wants: Iterable[Want]) -> Parcel:
    spans = set()
    for (_, region, offset, length), items in wants:
        blocks = blocks_of(arena.view(region, offset, length), items)
        spans |= {(region, *block) for block in ((offset, length), *blocks)}
    return [
        (region, offset, np.frombuffer(arena.view(region, offset, size), np.uint8))
        for region, offset, size in spans
    ]


def scatter(arena: Arena, parcel: Parcel) -> None:
    for region, offset, data in parcel:
        np.frombuffer(arena.view(region, offset, len(data)), np.uint8)[:] = data
