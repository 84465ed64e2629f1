"""Memory for the large arrays that the caller copies out.

The C library gives such memory back to the system when it is freed, and fresh pages cost as much as the copy does.
Interceptors tell it not to, but the caller's settings are not ours to change. So during a pass, the memory of an
array that nobody refers to any more serves the next array of that size.
"""

import collections
import weakref

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]

LEAST_BYTES = 4 << 20
_MOST_SPARES = 4


class Spares:
    def __init__(self) -> None:
        self._free: collections.deque[Bytes] = collections.deque(maxlen=_MOST_SPARES)

    def copy(self, data: Bytes) -> Bytes:
        memory = self._reuse(len(data))
        memory[:] = data
        owner = np.frombuffer(memory.data, np.uint8)  # every view of it keeps it alive
        weakref.finalize(owner, _give_back, weakref.ref(self._free), memory).atexit = False
        return owner

    def _reuse(self, size: int) -> Bytes:
        for _ in range(len(self._free)):
            if len(memory := self._free.pop()) == size:
                return memory
            self._free.appendleft(memory)
        return np.empty(size, np.uint8)


def _give_back(spares: weakref.ref[collections.deque[Bytes]], memory: Bytes) -> None:
    if (free := spares()) is not None:
        free.append(memory)
