"""Kernels that fill in samples. A target's samples lie together: level by level from its leaf up."""

import numpy as np

from .compiled import INT, INTS, INTS_OUT, kernel, step, types
from .lookup import ABSENT, Array

_ROWS_OUT = types.int32[::1]
_ROWS = _ROWS_OUT.copy(readonly=True)
_TABLE, _ROW_TABLE, _ODDS = (kind[:, ::1].copy(readonly=True) for kind in (INT, types.int32, types.float32))
_STEP = np.uint64(0x9E3779B97F4A7C15)


@step(types.uint64)
def _mix(x: np.uint64) -> np.uint64:
    """SplitMix64's output function. `_mix(seed + n * _STEP)` is that generator's n-th number."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@step(types.uint64)
def _fraction(x: np.uint64) -> float:
    return np.int64(_mix(x) >> np.uint64(11)) * 2.0**-53


@kernel(
    INTS,
    _ROWS,
    _TABLE,
    _ODDS,
    _ROW_TABLE,
    _ROWS,
    types.uint64,
    INT,
    INT,
    INT[:, :],
    INT[:, :],
)
def draw(
    ids: Array,
    parents: Array,
    levels: Array,
    odds: Array,
    aliases: Array,
    targets: Array,
    key: int,
    stream: int,
    first: int,
    drawn: Array,
    labels: Array,
) -> None:
    """The n-th target's draws depend only on it, `key`, `stream` and `first + n`.

    A row of `levels` holds a level's first row, its width, its count of negatives and its heaviest id. Without
    alias tables the draws are uniform. The second table leaves out the heaviest id, so that with either table
    at least half of the draws differ from the positive.
    """
    base = _mix(np.uint64(key) + np.uint64(stream) * _STEP)
    weighted = odds.shape[1] > 0
    for n in range(len(targets)):
        state = _mix(_mix(base + np.uint64(first + n) * _STEP) + np.uint64(targets[n]))
        row, at = targets[n], 0
        for level in range(len(levels)):
            start, width, positive = levels[level, 0], levels[level, 1], ids[row]
            table = 1 if positive == levels[level, 3] else 0
            drawn[n, at], labels[n, at] = positive, 1
            at += 1
            for _ in range(levels[level, 2]):
                negative = positive
                while negative == positive:
                    state += _STEP
                    pick = start + int(_fraction(state) * width)
                    if weighted:
                        state += _STEP
                        if _fraction(state) >= odds[table, pick]:
                            pick = start + aliases[table, pick]
                    negative = ids[pick]
                drawn[n, at], labels[n, at] = negative, 0
                at += 1
            row = parents[row]


@kernel(INTS, _ROWS, _TABLE, _TABLE, _ROW_TABLE, INTS_OUT, _ROWS_OUT, INT[:, :, ::1])
def spread(
    ids: Array,
    parents: Array,
    levels: Array,
    values: Array,
    leaves: Array,
    current: Array,
    rows: Array,
    out: Array,
) -> None:
    """Copy each target's `values` to its samples. With their `leaves`, lift them to each sample's level.

    `current` and `rows` are room for one target's values.
    """
    width = values.shape[1]
    for n in range(len(values)):
        at = 0
        for level in range(len(levels)):
            for f in range(width):
                if level == 0:
                    current[f] = values[n, f]
                    rows[f] = leaves[n, f] if len(leaves) else ABSENT
                elif rows[f] != ABSENT:
                    rows[f] = parents[rows[f]]
                    current[f] = ids[rows[f]]
                elif len(leaves):
                    current[f] = 0
            for _ in range(levels[level, 2] + 1):
                for f in range(width):
                    out[n, at, f] = current[f]
                at += 1


@kernel(types.float64[::1], _ROWS, _ROWS, types.float32[::1], _ROWS_OUT)
def fill_alias_table(shares: Array, light: Array, heavy: Array, odds: Array, aliases: Array) -> None:
    """Walker's method. `shares` average 1; `light` lists those below 1, and `heavy` the others."""
    donor = 0
    for needy in light:
        while donor < len(heavy):
            odds[needy], aliases[needy] = shares[needy], heavy[donor]
            shares[heavy[donor]] -= 1 - shares[needy]
            if shares[heavy[donor]] >= 1 or donor == len(heavy) - 1:
                break
            needy = heavy[donor]
            donor += 1
