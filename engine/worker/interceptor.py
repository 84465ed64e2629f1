"""One replica of a node: it takes the router's messages, and carries out its commands one after another.

It never waits for the router. `step` does what can be done and returns, so the same class serves a process, a
thread of the caller, `inline=True` and the simulation.
"""

import collections
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any

from headrace.storage.state_files import StateFiles

from ..graph.node import Context, current_context, current_position
from ..graph.resources import Resources, current_resources, finish_here
from ..pickling import Classes
from ..planning.plan import Plan, Step
from ..protocol.failure import Failure
from ..protocol.heartbeat import CLOSING, IDLE, NO_ITEM, POSITION
from ..protocol.messages import (
    BEGIN,
    COMMIT,
    DONE,
    FAILED,
    FINISH,
    SNAPSHOT,
    STOPPED,
    WORK,
    Assignment,
    Broken,
    Cancel,
    Close,
    Command,
    Credit,
    Message,
    Published,
)
from ..transport.arena import Arena, Heap
from ..transport.codec import Encoder
from ..transport.decoder import Decoder
from ..transport.keys import SentKeys
from .calling import NodeCalls
from .chain import OperatorChain
from .concurrency import PAUSE, ConcurrentCalls, Pacer
from .instances import Instances
from .outbox import Outbox
from .replay import read_past
from .runner import Runner
from .stopwatch import Stopwatch

_FINISHED = object()


