"""The life of an interceptor's process, from the fork to the exit."""

import contextlib
import faulthandler
import gc
import os
import signal
import socket
import time
import traceback
from dataclasses import dataclass, field
from typing import NoReturn

from .. import system
from ..caller.launch import Launch
from ..failure import Failure
from ..memory.arena import IDLE, Arena
from ..messages import Broken, Seat
from ..pickling import Classes
from ..routing.replica import Replica
from ..running.interceptor import Interceptor
from ..running.worker import serve
from .link import Link
from .poller import Peer
from .relay import Levels, divert
from .stacks import answer_signals

SUPERVISORS_SIGNALS = (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


@dataclass(eq=False)
class Process:
    """The supervisor's record of it."""

    replica: Replica
    peer: Peer
    pid: int | None
    """None for a thread of the caller."""
    crash_log: int = -1
    born: float = field(default_factory=time.monotonic)
    reading: tuple[int, int, int] = (IDLE, 0, 0)
    reading_since: float = 0.0
    timed_out_at: int | None = None
    dismissed: bool = False
    closing_s: float = 0.0

    def take_log(self) -> str:
        text = os.pread(self.crash_log, 1 << 20, 0).decode(errors="replace")
        os.ftruncate(self.crash_log, 0)
        os.lseek(self.crash_log, 0, os.SEEK_SET)
        return text


def run_child(
    launch: Launch,
    seat: Seat,
    arena: Arena,
    connection: socket.socket,
    crash_log: int,
    supervisor: int,
    output: socket.socket,
    levels: Levels,
) -> NoReturn:
    """Never returns or unwinds: the supervisor's objects, which the fork copied, must not be finalised here."""
    spec, finish_output = launch.plan.specs[seat.stage], None
    status = 1
    try:
        gc.freeze()
        os.setpgid(0, 0)
        system.die_with_parent()
        if os.getppid() == supervisor:
            signal.set_wakeup_fd(-1)
            for number in SUPERVISORS_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            faulthandler.enable(crash_log, all_threads=False)
            answer_signals(crash_log, spec.concurrent, spec.is_async)
            finish_output = divert(output, spec.name, levels)
            with contextlib.suppress(EOFError, ConnectionError):
                _serve(launch, seat, arena, Link(connection))
            status = 0
    except BaseException:
        os.write(crash_log, traceback.format_exc().encode())
    finally:
        with contextlib.suppress(Exception):
            if finish_output is not None:
                finish_output()
        os._exit(status)


def _serve(launch: Launch, seat: Seat, arena: Arena, link: Link) -> None:
    name = launch.plan.specs[seat.stage].name
    system.name_process(name)
    system.reuse_freed_memory()
    if (devices := launch.devices.get((seat.stage, seat.replica))) is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = devices
    classes, shipment = Classes(launch.classes), launch.shipments[seat.stage]
    assert shipment is not None
    try:
        step = classes.receive(shipment)
    except BaseException as error:
        link.send(Broken(Failure.capture(error, name, "while loading its code", classes)))
    else:
        serve(Interceptor(launch.plan, seat, step, arena, classes, link.send), link)
