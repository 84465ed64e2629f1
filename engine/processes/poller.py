"""The supervisor's event loop: sockets that never block it, and timers."""

import collections
import heapq
import itertools
import select
import socket
import time
from collections.abc import Callable

from ..transport.link import Link

_AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class Poller:
    """Owns the sockets and timers of a process that has one thread, and waits for them."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._peers: dict[int, Peer] = {}
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._tie_breakers = itertools.count()

    def later(self, delay_s: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + delay_s, next(self._tie_breakers), action))

    def turn(self) -> None:
        """Wait until something happens, and handle it."""
        timers = self._timers
        wait_ms = max(0.0, timers[0][0] - time.monotonic()) * 1000 if timers else None
        for peer, events in [(self._peers[fd], events) for fd, events in self._poll.poll(wait_ms)]:
            if events & select.POLLOUT and peer.is_open:
                peer.write(b"")
            if events != select.POLLOUT and peer.is_open:
                peer.on_readable()
        while timers and timers[0][0] <= time.monotonic():
            heapq.heappop(timers)[2]()

    def close_sockets(self) -> None:
        """For a forked child, which must not let go of any object."""
        for peer in self._peers.values():
            peer.socket.close()


class Peer(Link):
    """A link whose writes are buffered, so that a peer which does not read cannot hold up the others."""

    def __init__(self, poller: Poller, connection: socket.socket, on_readable: Callable[[], object]) -> None:
        super().__init__(connection)
        self.on_readable = on_readable
        self.is_open = True
        self.unsent = bytearray()
        self._poller = poller
        poller._peers[connection.fileno()] = self
        poller._poll.register(connection, select.POLLIN)

    def write(self, data: bytes) -> None:
        if not self.is_open:
            return
        unsent, was_waiting = self.unsent, bool(self.unsent)
        unsent += data
        try:
            sent = self.socket.send(unsent, _AT_ONCE)
        except BlockingIOError:
            sent = 0
        except OSError:  # the peer is gone, which the reading side will see
            sent = len(unsent)
        del unsent[:sent]
        if was_waiting != bool(self.unsent):
            self._poller._poll.modify(self.socket, select.POLLIN | (select.POLLOUT if self.unsent else 0))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._poller._poll.unregister(self.socket)
            del self._poller._peers[self.socket.fileno()]
            self.socket.close()
            self.on_readable = lambda: None


class Handoff:
    """Lets other threads have the event loop do something."""

    def __init__(self, poller: Poller) -> None:
        self._actions: collections.deque[Callable[[], object]] = collections.deque()
        bell, self._rope = socket.socketpair()
        self._bell = Peer(poller, bell, self._act)

    def __call__(self, action: Callable[[], object]) -> None:
        self._actions.append(action)
        self._rope.send(b"!")

    def _act(self) -> None:
        for _ in self._bell.socket.recv(4096):
            self._actions.popleft()()
