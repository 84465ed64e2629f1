"""The life of an interceptor's process, from the fork to the exit, and that of its parent."""

import contextlib
import faulthandler
import functools
import gc
import os
import select
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

from .. import system
from ..pickling import Classes
from ..protocol.failure import Failure
from ..protocol.heartbeat import CLOSING, POSITION, Heartbeat
from ..protocol.messages import Assignment, Broken
from ..transport.arena import Arena
from ..transport.link import Link
from ..worker.interceptor import Interceptor
from ..worker.serving import Ticker, serve
from ..world.modules import host_scripts
from ..world.overlay import Overlay
from ..world.settings import put_settings
from .launch import Launch
from .leaving import note_files, wind_down
from .relay import divert
from .stacks import answer_signals

INTERRUPT = signal.SIGRTMIN + 5
_ENGINE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_WATCH_S = 0.1
_IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


@contextlib.contextmanager
def become_parent(*descriptors: int) -> Iterator[None]:
    """The whole life of a process that starts others. Nothing that descends from it outlives it."""
    status = 1
    try:
        system.name_process("headrace")
        system.adopt_orphans()
        for fd in descriptors:
            os.set_inheritable(fd, False)
        for number in _IGNORED:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the caller's mask is inherited
        if sys.stdout is not None:
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        yield
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        _exit_with_descendants(status)


@contextlib.contextmanager
def ending_with_caller(link: socket.socket, caller_pid: int) -> Iterator[None]:
    """For a long wait inside a library: exit as soon as the caller hangs up or dies."""
    over = threading.Event()

    def watch() -> None:
        hang_up = select.poll()
        hang_up.register(link, select.POLLRDHUP)
        while not over.wait(_WATCH_S):
            if hang_up.poll(0) or os.getppid() != caller_pid:
                _exit_with_descendants(0)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _exit_with_descendants(status: int) -> NoReturn:
    with contextlib.suppress(ChildProcessError):
        while True:  # what is left has been adopted: steps' own children, which left their process group
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                import psutil

                for orphan in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        orphan.kill()
                os.waitpid(-1, 0)
    os._exit(status)


def run_child(
    launch: Launch,
    assignment: Assignment,
    arena: Arena,
    connection: socket.socket,
    crash_log: int,
    parent: int,
    output: socket.socket,
) -> NoReturn:
    """Never returns or unwinds: the parent's objects, which the fork copied, must not be finalised here."""
    spec, finish_output = launch.plan.specs[assignment.stage], None
    status = 1
    try:
        gc.freeze()
        os.setpgid(0, 0)
        system.die_with_parent()
        if os.getppid() == parent:
            signal.set_wakeup_fd(-1)
            for number in (*_IGNORED, signal.SIGCHLD):
                signal.signal(number, signal.SIG_DFL)
            faulthandler.enable(crash_log, all_threads=False)
            answer_signals(crash_log, spec.concurrent, spec.is_async)
            finish_output = divert(output, spec.name, launch.levels)
            with contextlib.suppress(EOFError, ConnectionError):
                _serve(launch, assignment, arena, Link(connection))
            status = 0
    except BaseException:
        os.write(crash_log, traceback.format_exc().encode())
    finally:
        with contextlib.suppress(Exception):
            if finish_output is not None:
                finish_output()
        os._exit(status)


def _serve(launch: Launch, assignment: Assignment, arena: Arena, link: Link) -> None:
    name = launch.plan.specs[assignment.stage].name
    system.name_process(name)
    system.reuse_freed_memory()
    if (devices := launch.devices.get((assignment.stage, assignment.replica))) is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = devices
    classes = Classes(launch.classes)
    overlay = Overlay(launch.values, classes.receive)
    inherited = len(sys.modules) - 1  # `__main__` is going to be replaced
    where = "while taking over the caller's settings"
    try:
        host_scripts()
        put_settings(launch.settings, classes.receive)
        overlay.install()
        if launch.initializer is not None:
            where = "in the initializer"
            _load(classes, launch.initializer)()
        where = "while loading its code"
        interceptor = Interceptor(
            launch.plan,
            assignment,
            lambda stage: _load(classes, launch.pickled_steps[stage]),
            arena,
            classes,
            link.send,
        )
    except BaseException as error:
        link.send(Broken(Failure.capture(error, name, where, classes)))
    else:
        signal.signal(INTERRUPT, functools.partial(_leave_call, arena.heartbeat(assignment.heartbeat)))
        serve(interceptor, link, Ticker(interceptor))
        interceptor.guarded(
            CLOSING,
            "at its exit",
            lambda: wind_down(
                interceptor.let_go, not interceptor.has_stray_calls, overlay.withdraw, inherited
            ),
        )


def _leave_call(heartbeat: Heartbeat, _: int, frame: FrameType | None) -> None:
    """The carrier is closing. The engine's own code is left alone, for it may be halfway through a message."""
    if heartbeat[POSITION] >= 0 and frame is not None and not frame.f_code.co_filename.startswith(_ENGINE):
        raise GeneratorExit


def _load(classes: Classes, shipment: bytes | None) -> Any:
    """The caller has seen the warnings of these imports, perhaps before it made them errors."""
    assert shipment is not None
    gc.disable()  # importing a large library makes it run often, and find nothing
    with warnings.catch_warnings(action="ignore"):
        loaded = classes.receive(shipment)
    note_files()
    gc.freeze()  # and a large source would be searched again and again
    gc.enable()
    return loaded
