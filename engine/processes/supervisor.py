"""The carrier's own process. It acts out the router's decisions, and forks, watches and replaces interceptors.

It runs no user code and has one thread, so forking it is safe whatever the caller has started, and it keeps
supervising while the caller holds the GIL. It leads a session of its own, out of reach of signals meant for the
caller, and each interceptor leads a process group, which ends with it.
"""

import contextlib
import functools
import os
import signal
import socket
import sys
import time

import numpy.random  # noqa: F401 - loaded once, for all interceptors

from .. import system
from ..caller.launch import Launch
from ..errors import ItemTimeout, WorkerDied
from ..memory.arena import BEATS, CLOSING, IDLE, NO_ITEM, POSITION, Arena
from ..messages import Begin, Close, Closed, Restarted
from ..routing.replica import Replica
from ..routing.restarts import Death, Record
from ..routing.router import Router
from ..watching.activity import activities
from . import stacks
from .child import SUPERVISORS_SIGNALS, Process, run_child
from .control import Control
from .link import Link, pack, pack_messages
from .poller import Peer, Poller
from .relay import ask_for_dump

_TICK_S = 1.0
_STALE_GRACE_S = 2.0
"""How long a new epoch waits for a call that belongs to the last one."""
_BUSY_GRACE_S = 0.5
_CLOSE_GRACE_S = 60.0


