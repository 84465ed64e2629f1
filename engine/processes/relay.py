"""Steps' prints and log records, on their way to the caller's streams and logging configuration.

All interceptors write to one packet socket, which a thread of the caller reads. The kernel keeps packets whole,
so there is no lock for a killed process to hold; and the supervisor has no part in it, so a caller that does not
read makes the steps wait, as a full pipe would.
"""

import contextlib
import contextvars
import io
import itertools
import logging
import select
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from headrace.storage import HeadraceError
from headrace.storage.disk import status_of

from ..graph.node import running_context

_STDOUT, _STDERR, _RECORD, _DUMP = range(4)
_HEADER = struct.Struct("=BQ??")
"""The kind, the sending thread, and whether this is the first and the last packet of its text."""
_PACKET_BYTES = 32 << 10
_LONGEST_LINE = 1 << 20
_DRAIN_PACKETS = 4096
"""More than the socket holds, so a drain gets all that was sent before it, and yet ends."""

Levels = tuple[dict[str, int], int]


def log_levels() -> Levels:
    loggers = {**logging.root.manager.loggerDict, "": logging.root}
    levels = {name: each.level for name, each in loggers.items() if isinstance(each, logging.Logger)}
    return {name: level for name, level in levels.items() if level or not name}, logging.root.manager.disable


def divert(channel: socket.socket, node: str, levels: Levels) -> Callable[[], None]:
    """In an interceptor: send what it prints and logs. Returns what sends unfinished lines, before the exit."""
    streams = _Lines(channel, _STDOUT, sys.stdout), _Lines(channel, _STDERR, sys.stderr)
    sys.stdout, sys.stderr = streams
    for name, level in levels[0].items():
        logging.getLogger(name).setLevel(level)
    logging.disable(levels[1])
    logging.root.addHandler(_Records(channel, node))

    def finish() -> None:
        for stream in streams:
            stream.finish()

    return finish


