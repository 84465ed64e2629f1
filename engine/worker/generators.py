"""An interceptor's random generators: the global ones of `random`, numpy and torch, and those that a step holds."""

import functools
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..pickling.content import is_generator
from ..world.imports import when_imported
from ..world.reach import Reach

Generators = tuple[Any, Any, Any]
"""The states of the global generators. That of torch may also be a seed, or None if nothing is known of it."""

_awaiting_torch: Any = None
"""The state that torch is to have as soon as it is imported."""


def seed_generators(source: np.random.Generator) -> None:
    seed = source.bit_generator.random_raw(2).view(np.uint32)
    random.seed(seed.tobytes())
    np.random.seed(seed)
    _set_torch(int(seed.view(np.uint64)[0]))


def save_generators() -> Generators:
    torch = sys.modules.get("torch")
    return (
        random.getstate(),
        np.random.get_state(),
        torch.get_rng_state().numpy() if torch else _awaiting_torch,
    )


def load_generators(states: Generators) -> None:
    if states[0] is not None:
        random.setstate(states[0])
    if states[1] is not None:
        np.random.set_state(states[1])
    _set_torch(states[2])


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
