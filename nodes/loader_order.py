"""What makes a `Loader` repeat itself: seeds, private states of the global generators, and equal shares."""

import contextlib
import hashlib
import itertools
import random
import sys
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def mix(*path: int | str) -> int:
    """A seed of 62 bits. Saved positions rely on this never changing."""
    return int.from_bytes(hashlib.blake2b(repr(path).encode(), digest_size=8).digest()) >> 2


class Dice:
    """The global generators of `random`, numpy and, if it is in use, torch."""

    def __init__(self, with_torch: bool) -> None:
        self._torch = sys.modules["torch"].default_generator if with_torch else None

    def seed(self, seeds: int | Sequence[int]) -> None:
        """With one seed for each generator, or with one from which those follow."""
        if isinstance(seeds, int):
            seeds = mix(seeds, "random"), mix(seeds, "numpy"), seeds
        random.seed(seeds[0])
        np.random.seed(divmod(seeds[1], 2**32))
        if self._torch is not None:
            self._torch.manual_seed(seeds[2])

    def draw(self) -> tuple[int, int, int]:
        """A seed from each generator."""
        from_torch = 0 if self._torch is None else draw_seed(self._torch)
        return random.getrandbits(62), int(np.random.randint(2**62)), from_torch

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Put the generators back afterwards."""
        states = self._save()
        try:
            yield
        finally:
            self._load(states)

    def apart(self, items: Iterator[T], seed: int) -> Iterator[T]:
        """Advance `items` on states of its own, so that it and other code do not change each other's draws."""
        with self.kept():
            self.seed(seed)
            states = self._save()
        while True:
            with self.kept():
                self._load(states)
                taken = list(itertools.islice(items, 1))
                states = self._save()
            if not taken:
                return
            yield taken.pop()

    def _save(self) -> tuple[Any, Any, Any]:
        return random.getstate(), np.random.get_state(legacy=False), self._torch and self._torch.get_state()

    def _load(self, states: tuple[Any, Any, Any]) -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if self._torch is not None:
            self._torch.set_state(states[2])


class Indices:
    """The default sampler. It shuffles with numpy's global generator, whose stream no release changes."""

    def __init__(self, dataset: Sized, shuffle: bool) -> None:
        self._dataset = dataset
        self._shuffle = shuffle

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[int]:
        return map(int, np.random.permutation(len(self))) if self._shuffle else iter(range(len(self)))


def draw_seed(generator: Any) -> int:
    """From a generator of numpy or torch. From torch's it takes just what a DataLoader takes for a pass."""
    if isinstance(generator, np.random.Generator):
        return int(generator.integers(2**63))
    torch = sys.modules["torch"]
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def groups(items: Iterable[T], size: int, drop_last: bool = False) -> Iterator[list[T]]:
    unread = iter(items)
    while len(group := list(itertools.islice(unread, size))) == size:
        yield group
    if group and not drop_last:
        yield group


def count_groups(length: int, size: int, drop_last: bool) -> int:
    return length // size if drop_last else -(length // -size)


def share_of(items: Iterable[T], rank: int, world_size: int, drop_last: bool) -> Iterator[T]:
    """Every `world_size`-th item. A last, short round is dropped, or filled up with the first items."""
    if world_size == 1:
        yield from items
        return
    first: list[T] = []
    for group in groups(items, world_size, drop_last):
        first = first or group
        yield group[rank] if rank < len(group) else first[(rank - len(group)) % len(first)]
