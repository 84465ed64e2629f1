"""Trees of items for tree-based recommenders: building, queries, layer-wise sampling and beam search."""

from .beam import BeamSearch
from .build import build_tree
from .errors import TreeError, TreeNotFound
from .index import IndexNode, TreeIndex
from .sample import TreeSample
from .slots import ReadSlots, Slot

__all__ = [
    "BeamSearch",
    "IndexNode",
    "ReadSlots",
    "Slot",
    "TreeError",
    "TreeIndex",
    "TreeNotFound",
    "TreeSample",
    "build_tree",
]
