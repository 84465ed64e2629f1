"""Input policies: how the items on a node's input edges become one numbered stream.

A kind supplies one as `input_policy`. The router copies it for each epoch and asks it what to take next, so it runs
in the carrier's process: its class must be importable, and its methods must be quick and never wait. It sees counts
and never items.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy.typing as npt


class MessageType(enum.IntEnum):
    STOP = 1
    DATA_IS_READY = 2
    DATA_IS_USELESS = 3
    START = 6
    TIME_IS_UP = 7


CARRIER = -1
"""Stands in an event for the number of an edge, if the event comes from none."""


class EdgeState(Protocol):
    """What a policy may know of an edge. `scheduler.edge` explains each attribute."""

    label: str
    port: int
    buffer: int | None
    in_cycle: bool
    queued: int
    load: int
    finished: int
    is_watched: bool
    ended: bool
    cancelled: bool
    error: Any

    @property
    def ready(self) -> int: ...
    @property
    def drained(self) -> bool: ...
    def portion(self, most: int) -> int: ...


class NodeState(Protocol):
    """What a policy may know of its node. `scheduler.inputs` explains each attribute."""

    name: str
    seed: tuple[int, int]
    position: int
    in_cycle: bool
    closed: bool
    admits: Callable[[], int]

    @property
    def edges(self) -> Sequence[EdgeState]: ...
    @property
    def outlets(self) -> Sequence[EdgeState]: ...
    @property
    def has_open_work(self) -> bool: ...
    @property
    def is_running(self) -> bool: ...
    @property
    def is_idle(self) -> bool: ...
    def end(self) -> End | None: ...
    def set_alarm(self, delay_s: float, ring: Callable[[], object]) -> None: ...


class Pick(NamedTuple):
    """The next `size` inputs of a node. Without `shares` each input is its own position."""

    size: int
    shares: Sequence[tuple[int, int]] = ()
    """The numbers of some edges, each with how many items it gives. Those of several edges are zipped."""
    turns: npt.NDArray[Any] | None = None
    """If they are to be interleaved instead: for each input, the place in `shares` of its edge."""
    event: tuple[int, int] | None = None
    """For `ctx.event`: a `MessageType`, and the number of the input or the port that it concerns."""


class End(NamedTuple):
    """No more input will come."""

    error: Any = None


class InputPolicy:
    """Takes items as they come, from each edge in turn. A node without edges gets nothing but positions."""

    joins = False
    """The node may have any number of inputs, or none if it has an `input_limit`."""
    is_racing = False
    """The order of its inputs depends on timing. `ctx.event` says where each one is from."""
    closes_loop = False
    """What the node sends round its cycle must come back one for one, in order."""
    paces_itself = False
    """It keeps within its readers' buffers, so the node never waits for those, or for memory."""
    is_conversing = False
    """The node needs no inputs, has a port for each reader, and cannot be saved. An input counts as processed while
    its outputs still wait for credit. In a cycle the node goes on when nobody wants its outputs."""

    node: NodeState
    state = 0
    """The one number of a policy that a checkpoint saves. Here it says whose turn it is."""

    def check(self, name: str, buffers: Sequence[int | None]) -> None:
        """Raise a `GraphError` if output edges with these buffers will not do."""

    def begin(self, node: NodeState) -> None:
        """Start an epoch. This is called on a new shallow copy."""
        self.node = node

    def pick(self, most: int) -> Pick | None:
        """Choose at most so many inputs, if any are to be had. The router takes them."""
        edges = self.node.edges
        if not edges:
            return Pick(most)
        if not self.node.in_cycle:
            return self.pick_in_turn(most)
        # Items that come round go first, and new ones enter only while the cycle has room to turn.
        for number, edge in sorted(enumerate(edges), key=lambda entry: not entry[1].in_cycle):
            if edge.ready and (count := most if edge.in_cycle else min(most, self.node.admits())) > 0:
                return self.pick_from(number, count)
        return None

    def end(self) -> End | None:
        """Say whether no input will ever come. An error from outside a cycle waits for what is still going round."""
        inner = [edge for edge in self.node.edges if edge.in_cycle] if self.node.in_cycle else []
        has_turned = all(edge.drained for edge in inner) or any(edge.drained and edge.error for edge in inner)
        return self.end_of_edges() if self.node.edges and has_turned else None

    def withholds(self) -> bool:
        """Whether the outputs that the node has made must wait before they are passed on."""
        return False

    def has_news(self) -> bool:
        """Whether there is something to pick that is no item."""
        return False

    def awaits_alarm(self) -> bool:
        return False

    def pick_in_turn(self, most: int) -> Pick | None:
        edges = self.node.edges
        for _ in edges:
            self.state = (self.state + 1) % len(edges)
            if edges[self.state].ready:
                return self.pick_from(self.state, most)
        return None

    def pick_from(self, number: int, most: int) -> Pick:
        count = self.node.edges[number].portion(most)
        event = (int(MessageType.DATA_IS_READY), number) if self.is_racing else None
        return Pick(count, [(number, count)], None, event)

    def end_of_edges(self) -> End | None:
        """The error of the first edge that has come to one, or else the end once all have ended."""
        ended = True
        for edge in self.node.edges:
            if not edge.drained:
                ended = False
            elif edge.error is not None:
                return End(edge.error)
        return End() if ended else None
