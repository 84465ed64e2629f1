"""What a carrier tells of its work."""

from dataclasses import dataclass

from .letters import DeadLetter


@dataclass(frozen=True)
class NodeStats:
    """Counts are totals since the carrier started."""

    workers: int
    is_source: bool
    items_in: int = 0
    """For a source, the calls of `process`."""
    items_out: int = 0
    total: int | None = None
    """For a source that knows it, `items_in` for one epoch."""
    queued: int = 0
    """Items that wait on the node's input edges."""
    busy_s: float = 0.0
    """Summed over the workers, without the time spent waiting for input or credit."""
    restarts: int = 0
    recycles: int = 0
    dead_letters: int = 0
    unread_bytes: int = 0
    """Of the node's outputs. The sum over all nodes is what `memory` bounds."""
    kept_bytes: int = 0
    """The node's snapshots, and its outputs that readers keep for a replay."""


@dataclass(frozen=True)
class Report:
    """What `Carrier.run` returns."""

    nodes: dict[str, NodeStats]
    dead_letters: tuple[DeadLetter, ...]
    elapsed_s: float
    resumed: bool = False
    already_finished: bool = False
    """The checkpoint showed that the job had finished, so nothing was run."""

    @property
    def restarts(self) -> int:
        return sum(node.restarts for node in self.nodes.values())
