"""Trees of items for tree-based recommenders: building, queries, layer-wise sampling and beam search."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
