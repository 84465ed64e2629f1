"""The one keeper of random state: the global generators of `random`, numpy and torch, and those that a step holds."""

import ctypes
import functools
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..pickling.content import is_generator
from ..world.imports import when_imported
from ..world.reach import Reach

Generators = tuple[Any, Any, Any]
"""The states of the global generators. That of torch may also be a seed, or None if nothing is known of it."""

_TWISTER_BYTES = 624 * 4 + 4
"""A Mersenne Twister's words, and its place among them."""
_awaiting_torch: Any = None
"""The state that torch is to have as soon as it is imported."""


def seed_generators(python: int | bytes, numpy: Any, torch: int | None) -> None:
    """Seed the global generators. Without a seed, that of torch is left alone."""
    random.seed(python)
    np.random.seed(numpy)
    if torch is not None:
        _set_torch(torch)


def seed_from(source: np.random.Generator) -> None:
    seed = source.bit_generator.random_raw(2).view(np.uint32)
    seed_generators(seed.tobytes(), seed, int(seed.view(np.uint64)[0]))


def set_generators_aside(with_torch: bool = True) -> Callable[[], None]:
    """Return a call that puts the global generators back as they are now. Until then their states are undefined.

    This is several times as fast as saving and loading them.
    """
    pythons, put_numpy_back, torchs = (
        random.getstate(),
        _set_numpy_aside(),
        _get_torch() if with_torch else None,
    )

    def put_back() -> None:
        random.setstate(pythons)
        put_numpy_back()
        if with_torch:
            _set_torch(torchs)

    return put_back


def save_generators() -> Generators:
    return random.getstate(), np.random.get_state(), _get_torch()


def load_generators(states: Generators) -> None:
    if states[0] is not None:
        random.setstate(states[0])
    if states[1] is not None:
        np.random.set_state(states[1])
    _set_torch(states[2])


def _set_numpy_aside() -> Callable[[], None]:
    """A twister's `get_state` and `set_state` take longer than a small batch, so this copies its memory."""
    bits = np.random.get_bit_generator()
    if type(bits) is not np.random.MT19937:
        return functools.partial(np.random.set_state, np.random.get_state(legacy=False))
    address = bits.ctypes.state_address
    words = ctypes.string_at(address, _TWISTER_BYTES)
    # Normals are made in pairs. A spare one is state too, and drawing it leaves the words as they are.
    normal = np.random.standard_normal()
    was_spare = words == ctypes.string_at(address, _TWISTER_BYTES)

    def put_back() -> None:
        ctypes.memmove(address, words, _TWISTER_BYTES)
        # This forgets any spare normal.
        np.random.set_bit_generator(bits)
        if was_spare:
            np.random.set_state({**np.random.get_state(legacy=False), "has_gauss": 1, "gauss": normal})

    return put_back


def _get_torch() -> Any:
    torch = sys.modules.get("torch")
    return _awaiting_torch if torch is None else torch.default_generator.get_state().numpy()


def _set_torch(state: Any) -> None:
    global _awaiting_torch
    if (torch := sys.modules.get("torch")) is None:
        _awaiting_torch = state
        _watch_torch()
    elif isinstance(state, int):
        torch.default_generator.manual_seed(state)
    elif state is not None:
        torch.set_rng_state(torch.from_numpy(state))


@functools.cache
def _watch_torch() -> None:
    when_imported("torch", lambda: _set_torch(_awaiting_torch))


def part_ways(roots: Iterable[object], *path: int) -> None:
    """Move each generator that these objects hold to a stream of its own, fixed by its state and `path`."""
    for held in filter(is_generator, Reach(roots).objects):
        if isinstance(held, np.random.BitGenerator):
            held.state = type(held)([*held.random_raw(2).tolist(), *path]).state
        elif isinstance(held, random.Random):
            held.seed(f"{held.getrandbits(128)}{path}")
        elif hasattr(held, "manual_seed") and hasattr(held, "get_state"):
            held.manual_seed(random.Random(f"{held.get_state().tolist()}{path}").getrandbits(63))
