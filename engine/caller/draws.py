"""The caller's global random generators, which a source that is fed by the caller draws from.

A thread cannot have generators of its own. So a cut holds the caller's as they were when the epoch began, and a
resume sets them again, while the caller waits for the source to come back to its place.
"""

import contextlib
import pickle
import secrets
from collections.abc import Iterator

from ..pickling.content import checksum
from ..worker.generators import Generators, load_generators, save_generators


class CallerDraws:
    """Owns a copy of the caller's generators as they were when the epoch began."""

    def __init__(self) -> None:
        if save_generators()[2] is None:  # the source may import torch
            load_generators((None, None, secrets.randbits(63)))
        self._at_start = save_generators()

    def saved(self) -> bytes | None:
        """None if nobody has drawn since, for then the source has no need of them."""
        return pickle.dumps(self._at_start, 5) if any(_drawn_since(self._at_start)) else None

    @contextlib.contextmanager
    def repeated(self, saved: bytes) -> Iterator[None]:
        """A generator that the block draws from stays so, for the source goes on. The others are put back."""
        own, then = self._at_start, pickle.loads(saved)
        load_generators(then)
        before = save_generators()
        try:
            yield
        finally:
            drawn = _drawn_since(before)
            self._at_start = _choose(drawn, then, own)
            load_generators(_choose(drawn, save_generators(), own))


def _drawn_since(then: Generators) -> list[bool]:
    return [checksum(old) != checksum(new) for old, new in zip(then, save_generators(), strict=True)]


def _choose(firsts: list[bool], first: Generators, second: Generators) -> Generators:
    python, numpy, torch = (
        one if chosen else other for chosen, one, other in zip(firsts, first, second, strict=True)
    )
    return python, numpy, torch
