"""What Headrace keeps on disk. Nothing here knows about processes."""

import importlib
from typing import TYPE_CHECKING

from .checkpoints import CheckpointStore
from .disk import DISK
from .errors import Code, HeadraceError, StatusError

__all__ = ["DISK", "Attribute", "AttributeStore", "CheckpointStore", "Code", "HeadraceError", "StatusError"]

if TYPE_CHECKING:
    from .attribute import Attribute
    from .attribute_store import AttributeStore
else:

    def __getattr__(name):
        """Most programs use no attributes, and start sooner without them."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(".attribute_store", __name__), name)
