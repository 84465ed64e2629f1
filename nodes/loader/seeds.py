"""What makes a `Loader` repeat itself: seeds, and private states of the global generators."""

import contextlib
import functools
import hashlib
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from headrace.engine import seed_generators, set_generators_aside


def mix(*path: int | str) -> int:
    """A seed of 62 bits. Saved positions rely on this never changing."""
    return int.from_bytes(hashlib.blake2b(repr(path).encode(), digest_size=8).digest()) >> 2


class Seeder:
    """Gives each piece of a `Loader`'s work its own stream from the global generators, torch's too if it is in use."""

    def __init__(self, with_torch: bool) -> None:
        self._torch = sys.modules["torch"].default_generator if with_torch else None

    def seed(self, seeds: int | Sequence[int]) -> None:
        """With one seed for each generator, or with one from which those follow."""
        if isinstance(seeds, int):
            seeds = mix(seeds, "random"), mix(seeds, "numpy"), seeds
        seed_generators(seeds[0], divmod(seeds[1], 2**32), None if self._torch is None else seeds[2])

    def draw(self) -> tuple[int, int, int]:
        """A seed from each generator."""
        from_torch = 0 if self._torch is None else draw_seed(self._torch)
        return random.getrandbits(62), int(np.random.randint(2**62)), from_torch

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Put the generators back afterwards. The block must begin by seeding them."""
        put_back = set_generators_aside(self._torch is not None)
        try:
            yield
        finally:
            put_back()

    def apart[T](self, items: Iterator[T], seed: int) -> Iterator[T]:
        """Advance `items` on states of its own, so that it and other code do not change each other's draws."""
        resume: Callable[[], None] = functools.partial(self.seed, seed)
        while True:
            with self.kept():
                resume()
                taken = list(itertools.islice(items, 1))
                resume = set_generators_aside(self._torch is not None)
            if not taken:
                return
            yield taken.pop()


def draw_seed(generator: Any) -> int:
    """From a generator of numpy or torch. From torch's it takes just what a DataLoader takes for a pass."""
    if isinstance(generator, np.random.Generator):
        return int(generator.integers(2**63))
    torch = sys.modules["torch"]
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))
