"""The key groups of a writer's outputs, and its frames' parts for the replicas of a keyed reader.

The writer finds the groups, because the router never sees an item.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ..planning.plan import ReaderKey
from ..protocol.selections import Indices
from ..transport.codec import Contents
from ..transport.keys import NO_GROUP, group_or_none, groups_of
from ..transport.shapes import Shape

ReaderKeys = Sequence[ReaderKey]
Groups = npt.NDArray[np.uint8]
"""A row for each keyed reader, with the group of each item."""


def groups_of_item(keys: ReaderKeys, item: Any, port: int) -> bytes:
    return bytes([group_or_none(key, item) if port == read else 0 for key, read, _ in keys])


def groups_of_items(keys: ReaderKeys, count: int, *makers: Callable[[], Iterable[Any]]) -> Groups:
    """Each of the `makers` gives the items, which are for the first port. A later one is tried if a key fails."""
    groups = np.zeros((len(keys), count), np.uint8)
    for slot, (key, port, _) in enumerate(keys):
        for items in makers if port == 0 else ():
            groups[slot] = np.frombuffer(found := groups_of(key, items, count), np.uint8)
            if NO_GROUP not in found:
                break
    return groups


def owners_of(keys: ReaderKeys, groups: Groups) -> tuple[Indices, list[Indices]]:
    """The replica that takes each item, and each replica's places, for the reader with the most workers."""
    workers, slot = max((key.workers, slot) for slot, key in enumerate(keys))
    owners = (np.arange(NO_GROUP + 1) % workers).astype(np.uint8).take(groups[slot])
    return owners, [np.flatnonzero(owners == replica) for replica in range(min(workers, NO_GROUP + 1))]


def part_of(
    places: Indices,
    entries: list[Any],
    is_pickled: npt.NDArray[np.bool_],
    shape: Shape,
    columns: list[list[Any]],
    bulks: Iterable[tuple[int, int, bytes]],
) -> Contents:
    """The items at these places of a frame. Each of the `bulks` has its span in the frame, and their pickle."""
    rank = places.searchsorted
    spans = [(int(rank(start)), int(rank(stop)), data) for start, stop, data in bulks]
    spans = [(start, stop, data) for start, stop, data in spans if start < stop]
    if sum([stop - start for start, stop, _ in spans]) == len(places):
        return [None] * len(places), [], shape, [[] for _ in columns], spans
    own_pickled = is_pickled[places]
    rows = (np.cumsum(~is_pickled)[places[~own_pickled]] - 1).tolist()
    own_columns = [list(map(column.__getitem__, rows)) for column in columns]
    own_entries = list(map(entries.__getitem__, places.tolist()))
    return own_entries, np.flatnonzero(own_pickled).tolist(), shape, own_columns, spans
