"""The carrier's own process. It acts out the router's decisions, and replaces interceptors that die.

It runs no user code, and keeps supervising while the caller holds the GIL. It leads a session of its own, out of
reach of signals meant for the caller.
"""

import contextlib
import functools
import os
import pickle
import signal
import socket
import sys
import time
from typing import Any

from headrace.storage import HeadraceError

from ..errors import WorkerDied
from ..processes.backend import Backend, OneMachine
from ..processes.child import become_parent, ending_with_caller
from ..processes.launch import SupervisorConfig
from ..processes.poller import Peer, Poller
from ..processes.relay import ask_for_dump
from ..protocol.heartbeat import CLOSING, IDLE, NO_ITEM, POSITION
from ..protocol.messages import Begin, Close, Closed
from ..scheduler.recovery import Exit, Recovery, stale_command
from ..scheduler.replica import Replica
from ..scheduler.router import Router
from ..transport.arena import Arena
from ..transport.link import Link, pack, pack_messages, unpack_messages
from .control import Control

_TICK_S = 1.0
_STALE_GRACE_S = 2.0
"""How long a new epoch waits for a call that belongs to the last one."""
_INTERRUPT_S = 0.5
_BUSY_GRACE_S = 1.0
_CLOSE_GRACE_S = 60.0


