"""What steps print on any host, on its way into the caller's relay."""

import queue
import socket
import threading
from collections.abc import Callable

from ..processes.poller import Handoff
from ..processes.relay import forward

_MOST_PACKETS = 4096
"""With more than this unread by the caller, the supervisor waits, and so do the steps."""


class Prints:
    """A thread does the writing, so that a caller whose streams are blocked can still be answered."""

    def __init__(self, output: socket.socket, soon: Handoff) -> None:
        self._output, self._soon = output, soon
        self._work: queue.Queue[Callable[[], object]] = queue.Queue(_MOST_PACKETS)
        self._waiting = 0
        self._printed = False
        threading.Thread(target=self._run, daemon=True).start()

    def add(self, host: int, packet: bytes) -> None:
        self._printed = True
        self._work.put(lambda: forward(self._output, host, packet))

    def after(self, action: Callable[[], object]) -> None:
        """Do it once all that was added has been written, and after all earlier actions."""
        if not (self._printed or self._waiting):
            action()
            return

        def act() -> None:
            self._waiting -= 1
            action()

        self._printed, self._waiting = False, self._waiting + 1
        self._work.put(lambda: self._soon(act))

    def _run(self) -> None:
        while True:
            self._work.get()()
