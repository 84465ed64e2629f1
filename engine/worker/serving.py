"""Running an interceptor on a link: in a process of its own, or in a thread of the caller."""

import contextlib
import threading

from ..transport.link import Link
from .interceptor import Interceptor

_TICK_S = 0.03
_SINK_TICK_S = 0.15
"""For outputs that are encoded for a sink, which shows them only when it commits."""
_OVERDUE_S = 0.1
_OVERDUE_BATCH_S = 0.5
"""A command that makes batches may be meant to take longer than others."""


class Ticker(threading.Thread):
    """Publishes outputs, and hands back work, that wait behind a slow call. It sleeps while the interceptor is idle."""

    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__(name="headrace ticker", daemon=True)
        self._interceptor = interceptor
        self._needed = threading.Event()
        self._stopped = threading.Event()
        interceptor.outbox.on_active = self.wake

    def run(self) -> None:
        outbox = self._interceptor.outbox
        while not self._stopped.is_set() and self._needed.wait():
            started = outbox.commands_started
            if self._stopped.wait(_SINK_TICK_S if outbox.builder.encodes else _TICK_S):
                return
            if outbox.commands_started == started:
                with contextlib.suppress(Exception):  # the node's own thread will meet it, and report it
                    outbox.publish_waiting()
                    if outbox.stopwatch.busy_s > (
                        _OVERDUE_BATCH_S if outbox.tally.inputs_per_output else _OVERDUE_S
                    ):
                        self._interceptor.give_back()
                self._needed.clear()
                if outbox.active or outbox.commands_started != started:
                    self._needed.set()

    def wake(self) -> None:
        if not self._needed.is_set():
            self._needed.set()

    def stop(self) -> None:
        self._stopped.set()
        self._needed.set()
        if (
            self.is_alive() and self is not threading.current_thread()
        ):  # the collector may close a carrier anywhere
            self.join()


def serve(interceptor: Interceptor, link: Link, ticker: Ticker) -> None:
    """Open the node, carry out commands until told to close, and close it."""
    ticker.start()
    try:
        usable = interceptor.open()
        with contextlib.suppress(GeneratorExit):  # a call was given up, because the carrier is closing
            while not interceptor.closing:
                for message in link.receive(wait=not (usable and interceptor.can_step)):
                    interceptor.deliver(message)
                if usable and interceptor.can_step and not interceptor.closing:
                    interceptor.step()
        interceptor.close()
    finally:
        ticker.stop()
