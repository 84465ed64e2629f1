"""A Ray cluster, as the supervisor sees it.

There is still one router, in the supervisor, which is Ray's driver. Each host has an arena and a crew. Orders and
credits go to a host through Ray, behind any frames that they name and that lie elsewhere. The loss of a host ends
the supervisor with `HostLost`: what the router kept for a replay has gone with it, so only a checkpoint can go on.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import socket
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import ray

from ..caller.launch import Brief, environment
from ..errors import HostLost
from ..memory import sharing
from ..memory.arena import Arena
from ..messages import Order, Seat
from ..placement import Host, devices_of, place
from ..processes.crew import Listener
from ..processes.link import pack_messages
from ..processes.poller import Handoff, Peer, Poller
from ..processes.relay import forward
from ..routing.replica import Replica
from ..routing.router import Router
from ..routing.runs import Run
from ..stats import Vitals
from . import joining
from .calls import insist_on_all
from .host import HostProcess, Surroundings
from .routes import Away, Home, Route

_CLOSE_S = 15.0


class Cluster:
    def __init__(
        self,
        brief: Brief,
        router: Router,
        arena: Arena,
        poller: Poller,
        output: socket.socket,
        listener: Listener,
    ) -> None:
        self._router, self._arena, self._poller = router, arena, poller
        self._output, self._listener = output, listener
        self._away: list[Away] = []
        self._by_gauge: dict[int, Route] = {}
        self._writers: dict[int, Seat] = {}
        """By region, for those that are not the caller's."""
        self._crews: list[Route] = []
        self._questions: dict[int, tuple[list[dict[int, Vitals]], Callable[[dict[int, Vitals]], object]]] = {}
        self._question_numbers = itertools.count()
        self._soon = Handoff(poller)
        router.on_unused = self._give_up
        with contextlib.ExitStack() as undo:
            self._join(brief, undo)
            self._undo = undo.pop_all()

    def start(self, seat: Seat) -> None:
        self._writers[seat.region] = seat
        self._by_gauge[seat.gauge].calls.append(("start", seat))

    def end(self, gauge: int, spared: Collection[int] = ()) -> None:
        self._by_gauge[gauge].calls.append(("end", gauge, spared))

    def look(self, with_stacks: Collection[int], then: Callable[[dict[int, Vitals]], object]) -> None:
        self._questions[question := next(self._question_numbers)] = [], then
        for route in self._crews:
            route.calls.append(("look", question, with_stacks))
        self._looked(question, {})

    def deliver(self, replica: Replica, peer: Peer | None) -> None:
        orders = sum(type(message) is Order for message in replica.mail)
        runs = [run for part in itertools.islice(reversed(replica.orders), orders) for run in part.columns]
        data = pack_messages(replica.mail)
        if peer is None:
            self._fetch(route := self._by_gauge[replica.gauge], runs)
            route.calls.append(("send", replica.gauge, data))
        else:
            self.bring(runs, functools.partial(peer.write, data))

    def bring(self, runs: Iterable[Run], then: Callable[[], object]) -> None:
        self._fetch(self._home, runs)
        self._home.actions.append(then)

    def flush(self) -> None:
        self._home.flush()
        for route in self._away:
            route.flush()

    def close(self) -> None:
        self._undo.close()

    def _join(self, brief: Brief, undo: contextlib.ExitStack) -> None:
        options, plan = brief.cluster, brief.launch.plan
        assert options is not None
        streams = joining.silence_ray()
        joining.connect(options)
        wanted = [(spec.options.replicas, spec.options.gpus) for spec in plan.specs]
        hosts = joining.survey(
            sum(n for n, _ in wanted), sum(n * gpus for n, gpus in wanted), options.suspects
        )
        places = place(plan, hosts, options.attributes, brief.feeds)
        for (stage, index), (host, _) in places.items():
            self._router.replicas[stage][index].host = str(host)
        places = {seat: each for seat, each in places.items() if seat[0] not in brief.feeds}
        actors = joining.start_carriers(places.values())
        undo.callback(_dismiss, list(actors.values()))
        gpus = joining.inspect(actors, options.folders)
        launch = dataclasses.replace(brief.launch, devices=devices_of(places, gpus))

        def surroundings(host: Host) -> Surroundings:
            specs = [plan.specs[stage] for (stage, _), each in places.items() if each.host is host]
            variables = environment(options.environment, specs, host.cpus, brief.seed)
            return Surroundings(variables, os.getcwd(), sys.path)

        self._home = Home(str(hosts[0]), actors.get(hosts[0]), self._arena, self._soon)
        routes: dict[Host, Route] = {}
        if hosts[0] in actors:
            process = HostProcess(
                launch, self._arena, {fd: fd for fd in brief.segments}, surroundings(hosts[0]), streams
            )
            undo.callback(process.close)
            routes[hosts[0]], self._home.crew = self._home, self._hear(self._home.name, process.socket)
        if others := {host: actor for host, actor in actors.items() if host is not hosts[0]}:
            segments = {fd: np.frombuffer(sharing.inherited(fd), np.uint8) for fd in brief.segments}
            shared = ray.put(launch), ray.put(segments)
            list(
                insist_on_all(
                    (str(h), functools.partial(a.open.remote, *shared, surroundings(h)))
                    for h, a in others.items()
                )
            )
            for host, actor in others.items():
                near, far = socket.socketpair()
                self._hear(str(host), near)
                self._away.append(route := Away(str(host), actor, self._arena, self._soon, far))
                routes[host] = route
        self._crews = list(routes.values())
        for (stage, index), (host, _) in places.items():
            self._by_gauge[self._router.replicas[stage][index].gauge] = routes[host]

    def _fetch(self, reader: Route, runs: Iterable[Run]) -> None:
        for run in runs:
            for number, frame in enumerate(run.frames):
                writer = self._writers.get(frame.region.number)
                source = self._home if writer is None else self._by_gauge[writer.gauge]
                if source is not reader:
                    items = run.index if run.which is None else np.asarray(run.index)[run.which == number]
                    size = reader.fetch(source, frame, items)
                    if writer is not None:
                        self._router.counts[writer.stage].remote_bytes += size

    def _give_up(self, region: int) -> None:
        self._writers.pop(region, None)
        for route in self._away:
            route.unused.append(region)

    def _hear(self, host: str, connection: socket.socket) -> Peer:
        number = len(self._away) + 1
        handlers: dict[str, Callable[..., object]] = {
            "heard": self._listener.heard,
            "exited": self._listener.exited,
            "looked": self._looked,
            "printed": functools.partial(forward, self._output, 0 if host == self._home.name else number),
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
        if len(answers) > len(self._crews):
            del self._questions[question]
            then({gauge: each for answer in answers for gauge, each in answer.items()})


def _dismiss(actors: list[Any]) -> None:
    """Wait until the interceptors are gone from every host that answers, and give back its resources."""
    closing = [actor.close.remote() for actor in actors]
    ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_S)
    for actor in actors:
        ray.kill(actor)