def ask_for_dump(channel: socket.socket) -> None:
    with contextlib.suppress(OSError):
        channel.send(_HEADER.pack(_DUMP, 0, True, True), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def waiting_packets(channel: socket.socket) -> Iterator[bytes]:
    """All that was sent before this call, if not more. An empty packet is the channel's end."""
    with contextlib.suppress(BlockingIOError):
        for _ in range(_DRAIN_PACKETS):
            yield channel.recv(_HEADER.size + _PACKET_BYTES, socket.MSG_DONTWAIT)


def forward(channel: socket.socket, host: int, packet: bytes) -> None:
    """Pass on a packet from the host with this number, whose thread ids may equal another's."""
    kind, sender, first, last = _HEADER.unpack_from(packet)
    with contextlib.suppress(OSError):  # the caller has stopped reading
        header = _HEADER.pack(kind, host << 32 | sender, first, last)
        channel.send(header + packet[_HEADER.size :], socket.MSG_NOSIGNAL)


def _send(channel: socket.socket, kind: int, text: str) -> None:
    data, sender = text.encode(errors="surrogatepass"), threading.get_native_id()
    for start in range(0, len(data), _PACKET_BYTES):
        end = start + _PACKET_BYTES
        channel.send(
            _HEADER.pack(kind, sender, not start, end >= len(data)) + data[start:end], socket.MSG_NOSIGNAL
        )


class _Lines:
    """Stands in for a standard stream, and sends each thread's text a line at a time. Bytes go to the real one."""

    def __init__(self, channel: socket.socket, kind: int, real: TextIO) -> None:
        self._channel, self._kind, self._real = channel, kind, real
        self._unfinished: dict[int, io.StringIO] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        thread, (lines, newline, rest) = threading.get_ident(), text.rpartition("\n")
        if newline:
            self._send(thread, lines + newline)
        elif thread in self._unfinished and self._unfinished[thread].tell() > _LONGEST_LINE:
            self._send(thread)
        if rest:
            self._unfinished.setdefault(thread, io.StringIO()).write(rest)
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self._send(threading.get_ident())
        self._real.flush()

    def finish(self) -> None:
        for thread in list(self._unfinished):
            self._send(thread)
        self._real.flush()

    def _send(self, thread: int, end: str = "") -> None:
        begun = self._unfinished.pop(thread, None)
        _send(self._channel, self._kind, end if begun is None else begun.getvalue() + end)


class _Records(logging.Handler):
    def __init__(self, channel: socket.socket, node: str) -> None:
        super().__init__()
        self._channel, self._node = channel, node

    def emit(self, record: logging.LogRecord) -> None:
        import json

        try:
            self.format(record)  # fills in `message` and `exc_text`
            fields = {**vars(record), "msg": record.message, "args": None, "exc_info": None}
            fields["processName"] = self._node if (ctx := running_context()) is None else ctx.name
            # A module that adds a handler when it is imported has done so in the caller too: go on above it.
            logger, target, has_handlers = logging.getLogger(record.name), record.name, False
            while logger.parent is not None:
                has_handlers |= bool(logger.handlers)
                if any(not isinstance(handler, logging.NullHandler) for handler in logger.handlers):
                    target = logger.name.rpartition(".")[0]
                logger = logger.parent
            _send(
                self._channel, _RECORD, json.dumps([target, has_handlers, fields], default=str, skipkeys=True)
            )
        except Exception:
            self.handleError(record)


class Relay:
    """The caller's end."""

    def __init__(self, channel: socket.socket, dump: Callable[[], str]) -> None:
        self._channel, self._dump = channel, dump
        self._begun: dict[int, bytes] = {}
        self._lock = threading.RLock()
        self._error: Exception | None = None
        self.context = contextvars.copy_context()
        """By this a notebook knows which cell the text belongs to."""
        self._thread = threading.Thread(target=self._run, name="headrace output", daemon=True)
        self._thread.start()

    def catch_up(self) -> None:
        """Pass on all that has been sent so far. Raises what the caller's streams or handlers have raised."""
        self._drain(_DRAIN_PACKETS)
        error, self._error = self._error, None
        if error is not None:
            raise error

    def close(self) -> None:
        self._channel.shutdown(socket.SHUT_RD)
        if self._thread is not threading.current_thread():  # the collector may close a carrier anywhere
            self._thread.join()

    def _run(self) -> None:
        poll = select.poll()
        poll.register(self._channel, select.POLLIN)
        with contextlib.suppress(OSError):
            while self.context.copy().run(self._drain, 64):
                poll.poll()

    def _drain(self, most: int) -> bool:
        """False once the channel has ended."""
        with self._lock:
            for packet in itertools.islice(waiting_packets(self._channel), most):
                if not packet:
                    return False
                kind, sender, first, last = _HEADER.unpack_from(packet)
                begun = self._begun.pop(sender, b"")
                data = (b"" if first else begun) + packet[_HEADER.size :]
                if not last:
                    self._begun[sender] = data
                    continue
                try:
                    self._deliver(kind, data.decode(errors="surrogatepass"))
                except Exception as error:
                    if isinstance(error, OSError):  # such as a closed pipe: let the steps' next prints fail
                        self._channel.shutdown(socket.SHUT_RD)
                        error = status_of(error, "write what a step printed")
                    self._error = self._error or error
        return True

    def _deliver(self, kind: int, text: str) -> None:
        if kind == _RECORD:
            import json

            target, was_handled, fields = json.loads(text)
            logger = logging.getLogger(target)
            if logger.hasHandlers() or not was_handled:
                logger.handle(logging.makeLogRecord(fields))
        elif kind == _DUMP:  # the answer may have to wait for what this thread has yet to read
            threading.Thread(target=self._show_dump, daemon=True).start()
        elif (stream := sys.stdout if kind == _STDOUT else sys.stderr) is not None:
            stream.write(text)
            if "ipykernel" not in type(stream).__module__:  # which sends text by itself, and is slow to flush
                stream.flush()

    def _show_dump(self) -> None:
        with contextlib.suppress(HeadraceError, OSError):  # the carrier has closed
            self._deliver(_STDERR, self._dump() + "\n")
