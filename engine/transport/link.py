"""Messages over a Unix socket pair.

The kernel supplies what shared memory lacks: wake-ups that cannot be lost, ordering of memory on any CPU, and
notice of the peer's death. A message that a dying peer wrote only in part is never delivered.
"""

import pickle
import select
import socket
from collections.abc import Iterable
from typing import Any

from ..protocol.messages import KINDS, Message

_TAGS = {kind: tag for tag, kind in enumerate(KINDS)}
_HEADER_BYTES = 8
_new = tuple.__new__


def pack(value: object) -> bytes:
    data = pickle.dumps(value, 5)
    return len(data).to_bytes(_HEADER_BYTES, "little") + data


def pack_messages(messages: Iterable[Message]) -> bytes:
    """Plain tuples pickle several times faster than named ones."""
    return pack([(_TAGS[type(message)], *message) for message in messages])


def unpack_messages(batches: list[Any]) -> list[Message]:
    return [_new(KINDS[entry[0]], entry[1:]) for batch in batches for entry in batch]


class Link:
    """Owns one end of a socket, and turns its bytes into whole messages."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._received = bytearray()

    def send(self, message: Message) -> None:
        self.socket.sendall(pack_messages((message,)), socket.MSG_NOSIGNAL)

    def receive(self, wait: bool = True) -> list[Message]:
        return unpack_messages(self.receive_values(wait))

    def receive_values(self, wait: bool) -> list[Any]:
        """The whole values among the next bytes, which may be none. Raises EOFError if the peer is gone."""
        try:
            data = self.socket.recv(1 << 16, 0 if wait else socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        received = self._received
        received += data
        values = []
        while len(received) >= (end := _HEADER_BYTES + int.from_bytes(received[:_HEADER_BYTES], "little")):
            values.append(pickle.loads(received[_HEADER_BYTES:end]))
            del received[:end]
        return values

    def has_data(self, timeout_s: float = 0) -> bool:
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(max(0, timeout_s) * 1000))

    def receive_value(self) -> Any:
        """Wait for one value, and leave whatever follows it in the socket."""
        return pickle.loads(self._read(int.from_bytes(self._read(_HEADER_BYTES), "little")))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        missing = memoryview(data)
        while missing:
            if not (count := self.socket.recv_into(missing)):
                raise EOFError
            missing = missing[count:]
        return data
