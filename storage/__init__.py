"""What Headrace keeps on disk. Nothing here knows about processes."""

from .errors import Code, HeadraceError, StatusError

__all__ = ["Code", "HeadraceError", "StatusError"]
CheckpointStore = None
