"""K-means with fixed cluster sizes, on many equally large groups of points at once."""

import numpy as np

from .lookup import Array

_ROUNDS = 12


def cluster_evenly(points: Array, sizes: Array, rng: np.random.Generator) -> Array:
    """For `points[group, member]`, an order of each group's members that lists cluster after cluster."""
    points = points - points.mean(axis=1, keepdims=True)
    scale = np.abs(points).max(axis=(1, 2), keepdims=True)
    points = (points / np.where(scale > 0, scale, 1)).astype(np.float32)
    clusters = _assign(points, _far_apart(points, len(sizes), rng), sizes)
    unsettled = np.arange(len(points))
    for _ in range(_ROUNDS):
        before = clusters[unsettled]
        membership = before[:, None, :] == np.arange(len(sizes))[:, None]
        centres = membership.astype(np.float32) @ points / sizes.astype(np.float32)[:, None]
        clusters[unsettled] = after = _assign(points, centres, sizes)
        moved = (after != before).any(axis=1)
        if not moved.any():
            break
        if not moved.all():
            unsettled, points = unsettled[moved], points[moved]
    return np.argsort(clusters, axis=1, kind="stable")


def _far_apart(points: Array, count: int, rng: np.random.Generator) -> Array:
    """A random member of each group, and then always the one farthest from those taken."""
    groups, size, _ = points.shape
    every, lengths = np.arange(groups), np.einsum("gmd,gmd->gm", points, points)
    centres = [points[every, rng.integers(size, size=groups)]]
    nearest = np.full((groups, size), np.inf)
    while len(centres) < count:
        nearest = np.minimum(nearest, lengths + _costs(points, centres[-1][:, None])[:, 0])
        centres.append(points[every, nearest.argmax(axis=1)])
    return np.stack(centres, axis=1)


def _costs(points: Array, centres: Array) -> Array:
    """`[group, centre, member]`: the squared distance, less the member's own squared length."""
    return np.asarray((centres**2).sum(axis=2, keepdims=True) - 2 * centres @ points.transpose(0, 2, 1))


def _assign(points: Array, centres: Array, sizes: Array) -> Array:
    """Each cluster in turn takes the free members that would lose most by going to a later one."""
    costs = _costs(points, centres)
    best_later = np.minimum.accumulate(costs[:, :0:-1], axis=1)[:, ::-1]
    last = len(sizes) - 1
    clusters = np.full(points.shape[:2], last)
    for cluster, size in enumerate(sizes[:-1]):
        loss = np.where(clusters == last, costs[:, cluster] - best_later[:, cluster], np.inf)
        np.put_along_axis(clusters, np.argpartition(loss, size - 1, axis=1)[:, :size], cluster, axis=1)
    return clusters
