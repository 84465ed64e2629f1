"""`BeamSearch`: retrieval from a tree, level by level."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

import numpy as np

from headrace.engine import GraphError, NodeOptions, Transform, check_count

from ..collate import uncollate
from ..columns import Columns
from ..functions import Calling, build
from .errors import TreeError
from .index import TreeIndex
from .lookup import Array, ranges


class BeamSearch(Calling[Any, Columns], Transform[Any, Columns]):
    """The `k` best leaves for each user of a batch. Call it on a batch, or use it as a node on batches.

    `score(users, node_ids)` gets the batch as it came and a row of candidates for each user, once on each
    level, and returns a score for each candidate. `width` nodes are kept on the way down; by default `k`.
    """

    def __init__(
        self,
        tree: TreeIndex,
        score: Callable[..., Any],
        k: int,
        *,
        width: int | None = None,
        **options: Unpack[NodeOptions],
    ) -> None:
        super().__init__(score, **options)
        if not isinstance(tree, TreeIndex):
            raise GraphError(f"BeamSearch takes a TreeIndex, not {tree!r}")
        self._tree = tree.layout
        self._k = check_count("BeamSearch", "k", k)
        self._width = self._k if width is None else check_count("BeamSearch", "width", width, least=self._k)

    def settings(self) -> Mapping[str, object]:
        return {"checksum of the tree": self._tree.checksum(), "k": self._k, "width": self._width}

    def __call__(self, users: Any) -> Columns:
        """`leaf_ids`, `item_ids` and `scores`, each with a row for each user, the best first."""
        tree, count = self._tree, _count(users)
        widths = np.diff(tree.starts)
        level = next((n for n, width in enumerate(widths) if width > self._width), tree.height - 1)
        rows = np.tile(np.arange(tree.starts[level], tree.starts[level + 1]), (count, 1))
        kept, scores = self._best(users, rows, np.ones(rows.shape, bool))
        for _ in range(level + 1, tree.height if count else 0):
            kept, scores = self._best(users, *self._children(kept))
        kept = kept[:, : self._k]
        items = tree.items_at(kept - tree.first_leaf)
        return Columns(leaf_ids=tree.ids[kept], item_ids=items, scores=scores[:, : self._k])

    def apply(self, item: Any) -> Columns:
        """The batch's own columns, or the batch as `users`, beside the results."""
        given, found = item if isinstance(item, Mapping) else {"users": item}, self(item)
        if taken := sorted(found.keys() & given.keys()):
            raise TreeError(f"BeamSearch adds the column {taken[0]!r}, which the batch has already")
        return Columns({**{name: _column(values) for name, values in given.items()}, **found})

    def _children(self, kept: Array) -> tuple[Array, Array]:
        """Each user's candidates, padded at the end with repeats of the first, and which of them are real."""
        first = self._tree.first_child(kept)
        counts = self._tree.first_child(kept + 1) - first
        totals = counts.sum(axis=1)
        real = np.arange(totals.max()) < totals[:, None]
        rows = np.repeat(first[:, :1], real.shape[1], axis=1)
        rows[real] = ranges(first.ravel(), counts.ravel())
        return rows, real

    def _best(self, users: Any, rows: Array, real: Array) -> tuple[Array, Array]:
        """Every kept node has a child, so the real candidates always fill the beam."""
        scores = np.asarray(build(self.fn)(users, self._tree.ids[rows]) if len(rows) else rows, np.float64)
        if scores.shape != rows.shape:
            raise TreeError(
                f"score was given node ids of the shape {rows.shape}, but returned {scores.shape}"
            )
        if np.isnan(scores).any():
            raise TreeError(f"score returned NaN for the node {self._tree.ids[rows[np.isnan(scores)][0]]}")
        best = np.argsort(np.where(real, -scores, np.inf), axis=1, kind="stable")[:, : self._width]
        return np.take_along_axis(rows, best, axis=1), np.take_along_axis(scores, best, axis=1)


def _count(users: Any) -> int:
    parts = users.values() if isinstance(users, Mapping) else users if _is_columns(users) else [users]
    lengths = {len(part) if isinstance(part, list | tuple | range) or np.ndim(part) else -1 for part in parts}
    if len(lengths) != 1 or -1 in lengths:
        raise TypeError(
            "BeamSearch takes a batch of users: a list, an array, or equally long columns; put Batch before it"
        )
    return lengths.pop()


def _is_columns(users: Any) -> bool:
    """Whether this is what `Batch(collate=True)` makes of tuples."""
    return isinstance(users, tuple) and any(isinstance(part, np.ndarray) and part.ndim for part in users)


def _column(values: Any) -> Any:
    """A list stays a list of the same objects."""
    if _is_columns(values):
        values = list(uncollate(values))
    return np.fromiter(values, object, len(values)) if isinstance(values, list | tuple) else values
