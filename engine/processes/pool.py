"""The interceptors of one machine: forking them, carrying their messages, timing them out, and ending them.

The pool knows a process by the number of its heartbeat, and decides nothing about the job. Its own process runs no user
code and has one thread, so forking it is safe. Each interceptor leads a process group, which ends with it.
"""

import contextlib
import functools
import importlib
import os
import signal
import socket
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy.random  # noqa: F401 - loaded once, for all interceptors

from .. import system
from ..observing.stats import Vitals
from ..protocol.heartbeat import BEATS, NO_ITEM, POSITION, STEP
from ..protocol.messages import Assignment
from ..scheduler.recovery import Exit
from ..transport.arena import Arena
from . import stacks
from .child import INTERRUPT, run_child
from .launch import Launch
from .poller import Peer, Poller

_EXIT_GRACE_S = 0.5
"""For a process that has closed its socket."""


class Listener(Protocol):
    def heard(self, heartbeat: int, batches: list[Any]) -> None: ...

    def exited(self, heartbeat: int, exit: Exit) -> None:
        """The process is gone for certain, and all that it said has been heard."""


@dataclass(eq=False)
class _Process:
    heartbeat: int
    peer: Peer
    pid: int
    log: stacks.CrashLog
    born: float = field(default_factory=time.monotonic)
    timed_out_at: int | None = None
    dismissed: bool = False
    overdue: bool = False
    gone: bool = False


class ProcessPool:
    """Owns the interceptors' processes on one machine, from the fork until each has been reaped."""

    def __init__(
        self, launch: Launch, arena: Arena, poller: Poller, output: socket.socket, listener: Listener
    ) -> None:
        self._launch, self._arena, self._poller = launch, arena, poller
        self._output, self._listener = output, listener
        self._processes: dict[int, _Process] = {}
        for name in launch.preloaded:  # once, and not in each interceptor
            importlib.import_module(name)
        exits, self._exit_notice = socket.socketpair()
        self._exit_notice.setblocking(False)
        self._exits = Peer(poller, exits, self._reap)
        signal.set_wakeup_fd(self._exit_notice.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for question in (
            stacks.ASK,
            stacks.INSIST,
            INTERRUPT,
        ):  # for a child that is asked before it can answer
            signal.signal(question, signal.SIG_IGN)

    def start(self, assignment: Assignment) -> None:
        heartbeat = self._arena.heartbeat(assignment.heartbeat)
        heartbeat[POSITION], heartbeat[STEP] = NO_ITEM, 0
        ours, theirs = socket.socketpair()
        log, parent = stacks.CrashLog(), os.getpid()
        if (pid := os.fork()) == 0:
            self._leave_behind(ours)
            run_child(self._launch, assignment, self._arena, theirs, log.fd, parent, self._output)
        theirs.close()
        peer = Peer(self._poller, ours, functools.partial(self._read, assignment.heartbeat))
        process = self._processes[assignment.heartbeat] = _Process(assignment.heartbeat, peer, pid, log)
        spec = self._launch.plan.specs[assignment.stage]
        if spec.options.timeout is not None and not spec.is_async:
            self._check_timeout(process, spec.options.timeout, None, 0.0)

    def send(self, heartbeat: int, data: bytes) -> None:
        if (process := self._processes.get(heartbeat)) is not None:
            process.peer.write(data)

    def end(self, heartbeat: int, spared: Collection[int] = ()) -> None:
        """Kill the process, unless it runs and its heartbeat shows one of the `spared` values."""
        process = self._processes.get(heartbeat)
        if process and (self._arena.heartbeat(heartbeat)[POSITION] not in spared or _is_stopped(process.pid)):
            process.dismissed, process.overdue = True, not spared
            self._kill(process)

    def interrupt(self, heartbeat: int) -> None:
        """Have the process leave the user's call that it is in, if it is in one."""
        if (process := self._processes.get(heartbeat)) is not None:
            os.kill(process.pid, INTERRUPT)

    def look(self, with_stacks: Collection[int], then: Callable[[dict[int, Vitals]], object]) -> None:
        """Report on every process, by heartbeat."""

        def report(texts: dict[int, str]) -> None:
            then({heartbeat: self._vitals(each, texts) for heartbeat, each in self._processes.items()})

        asked = {
            each.pid: each.log for heartbeat, each in self._processes.items() if heartbeat in with_stacks
        }
        stacks.collect(asked, self._poller.later, report)

    def close(self) -> None:
        for process in self._processes.values():
            self._kill(process)
        for process in self._processes.values():
            os.waitpid(process.pid, 0)

    def _vitals(self, process: _Process, texts: dict[int, str]) -> Vitals:
        heartbeat, text = self._arena.heartbeat(process.heartbeat), texts.get(process.pid, "")
        return Vitals(process.pid, heartbeat[POSITION], *system.usage(process.pid), text, heartbeat[STEP])

    def _leave_behind(self, ours: socket.socket) -> None:
        """In a new child: close the parent's descriptors."""
        signal.set_wakeup_fd(-1)
        ours.close()
        self._exit_notice.close()
        for process in self._processes.values():
            process.log.close()
        self._poller.close_sockets()

    def _read(self, heartbeat: int) -> None:
        process = self._processes[heartbeat]
        try:
            self._listener.heard(heartbeat, process.peer.receive_values(wait=False))
        except EOFError:
            process.peer.close()
            self._poller.later(_EXIT_GRACE_S, functools.partial(self._kill, process))

    def _check_timeout(self, process: _Process, timeout_s: float, last: object, since: float) -> None:
        if process.gone:
            return
        heartbeat, now = self._arena.heartbeat(process.heartbeat), time.monotonic()
        position, _ = reading = heartbeat[POSITION], heartbeat[BEATS]
        if reading != last:
            since = now
        elif position >= 0 and now - since >= timeout_s:
            process.timed_out_at = position
            self._kill(process)
        again = functools.partial(self._check_timeout, process, timeout_s, reading, since)
        self._poller.later(min(1.0, max(0.01, timeout_s / 10)), again)

    def _kill(self, process: _Process) -> None:
        if not process.gone:
            os.kill(process.pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _reap(self) -> None:
        self._exits.socket.recv(4096)
        with contextlib.suppress(ChildProcessError):
            while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                process = next((p for p in self._processes.values() if p.pid == exited.si_pid), None)
                if process is not None:
                    self._kill(process)  # its group, while the id is still its own
                _, status = os.waitpid(exited.si_pid, 0)
                if process is not None:
                    self._bury(process, os.waitstatus_to_exitcode(status))

    def _bury(self, process: _Process, code: int) -> None:
        process.gone = True
        while process.peer.is_open and process.peer.has_data():
            self._read(process.heartbeat)
        process.peer.close()
        last_words = process.log.take().strip()
        process.log.close()
        del self._processes[process.heartbeat]
        heartbeat, lifetime_s = self._arena.heartbeat(process.heartbeat), time.monotonic() - process.born
        position, step = heartbeat[POSITION], heartbeat[STEP]
        timed_out = process.timed_out_at == position
        self._listener.exited(
            process.heartbeat,
            Exit(code, position, timed_out, process.dismissed, lifetime_s, last_words, process.overdue, step),
        )


def _is_stopped(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
