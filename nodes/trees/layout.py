"""A tree as arrays. Nodes are sorted by code, and a node's *row* is its place in that order.

So each level is a range of rows, and so are a node's descendants on any level. The leaves are the last level,
and every other node has a child.
"""

import zlib
from typing import Any

import numpy as np

from .errors import TreeError
from .lookup import ABSENT, Array, Lookup, integers, utf8


class Layout:
    """`items` holds the user's id for each leaf, as int64 or UTF-8 bytes; None means the leaves' own ids."""

    def __init__(
        self, branch: int, codes: Array, ids: Array, probabilities: Array, items: Array | None
    ) -> None:
        self.branch = branch
        self.codes = codes
        self.ids = ids
        self.probabilities = probabilities
        self.parents = _parent_rows(codes, branch)
        self.starts = _level_starts(codes, branch)
        """The first row of each level, and then the number of rows."""
        self.height = len(self.starts) - 1
        self.first_leaf = self.starts[-2]
        if self.parents[-1] + 1 < self.first_leaf:
            raise _childless(codes[self.parents[-1] + 1])
        self.leaves = Lookup(ids[self.first_leaf :])
        if self.leaves.repeated:
            raise TreeError(f"two leaves have the id {self.leaves.repeated[0]}")
        self.items = ids[self.first_leaf :] if items is None else items
        self.has_items = items is not None
        self._items = self.leaves if items is None else Lookup(items)

    def level(self, level: int) -> slice:
        if not 0 <= level < self.height:
            raise TreeError(f"the tree has the levels 0 to {self.height - 1}, and no level {level}")
        return slice(self.starts[level], self.starts[level + 1])

    def level_of(self, rows: Array) -> Array:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def find_codes(self, codes: Array) -> Array:
        """The rows, or `ABSENT`."""
        rows = np.minimum(self.codes.searchsorted(codes), len(self.codes) - 1)
        return np.where(self.codes[rows] == codes, rows, ABSENT)

    def find_leaves(self, ids: Array) -> Array:
        """The rows, or `ABSENT`."""
        places = self.leaves.find(ids)
        return np.where(places == ABSENT, places, places + self.first_leaf)

    def code_rows(self, codes: Any) -> Array:
        codes = integers(codes, "codes")
        rows = self.find_codes(codes)
        if len(unknown := codes[rows == ABSENT]):
            raise TreeError(f"the tree has no node with the code {unknown[0]}")
        return rows

    def leaf_rows(self, ids: Any) -> Array:
        ids = integers(ids, "leaf ids")
        rows = self.find_leaves(ids)
        if len(unknown := ids[rows == ABSENT]):
            raise self.no_leaf(unknown[0])
        return rows

    def no_leaf(self, id: int, where: str = "") -> TreeError:
        hint = "; tree.leaf_ids(items) turns item ids into leaf ids" if self.has_items else ""
        return TreeError(f"the tree has no leaf with the id {id}{where}{hint}")

    def item_rows(self, items: Any) -> Array:
        if self._items.repeated:
            raise TreeError(f"several leaves have the item name {self._items.repeated[0]!r}")
        given = np.asarray(items)
        if self.items.dtype.kind == "i":
            keys = integers(items, "item ids of this tree")
            places = self._items.find(keys)
            if given.size:
                places[(keys < 0) != (given < 0)] = ABSENT  # 2**64 - 1 has wrapped round, but is not -1
        else:
            places = self._items.find(utf8(items, "item ids"))
        if len(unknown := given[places == ABSENT].tolist()):
            raise TreeError(f"the tree has no item {unknown[0]!r}")
        return places + self.first_leaf

    def items_at(self, rows: Array | slice) -> Array:
        """`rows` counts from the first leaf."""
        items = self.items[rows]
        return np.array(items) if self.items.dtype.kind == "i" else np.char.decode(items, "utf-8", "replace")

    def climb(self, leaves: Array, level: int) -> Array:
        """The rows of the leaves' ancestors on a level."""
        self.level(level)
        for _ in range(level, self.height - 1):
            leaves = self.parents[leaves]
        return leaves

    def first_child(self, rows: Array) -> Array:
        """The children of `row` are the rows from `first_child(row)` up to `first_child(row + 1)`."""
        return self.parents.searchsorted(rows.astype(self.parents.dtype))

    def checksum(self) -> int:
        total = self.branch & 0xFFFFFFFF
        for array in (self.codes, self.ids, self.probabilities):
            total = zlib.crc32(array.data, total)
        items = self.items.data if self.items.dtype.kind == "i" else b"\0".join(self.items.tolist())
        return zlib.crc32(items, total)


def _parent_rows(codes: Array, branch: int) -> Array:
    """Refuses a node without a parent, and a repeated code."""
    if len(repeated := np.flatnonzero(codes[1:] == codes[:-1])):
        raise TreeError(f"two nodes have the code {codes[repeated[0]]}")
    if codes[0] != 0:
        raise TreeError("the root, with code 0, is missing")
    wanted = codes[1:] - 1
    wanted //= branch
    is_eldest = np.ones(len(wanted), bool)
    is_eldest[1:] = wanted[1:] != wanted[:-1]
    parents = np.full(len(codes), ABSENT, np.int32)
    parents[1:] = is_eldest
    np.cumsum(parents, dtype=np.int32, out=parents)
    # Nodes that have children are the first rows, so the n-th distinct parent must be row n.
    if not np.array_equal(codes[: parents[-1] + 1], wanted.compress(is_eldest)):
        if len(orphans := np.flatnonzero(~np.isin(wanted, codes))):
            raise TreeError(f"the node with code {codes[orphans[0] + 1]} has no parent")
        raise _childless(codes[~np.isin(codes, wanted)][0])
    return parents


def _level_starts(codes: Array, branch: int) -> list[int]:
    firsts = [0]
    while (first := firsts[-1] * branch + 1) <= int(codes[-1]):
        firsts.append(first)
    return [*codes.searchsorted(firsts).tolist(), len(codes)]


def _childless(code: int) -> TreeError:
    return TreeError(f"the node with code {code} has no children, but all leaves must lie on the last level")
