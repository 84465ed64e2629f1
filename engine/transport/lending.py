"""`empty`: arrays that a step fills where they will be read."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from .arena import Block, Heap
from .atoms import LARGE_BYTES

_running = threading.local()


def empty(shape: int | Sequence[int], dtype: npt.DTypeLike = float) -> npt.NDArray[Any]:
    """An uninitialised array that crosses the next edge without being copied.

    Fill it and emit it, alone or inside another value. It is read-only from then on. Outside a step this is
    `numpy.empty`.
    """
    lender: Lender | None = getattr(_running, "lender", None)
    return np.empty(shape, dtype) if lender is None else lender.empty(shape, np.dtype(dtype))


class Lender:
    """Lends blocks of a heap as arrays. Calls other than `empty` need the heap's `lock`."""

    def __init__(self, heap: Heap, lock: contextlib.AbstractContextManager[object]) -> None:
        self._heap, self._lock = heap, lock
        self._lent: dict[int, tuple[Block, weakref.ref[npt.NDArray[Any]]]] = {}
        self._returned: list[Block] = []

    def activate(self) -> None:
        """Serve `empty` for the calling thread."""
        _running.lender = self

    @staticmethod
    def deactivate() -> None:
        _running.lender = None

    def empty(self, shape: int | Sequence[int], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        size = int(np.multiply.reduce(shape, axis=None)) * dtype.itemsize
        if size < LARGE_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        with self._lock:
            self.reclaim()
            block = self._heap.allocate(size)
        # Every view of the array keeps `owner` alive, and so does a frame: the block outlives them all.
        owner = np.frombuffer(self._heap.view(block), np.uint8)
        array: npt.NDArray[Any] = np.ndarray(shape, dtype, owner)
        self._lent[id(owner)] = block, weakref.ref(array)
        weakref.finalize(owner, self._give_back, id(owner)).atexit = False
        return array

    def adopt(self, array: npt.NDArray[Any]) -> Block | None:
        """If the array is all of a lent one, and can be made read-only through every view: its block."""
        if (lent := self._lent.get(id(array.base))) is None:
            return None
        block, whole = lent
        views = {id(view): view for view in (array, whole()) if view is not None}
        if not array.flags.forc or array.nbytes != block[1] or sys.getrefcount(array.base) > len(views) + 1:
            return None
        for view in views.values():
            view.flags.writeable = False
        return block

    def reclaim(self) -> None:
        while self._returned:
            self._heap.free(self._returned.pop())

    def _give_back(self, owner: int) -> None:
        """Runs in the collector, perhaps in the middle of an allocation, so it must not touch the heap."""
        self._returned.append(self._lent.pop(owner)[0])
