"""Parsed records that cross an edge as a few arrays, and become dicts at the receiver.

Pickle takes microseconds for each numpy scalar, many times what it takes to parse one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..columns import to_rows
from .wire import Array

Block = Array | list[Any]
"""Features of one shape and type, by record and then by feature; or a list of one feature's value in each record."""


@dataclass(eq=False)
class FeatureRows(Sequence[dict[str, Any]]):
    places: dict[str, int]
    """The block that holds each feature. A block's features stand in it in this order."""
    blocks: list[Block]
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        picked = range(self.size)[index]
        if not isinstance(picked, int):
            return FeatureRows(self.places, [block[index] for block in self.blocks], len(picked))
        streams = [_values(block[picked : picked + 1]) for block in self.blocks]
        return {name: next(streams[place]) for name, place in self.places.items()}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not self.places:
            return ({} for _ in range(self.size))
        streams = list(map(_values, self.blocks))  # the features of a block take from its stream in turn
        return iter(to_rows(list(self.places), [streams[place] for place in self.places.values()]))


def _values(block: Block) -> Iterator[Any]:
    """Copies, because a view that is kept would keep the whole block in memory."""
    if isinstance(block, list):
        return iter(block)
    records, features, *shape = block.shape
    return (value.copy() for value in block.reshape(records * features, *shape)) if shape else block.flat
