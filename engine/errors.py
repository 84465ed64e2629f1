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


class HostLost(WorkerDied):
    """A host of the cluster has gone, with the items that it held. Only a job with a checkpoint can carry on."""

    def __init__(self, host: str, cause: str) -> None:
        super().__init__(host, cause)
        self.host, self.cause = host, cause

    def __str__(self) -> str:
        return f"the host with Ray node id {self.host} was lost: {self.cause}"


class ItemTimeout(HeadraceError, TimeoutError):
    """An item took longer than its node's `timeout`."""


class ReplayError(HeadraceError):
    """After a restart, a node did not repeat the outputs that it had already delivered."""


class TooManyErrors(HeadraceError):
    """More items were skipped than `max_errors` allows."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from an interceptor: its traceback there, as text."""
