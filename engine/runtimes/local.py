"""The caller's handle on a graph that runs in processes, under a supervisor on this machine."""

import contextlib
import contextvars
import copy
import dataclasses
import os
import pickle
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from headrace.storage import HeadraceError

from .. import system
from ..errors import WorkerDied
from ..observing.stats import Sample
from ..pickling import Classes
from ..planning.plan import Step
from ..processes.launch import SupervisorConfig, environment, spawn
from ..processes.relay import Relay, log_levels
from ..protocol.messages import Begin, Close, Closed, Ended, Message
from ..transport.arena import Arena
from ..transport.link import Link, pack
from ..world.settings import take_settings
from .feeder import Feeder

_MARKER = "HEADRACE_CARRIER"
"""An environment variable by which the carrier's descendants are known even if they leave its session."""
_EXIT_WAIT_S = 10.0


class LocalSession:
    """Owns the supervisor's process, the sockets to it, and the threads that run nodes in the caller."""

    def __init__(
        self, config: SupervisorConfig, steps: list[Step], classes: Classes, fences: Sequence[int]
    ) -> None:
        """The supervisor and what it forks hold the descriptors in `fences` open for as long as they live."""
        settings = take_settings(classes.ship)
        launch = dataclasses.replace(config.launch, argv=sys.argv, levels=log_levels(), settings=settings)
        self._owner = os.getpid()
        self._classes = classes
        self._feeders: dict[int, int] = {}
        self._marker = secrets.token_hex(16)
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as theirs:
            self.arena = Arena()
            undo.callback(self.arena.close)
            self._last_words = undo.enter_context(open(system.anonymous_file("headrace-last-words"), "rb"))

            def connect(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, int]:
                near, far = socket.socketpair(type=kind)
                for end in (near, far):
                    end.settimeout(None)  # whatever the user has made the default
                return undo.enter_context(near), theirs.enter_context(far).fileno()

            near, link_fd = connect()
            self._link = Link(near)
            self._control, control_fd = connect(socket.SOCK_SEQPACKET)
            output, output_fd = connect(socket.SOCK_SEQPACKET)
            self._relay = Relay(output, self.dump)
            undo.callback(self._relay.close)
            feeds = {
                number: connect() for number, shipment in enumerate(launch.pickled_steps) if shipment is None
            }
            feed_fds = {number: fd for number, (_, fd) in feeds.items()}
            own = link_fd, control_fd, output_fd, self.arena.fd, self._last_words.fileno()
            replicas = [spec for spec in launch.plan.specs for _ in range(spec.options.replicas)]
            variables = environment(os.environ, replicas, system.usable_cpus(), config.seed)
            self._process = spawn(
                "headrace.engine.runtimes.supervisor",
                [*own, *fences, *config.segments, *feed_fds.values()],
                {**variables, _MARKER: self._marker},
                sys.path,
                launch.flags,
            )
            undo.callback(self._wait_for_exit)
            undo.callback(near.shutdown, socket.SHUT_RDWR)
            theirs.close()
            try:
                near.sendall(
                    pack(dataclasses.replace(config, launch=launch, feeds=feed_fds)), socket.MSG_NOSIGNAL
                )
                if config.cluster is not None:  # until it is set up, it answers nothing
                    self._link.receive_value()
            except EOFError, ConnectionError:
                raise self._lost() from None
            for number, (connection, _) in feeds.items():
                step = dataclasses.replace(steps[number], node=copy.copy(steps[number].node))
                feeder = Feeder(launch.plan, step, self.arena, classes, Link(connection))
                feeder.start()
                undo.callback(feeder.desert)
                self._feeders[number] = feeder.ident or 0
            self._undo = undo.pop_all()

    def send(self, message: Message) -> None:
        if type(message) is Begin:
            self._relay.context = contextvars.copy_context()
        try:
            self._link.send(message)
        except ConnectionError:
            raise self._lost() from None

    def receive(self, timeout_s: float | None) -> list[Message]:
        try:
            messages = self._link.receive() if timeout_s is None or self._link.has_data(timeout_s) else []
        except EOFError:
            raise self._lost() from None
        if messages and type(messages[-1]) in (Ended, Closed):
            self._relay.catch_up()
        return messages

    def sample(self) -> Sample:
        with self._ask("sample") as sample:
            return sample  # type: ignore[no-any-return]

    def dump(self) -> str:
        from ..observing.dump import describe

        with self._ask("dump") as sightings:
            return describe(sightings, self.arena, self._classes, self._feeders)

    def pids(self) -> dict[str, list[int]]:
        with self._ask("pids") as pids:
            return pids  # type: ignore[no-any-return]

    def cut(self, consumed: int | None) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return self._ask("cut", consumed)

    def close(self) -> list[Message]:
        last: list[Message] = []
        if os.getpid() == self._owner:  # and not a fork of the caller
            with self._undo, contextlib.suppress(WorkerDied):
                self.send(Close())
                while not (last and type(last[-1]) is Closed):
                    last += self.receive(None)
        return last

    @contextlib.contextmanager
    def _ask(self, what: str, consumed: int | None = None) -> Iterator[Any]:
        near, far = socket.socketpair()
        with near:
            try:
                with far:
                    near.settimeout(None)
                    socket.send_fds(self._control, [pickle.dumps((what, consumed))], [far.fileno()])
                answer = Link(near).receive_value()
            except EOFError, ConnectionError:
                raise self._lost() from None
            yield answer

    def _lost(self) -> HeadraceError:
        with contextlib.suppress(ValueError):  # another thread has closed the session
            if words := os.pread(self._last_words.fileno(), 1 << 20, 0):
                return pickle.loads(words)  # type: ignore[no-any-return]
        return WorkerDied(f"the carrier's process (pid {self._process.pid}) has died, which ends the job")

    def _wait_for_exit(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_S)
        if self._process.returncode != 0:
            self._process.kill()
            self._kill_session()
            self._process.wait()

    def _kill_session(self) -> None:
        """The supervisor could not clean up. Its interceptors die with it, but their children do not."""
        import psutil

        for pid in psutil.pids():
            with contextlib.suppress(ProcessLookupError, PermissionError, psutil.Error):
                process = psutil.Process(pid)
                if os.getsid(pid) == self._process.pid or process.environ().get(_MARKER) == self._marker:
                    process.kill()
