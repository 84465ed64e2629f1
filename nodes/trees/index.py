"""`TreeIndex`: Paddle's methods on lists, and stricter ones on arrays."""

import operator
import os
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from headrace.engine import share

from .errors import TreeError
from .files import read_tree, write_tree
from .layout import Layout
from .lookup import ABSENT, Array, integers, ranges
from .sampler import MOST_NEGATIVES, Sampler, key_from


class IndexNode:
    """A node, as Paddle's methods return it."""

    __slots__ = ("_fields",)

    def __init__(self, fields: tuple[int, bool, float]) -> None:
        self._fields = fields

    def id(self) -> int:
        return self._fields[0]

    def is_leaf(self) -> bool:
        return self._fields[1]

    def probability(self) -> float:
        return self._fields[2]

    def __repr__(self) -> str:
        return "IndexNode(id={}, is_leaf={}, probability={})".format(*self._fields)


class Descendants(NamedTuple):
    """The n-th node's descendants are `codes[offsets[n] : offsets[n + 1]]`."""

    codes: Array
    offsets: Array


class TreeIndex:
    """A tree with items at its leaves. A node's *code* is its position, and its *id* is its embedding row.

    Methods with Paddle's names keep its conventions. The others take and return arrays, and refuse what is not
    in the tree. Interceptors that are given the tree all use one copy of it.
    """

    def __init__(self, name: str, path: str | os.PathLike[str]) -> None:
        self._adopt(name, read_tree(Path(path)))

    @classmethod
    def of_layout(cls, name: str, layout: Layout) -> Self:
        tree = cls.__new__(cls)
        tree._adopt(name, layout)
        return tree

    def _adopt(self, name: str, layout: Layout) -> None:
        self.name = name
        self.layout: Layout = share(layout)
        self._sampler: Sampler | None = None
        self._key: int | None = None
        self._targets_sampled = 0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write Paddle's format, compressed if the name ends in `.gz`."""
        write_tree(self.layout, Path(path))

    def __repr__(self) -> str:
        shape = f"height {self.height()}, branch {self.branch()}, {len(self.layout.items)} leaves"
        return f"<TreeIndex {self.name!r}: {shape}>"

    # On arrays

    def leaf_ids(self, items: npt.ArrayLike | None = None) -> Array:
        """The ids of the leaves that hold these items; by default of all leaves, from left to right."""
        tree = self.layout
        return self.layer_ids(tree.height - 1) if items is None else tree.ids[tree.item_rows(items)]

    def item_ids(self, leaf_ids: npt.ArrayLike | None = None) -> Array:
        """The items at these leaves; by default at all leaves, from left to right."""
        tree = self.layout
        return tree.items_at(slice(None) if leaf_ids is None else tree.leaf_rows(leaf_ids) - tree.first_leaf)

    def layer_codes(self, level: int) -> Array:
        return self.layout.codes[self.layout.level(level)].copy()

    def layer_ids(self, level: int) -> Array:
        return self.layout.ids[self.layout.level(level)].copy()

    def node_ids(self, codes: npt.ArrayLike) -> Array:
        return self.layout.ids[self.layout.code_rows(codes)]

    def probabilities(self, codes: npt.ArrayLike) -> Array:
        return self.layout.probabilities[self.layout.code_rows(codes)]

    def ancestor_codes(self, leaf_ids: npt.ArrayLike, level: int) -> Array:
        return self.layout.codes[self.layout.climb(self.layout.leaf_rows(leaf_ids), level)]

    def ancestor_ids(self, leaf_ids: npt.ArrayLike, level: int) -> Array:
        return self.layout.ids[self.layout.climb(self.layout.leaf_rows(leaf_ids), level)]

    def travel_codes(self, leaf_ids: npt.ArrayLike, start_level: int = 0) -> Array:
        """Along a new last axis, the codes from each leaf up to `start_level`."""
        return self.layout.codes[self._paths(leaf_ids, start_level)]

    def travel_ids(self, leaf_ids: npt.ArrayLike, start_level: int = 0) -> Array:
        return self.layout.ids[self._paths(leaf_ids, start_level)]

    def children_codes(self, codes: npt.ArrayLike, level: int) -> Descendants:
        """Each node's descendants on a level. A node that is not above the level has none."""
        tree = self.layout
        tree.level(level)
        rows = tree.code_rows(codes).ravel()
        steps = int(level) - tree.level_of(rows)
        bounds = np.stack([rows, rows + (steps > 0)])
        for step in range(steps.max(initial=0)):
            bounds = np.where(step < steps, tree.first_child(bounds), bounds)
        counts = bounds[1] - bounds[0]
        return Descendants(tree.codes[ranges(bounds[0], counts)], np.concatenate([[0], counts.cumsum()]))

    def _paths(self, leaf_ids: npt.ArrayLike, start_level: int) -> Array:
        tree = self.layout
        tree.level(start_level)
        path = [tree.leaf_rows(leaf_ids)]
        for _ in range(start_level, tree.height - 1):
            path.append(tree.parents[path[-1]])
        return np.stack(path, axis=-1)

    # Paddle's

    def height(self) -> int:
        return self.layout.height

    def branch(self) -> int:
        return self.layout.branch

    def total_node_nums(self) -> int:
        return len(self.layout.codes)

    def emb_size(self) -> int:
        return int(self.layout.ids.max()) + 1

    def get_all_leafs(self) -> list[IndexNode]:
        return self._nodes(np.arange(self.layout.first_leaf, len(self.layout.codes)))

    def get_nodes(self, codes: Sequence[int] | Array) -> list[IndexNode]:
        """An absent code gives the fake node: id 0, no leaf, probability 0."""
        return self._nodes(self.layout.find_codes(integers(codes, "codes", signed=False)))

    def get_layer_codes(self, level: int) -> list[int]:
        return list(self.layer_codes(level).tolist()) if 0 <= level < self.height() else []

    def get_travel_codes(self, id: int, start_level: int = 0) -> list[int]:
        tree = self.layout
        code = int(tree.codes[tree.leaf_rows(integers(id, "ids", signed=False))])
        tree.level(min(start_level, 0))
        return [*self.get_travel_path(code, 0), 0][: max(0, tree.height - operator.index(start_level))]

    def get_ancestor_codes(self, ids: Sequence[int] | Array, level: int) -> list[int]:
        """An id that is no leaf's gives the largest code plus 1. A level outside the tree means the leaves'."""
        tree = self.layout
        leaves = tree.find_leaves(integers(ids, "ids", signed=False))
        rows = tree.climb(leaves, level) if 0 <= level < tree.height else leaves
        codes = tree.codes[rows].view(np.uint64)
        codes[leaves == ABSENT] = int(tree.codes[-1]) + 1
        return codes.tolist()  # type: ignore[no-any-return]

    def get_pi_relation(self, ids: Sequence[int] | Array, level: int) -> dict[int, int]:
        return dict(zip(map(int, ids), self.get_ancestor_codes(ids, level), strict=True))

    def get_children_codes(self, ancestor: int, level: int) -> list[int]:
        """All descendants on that level of the node with the code `ancestor`."""
        code = integers([ancestor], "codes", signed=False)
        if self.layout.find_codes(code)[0] == ABSENT or not 0 <= level < self.height():
            return []
        return self.children_codes(code, level).codes.tolist()  # type: ignore[no-any-return]

    def get_travel_path(self, child: int, ancestor: int) -> list[int]:
        """The codes from `child` upward, for as long as they exceed `ancestor`."""
        child, branch, path = operator.index(child), self.layout.branch, []
        if min(child, ancestor) < 0:
            raise TypeError(f"codes cannot be negative, but one is {min(child, ancestor)}")
        while child > ancestor:
            path.append(child)
            child = (child - 1) // branch
        return path

    def init_layerwise_sampler(
        self, layer_sample_counts: Iterable[int], start_sample_layer: int = 1, seed: int = 0
    ) -> None:
        """The counts run down from the start level; further levels get 1. `seed=0` means fresh entropy."""
        if self._sampler is not None:
            raise AssertionError("this TreeIndex has a sampler already; init_layerwise_sampler works once")
        counts = [_sixteen_bits(count, "a count") for count in layer_sample_counts]
        self._key = key_from(int(seed)) if _sixteen_bits(seed, "the seed") else None
        self._sampler = Sampler(self.layout, counts, operator.index(start_sample_layer))

    def layerwise_sample(
        self, user_input: npt.ArrayLike, index_input: npt.ArrayLike, with_hierarchy: bool = False
    ) -> Array:
        """Rows of `[user values, node id, label]`: for each target from its leaf up, positive then negatives."""
        if self._sampler is None:
            raise TreeError("call init_layerwise_sampler before layerwise_sample")
        targets = integers(index_input, "targets")
        users = _user_rows(user_input, targets)
        key = secrets.randbits(63) if self._key is None else self._key  # copies in workers must differ too
        samples, plain = self._sampler.sample(users, targets, with_hierarchy, key, self._targets_sampled)
        if not plain:  # no error if the value is one from 2**63 on, which has wrapped round
            self.layout.leaf_rows(integers(index_input, "targets", signed=False))
            integers(user_input, "user values", signed=False)
        self._targets_sampled += len(targets)
        return samples

    def _nodes(self, rows: Array) -> list[IndexNode]:
        tree, present = self.layout, rows != ABSENT
        ids, probabilities = (np.where(present, each[rows], 0) for each in (tree.ids, tree.probabilities))
        fields = zip(ids.tolist(), (rows >= tree.first_leaf).tolist(), probabilities.tolist(), strict=True)
        return list(map(IndexNode, fields))


def _sixteen_bits(value: int, what: str) -> int:
    if not 0 <= operator.index(value) <= MOST_NEGATIVES:
        raise TypeError(f"{what} must be from 0 to {MOST_NEGATIVES}, not {value}")
    return int(value)


def _user_rows(user_input: Any, targets: Array) -> Array:
    try:
        users = integers(user_input, "user values")
    except ValueError:
        raise TreeError("the rows of user values differ in length") from None
    if users.ndim != 2 or targets.ndim != 1 or len(targets) != len(users):
        if users.shape == targets.shape == (0,):
            return users.reshape(0, 0)
        raise TreeError(
            f"each target needs one row of user values, but the targets have the shape {targets.shape} "
            f"and the user values {users.shape}"
        )
    return users
