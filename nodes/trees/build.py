"""`build_tree`: split the items evenly, again and again, by their categories or their embeddings."""

from typing import Any

import numpy as np
import numpy.typing as npt

from headrace.engine import check_count

from .errors import TreeError
from .index import TreeIndex
from .kmeans import cluster_evenly
from .layout import Layout
from .lookup import Array, integers, ranges, utf8

_LARGEST_BRANCH = 2**31 - 1


def build_tree(
    items: npt.ArrayLike,
    categories: npt.ArrayLike | None = None,
    *,
    embeddings: npt.ArrayLike | None = None,
    branch: int = 2,
    weights: npt.ArrayLike | None = None,
    seed: int = 0,
    name: str = "tree",
) -> TreeIndex:
    """A balanced tree over `items` (whole numbers or strings), given a category or an embedding for each.

    Node ids count the nodes from 0, the root. Of a repeated item the first entry counts. With `weights`, a
    node's probability is its items' share of the total; without, every probability is 1.
    """
    if check_count("build_tree", "branch", branch, least=2) > _LARGEST_BRANCH:
        raise TreeError(f"branch can be at most {_LARGEST_BRANCH}, not {branch}")
    if (categories is None) == (embeddings is None):
        raise TreeError("build_tree takes either categories or embeddings")
    ids = _item_ids(items)
    order = np.unique(ids, return_index=True)[1]
    vectors = None
    if embeddings is None:
        order = order[np.argsort(_sortable(_per_item(categories, "categories", ids))[order], kind="stable")]
    else:
        vectors = _per_item(embeddings, "embeddings", ids, np.float64, ndim=2)

    levels, sizes = _split(order, int(branch), vectors, np.random.default_rng(seed))
    codes = np.concatenate(levels)
    probabilities = np.ones(len(codes), np.float32)
    if weights is not None:
        shares = _per_item(weights, "weights", ids, np.float64)[order]
        if shares.min() < 0 or not shares.any():
            raise TreeError("weights cannot be negative or all 0")
        shares /= shares.sum()
        probabilities[:] = np.concatenate([np.add.reduceat(shares, size.cumsum() - size) for size in sizes])
    # Each level lists its nodes by falling code, since the first part of a split goes to the last child.
    rows = np.argsort(codes, kind="stable")
    layout = Layout(int(branch), codes[rows], np.arange(len(codes)), probabilities[rows], ids[order[::-1]])
    return TreeIndex.of_layout(name, layout)


def _split(
    order: Array, branch: int, vectors: Array | None, rng: np.random.Generator
) -> tuple[list[Array], list[Array]]:
    """For each level, its nodes' codes and how many items each holds. Rearranges `order` to match."""
    levels, sizes = [np.zeros(1, np.int64)], [np.array([len(order)])]
    while len(levels) == 1 or sizes[-1].max() > 1:
        held = sizes[-1]
        if vectors is not None:
            starts = held.cumsum() - held
            for size in np.unique(held[held > branch]):
                places = starts[held == size, None] + np.arange(size)
                members = order[places]
                arranged = cluster_evenly(vectors[members], _part(size, branch, np.arange(branch)), rng)
                order[places] = np.take_along_axis(members, arranged, axis=1)
        parts = np.minimum(held, branch)
        parent = np.repeat(np.arange(len(held)), parts)
        nth = ranges(0, parts)
        levels.append(levels[-1][parent] * branch + parts[parent] - nth)
        sizes.append(_part(held[parent], branch, nth))
    return levels, sizes


def _part(size: Any, branch: int, nth: Array) -> Array:
    """The size of the n-th part of an even split. The larger parts come first."""
    return np.asarray((size + branch - 1 - nth) // branch)


def _item_ids(items: Any) -> Array:
    array = np.asarray(items)
    if array.ndim != 1 or not len(array):
        raise TreeError(f"build_tree takes a list or a flat array of at least one item, not {items!r:.80}")
    if array.dtype.kind in "UST" or (array.dtype.hasobject and any(isinstance(item, str) for item in array)):
        return _text_ids(items)
    numbers = integers(items, "item ids that are not strings")
    if ((numbers < 0) != (array < 0)).any() or numbers.min() == -(2**63):
        raise TreeError("item ids of more than 63 bits must be given as strings")
    return numbers


def _text_ids(items: Any) -> Array:
    texts = utf8(items, "item ids")
    if len(blank := np.flatnonzero(texts == b"")):
        raise TreeError(f"item {blank[0]}, counting from 0, has an empty id")
    for n, item in enumerate(np.asarray(items, object)):  # numpy would turn a NaN among strings into "nan"
        if not isinstance(item, str | bytes):
            raise TreeError(f"item {n}, counting from 0, is {item!r}, which is no string, unlike other items")
        if isinstance(item, bytes):
            item.decode()  # refuses what item_ids could not give back
    return texts


def _per_item(values: Any, what: str, items: Array, dtype: Any = None, ndim: int = 1) -> Array:
    array: Array = np.asanyarray(values, dtype)
    if array.ndim != ndim or len(array) != len(items) or not array.size:
        wanted = "one value" if ndim == 1 else "one row"
        raise TreeError(f"{what} needs {wanted} for each of {len(items)} items, not the shape {array.shape}")
    if dtype is not None:
        array = np.ma.filled(array, np.nan)
        if len(bad := np.argwhere(~np.isfinite(array))):
            raise TreeError(f"the {what} of item {bad[0, 0]}, counting from 0, must be finite numbers")
    return array


def _sortable(categories: Array) -> Array:
    """Items without a category form one of their own, which sorts last."""
    missing = np.ma.getmaskarray(categories)
    categories = np.ma.getdata(categories)
    if categories.dtype.hasobject:
        missing = missing | np.array(list(map(_is_missing, categories.tolist())))
    ranks = np.full(len(categories), len(categories))
    try:
        ranks[~missing] = np.unique(categories[~missing], return_inverse=True)[1]
    except TypeError as error:
        raise TreeError(f"categories must be all numbers or all strings: {error}") from None
    return ranks


def _is_missing(value: Any) -> bool:
    """None, NaN, or pandas' NA, whose comparisons give no truth value."""
    return value is None or not isinstance(same := value == value, bool | np.bool_) or not same
