"""What a carrier tells of its work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..checkpoints.letters import DeadLetter

BUSY, STARVED, BLOCKED, STARTING, FINISHED = range(5)
"""The activities of a replica."""
Times = Sequence[Sequence[float]]
"""For each worker of a node, the seconds spent in each activity."""


def shares(times: Times, earlier: Times = ()) -> list[float]:
    """The share of each activity since `earlier`, over all workers."""
    spent = [sum(t[n] for t in times) - sum(t[n] for t in earlier) for n in range(FINISHED + 1)]
    return [seconds / (sum(spent) or 1.0) for seconds in spent]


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
    done: float | None = None
    """The share of this epoch's work that is done, if the sources know their length."""
    busy: float = 0.0
    """The share of the workers' time during epochs, by sampling. So are the next two."""
    starved: float = 0.0
    """Waiting for input."""
    blocked: float = 0.0
    """Waiting for the nodes after it."""
    fill: float = 0.0
    """Of the fullest input edge. At 1 its writer is held back."""
    private_bytes: int = 0
    """The memory of the node's processes, without what they share."""
    cpu_s: float = 0.0
    hosts: tuple[str, ...] = ()
    """On a cluster: the Ray node id of each worker."""
    remote_bytes: int = 0
    """About how much of the node's outputs and snapshots has gone through Ray to other hosts."""
    chain: tuple[str, ...] = ()
    """The nodes that share its processes now, itself included, if there are others."""
    apart: str = ""
    """Why it can never run in the processes of the node before it, if it cannot."""


class Vitals(NamedTuple):
    """An interceptor's process at one moment."""

    pid: int
    position: int
    """What its heartbeat shows."""
    cpu_s: float
    private_bytes: int
    stacks: str = ""
    """As `faulthandler` writes them."""
    step: int = 0
    """Which node of its chain has the item."""


class Sample(NamedTuple):
    """A running graph at one moment."""

    nodes: dict[str, NodeStats]
    times: Mapping[str, Times]
    """For each node, and for the caller's loop."""
    running_s: float = 0.0
    """The time during which an epoch was under way."""
    restarts: int = 0


@dataclass(frozen=True)
class Report:
    """What `Carrier.run` returns."""

    nodes: dict[str, NodeStats]
    dead_letters: tuple[DeadLetter, ...]
    elapsed_s: float
    resumed: bool = False
    already_finished: bool = False
    """The checkpoint showed that the job had finished, so nothing was run."""
    bottleneck: str = ""
    """What limited the speed, in words."""
    restarts: int = 0
    """How many processes were restarted. Each node that ran in one of them counts that too."""
