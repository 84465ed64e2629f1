"""Large arrays that the caller gets as they lie in the arena, and owns from then on.

The router keeps a command's frames for as long as the caller says that an array of it lives. Before the router may
drop them, and before a fork, the arrays are *detached*: their pages become the caller's private ones, at the same
addresses. The kernel makes those copies, so a write from another thread in that moment is not lost.
"""

import collections
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from .. import system
from ..protocol.messages import Consumed
from ..protocol.selections import FrameRef, Selection
from .arena import Arena, Block
from .codec import size_with_blocks

LEAST_BYTES = 64 << 10
"""To copy less is as fast as to keep track of it."""
_MOST_COMMANDS = 3
"""The caller may keep the arrays of so many commands, however large they are."""

Owner = npt.NDArray[np.uint8]
"""The bytes of one block. Every view of them keeps this array alive."""

_lock: Any = threading.RLock()
_open: set[Loans] = set()


@dataclass(slots=True)
class _Lent:
    """What came with one command."""

    owners: list[tuple[weakref.ref[Owner], int]] = field(default_factory=list)
    """Each with its region."""
    alive: int = 0
    frames: list[FrameRef] = field(default_factory=list)


class Loans:
    """Owns the mappings through which the caller holds arrays during one pass, and the record of those arrays."""

    def __init__(self, arena: Arena, most_bytes: int) -> None:
        """Once the arrays keep `most_bytes` of the arena, the caller gets copies."""
        self._source, self._most_bytes = arena, most_bytes
        self._command = 0
        self.columns: Sequence[Selection] = ()
        """Those of the command in hand."""
        self._kept: set[int] = set()
        """The commands whose frames the router keeps."""
        self._start_over()
        if system.can_copy_pages():
            _open.add(self)

    def lend(self, region: int, block: Block) -> Owner | None:
        """The block as writable bytes, unless the caller had better copy it."""
        with _lock:
            if self not in _open or (self._size > self._most_bytes and len(self._lent) >= _MOST_COMMANDS):
                return None
            owner = np.frombuffer(self._arena.view(region, *block), np.uint8)
            lent, dead, command = self._lent[self._command], self._dead, self._command
            if not lent.alive:
                lent.frames = [frame for frames, _, _ in self.columns for frame in frames]
                self._pin(lent.frames, 1)
            lent.alive += 1
            lent.owners.append((weakref.ref(owner, lambda _: dead.append(command)), region))
            return owner

    def answer(self, done: int) -> Consumed:
        """End the command in hand."""
        with _lock:
            while self._dead:
                lent = self._lent[command := self._dead.popleft()]
                lent.alive -= 1
                if not lent.alive:
                    self._pin(self._lent.pop(command).frames, -1)
            command, before, self._kept = self._command, self._kept, set(self._lent)
            self._command += 1
            return Consumed(done, command if command in self._kept else None, list(before - self._kept))

    def detach(self) -> None:
        with _lock:
            found = [(ref(), region) for lent in self._lent.values() for ref, region in lent.owners]
            for owner, region in found:
                if owner is not None:
                    self._arena.make_private(region, owner.base)  # type: ignore[arg-type]
                    span = owner.ctypes.data, len(owner)
                    system.copy_pages(*span)
                    weakref.finalize(owner, _drop_pages, owner.base, *span).atexit = False
            self._start_over()

    def close(self) -> None:
        """Detach the arrays, and lend no more."""
        with _lock:
            self.detach()
            _open.discard(self)

    @staticmethod
    def close_all(arena: Arena) -> None:
        with _lock:
            for loans in [loans for loans in _open.copy() if loans._source is arena]:
                loans.close()

    def _pin(self, frames: list[FrameRef], change: int) -> None:
        """An array keeps all else in its command's frames, so those are what counts."""
        for frame in frames:
            before = self._pins.pop(frame, 0)
            if before + change:
                self._pins[frame] = before + change
            if not (before and before + change):
                self._size += change * size_with_blocks(self._source.view(*frame[1:]))

    def _start_over(self) -> None:
        self._pins: dict[FrameRef, int] = {}
        self._lent = collections.defaultdict[int, _Lent](_Lent)
        self._dead: collections.deque[int] = collections.deque()
        """The command of each array that has died. The collector adds to it at any moment."""
        self._arena, self._size = Arena(self._source.fd), 0


def _drop_pages(mapping: object, address: int, size: int) -> None:
    """The `mapping` may serve other arrays for ever, so this one's memory is given back by itself."""
    system.drop_private_pages(address, size)


def _before_fork() -> None:
    _lock.acquire()
    for loans in _open.copy():
        loans.detach()


os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)
