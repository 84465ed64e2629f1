"""Kernels that fill in samples. A target's samples lie together: level by level from its leaf up."""

import numpy as np

from ..jit import INT, INTS, kernel, step, types
from .lookup import ABSENT, Array

_ROWS_OUT = types.int32[::1]
_ROWS = _ROWS_OUT.copy(readonly=True)
_TABLE, _ROW_TABLE, _ODDS = (kind[:, ::1].copy(readonly=True) for kind in (INT, types.int32, types.float32))
_LEAVES_OUT, _SAMPLES_OUT = types.int32[:, ::1], INT[:, :, ::1]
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


@step(INTS, INT, INT, INT)
def _id_at(ids: Array, start: int, first_id: int, row: int) -> int:
    """Where a level's ids count up, working one out is much quicker than fetching it from memory."""
    return int(ids[row] if first_id == ABSENT else first_id + row - start)


@kernel(INTS, _ROWS, _TABLE, _ODDS, _ROW_TABLE, _ROWS, INT, INT, INT, INT[:, :], INT[:, :])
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

    A row of `levels` holds a level's first row, its width, its count of negatives, its heaviest id and, if its
    ids count up, the first. Without alias tables the draws are uniform. The second table leaves out the heaviest
    id, so that with either table at least half of the draws differ from the positive.
    """
    base = _mix(np.uint64(key) + np.uint64(stream) * _STEP)
    weighted = odds.shape[1] > 0
    for n in range(len(targets)):
        state = _mix(_mix(base + np.uint64(first + n) * _STEP) + np.uint64(targets[n]))
        row, at = targets[n], 0
        for level in range(len(levels)):
            start, width, first_id = levels[level, 0], levels[level, 1], levels[level, 4]
            positive = _id_at(ids, start, first_id, row)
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
                    negative = _id_at(ids, start, first_id, pick)
                drawn[n, at], labels[n, at] = negative, 0
                at += 1
            row = parents[row]


@kernel(INTS, _ROWS, _TABLE, _TABLE, _LEAVES_OUT, _SAMPLES_OUT)
def spread(ids: Array, parents: Array, levels: Array, values: Array, leaves: Array, out: Array) -> None:
    """Copy each target's `values` to its samples. With their `leaves`, which it uses up, lift them to each level."""
    width = values.shape[1]
    for n in range(len(values)):
        at = 0
        for level in range(len(levels)):
            end = at + 1 + levels[level, 2]
            if level == 0 or not len(leaves):
                for sample in range(at, end):
                    for f in range(width):
                        out[n, sample, f] = values[n, f]
            else:
                for f in range(width):
                    lifted = 0
                    if leaves[n, f] != ABSENT:
                        leaves[n, f] = parents[leaves[n, f]]
                        lifted = _id_at(ids, levels[level, 0], levels[level, 4], leaves[n, f])
                    out[n, at:end, f] = lifted
            at = end


@step(_ROWS, INTS, INT, INT)
def _find(places: Array, ordered: Array, least: int, key: int) -> int:
    """`Lookup.find` for one key."""
    if not len(ordered):
        return int(places[key - least] if least <= key and key - least < len(places) else ABSENT)
    low, high = 0, len(ordered) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ordered[middle] < key else (low, middle)
    return int(places[low] if ordered[low] == key else ABSENT)


@kernel(
    INTS,
    _ROWS,
    _TABLE,
    _ODDS,
    _ROW_TABLE,
    _ROWS,
    INTS,
    INT,
    _TABLE,
    _LEAVES_OUT,
    INT[:].copy(readonly=True),
    _ROWS_OUT,
    INT,
    INT,
    INT[:, ::1],
)
def sample(
    ids: Array,
    parents: Array,
    levels: Array,
    odds: Array,
    aliases: Array,
    places: Array,
    ordered: Array,
    least: int,
    users: Array,
    leaves: Array,
    targets: Array,
    rows: Array,
    key: int,
    first: int,
    out: Array,
) -> bool:
    """All of `layerwise_sample` in one call, since for a few targets each call costs as much as the work.

    Returns whether all was plain. If a target is no leaf's id it is not, and `out` is left unfilled; nor is it if
    a user value is negative. `rows` is room for the targets' rows.
    """
    signs = 0
    for n in range(len(targets)):
        place = _find(places, ordered, least, targets[n])
        if place == ABSENT:
            return False
        rows[n] = levels[0, 0] + place
        for f in range(users.shape[1]):
            signs |= users[n, f]
    each = out.reshape((len(targets), len(out) // max(1, len(targets)), out.shape[1]))
    spread(ids, parents, levels, users, leaves, each)
    draw(ids, parents, levels, odds, aliases, rows, key, 0, first, each[:, :, -2], each[:, :, -1])
    return signs >= 0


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
