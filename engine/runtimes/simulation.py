"""The production router and interceptors under a scheduler that is as unkind as its random generator."""

import collections
import copy
import functools
import math
import random
import signal
from collections.abc import Callable
from typing import Any

from ..checkpoints.checkpoint import Checkpoint
from ..graph.node import Node
from ..protocol.heartbeat import IDLE, NO_ITEM, POSITION, STEP
from ..protocol.messages import GaveBack, Message, Published, Restarted
from ..scheduler.recovery import Exit, Recovery
from ..scheduler.replica import Replica
from .inline import InlineSession


class Fault(KeyboardInterrupt):
    """A step raises this to die as of a segmentation fault. An inline interceptor lets interrupts pass."""


class JobKilled(Exception):
    """The whole job has stopped at once, and has saved nothing more."""


class Simulation(InlineSession):
    """Delays every message and every restart at will, and crashes interceptors between any two messages.

    A crash loses the messages that are still on their way, which is the same as having crashed before sending
    them. The time that a command took is drawn too, so tasks come in all sizes and snapshots at all moments. So are
    the links of chains.
    What follows from an exit is decided by the same `Recovery` as in the supervisor.
    """

    def __init__(
        self,
        *arguments: Any,
        checkpoint: Checkpoint | None,
        draw: random.Random,
        crashes: int,
        crash_at: int | None,
        kill_after: int | None,
    ) -> None:
        """`crashes` come at random, and at turn `crash_at` every interceptor crashes.

        The whole job is killed at some turn after a sink has had `kill_after` items, unless it ends first.
        """
        self.draw = draw
        self.crashes_left = crashes
        self._checkpoint, self._crash_at, self._kill_after = checkpoint, crash_at, kill_after
        self.turns = 0
        self._on_the_way: dict[Replica, collections.deque[Message]] = {}
        self._restarting: list[Replica] = []
        super().__init__(*arguments)
        self._recovery = Recovery(self.router)

    def sender(self, replica: Replica) -> Callable[[Message], None]:
        queue = self._on_the_way[replica] = collections.deque[Message]()

        def send(message: Message) -> None:
            if type(message) is Published and message.outcome:
                message = message._replace(busy_s=self.draw.choice((1e-5, 1e-5, 1e-4, 3e-3, 0.3)), costs=None)
            elif type(message) is GaveBack:
                message = message._replace(busy_s=0.1)
            queue.append(message)

        return send

    def moves(self) -> list[Callable[[], object]]:
        """All that could happen next, apart from a crash."""
        self.follow_router()
        moves: list[Callable[[], object]] = [self.ring] if self.alarms else []
        moves += [functools.partial(self._restart, replica) for replica in self._restarting]
        for replica, interceptor in self.live.items():
            if queue := self._on_the_way[replica]:
                moves.append(lambda r=replica, q=queue: self.router.receive(r, q.popleft()))  # type: ignore[misc]
            if replica.mail:
                moves.append(lambda r=replica, i=interceptor: i.deliver(r.mail.pop(0)))  # type: ignore[misc]
            if (interceptor.closing and not queue) or (interceptor.can_step and not interceptor.closing):
                moves.append(lambda r=replica: self.work(r))  # type: ignore[misc]
        return moves

    def turn(self) -> bool:
        self.turns += 1
        if self._kill_after is not None and self._sunk() >= self._kill_after and self.draw.random() < 0.05:
            raise JobKilled
        if self.turns - 1 == self._crash_at:
            for replica in list(self.live):
                self.crash(replica)
        if self.draw.random() < 0.05:
            self.router.request_snapshots()
        for segment in (chains := self.router.chains).segments:
            if self.draw.random() < 0.03 and chains.wanted == chains.links:
                chains.want(segment, [number for number in segment[1:] if self.draw.random() < 0.7])
        if self.crashes_left and self.live and self.draw.random() < 0.05:
            self.crashes_left -= 1
            self.crash(self.draw.choice(list(self.live)))
            return True
        if moves := self.moves():
            self.draw.choice(moves)()
            self.router.settle()
        return bool(moves)

    def work(self, replica: Replica) -> None:
        interceptor = self.live[replica]
        try:
            self._as(replica, interceptor.close if interceptor.closing else interceptor.step)
            while (
                interceptor.is_pausing
            ):  # otherwise the speed of a concurrent call would change the schedule
                self._as(replica, interceptor.step)
        except Fault:
            for message in self._on_the_way[replica]:
                self.router.receive(replica, message)
            self._exit(replica, -signal.SIGSEGV, self.arena.heartbeat(replica.heartbeat)[POSITION])
        else:
            if interceptor.closing:
                self._exit(replica, 0, IDLE)

    def crash(self, replica: Replica) -> None:
        position = NO_ITEM if self._on_the_way[replica] else self.arena.heartbeat(replica.heartbeat)[POSITION]
        self._exit(replica, -signal.SIGKILL, position)

    def _exit(self, replica: Replica, code: int, position: int) -> None:
        interceptor = self.live.pop(replica)
        if code and interceptor._concurrent is not None:
            interceptor._concurrent.close()
        if (
            self._recovery.exited(
                replica, Exit(code, position, step=self.arena.heartbeat(replica.heartbeat)[STEP])
            )
            is not None
        ):
            self._restarting.append(replica)
        caller = self.router.caller
        caller.mail = [
            message for message in caller.mail if type(message) is not Restarted
        ]  # nobody is warned
        self.router.settle()

    def _sunk(self) -> int:
        nodes = zip(self.router.plan.specs, self.router.counts, strict=False)
        return max(counts.items_in for spec, counts in nodes if spec.commits)

    def _restart(self, replica: Replica) -> None:
        self._restarting.remove(replica)
        self.start(replica)

    def copy_of(self, node: Node[Any, Any]) -> Node[Any, Any]:
        """As in a new process, so that state hidden in a stateless node is lost."""
        if node.runs_in_caller != "never":
            return copy.copy(node)
        return self._classes.receive(self._classes.ship(node))  # type: ignore[no-any-return]

    def start(self, replica: Replica) -> None:
        super().start(replica)
        interceptor = self.live[replica]
        outbox = interceptor.outbox

        def tick() -> None:
            if not outbox.lock._is_owned() and self.draw.random() < 0.1:  # type: ignore[attr-defined]
                outbox.publish_waiting()
                if self.draw.random() < 0.3:
                    interceptor.give_back()

        outbox.builder.items = outbox.builder.columns[0] = _Ticking(tick)
        outbox.tally.ends, outbox.tally.drops = _Ticking(tick), _Ticking(tick)

    def receive(self, timeout_s: float | None) -> list[Message]:
        """No clock is read: it is drawn when the time is up and a checkpoint is due."""
        caller, checkpoint = self.router.caller, self._checkpoint
        if checkpoint is not None:
            checkpoint.due = math.inf
        self.router.settle()
        while not caller.mail:
            moved = self.turn()
            assert moved or caller.mail, "the graph hangs, and the router has not noticed"
            if checkpoint is not None and self.draw.random() < 0.03:
                checkpoint.due = -math.inf
                break
        messages, caller.mail = caller.mail, []
        return messages


class _Ticking(list[Any]):
    """Lets the second thread publish right after any append."""

    def __init__(self, tick: Callable[[], object]) -> None:
        self._tick = tick

    def append(self, value: Any) -> None:
        super().append(value)
        self._tick()
