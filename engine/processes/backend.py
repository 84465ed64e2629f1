"""Where a supervisor's interceptors run: on its own machine, or on a cluster."""

from collections.abc import Callable, Collection, Iterable
from typing import Protocol

from ..observing.stats import Vitals
from ..protocol.messages import Assignment
from ..scheduler.ranges import ItemRange
from ..scheduler.replica import Replica
from ..transport.link import pack_messages
from .poller import Peer
from .pool import ProcessPool


class Backend(Protocol):
    """A `ProcessPool`, or many as one, and the means to get frames to where they are read."""

    def start(self, assignment: Assignment) -> None: ...
    def end(self, heartbeat: int, spared: Collection[int] = ()) -> None: ...
    def interrupt(self, heartbeat: int) -> None: ...
    def look(self, with_stacks: Collection[int], then: Callable[[dict[int, Vitals]], object]) -> None: ...
    def close(self) -> None: ...

    def deliver(self, replica: Replica, peer: Peer | None) -> None:
        """Send the replica's mail, after the frames that it names. `peer` is for one in the caller's process."""

    def bring(self, ranges: Iterable[ItemRange], then: Callable[[], object]) -> None:
        """Make these readable by the caller."""

    def drain(self, then: Callable[[], object]) -> None:
        """Pass on all that has been delivered to the caller, or printed."""

    def flush(self) -> None:
        """At the end of each turn of the event loop."""


class OneMachine(ProcessPool):
    """Every process can read every frame."""

    def deliver(self, replica: Replica, peer: Peer | None) -> None:
        if peer is None:
            self.send(replica.heartbeat, pack_messages(replica.mail))
        else:
            peer.write(pack_messages(replica.mail))

    def bring(self, ranges: Iterable[ItemRange], then: Callable[[], object]) -> None:
        then()

    def drain(self, then: Callable[[], object]) -> None:
        then()

    def flush(self) -> None:
        pass
