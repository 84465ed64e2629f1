"""A Ray cluster, as the supervisor sees it.

There is still one router, in the supervisor, which is Ray's driver. Each host has an arena and a process pool.
Commands and credits go to a host through Ray, behind any frames that they name and that lie elsewhere. The loss of a
host ends the supervisor with `HostLost`: what the router kept for a replay has gone with it, so only a checkpoint can
go on.
"""

import functools
import itertools
import socket
from collections.abc import Callable, Collection, Iterable

import numpy as np

from ..errors import HostLost
from ..observing.stats import Vitals
from ..planning.placement import Host
from ..processes.poller import Handoff, Peer, Poller
from ..processes.pool import Listener
from ..protocol.messages import Assignment, Command
from ..scheduler.ranges import ItemRange
from ..scheduler.replica import Replica
from ..scheduler.router import Router
from ..transport.arena import Arena
from ..transport.link import pack_messages
from .deployment import Deployment
from .parcels import Unused
from .prints import Prints
from .routes import Away, Home, Route

_CLOSE_S = 15.0


class Cluster:
    """Owns a route to each host, and sends each command after the frames that it names."""

    def __init__(
        self,
        deployment: Deployment,
        router: Router,
        arena: Arena,
        poller: Poller,
        output: socket.socket,
        listener: Listener,
    ) -> None:
        self._router, self._poller = router, poller
        self._listener = listener
        self._writers: dict[int, Assignment] = {}
        """By region, for those that are not the caller's."""
        self._questions: dict[int, tuple[list[dict[int, Vitals]], Callable[[dict[int, Vitals]], object]]] = {}
        self._question_numbers = itertools.count()
        soon = Handoff(poller)
        self._prints = Prints(output, soon)
        self._home = Home(str(deployment.home), None, arena, soon)
        self._away: list[Away] = []
        routes: dict[Host, Route] = {deployment.home: self._home}
        for number, (host, actor) in enumerate(deployment.actors.items()):
            if host is not deployment.home:
                near, far = socket.socketpair()
                self._hear(str(host), number, near)
                self._away.append(Away(str(host), actor, arena, soon, far))
                routes[host] = self._away[-1]
            elif deployment.home_process is not None:
                self._home.pool = self._hear(str(host), number, deployment.home_process.socket)
        self._pools = [routes[host] for host in deployment.actors]
        self._by_heartbeat: dict[int, Route] = {}
        for (stage, index), (host, _) in deployment.places.items():
            replica = router.replicas[stage][index]
            replica.host, self._by_heartbeat[replica.heartbeat] = str(host), routes[host]
        router.on_unused = self._give_up
        self.close = deployment.close

    def start(self, assignment: Assignment) -> None:
        self._writers[assignment.region] = assignment
        self._by_heartbeat[assignment.heartbeat].calls.append(("start", assignment))

    def end(self, heartbeat: int, spared: Collection[int] = ()) -> None:
        self._by_heartbeat[heartbeat].calls.append(("end", heartbeat, spared))

    def interrupt(self, heartbeat: int) -> None:
        self._by_heartbeat[heartbeat].calls.append(("interrupt", heartbeat))

    def look(self, with_stacks: Collection[int], then: Callable[[dict[int, Vitals]], object]) -> None:
        self._questions[question := next(self._question_numbers)] = [], then
        for route in self._pools:
            route.calls.append(("look", question, with_stacks))
        self._looked(question, {})

    def deliver(self, replica: Replica, peer: Peer | None) -> None:
        commands = sum(type(message) is Command for message in replica.mail)
        ranges = [
            item_range
            for subtask in itertools.islice(reversed(replica.commands), commands)
            for item_range in subtask.columns
        ]
        data = pack_messages(replica.mail)
        if peer is None:
            self._fetch(route := self._by_heartbeat[replica.heartbeat], ranges)
            route.calls.append(("send", replica.heartbeat, data))
        else:
            self.bring(ranges, functools.partial(self._prints.after, functools.partial(peer.write, data)))

    def bring(self, ranges: Iterable[ItemRange], then: Callable[[], object]) -> None:
        self._fetch(self._home, ranges)
        self._home.actions.append(then)

    def drain(self, then: Callable[[], object]) -> None:
        self.bring((), functools.partial(self._prints.after, then))

    def flush(self) -> None:
        self._home.flush()
        for route in self._away:
            route.flush()

    def _fetch(self, reader: Route, ranges: Iterable[ItemRange]) -> None:
        for item_range in ranges:
            for number, frame in enumerate(item_range.frames):
                writer = self._writers.get(frame.region.number)
                source = self._home if writer is None else self._by_heartbeat[writer.heartbeat]
                if source is not reader:
                    items = (
                        item_range.index
                        if item_range.which is None
                        else np.asarray(item_range.index)[item_range.which == number]
                    )
                    if not len(items):  # then the frame may have been freed
                        continue
                    size = reader.fetch(
                        source, frame, items, oversize=frame.size > self._router.plan.window_bytes
                    )
                    if writer is not None:
                        self._router.counts[writer.stage].remote_bytes += size

    def _give_up(self, region: int) -> None:
        self._writers.pop(region, None)
        for route in self._away:
            route.give_up(Unused(region))

    def _hear(self, host: str, number: int, connection: socket.socket) -> Peer:
        handlers: dict[str, Callable[..., object]] = {
            "heard": self._listener.heard,
            "exited": self._listener.exited,
            "looked": self._looked,
            "printed": functools.partial(self._prints.add, number),
        }

        def read() -> None:
            try:
                batches = peer.receive_values(wait=False)
            except EOFError:
                raise HostLost(host, "the carrier's process there has died") from None
            for method, *arguments in itertools.chain.from_iterable(batches):
                handlers[method](*arguments)

        peer = Peer(self._poller, connection, read)
        return peer

    def _looked(self, question: int, vitals: dict[int, Vitals]) -> None:
        answers, then = self._questions[question]
        answers.append(vitals)
        if len(answers) > len(self._pools):
            del self._questions[question]
            then({heartbeat: each for answer in answers for heartbeat, each in answer.items()})
