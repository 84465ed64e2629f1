"""The life of an interceptor's process, from the fork to the exit."""

import contextlib
import faulthandler
import gc
import os
import signal
import socket
import sys
import traceback
from typing import NoReturn

from . import system
from .arena import Arena
from .failure import Failure
from .interceptor import Interceptor
from .launch import Launch
from .link import Link
from .messages import Broken, Seat
from .pickling import Classes
from .worker import serve


def run_child(
    launch: Launch, seat: Seat, arena: Arena, connection: socket.socket, crash_log: int, supervisor: int
) -> NoReturn:
    """Never returns or unwinds: the supervisor's objects, which the fork copied, must not be finalised here."""
    status = 1
    try:
        gc.freeze()
        os.setpgid(0, 0)
        system.die_with_parent()
        if os.getppid() == supervisor:
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)
            faulthandler.enable(crash_log, all_threads=False)
            with contextlib.suppress(EOFError, ConnectionError):
                _serve(launch, seat, arena, Link(connection))
            status = 0
    except BaseException:
        os.write(crash_log, traceback.format_exc().encode())
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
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
