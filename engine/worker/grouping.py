"""The key groups of a writer's outputs. The writer finds them, because the router never sees an item."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..transport.keys import NO_GROUP, group_or_none, groups_of

ReaderKeys = Sequence[tuple[Callable[[Any], Any], int]]
"""Each keyed reader's key function, and the port that it reads."""


def groups_of_item(keys: ReaderKeys, item: Any, port: int) -> bytes:
    return bytes([group_or_none(key, item) if port == read else 0 for key, read in keys])


def groups_of_frame(
    keys: ReaderKeys,
    size: int,
    pickled: list[int],
    pickled_groups: bytearray,
    views: Callable[[], Iterator[Any]],
    copies: Callable[[], Iterator[Any]],
) -> tuple[bytes, ...]:
    """For each reader, the group of each item. Those of the `pickled` places come from `groups_of_item`.

    `views` and `copies` both make the other items, which differ in their large arrays.
    """
    groups, is_row = np.zeros((len(keys), size), np.uint8), np.ones(size, bool)
    groups[:, pickled] = np.array(pickled_groups, np.uint8).reshape(len(pickled), len(keys)).T
    is_row[pickled] = False
    for slot, (key, port) in enumerate(keys):
        if port == 0:
            found = groups_of(key, views, size - len(pickled))
            if NO_GROUP in found:  # the key function may refuse read-only arrays
                found = groups_of(key, copies, len(found))
            groups[slot, is_row] = np.frombuffer(found, np.uint8)
    return tuple(row.tobytes() for row in groups)
