"""The errors of trees. Each is also of the type that Paddle raises in its place."""

from headrace.engine import HeadraceError


class TreeError(HeadraceError, ValueError):
    """A damaged tree, an unknown id, or a sample that cannot be drawn."""


class TreeNotFound(HeadraceError, FileNotFoundError, RuntimeError):
    """There is no tree file at the path."""