class Supervisor:
    def __init__(
        self,
        link: socket.socket,
        control: socket.socket,
        output: socket.socket,
        arena: Arena,
        caller_pid: int,
    ) -> None:
        self._output = output
        self._arena = arena
        self._caller_pid = caller_pid
        self._poller = Poller()
        self._caller = Peer(self._poller, link, self._read_caller)
        self._launch: Launch
        self._launch, epoch, seed, self._fed, sys.argv, self._levels, trace = Link(link).receive_value()
        self._specs = self._launch.plan.specs
        self._router = Router(self._launch.plan, arena, epoch, seed)
        self._processes: dict[Replica, Process] = {}
        self._records = {r: Record(self._specs[r.stage].options.retries) for r in self._router.interceptors()}
        self._control = Control(control, self._poller, self._router, arena, self._processes)
        self._closing = False
        self._trace = None
        if trace is not None:
            from ..watching.trace import Trace

            self._trace = Trace(trace, self._router)

        exits, self._exit_notice = socket.socketpair()
        self._exit_notice.setblocking(False)
        self._exits = Peer(self._poller, exits, self._reap)
        signal.set_wakeup_fd(self._exit_notice.fileno(), warn_on_full_buffer=False)
        for number in SUPERVISORS_SIGNALS:
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGUSR1, lambda *_: ask_for_dump(output))
        for question in (stacks.ASK, stacks.INSIST):  # for a child that is asked before it can answer
            signal.signal(question, signal.SIG_IGN)

    def run(self) -> None:
        router, control = self._router, self._control
        self._follow_router()
        self._tick()
        while self._caller.is_open and (self._processes or not self._closing):
            self._poller.turn()
            router.settle()
            while router.unborn or router.alarms:
                self._follow_router()
                router.settle()
            if control.cuts:
                control.answer_cuts(self._closing)
            if self._trace is not None:
                self._trace.follow(activities(router))
            self._deliver()
            control.sampler.turned()
        if self._trace is not None:
            self._trace.close()
        if self._caller.is_open:
            with contextlib.suppress(OSError):
                self._caller.socket.sendall(self._caller.unsent + pack_messages([Closed(router.broken)]))

    def kill_all(self) -> None:
        for process in self._processes.values():
            self._kill(process)
        for process in self._processes.values():
            if process.pid is not None:
                os.waitpid(process.pid, 0)
        with contextlib.suppress(ChildProcessError):
            while True:  # what is left has been adopted: steps' own children, which left their process group
                if os.waitpid(-1, os.WNOHANG)[0] == 0:
                    import psutil

                    for orphan in psutil.Process().children(recursive=True):
                        with contextlib.suppress(psutil.NoSuchProcess):
                            orphan.kill()
                    os.waitpid(-1, 0)

    def _follow_router(self) -> None:
        while self._router.unborn:
            self._start(self._router.unborn.pop(0))
        while self._router.alarms:
            self._poller.later(*self._router.alarms.pop())

    def _deliver(self) -> None:
        router = self._router
        for replica in router.mailed:
            if replica.mail:
                peer = self._caller if replica is router.caller else self._processes[replica].peer
                if peer.is_open:
                    peer.write(pack_messages(replica.mail))
                replica.mail.clear()
        router.mailed.clear()

    def _start(self, replica: Replica) -> None:
        if self._closing:
            return
        seat = self._router.started(replica)
        self._arena.gauge(replica.gauge)[POSITION] = NO_ITEM
        pid, crash_log = None, -1
        if replica.stage in self._fed:
            ours = socket.socket(fileno=self._fed.pop(replica.stage))
            ours.sendall(pack(seat))
        else:
            ours, theirs = socket.socketpair()
            crash_log, supervisor = system.anonymous_file("headrace-crash"), os.getpid()
            if (pid := os.fork()) == 0:
                self._leave_behind(ours)
                run_child(
                    self._launch, seat, self._arena, theirs, crash_log, supervisor, self._output, self._levels
                )
            theirs.close()
        peer = Peer(self._poller, ours, functools.partial(self._read, replica))
        process = self._processes[replica] = Process(replica, peer, pid, crash_log)
        if self._specs[replica.stage].options.timeout is not None and not self._specs[replica.stage].is_async:
            self._check_timeout(process)

    def _leave_behind(self, ours: socket.socket) -> None:
        """In a new child: close the supervisor's descriptors."""
        signal.set_wakeup_fd(-1)
        ours.close()
        self._exit_notice.close()
        for fd in (*self._fed.values(), *(p.crash_log for p in self._processes.values() if p.pid)):
            os.close(fd)
        self._poller.close_sockets()

    def _read(self, replica: Replica) -> None:
        process = self._processes[replica]
        try:
            for message in process.peer.receive(wait=False):
                self._router.receive(replica, message)
                if self._trace is not None:
                    self._trace.heard(replica)
        except EOFError:
            process.peer.close()
            if process.pid is None:
                del self._processes[replica]
                self._router.exited(replica)
                if not self._closing:
                    self._router.break_down(
                        WorkerDied(f"the thread that feeds {self._label(replica)} has ended")
                    )
            elif not self._closing:
                self._poller.later(_BUSY_GRACE_S, lambda: self._kill(process))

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
                    self._poller.later(
                        _STALE_GRACE_S, functools.partial(self._dismiss_stale, self._in_hand())
                    )

    def _in_hand(self) -> list[tuple[Process, int]]:
        return [(p, id(r.orders[0])) for r, p in self._processes.items() if r.orders and r.orders[0].stale]

    def _dismiss_stale(self, suspects: list[tuple[Process, int]]) -> None:
        for process, _ in set(suspects) & set(self._in_hand()):
            if self._arena.gauge(process.replica.gauge)[POSITION] >= 0:
                process.dismissed = True
                self._kill(process)

    def _tick(self) -> None:
        if os.getppid() != self._caller_pid:  # the link may outlive the caller, in a child that it forked
            self._caller.close()
        self._router.commit_soon()
        for process in self._processes.values():
            process.closing_s += _TICK_S * process.replica.closing
            if process.closing_s > _CLOSE_GRACE_S:
                self._kill(process)
        self._poller.later(_TICK_S, self._tick)

    def _check_timeout(self, process: Process) -> None:
        replica, timeout_s = process.replica, self._specs[process.replica.stage].options.timeout
        if self._processes.get(replica) is not process or timeout_s is None:
            return
        gauge, now = self._arena.gauge(replica.gauge), time.monotonic()
        reading = gauge[POSITION], gauge[BEATS], id(replica.orders[0]) if replica.orders else 0
        if reading != process.reading:
            process.reading, process.reading_since = reading, now
        elif now - process.reading_since >= timeout_s and self._router.item_in_hand(replica, reading[0]):
            process.timed_out_at = reading[0]
            self._kill(process)
        self._poller.later(min(1.0, max(0.01, timeout_s / 10)), lambda: self._check_timeout(process))

    def _kill(self, process: Process) -> None:
        if process.pid is not None and self._processes.get(process.replica) is process:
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

    def _bury(self, process: Process, code: int) -> None:
        router, replica = self._router, process.replica
        with contextlib.suppress(EOFError):
            while process.peer.is_open and process.peer.has_data():
                for message in process.peer.receive(wait=False):
                    router.receive(replica, message)
        process.peer.close()
        last_words = process.take_log().strip()
        os.close(process.crash_log)
        del self._processes[replica]
        if self._closing or router.broken is not None:
            router.exited(replica)
        elif replica.closing or process.dismissed:
            router.counts[replica.stage].recycles += 1
            router.exited(replica)
            self._start(replica)
        else:
            self._recover(process, code, last_words)

    def _recover(self, process: Process, code: int, last_words: str) -> None:
        router, replica = self._router, process.replica
        position = self._arena.gauge(replica.gauge)[POSITION]
        timed_out = process.timed_out_at == position
        death = Death(
            code,
            position if router.item_in_hand(replica, position) else None,
            idle=position == IDLE,
            timed_out=timed_out,
            progress=replica.progress,
            lifetime_s=time.monotonic() - process.born,
        )
        timeout_s = self._specs[replica.stage].options.timeout
        text = f"{self._label(replica)} " + (
            f"took longer than timeout={timeout_s}" if timed_out else str(death)
        )
        text += "" if position < 0 else f" on item {position}"
        details = f"\n{last_words}" if last_words else ""
        if self._trace is not None:
            self._trace.note(replica, text)
        restart = self._records[replica].judge(death)
        if restart is not None and restart.condemn:
            router.condemn(replica, position, (ItemTimeout if timed_out else WorkerDied)(text + details))
        replica.suspect = self._records[replica].is_suspect and not timed_out
        router.exited(replica)
        if restart is None:
            deaths = self._records[replica].deaths
            router.break_down(WorkerDied(f"{text}, and has died {deaths} times without progress{details}"))
            return
        router.counts[replica.stage].restarts += 1
        router.post(router.caller, Restarted(f"{text}; restarting it"))
        self._poller.later(restart.delay_s, lambda: self._start(replica))

    def _close(self) -> None:
        self._closing = True
        self._router.abandon()
        for replica in self._processes:
            self._router.post(replica, Close())
        self._poller.later(_BUSY_GRACE_S, functools.partial(self._hurry, time.monotonic()))

    def _hurry(self, since: float) -> None:
        """End the interceptors that are still inside a call, and at the deadline those inside `close`."""
        waited_s = time.monotonic() - since
        for replica, process in list(self._processes.items()):
            position = self._arena.gauge(replica.gauge)[POSITION]
            # A gauge also reads IDLE during a backoff, or while another thread's call holds the GIL.
            deaf = position == IDLE and replica.orders and waited_s > _STALE_GRACE_S
            if (
                waited_s > _CLOSE_GRACE_S
                or position not in (CLOSING, IDLE)
                or deaf
                or _is_stopped(process.pid)
            ):
                self._kill(process)
                if process.pid is None:
                    process.peer.close()
                    del self._processes[replica]
                    self._router.exited(replica)
        self._poller.later(_BUSY_GRACE_S, functools.partial(self._hurry, since))

    def _label(self, replica: Replica) -> str:
        spec = self._specs[replica.stage]
        return (f"worker {replica.index} of " if spec.options.replicas > 1 else "") + f"node {spec.name!r}"


def _is_stopped(pid: int | None) -> bool:
    return (
        pid is not None
        and os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    )


def main(link: int, control: int, output: int, arena: int, caller_pid: int, *inherited: int) -> None:
    system.name_process("headrace")
    system.adopt_orphans()
    for fd in (link, control, output, arena, *inherited):
        os.set_inheritable(fd, False)
    if sys.stdout is not None:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        supervisor = Supervisor(
            socket.socket(fileno=link),
            socket.socket(fileno=control),
            socket.socket(fileno=output),
            Arena(arena),
            caller_pid,
        )
    except (EOFError, ConnectionError):
        return
    try:
        supervisor.run()
    finally:
        supervisor.kill_all()
    os._exit(0)
