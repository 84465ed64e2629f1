"""What Headrace keeps on disk. Nothing here knows about processes."""

from .checkpoints import CheckpointStore
from .errors import Code, HeadraceError, StatusError

__all__ = ["CheckpointStore", "Code", "HeadraceError", "StatusError"]
