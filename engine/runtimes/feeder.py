"""A thread of the caller that runs a node which cannot be sent to a process, such as a source over an iterator."""

import contextlib
import contextvars
import socket
import threading

from ..pickling import Classes
from ..planning.plan import Plan, Step
from ..transport.arena import Arena
from ..transport.link import Link
from ..worker.interceptor import Interceptor
from ..worker.serving import Ticker, serve


class Feeder(threading.Thread):
    """Serves one interceptor. It has the caller's context, and so its decimal and numpy settings."""

    def __init__(self, plan: Plan, step: Step, arena: Arena, classes: Classes, link: Link) -> None:
        super().__init__(name="headrace feed", daemon=True, context=contextvars.copy_context())
        self._plan, self._step, self._arena, self._classes, self._link = plan, step, arena, classes, link
        self._serving: tuple[Interceptor, Ticker] | None = None

    def run(self) -> None:
        link = self._link
        with contextlib.suppress(EOFError, OSError):  # the carrier has closed
            arguments = (
                self._plan,
                link.receive_value(),
                lambda _: self._step,
                self._arena,
                self._classes,
                link.send,
            )
            interceptor = Interceptor(*arguments, owns_generators=False, in_caller=True)
            self._serving = interceptor, (ticker := Ticker(interceptor))
            serve(interceptor, link, ticker)
            link.socket.shutdown(socket.SHUT_RDWR)

    def desert(self) -> None:
        """Nothing can end a call that waits in the user's iterator. The thread ends as soon as that returns."""
        if self._serving is not None:
            interceptor, ticker = self._serving
            interceptor.desert()
            ticker.stop()
