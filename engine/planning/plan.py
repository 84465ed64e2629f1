"""The graph as plain data, which the router runs without seeing a node."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..graph.inputs import InputPolicy
from ..graph.node import Job, Node
from ..graph.options import Options
from ..system import usable_cpus

CALLER = "the caller"
_MOST_IDLE_SHARE = 0.2


@dataclass(frozen=True)
class Inlet:
    """The reading end of an edge."""

    stage: int
    port: int
    key_slot: int | None = None
    """Which of the writer's key functions is this reader's."""
    buffer: int | None = None
    gets_keys: bool = False
    in_cycle: bool = False
    returns: bool = False
    """It brings back what left the reader's own first port."""


@dataclass(frozen=True)
class Spec:
    """One node of the plan. Its options hold no user code: no `key` and no `retry_on`."""

    name: str
    inlets: tuple[Inlet, ...] = ()
    options: Options = field(default_factory=Options)
    ports: tuple[str, ...] = ()
    stateful: bool = False
    keyed: bool = False
    finishes: bool = False
    commits: bool = False
    limit: int | None = None
    state_period: int = 1
    policy: InputPolicy = field(default_factory=InputPolicy)
    grows: bool = False
    """It starts with one worker, and gets more as its measured cost asks for them."""
    concurrent: bool = False
    is_async: bool = False
    cycle: int | None = None
    """The same number for all nodes that can reach each other."""
    is_end: bool = False
    """The epoch is over when all such nodes have ended."""
    depth: int | None = None
    """How many commands a replica may hold, if that is not to be measured."""
    has_frame_hook: bool = False
    follows: bool = False
    """It may run in its writer's processes. See `planning.chains`."""
    apart: str = ""
    """Why it may not, if it has one input and chains are allowed."""
    keeps_positions: bool = False
    """An item has the same position here as at every earlier node of its segment."""
    is_closed: bool = False
    """It is a follower whose outputs share nothing mutable with anything but its inputs."""
    expands: bool = False
    """It is the first of a segment, and may give many outputs for one input."""
    idle_share: float = math.inf
    """If so, the most of their time that its workers could stand idle at the end, while one does the last input."""
    is_one_for_one: bool = False
    """It comes before a node that `lends_batching`, and gives exactly one output for each input, in one try."""
    lends_batching: bool = False
    """The workers of its writer may make its batches."""

    def label(self, replica: int) -> str:
        return (f"worker {replica} of " if self.options.replicas > 1 else "") + f"node {self.name!r}"

    @property
    def may_lead_long(self) -> bool:
        """Whether its inputs are so many that it does little harm if each holds much of a chain's work."""
        return not self.expands or self.idle_share <= _MOST_IDLE_SHARE

    @property
    def shares_work(self) -> bool:
        """Whether any of several workers could take any item."""
        return self.options.replicas > 1 and not self.keyed and not self.concurrent


@dataclass(frozen=True)
class Plan:
    """All that the router and the interceptors know of a job, apart from the user's code."""

    specs: tuple[Spec, ...]
    """Outside cycles, writers come before their readers."""
    open_ends: tuple[Inlet, ...]
    """The ends that are not sinks."""
    job: Job
    window_bytes: int
    """Each writer's share of `memory`."""
    max_errors: int | None
    stride: int = 1
    """How many times longer than usual tasks should take, because messages are dear."""
    state_folder: str | None = None
    """Where interceptors keep large snapshots: the folder of the checkpoint, if there is one."""
    cpus: int = field(default_factory=usable_cpus)

    def followers(self, stage: int) -> list[int]:
        """The nodes after this one in its segment, in order."""
        chain = [stage]
        for number, spec in enumerate(self.specs):
            if spec.follows and spec.inlets[0].stage == chain[-1]:
                chain.append(number)
        return chain[1:]

    def batcher(self, stage: int) -> int:
        """The node after this one's segment, which `lends_batching`."""
        last = [stage, *self.followers(stage)][-1]
        return next(
            n for n, spec in enumerate(self.specs) if spec.lends_batching and spec.inlets[0].stage == last
        )

    def segments(self) -> list[list[int]]:
        """The longest runs of nodes that could be one chain."""
        firsts = sorted(spec.inlets[0].stage for spec in self.specs if spec.follows)
        return [[first, *self.followers(first)] for first in firsts if not self.specs[first].follows]

    def why_unrepeatable(self, stage: int) -> str | None:
        """Why a position of this node may stand for another item after a resume, if it may."""
        seen, waiting = {stage}, [stage]
        while waiting:
            number = waiting.pop()
            spec = self.specs[number]
            if spec.policy.is_racing or (number != stage and not spec.options.ordered):
                return f"their order depends on timing at node {spec.name!r}; take the id before that"
            waiting += {inlet.stage for inlet in spec.inlets} - seen
            seen.update(waiting)
        return None


class ReaderKey(NamedTuple):
    """What a writer knows of a keyed reader."""

    key: Callable[[Any], Any]
    port: int
    workers: int
    is_sent: bool
    """The keys go with the items, since the reader needs them too and they cost more to find than to send."""


@dataclass
class Step:
    """The user's code for one node, with the parts of its readers' code that it runs for them."""

    node: Node[Any, Any]
    reader_keys: list[ReaderKey] = field(default_factory=list)
    joins_keys: bool = False
    """It sends all keys of some reader to one group."""
    encoder: Callable[[Any], Any] | None = None
    """The `input_encoder` of its only reader."""


def fractions(specs: Sequence[Spec], inputs: Sequence[tuple[int, int, bool]]) -> list[float | None]:
    """How much of its epoch each node has done, where a source or a limit tells.

    `inputs` has for each node the items that it has finished, those that were sent to it, and whether it has ended.
    """
    found: list[float | None] = []
    for spec, (done, sent, ended) in zip(specs, inputs, strict=True):
        before = [found[inlet.stage] if inlet.stage < len(found) else None for inlet in spec.inlets]
        known = [fraction for fraction in before if fraction is not None]
        guesses = [done / spec.limit] if spec.limit else []
        if known and len(known) == len(before):
            guesses.append(min(known) * done / max(1, sent))
        found.append(1.0 if ended else max(guesses, default=None))
    return found
