"""Frames on their way between hosts.

Every host has an arena of its own, and a region belongs to one of them. Another host that reads from the region gets
a copy of the bytes at the very same place in its arena, so a task's descriptors mean the same everywhere. Copying
something twice does no harm. The supervisor holds a frame until its copy has landed, and so it cannot land on top
of a newer one.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ..protocol.selections import FrameRef, Indices
from ..transport.arena import Arena, Block, padded
from ..transport.codec import blocks_of

_PARCEL_BYTES = 4 << 20
_SPAN_BYTES = 256 << 10

Parcel = list[tuple[int | None, int, int, npt.NDArray[Any]]]
"""The serial number if the frame is oversize, region, offset and bytes."""


class Want(NamedTuple):
    frame: FrameRef
    size: int
    """Of the frame with all its blocks."""
    items: Indices | range
    about_bytes: int
    oversize: bool


class Unused(NamedTuple):
    """A region, or one oversize frame in it. The pages of other frames stay, to be used again."""

    region: int
    serial: int | None = None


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
    for want in wants:
        serial, region, offset, length = want.frame
        blocks = blocks_of(arena.view(region, offset, length), want.items)
        if not all(0 < size <= want.size for _, size in blocks):
            raise ValueError("the frame has been reused, so this is a late repeat of a call")
        tag = serial if want.oversize else None
        spans |= {(tag, region, *block) for block in _joined([(offset, length), *blocks])}
    return [
        (tag, region, offset, np.frombuffer(arena.view(region, offset, size), np.uint8))
        for tag, region, offset, size in spans
    ]


def _joined(blocks: list[Block]) -> list[Block]:
    """Neighbours travel as one."""
    spans: list[Block] = []
    for offset, size in sorted(blocks, key=tuple):
        if spans and spans[-1][0] + padded(spans[-1][1]) == offset and spans[-1][1] < _SPAN_BYTES:
            start, _ = spans.pop()
            offset, size = start, offset + size - start
        spans.append((offset, size))
    return spans


class Copies:
    """What one host has of the others' frames."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._oversize: dict[int, list[Block]] = {}

    def store(self, parcels: Iterable[Parcel]) -> None:
        for serial, region, offset, data in itertools.chain.from_iterable(parcels):
            np.frombuffer(self._arena.view(region, offset, len(data)), np.uint8)[:] = data
            if serial is not None:
                self._oversize.setdefault(serial, []).append((offset, len(data)))

    def discard(self, unused: Iterable[Unused]) -> None:
        for region, serial in unused:
            for block in [()] if serial is None else self._oversize.pop(serial, []):
                self._arena.discard(region, *block)
