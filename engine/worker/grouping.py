"""The keys of a writer's outputs, and its frames' parts for the replicas of a keyed reader.

The writer finds the groups, because the router never sees an item.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ..pickling import Classes
from ..planning.plan import ReaderKey
from ..protocol.selections import Indices
from ..transport.codec import Contents
from ..transport.keys import NO_GROUP, NO_KEY, groups_of
from ..transport.privacy import is_constant
from ..transport.shapes import Shape

ReaderKeys = Sequence[ReaderKey]
Groups = npt.NDArray[np.uint8]
"""A row for each keyed reader, with the group of each item."""


class Keys(NamedTuple):
    """For each keyed reader, the keys of some items and their groups."""

    values: Sequence[Any]
    groups: Groups

    @classmethod
    def of(cls, values: Sequence[Sequence[Any]]) -> Keys:
        return cls(values, np.array([groups_of(each) for each in values], np.uint8))

    @classmethod
    def merge(cls, readers: ReaderKeys, size: int, pieces: Sequence[tuple[Any, Keys]]) -> Keys:
        """Each piece comes with its places. Only the values that are to be sent are kept."""
        groups = np.empty((len(readers), size), np.uint8)
        values = [np.empty(size * reader.is_sent, object) for reader in readers]
        for places, keys in pieces:
            groups[:, places] = keys.groups
            for merged, own in zip(values, keys.values, strict=True):
                if len(merged):
                    merged[places] = np.fromiter(own, object, len(own))
        return cls(values, groups)

    def to_send(self, places: Indices | slice, classes: Classes) -> dict[int, bytes]:
        """For merged keys: a pickle of those at these places, for each reader that is sent them."""
        sent = {}
        for slot, values in enumerate(self.values):
            if len(values):
                with contextlib.suppress(Exception):  # the reader can find them itself
                    sent[slot] = classes.dumps(values[places].tolist())
        return sent


def keys_of_item(readers: ReaderKeys, item: Any, port: int) -> list[Any]:
    """The keys wait for their frame, so one that could change meanwhile is copied."""
    return [_key_of(reader.key, item) if port == reader.port else None for reader in readers]


def keys_of_items(readers: ReaderKeys, count: int, *makers: Callable[[], Iterable[Any]]) -> Keys:
    """Each of the `makers` gives the items, which are for the first port. If a key fails, the last one is tried."""

    def keys_for(key: Callable[[Any], Any]) -> list[Any]:
        with contextlib.suppress(Exception):
            if len(keys := list(map(key, makers[0]()))) == count:  # a StopIteration cuts it short
                return keys
        return [_key_of(key, item) for item in makers[-1]()]

    return Keys.of([[None] * count if reader.port else keys_for(reader.key) for reader in readers])


def _key_of(key: Callable[[Any], Any], item: Any) -> Any:
    try:
        return found if is_constant(found := key(item)) else copy.deepcopy(found)
    except Exception:
        return NO_KEY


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
    keys: dict[int, bytes],
) -> Contents:
    """The items at these places of a frame. Each of the `bulks` has its span in the frame, and their pickle."""
    rank = places.searchsorted
    spans = [(int(rank(start)), int(rank(stop)), data) for start, stop, data in bulks]
    spans = [(start, stop, data) for start, stop, data in spans if start < stop]
    if sum([stop - start for start, stop, _ in spans]) == len(places):
        return [None] * len(places), [], shape, [[] for _ in columns], spans, keys
    own_pickled = is_pickled[places]
    rows = (np.cumsum(~is_pickled)[places[~own_pickled]] - 1).tolist()
    own_columns = [list(map(column.__getitem__, rows)) for column in columns]
    own_entries = list(map(entries.__getitem__, places.tolist()))
    return own_entries, np.flatnonzero(own_pickled).tolist(), shape, own_columns, spans, keys
