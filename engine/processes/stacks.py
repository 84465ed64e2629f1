"""How an interceptor's process tells its stacks: into its crash log, in the form that `faulthandler` writes.

A handler in Python answers first. Only a process that stays silent, being inside one long native call, is sent the
signal for `faulthandler`: that reads frames without the GIL, and crashes now and then if they are changing.
"""

import contextlib
import faulthandler
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

from .. import system

ASK, INSIST = signal.SIGRTMIN + 3, signal.SIGRTMIN + 4
_POLL_S = 0.05
_POLLS = 20
_PATIENT_POLLS = 8
_QUESTION = b"\n"
"""The process pool puts this into the log for as long as it waits, so that a late answer is not taken for a crash."""


class CrashLog:
    """A file that a process shares with its parent, for its stacks and its last words."""

    def __init__(self) -> None:
        self.fd = system.anonymous_file("headrace-crash")

    def take(self) -> str:
        text = os.pread(self.fd, 1 << 20, 0).decode(errors="replace")
        os.ftruncate(self.fd, 0)
        os.lseek(self.fd, 0, os.SEEK_SET)
        return text

    def close(self) -> None:
        os.close(self.fd)
        self.fd = -1


def collect(
    logs: dict[int, CrashLog],
    later: Callable[[float, Callable[[], object]], None],
    then: Callable[[dict[int, str]], object],
) -> None:
    """Have these children, by pid, write their stacks, and wait until their logs settle."""
    for pid, log in logs.items():
        log.take()
        os.write(log.fd, _QUESTION)
        os.kill(pid, ASK)

    def poll(polls: int, last_sizes: dict[int, int]) -> None:
        sizes = {pid: os.fstat(log.fd).st_size - len(_QUESTION) for pid, log in logs.items() if log.fd >= 0}
        for pid, size in sizes.items():
            if polls == _PATIENT_POLLS and not size:
                os.kill(pid, INSIST)
        if polls < _POLLS and (sizes != last_sizes or not all(sizes.values())):
            later(_POLL_S, lambda: poll(polls + 1, sizes))
        else:
            then({pid: logs[pid].take() for pid in sizes})

    poll(0, {})


def answer_signals(log: int, concurrent: bool, is_async: bool) -> None:
    def answer(_: int, frame: FrameType | None) -> None:
        with contextlib.suppress(Exception):
            frames = sys._current_frames() if concurrent else {}
            frames.pop(threading.get_ident(), None)
            stacks = [traceback.walk_stack(each) for each in (frame, *frames.values())]
            text = "\n".join(map(_format, [*stacks, *(_awaiting() if is_async else ())]))
            if os.fstat(log).st_size:
                os.write(log, os.fsencode(text))

    signal.signal(ASK, answer)
    signal.siginterrupt(ASK, False)  # native code may not expect EINTR
    faulthandler.register(INSIST, log, all_threads=concurrent)


def _awaiting() -> Iterator[list[tuple[FrameType, int]]]:
    """Where each task awaits, which no thread's stack shows."""
    task_type = sys.modules["asyncio"].Task
    for task in gc.get_objects():
        if issubclass(type(task), task_type):
            stack, awaited = [], task.get_coro()
            while frame := getattr(awaited, "cr_frame", None):
                stack.append((frame, frame.f_lineno))
                awaited = awaited.cr_await
            yield stack[::-1]


def _format(stack: Iterable[tuple[FrameType, int]]) -> str:
    return "".join(
        f'  File "{f.f_code.co_filename}", line {line} in {f.f_code.co_name}\n' for f, line in stack
    )
