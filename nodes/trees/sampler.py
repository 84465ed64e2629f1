"""Layer-wise sampling on arrays, for `TreeIndex.layerwise_sample` and `TreeSample`."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from headrace.engine import share

from ..extras import require
from .errors import TreeError
from .layout import Layout
from .lookup import ABSENT, Array

MOST_NEGATIVES = 0xFFFF

_NO_LEAVES = np.empty((0, 0), np.int32)


def key_from(seed: int, *path: int) -> int:
    """The key of a sampler's draws."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1, np.uint64).view(np.int64)[0])


class Sampler:
    """`counts` runs down from level `start`; levels past its end get one negative."""

    def __init__(self, tree: Layout, counts: Iterable[int], start: int, weighted: bool = False) -> None:
        if not 0 < start < tree.height:
            raise TreeError(f"sampling must start on a level from 1 to {tree.height - 1}, not on {start}")
        self._tree = tree
        shape = (2, len(tree.codes) if weighted else 0)
        odds, aliases = np.ones(shape, np.float32), np.zeros(shape, np.int32)
        levels = []
        for level, count in zip(range(start, tree.height), itertools.chain(counts, itertools.repeat(1))):  # noqa: B905
            rows = tree.level(level)
            ids, weights = tree.ids[rows], tree.probabilities[rows] if weighted else None
            heaviest = ABSENT
            if count:
                _check_drawable(level, ids, weights)
            if count and weights is not None:
                distinct, groups = np.unique(ids, return_inverse=True)
                heaviest = distinct[np.bincount(groups, weights).argmax()]
                _fill_table(weights, odds[0, rows], aliases[0, rows])
                _fill_table(np.where(ids == heaviest, 0, weights), odds[1, rows], aliases[1, rows])
            counts_up = (np.diff(ids) == 1).all()
            levels.append((rows.start, len(ids), count, heaviest, ids[0] if counts_up else ABSENT))
        self._levels = np.array(levels[::-1], np.int64)
        self._tables = tree.ids, tree.parents, self._levels, *share((odds, aliases))
        self._lookup = tree.leaves.places, tree.leaves.ordered, tree.leaves.least
        self.counts: list[int] = self._levels[::-1, 2].tolist()
        self.samples_per_target = sum(self.counts) + len(self.counts)

    def draw(self, targets: Array, key: int, stream: int, first: int, ids: Array, labels: Array) -> None:
        """Fill `ids` and `labels`, which have a row for each target. `targets` are rows of leaves."""
        _kernels().draw(*self._tables, targets, key, stream, first, ids, labels)

    def spread(self, values: Array, leaves: Array | None, out: Array) -> None:
        """Fill `out[n, sample]` with `values[n]`; if `leaves` has their rows, with their ancestors' ids."""
        leaves = _NO_LEAVES if leaves is None else leaves.copy()
        _kernels().spread(*self._tables[:3], np.ascontiguousarray(values), leaves, out)

    def sample(self, users: Array, targets: Array, lift: bool, key: int, first: int) -> tuple[Array, bool]:
        """Rows of `[user values, node id, label]`, and whether all targets are leaf ids and no value is negative."""
        count, width = users.shape
        leaves = self._tree.find_leaves(users).copy() if lift else _NO_LEAVES
        out = np.empty((count * self.samples_per_target, width + 2), np.int64)
        given = np.ascontiguousarray(users), leaves, targets, np.empty(count, np.int32), key, first, out
        return out, _kernels().sample(*self._tables + self._lookup + given)


@functools.cache
def _kernels() -> Any:
    require("numba", "trees")
    from . import draws

    return draws


def _check_drawable(level: int, ids: Array, weights: Array | None) -> None:
    if weights is not None:
        if not ((weights >= 0) & np.isfinite(weights)).all():
            raise TreeError(f"level {level} has a probability that is negative or not finite")
        ids = ids[weights > 0]
    if not len(ids) or (ids == ids[0]).all():
        which = "" if weights is None else " with a probability above 0"
        raise TreeError(
            f"negatives cannot be drawn on level {level}, which has fewer than two distinct ids{which}; "
            "give that level a count of 0, or start below it"
        )


def _fill_table(weights: Array, odds: Array, aliases: Array) -> None:
    shares = weights.astype(np.float64)
    shares *= len(shares) / shares.sum()
    is_light = shares < min(1, shares.max())
    light, heavy = (np.flatnonzero(side).astype(np.int32) for side in (is_light, ~is_light))
    _kernels().fill_alias_table(shares, light, heavy, odds, aliases)
