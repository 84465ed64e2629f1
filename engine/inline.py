"""The same router and interceptors, taking turns in the calling thread."""

import contextlib
import copy
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from .arena import Arena
from .errors import GraphError
from .instances import Generators, load_generators, save_generators
from .interceptor import Interceptor
from .messages import Ended, Message
from .pickling import Classes
from .plan import Plan, Step
from .replica import Replica
from .router import Router
from .stats import NodeStats


class InlineSession:
    def __init__(self, plan: Plan, steps: list[Step], classes: Classes, epoch: int, seed: int) -> None:
        self._plan = plan
        self._steps = steps
        self._classes = classes
        self.arena = Arena()
        self.router = Router(plan, self.arena, epoch, seed)
        self.live: dict[Replica, Interceptor] = {}
        self._generators: dict[Replica, Generators] = {}
        try:
            for replica in self.router.interceptors():
                if self.router.broken is None:
                    self.start(replica)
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
        for replica in reversed(self.router.interceptors()):
            if (interceptor := self.live.get(replica)) is not None:
                while replica.mail:
                    interceptor.deliver(replica.mail.pop(0))
                if interceptor.closing or interceptor.can_step:
                    self.work(replica)
                    self.router.settle()
                    return True
        self.router.settle()
        return any(replica.mail for replica in self.live)

    def work(self, replica: Replica) -> None:
        interceptor = self.live[replica]
        self._as(replica, interceptor.close if interceptor.closing else interceptor.step)
        if interceptor.closing:
            self.router.counts[replica.stage].recycles += 1
            self.replace(replica)

    def replace(self, replica: Replica) -> None:
        self.router.exited(replica)
        self.start(replica)

    def start(self, replica: Replica) -> None:
        step = self._steps[replica.stage]
        try:
            shares_state = step.node.stateless or step.node.runs_in_caller != "never"
            node = copy.copy(step.node) if shares_state else copy.deepcopy(step.node)
        except Exception as error:
            raise GraphError(
                f"node {self._plan.specs[replica.stage].name!r} cannot be copied: {error}"
            ) from error
        self.live[replica] = interceptor = Interceptor(
            self._plan,
            self.router.started(replica),
            dataclasses.replace(step, node=node),
            self.arena,
            self._classes,
            self.sender(replica),
            owns_generators=node.runs_in_caller != "always",
            passes=(KeyboardInterrupt,),
        )
        self._as(replica, interceptor.open)

    def sender(self, replica: Replica) -> Callable[[Message], None]:
        return functools.partial(self.router.receive, replica)

    def stats(self) -> dict[str, NodeStats]:
        return self.router.stats()

    def pids(self) -> dict[str, list[int]]:
        return {spec.name: [] for spec in self._plan.specs}

    @contextlib.contextmanager
    def cut(self, consumed: int | None) -> Iterator[dict[str, Any]]:
        cut, _held = self.router.cut(consumed)
        yield cut
        self.router.request_snapshots()

    def close(self) -> list[Message]:
        with contextlib.closing(self.arena):
            self.router.abandon()
            for replica, interceptor in self.live.items():
                self._as(replica, interceptor.close)
        return [*self.router.caller.mail, Ended(self.router.broken)]

    def _as(self, replica: Replica, action: Callable[[], object]) -> None:
        """Run with the replica's own global generators, as a process would, and leave the caller's alone."""
        if not self.live[replica].owns_generators:
            action()
            return
        callers = save_generators()
        load_generators(self._generators.get(replica, callers))
        try:
            action()
        finally:
            self._generators[replica] = save_generators()
            load_generators(callers)