class Supervisor:
    """Owns the event loop. It gives the router each message and exit, and delivers the router's mail."""

    def __init__(
        self, config: SupervisorConfig, link: socket.socket, output: socket.socket, arena: Arena
    ) -> None:
        self._config, self._arena = config, arena
        self._specs = config.launch.plan.specs
        self._poller = poller = Poller()
        self._router = router = Router(config.launch.plan, arena, config.epoch, config.seed)
        self._replicas = {replica.heartbeat: replica for replica in router.interceptors()}
        self._alive: dict[Replica, float] = {}
        """The replicas that have an interceptor, and for how many seconds each has been closing."""
        self._caller = Peer(poller, link, self._read_caller)
        self._in_caller = {router.caller: self._caller}
        for stage, fd in config.feeds.items():
            [fed] = router.replicas[stage]
            self._in_caller[fed] = Peer(
                poller, socket.socket(fileno=fd), functools.partial(self._read_fed, fed)
            )
        self._closing = False
        self._trace = None
        if config.trace is not None:
            from ..observing.trace import Trace

            self._trace = Trace(config.trace, router)
        self._recovery = Recovery(router, None if self._trace is None else self._trace.note)
        self.backend: Backend
        if config.cluster is None:
            self.backend = OneMachine(config.launch, arena, poller, output, self)
        else:
            with ending_with_caller(link, config.caller_pid):
                from ..cluster.backend import Cluster
                from ..cluster.deployment import Deployment

                deployment = Deployment(config, config.cluster, arena)
            self.backend = Cluster(deployment, router, arena, poller, output, self)
            self._caller.write(pack(None))  # the caller waits for this

    def run(self, questions: socket.socket) -> None:
        router, backend = self._router, self.backend
        control = Control(questions, self._poller, router, self._arena, backend)
        self._follow_router()
        self._tick()
        backend.flush()
        while self._caller.is_open:
            self._poller.turn()
            router.settle()
            while router.unborn or router.alarms:
                self._follow_router()
                router.settle()
            if control.cuts:
                control.answer_cuts(self._closing)
            if self._trace is not None:
                self._trace.follow_router()
            for replica in router.mailed:
                if replica.mail:
                    backend.deliver(replica, self._in_caller.get(replica))
                    replica.mail.clear()
            router.mailed.clear()
            if self._closing and not self._alive:
                backend.drain(self._take_leave)
            backend.flush()
            control.sampler.turned()
        self._close_trace()

    def heard(self, heartbeat: int, batches: list[Any]) -> None:
        replica = self._replicas[heartbeat]
        for message in unpack_messages(batches):
            self._router.receive(replica, message)
            if self._trace is not None:
                self._trace.heard(replica)

    def exited(self, heartbeat: int, exit: Exit) -> None:
        replica = self._replicas[heartbeat]
        del self._alive[replica]
        if self._closing:
            self._recovery.closed(replica, exit)
        elif (delay_s := self._recovery.exited(replica, exit)) is not None:
            self._poller.later(delay_s, lambda: self._start(replica))

    def _follow_router(self) -> None:
        while self._router.unborn:
            self._start(self._router.unborn.pop(0))
        while self._router.alarms:
            self._poller.later(*self._router.alarms.pop())

    def _start(self, replica: Replica) -> None:
        if not self._closing:
            assignment = self._router.started(replica)
            self._alive[replica] = 0.0
            if replica in self._in_caller:
                self._arena.heartbeat(replica.heartbeat)[POSITION] = NO_ITEM
                self._in_caller[replica].write(pack(assignment))
            else:
                self.backend.start(assignment)

    def _read_fed(self, replica: Replica) -> None:
        try:
            self.heard(replica.heartbeat, self._in_caller[replica].receive_values(wait=False))
        except EOFError:
            self._drop_fed(replica)
            if not self._closing:
                self._router.break_down(WorkerDied(f"the thread that feeds {self._label(replica)} has ended"))

    def _drop_fed(self, replica: Replica) -> None:
        self._in_caller[replica].close()
        self._alive.pop(replica, None)
        self._router.exited(replica)

    def _read_caller(self) -> None:
        try:
            messages = self._caller.receive(wait=False)
        except EOFError:
            self._caller.close()
            return
        for message in messages:
            if type(message) is Close:
                self._close()
            elif not self._closing:
                self._router.receive(self._router.caller, message)
                if type(message) is Begin:
                    stale = {replica: stale_command(replica) for replica in self._alive}
                    self._poller.later(_STALE_GRACE_S, functools.partial(self._dismiss, stale))

    def _dismiss(self, stale: dict[Replica, int | None]) -> None:
        for replica, command in stale.items():
            if command and command == stale_command(replica) and replica not in self._in_caller:
                self.backend.end(replica.heartbeat, spared=(IDLE, NO_ITEM, CLOSING))

    def _tick(self) -> None:
        if (
            os.getppid() != self._config.caller_pid
        ):  # the link may outlive the caller, in a child that it forked
            self._caller.close()
        self._router.commit_soon()
        for replica in self._alive:
            self._alive[replica] += _TICK_S * replica.closing
            if self._alive[replica] > _CLOSE_GRACE_S:
                self.backend.end(replica.heartbeat)
        self._poller.later(_TICK_S, self._tick)

    def _close(self) -> None:
        self._closing = True
        self._router.abandon()
        for replica in self._alive:
            self._router.post(replica, Close())
        self._poller.later(_INTERRUPT_S, self._interrupt)
        self._poller.later(_BUSY_GRACE_S, functools.partial(self._hurry, time.monotonic()))

    def _interrupt(self) -> None:
        """A worker that leaves its call can close its node, which one that is killed cannot."""
        for replica in self._alive:
            if replica.commands and replica not in self._in_caller:
                self.backend.interrupt(replica.heartbeat)

    def _hurry(self, since: float) -> None:
        """End the interceptors that are still inside a call, and at the deadline those inside `close`."""
        waited_s = time.monotonic() - since
        for replica in list(self._alive):
            # A heartbeat also reads IDLE during a backoff, or while another thread's call holds the GIL.
            deaf = replica.commands and waited_s > _STALE_GRACE_S
            spared = () if waited_s > _CLOSE_GRACE_S else (CLOSING,) if deaf else (CLOSING, IDLE)
            if replica not in self._in_caller:
                self.backend.end(replica.heartbeat, spared)
            elif self._arena.heartbeat(replica.heartbeat)[POSITION] not in spared:
                self._drop_fed(replica)
        self._poller.later(_BUSY_GRACE_S, functools.partial(self._hurry, since))

    def _take_leave(self) -> None:
        self._close_trace()
        with contextlib.suppress(OSError):
            self._caller.socket.sendall(self._caller.unsent + pack_messages([Closed(self._router.broken)]))
        self._caller.close()

    def _close_trace(self) -> None:
        if self._trace is not None:
            self._trace.close()
            self._trace = None

    def _label(self, replica: Replica) -> str:
        return self._specs[replica.stage].label(replica.index)


def main(link: int, questions: int, output: int, arena: int, last_words: int, *inherited: int) -> None:
    """An error that ends the job is left in the file `last_words`."""
    with (
        become_parent(link, questions, output, arena, last_words, *inherited),
        contextlib.ExitStack() as stack,
    ):
        connection, prints = socket.socket(fileno=link), socket.socket(fileno=output)
        signal.signal(signal.SIGUSR1, lambda *_: ask_for_dump(prints))
        try:
            config: SupervisorConfig = Link(connection).receive_value()
        except EOFError, ConnectionError:
            return
        sys.argv = config.launch.argv
        try:
            supervisor = Supervisor(config, connection, prints, Arena(arena))
            stack.callback(supervisor.backend.close)
            supervisor.run(socket.socket(fileno=questions))
        except HeadraceError as error:
            os.write(last_words, pickle.dumps(error))
