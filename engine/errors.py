"""The engine's own errors."""

from headrace.storage import HeadraceError


class GraphError(HeadraceError, ValueError):
    """The graph is wired wrongly, or an option cannot be met."""


class StuckError(HeadraceError):
    """No node can make progress. The message names the edges at fault."""


class NodeError(HeadraceError):
    """A step raised something that cannot reach the caller as itself, such as `SystemExit`."""


class WorkerDied(HeadraceError):
    """An item keeps killing its interceptor, an interceptor keeps dying, or the carrier is gone."""


class ItemTimeout(HeadraceError, TimeoutError):
    """An item took longer than its node's `timeout`."""


class ReplayError(HeadraceError):
    """After a restart, a node did not repeat the outputs that it had already delivered."""


class TooManyErrors(HeadraceError):
    """More items were skipped than `max_errors` allows."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from an interceptor: its traceback there, as text."""