class Interceptor:
    """Owns one replica's queue of commands, and the life of its node from `open` to `close`."""

    def __init__(
        self,
        plan: Plan,
        assignment: Assignment,
        load: Callable[[int], Step],
        arena: Arena,
        classes: Classes,
        send: Callable[[Message], None],
        owns_generators: bool = True,
        in_caller: bool = False,
        passes: tuple[type[BaseException], ...] = (),
    ) -> None:
        """`load` gives a copy of the step with this number.

        Exceptions in `passes` are not the node's failure; they leave `step` as they are.
        """
        spec, step = plan.specs[assignment.stage], load(assignment.stage)
        self._classes = classes
        self._send, self._in_caller = send, in_caller
        self._passes: tuple[type[BaseException], ...] = (GeneratorExit, *passes)
        self._heartbeat = heartbeat = arena.heartbeat(assignment.heartbeat)
        self._ctx = ctx = Context(
            spec.name, assignment.replica, spec.options.replicas, plan.job, assignment.epoch, assignment.seed
        )
        ctx.locate = current_position.get if spec.concurrent else lambda: heartbeat[POSITION]
        ctx.inputs, ctx.ports = tuple(plan.specs[inlet.stage].name for inlet in spec.inlets), spec.ports
        ctx.unrepeatable = plan.why_unrepeatable(assignment.stage)
        self.owns_generators = owns_generators and step.node.draws_random
        ctx.key, sent_keys = step.node.node_options.key, None
        if ctx.key is not None and (inlet := spec.inlets[0]).gets_keys and inlet.key_slot is not None:
            sent_keys = SentKeys(ctx.key, inlet.key_slot)
            ctx.key = sent_keys.key_of
        self._decoder = Decoder(arena, classes, sent_keys=sent_keys)
        self._encoder = Encoder(Heap(arena, assignment.region), classes, plan.window_bytes)
        files = None if plan.state_folder is None else StateFiles(plan.state_folder)
        self._instances = Instances(step.node, ctx, classes, self.owns_generators, files)
        self._snapshot_name = f"{plan.job.id}-{plan.job.attempt}-{assignment.stage}-{assignment.replica}"
        self._life = assignment.life
        self._base_digest: int | None = None
        ctx.read_past = self._read_past
        stopwatch = Stopwatch(measures_costs=any(each.follows for each in plan.specs))
        self.outbox = Outbox(
            spec, step, self._encoder, self._decoder, heartbeat, plan.window_bytes, stopwatch, send
        )
        self._chain = OperatorChain(plan, assignment.stage, step, ctx, load, self.outbox, heartbeat, classes)
        options, pacer = step.node.node_options, Pacer(spec.options, assignment.replica)
        self._concurrent = (
            ConcurrentCalls(options, self._instances, pacer, heartbeat, classes) if spec.concurrent else None
        )
        self._calls = NodeCalls(
            options, self._instances, self._decoder, self.outbox, heartbeat, pacer, self._concurrent
        )
        parts = self._instances, self._calls, self._chain, self.outbox
        self._runner = Runner(spec, ctx, *parts, heartbeat, classes, send, self._passes, in_caller)
        self.give_back, self.desert = self._runner.give_back, self._runner.desert
        self._finish = self._concurrent.finish_in_loop if self._concurrent and spec.is_async else finish_here
        self._resources = Resources(self._finish, spec.is_async)

        self._commands: collections.deque[Command] = collections.deque()
        self._unexpected: collections.deque[Command] = collections.deque()
        """The last of `_commands`, whose concurrent calls have not been started."""
        self._running: Generator[Any] | None = None
        self._blocked = False
        self._halted, self._halted_at = DONE, 0
        """After an input has stopped or failed the node: that outcome, and the position from which work is void."""
        self.closing = self.is_pausing = False

    def open(self) -> bool:
        opened = self.guarded(NO_ITEM, "in open()", self._open_node)
        self._heartbeat[POSITION] = IDLE
        return opened

    def close(self) -> None:
        self._cancel()
        self.guarded(CLOSING, "in close()", self._close_node)
        if self._concurrent is not None:
            self._concurrent.close()

    def let_go(self) -> None:
        """After `close`, at the end of a process: drop all that the nodes hold."""
        self._chain.shorten(0)
        vars(self._instances.template).clear()

    @property
    def has_stray_calls(self) -> bool:
        return self._concurrent is not None and self._concurrent.has_strays

    def _open_node(self) -> None:
        self._finish(self._instances.open)
        self._resources.enter_async()
        if not self._in_caller:
            self._instances.part_from_other_copies(self._life, 0)

    def _close_node(self) -> None:
        try:
            self._instances.close()
        finally:
            self._resources.close()

    def deliver(self, message: Message) -> None:
        if type(message) is Command:
            self._commands.append(message)
            if self._concurrent is not None:
                self._unexpected.append(message)
        elif type(message) is Credit:
            self.outbox.take_credit(message)
            self._blocked = False
        elif type(message) is Cancel:
            self._cancel()
        elif type(message) is Close:
            self.closing = True

    @property
    def can_step(self) -> bool:
        return not self._blocked and bool(self._commands)

    def step(self) -> None:
        """Work on the oldest command until it is finished, needs credit, or pauses for a concurrent call."""
        if self._running is None:
            self._heartbeat[POSITION] = NO_ITEM
            self._running = self._carry_out(self._commands[0])
        self._encoder.lender.activate()
        try:
            with current_context.set(self._ctx), current_resources.set(self._resources):
                if self._unexpected:
                    self._start_calls()
                state = next(self._running, _FINISHED)
        finally:
            self._encoder.lender.deactivate()
        self._blocked, self.is_pausing = state is None, state is PAUSE
        if state is _FINISHED:
            self._heartbeat[POSITION] = IDLE
            self._running = None
            if self._commands.popleft() is (self._unexpected and self._unexpected[0]):
                self._unexpected.popleft()

    def _start_calls(self) -> None:
        while self._unexpected and self._halted == DONE:
            command = self._unexpected[0]
            if command.kind != WORK or command.careful:  # what follows must wait until this is done
                return
            self._calls.expect(self._unexpected.popleft())

    def _cancel(self) -> None:
        if self._running is not None:
            self._running.close()
            self.outbox.abandon()
        if self._concurrent is not None:
            self._concurrent.cancel()
        self._running, self._blocked = None, False
        self._unexpected.clear()
        while self._commands:
            self._commands.popleft()
            self._send(Published(STOPPED))

    def guarded(self, activity: int, where: str, action: Callable[[], None]) -> bool:
        """Run user code that belongs to no item. If it fails, the job does, and the result is False."""
        self._heartbeat[POSITION] = activity
        try:
            with current_resources.set(self._resources):
                action()
        except self._passes:
            raise
        except BaseException as error:
            self._send(Broken(Failure.capture(error, self._ctx.name, where, self._classes)))
            return False
        return True

    def _carry_out(self, command: Command) -> Generator[Any]:
        start = command.positions[0] if command.kind == WORK else 0
        # Work that another worker has handed back may come before the input that halted this one.
        void = (
            self._halted != DONE and start >= self._halted_at
        ) or command.give_backs < self._runner.give_backs
        if (command.kind == WORK and void) or (command.kind == FINISH and self._halted == FAILED):
            self._send(Published(STOPPED))
        elif (failure := self._chain.follow(command, self._life, self._passes)) is not None:
            self._halted, self._halted_at = FAILED, 0
            self._send(Published(FAILED, failure=failure))
        elif command.kind in (WORK, FINISH):
            if (outcome := (yield from self._runner.run(command))) != DONE:
                self._halted, self._halted_at = max(self._halted, outcome), start
                if self._concurrent is not None:
                    self._concurrent.cancel()
        else:
            began = time.perf_counter()
            try:
                done = self._administer(command)
            except self._passes:
                raise
            except BaseException as error:
                method = {BEGIN: "restore", SNAPSHOT: "snapshot", COMMIT: "commit"}[command.kind]
                failure = Failure.capture(error, self._ctx.name, f"in {method}()", self._classes)
                self._halted, self._halted_at = FAILED, 0
                self._send(Published(FAILED, failure=failure))
            else:
                self._send(done._replace(busy_s=time.perf_counter() - began))

    def _administer(self, command: Command) -> Published:
        snapshots = (blob for column in command.columns for blob in self._decoder.read([column]))
        if command.start is not None:
            ctx = self._ctx
            ctx.job.id, ctx.epoch, ctx.seed, self.outbox.wanted_ports, self._base_digest, resumed_at = (
                command.start
            )
            if resumed_at and not self._in_caller:
                self._instances.part_from_other_copies(self._life, resumed_at)
            self._halted = DONE
            self.outbox.digest.reset(self._base_digest or 0)
            self._instances.begin(snapshots)
        elif command.kind == COMMIT:
            self._instances.commit(snapshots)
        elif self._halted != FAILED:
            blob, size = self._instances.snapshot(self._snapshot_name, command.positions[0])
            with self._encoder.lock:
                frame = *self._encoder.write_one(blob), 1
            return Published(DONE, frame=frame, digest=self.outbox.digest.value, state_bytes=size)
        return Published(DONE)

    def _read_past(self, outputs: Iterable[object], count: int) -> None:
        if count:
            self.outbox.digest.reset(
                read_past(self._ctx.name, outputs, count, self._base_digest, self._classes)
            )
