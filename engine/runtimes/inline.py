"""The same router and interceptors, taking turns in the calling thread."""

import contextlib
import copy
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import GraphError
from ..graph.node import Node
from ..observing.activity import Meter, counts
from ..observing.stats import BUSY, FINISHED, Sample
from ..pickling import Classes
from ..planning.plan import Plan, Step
from ..protocol.messages import Closed, Message
from ..scheduler.replica import Replica
from ..scheduler.router import Router
from ..transport.arena import Arena
from ..worker.generators import set_generators_aside
from ..worker.interceptor import Interceptor
from ..world.sentinels import duplicate


class InlineSession:
    """Owns a router and all its interceptors, and lets one of them work at a time."""

    def __init__(
        self, plan: Plan, steps: list[Step], classes: Classes, epoch: int, seed: int, trace: str | None = None
    ) -> None:
        self._plan = plan
        self._steps = steps
        self._classes = classes
        self.arena = Arena()
        self.router = Router(plan, self.arena, epoch, seed)
        self.live: dict[Replica, Interceptor] = {}
        self.alarms: list[tuple[float, Callable[[], object]]] = []
        self._generators: dict[Replica, Callable[[], None]] = {}
        self._meter = Meter(self.router)
        self._threads: dict[int, int] = {}
        """The node that is at work, and the thread that runs it."""
        self._trace = None
        try:
            if trace is not None:
                from ..observing.trace import Trace

                self._trace = Trace(trace, self.router)
            self.follow_router()
        except BaseException:
            self.close()
            raise

    def send(self, message: Message) -> None:
        self.router.receive(self.router.caller, message)

    def receive(self, timeout_s: float | None) -> list[Message]:
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        caller = self.router.caller
        self.router.settle()
        while not caller.mail and self.turn() and time.monotonic() < deadline:
            pass
        messages, caller.mail = caller.mail, []
        return messages

    def turn(self) -> bool:
        """Let the interceptor nearest the end work, so that little is read ahead. False if none can."""
        self.follow_router()
        if self.alarms and self.alarms[0][0] <= time.monotonic():
            return self.ring()
        worked = False
        for replica in reversed(self.router.interceptors()):
            if (interceptor := self.live.get(replica)) is not None:
                while replica.mail:
                    interceptor.deliver(replica.mail.pop(0))
                if interceptor.closing or interceptor.can_step:
                    self.work(replica)
                    self.router.settle()
                    if not interceptor.is_pausing:  # if it is, its concurrent calls could use more input
                        return True
                    worked = True
        self.router.settle()
        return worked or any(replica.mail for replica in self.live) or self.ring()

    def follow_router(self) -> None:
        while self.router.unborn and self.router.broken is None:
            self.start(self.router.unborn.pop(0))
        self.alarms += [(time.monotonic() + delay_s, ring) for delay_s, ring in self.router.alarms]
        self.router.alarms.clear()

    def ring(self) -> bool:
        """Ring the next alarm, early if nothing else can happen. False if there is none."""
        self.follow_router()
        if not self.alarms:
            return False
        self.alarms.pop(0)[1]()
        self.router.settle()
        return True

    def work(self, replica: Replica) -> None:
        interceptor = self.live[replica]
        self._meter.credit([])
        if self._trace is not None:
            self._trace.follow([(replica, BUSY)])
        self._threads = {replica.stage: threading.get_ident()}
        self._as(replica, interceptor.close if interceptor.closing else interceptor.step)
        self._threads = {}
        self._meter.credit(self._only(replica))
        if self._trace is not None:
            self._trace.follow(())
        if interceptor.closing:
            self.router.counts[replica.stage].recycles += 1
            self.replace(replica)

    def replace(self, replica: Replica) -> None:
        self.router.exited(replica)
        self.start(replica)

    def start(self, replica: Replica) -> None:
        self.live[replica] = interceptor = Interceptor(
            self._plan,
            self.router.started(replica),
            self._load,
            self.arena,
            self._classes,
            self.sender(replica),
            owns_generators=self._steps[replica.stage].node.runs_in_caller != "always",
            in_caller=True,
            passes=(KeyboardInterrupt,),
        )
        self._as(replica, interceptor.open)

    def _load(self, stage: int) -> Step:
        try:
            return dataclasses.replace(self._steps[stage], node=self.copy_of(self._steps[stage].node))
        except Exception as error:
            raise GraphError(f"node {self._plan.specs[stage].name!r} cannot be copied: {error}") from error

    def copy_of(self, node: Node[Any, Any]) -> Node[Any, Any]:
        """Only state needs a copy of its own. The rest may be large, or hold what cannot be copied."""
        return copy.copy(node) if node.stateless or node.runs_in_caller != "never" else duplicate(node)

    def sender(self, replica: Replica) -> Callable[[Message], None]:
        return functools.partial(self.router.receive, replica)

    def sample(self) -> Sample:
        for _ in range(100):
            with contextlib.suppress(RuntimeError):  # a queue has changed under a thread that watches
                return self._meter.sample({})
        return Sample(counts(self.router), {})

    def dump(self) -> str:
        from ..observing.dump import describe, sight

        sightings, _ = sight(self.router, self.arena, {})
        return describe(sightings, self.arena, self._classes, self._threads)

    def pids(self) -> dict[str, list[int]]:
        return {spec.name: [] for spec in self._plan.specs}

    @contextlib.contextmanager
    def cut(self, consumed: int | None) -> Iterator[dict[str, Any]]:
        yield self.router.cut(consumed)[0]  # nothing is freed meanwhile, for the router stands still
        self.router.request_snapshots()

    def close(self) -> list[Message]:
        with contextlib.closing(self.arena):
            self.router.abandon()
            if self._trace is not None:
                self._trace.close()
            for replica, interceptor in self.live.items():
                self._as(replica, interceptor.close)
        return [*self.router.caller.mail, Closed(self.router.broken)]

    def _only(self, busy: Replica) -> list[tuple[Replica, int]]:
        """Here one works at a time, and the others are neither starved nor blocked."""
        return [(each, BUSY if each is busy else FINISHED) for each in self.live]

    def _as(self, replica: Replica, action: Callable[[], object]) -> None:
        """Run with the replica's own global generators, as a process would, and leave the caller's alone."""
        if not self.live[replica].owns_generators:
            action()
            return
        put_callers_back = set_generators_aside()
        if replica in self._generators:
            self._generators[replica]()
        try:
            action()
        finally:
            self._generators[replica] = set_generators_aside()
            put_callers_back()
