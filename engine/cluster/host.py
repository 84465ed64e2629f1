"""A host's own process: a `ProcessPool` at the end of a socket.

A process that has loaded Ray has threads, and must not fork, so this one stands between it and the interceptors. It
is told the process pool's calls, and tells the listener's, each as a tuple of the method's name and its arguments.
When the socket closes it ends them all.
"""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import system
from ..pickling import sharing
from ..processes.child import become_parent
from ..processes.launch import Launch, Streams, spawn
from ..processes.poller import Peer, Poller
from ..processes.pool import ProcessPool
from ..processes.relay import waiting_packets
from ..scheduler.recovery import Exit
from ..transport.arena import Arena
from ..transport.link import Link, pack

_EXIT_WAIT_S = 10.0
_HOSTS_OWN = ("PATH", "HOME", "HOSTNAME", "TMPDIR", "LD_LIBRARY_PATH", "PYTHONHOME", "CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Surroundings:
    """What the caller's process was like, for its steps to find on another host."""

    python: str
    environment: Mapping[str, str]
    folder: str
    path: Sequence[str]


class HostProcess:
    """The parent's handle on it."""

    def __init__(
        self,
        launch: Launch,
        arena: Arena,
        segments: Mapping[int, int],
        surroundings: Surroundings,
        streams: Streams = (None, None),
    ) -> None:
        """`segments` has, for the descriptor of each shared segment in the caller, the one that it has here."""
        given = surroundings.environment.items()
        environment = {
            key: value for key, value in given if key not in _HOSTS_OWN and not key.startswith("RAY_")
        }
        self.socket, theirs = socket.socketpair()
        with theirs:
            self._process = spawn(
                __name__,
                [theirs.fileno(), arena.fd, *segments.values()],
                {**os.environ, **environment},
                surroundings.path,
                launch.flags,
                surroundings.folder if os.path.isdir(surroundings.folder) else None,
                streams,
                surroundings.python,
            )
        self.socket.sendall(pack((launch, dict(segments))))
        self._lifeline = self.socket.dup()

    def close(self) -> None:
        """Returns when its interceptors are gone."""
        with self._lifeline:
            self._lifeline.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_S)
        self._process.kill()
        self._process.wait()


class _Host:
    def __init__(self, link: socket.socket, arena: Arena) -> None:
        launch, segments = Link(link).receive_value()
        sys.argv = launch.argv
        sharing.renumber(segments)
        self._poller = Poller()
        self._link = Peer(self._poller, link, self._obey)
        prints, output = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._prints = Peer(self._poller, prints, lambda: None)
        self._news: list[tuple[Any, ...]] = []
        self.pool = ProcessPool(launch, arena, self._poller, output, self)

    def run(self) -> None:
        while True:
            self._poller.turn()
            # What a step printed goes before the message that says that it is done.
            news = [("printed", packet) for packet in waiting_packets(self._prints.socket)] + self._news
            self._news = []
            if news:
                self._link.socket.sendall(pack(news), socket.MSG_NOSIGNAL)

    def heard(self, heartbeat: int, batches: list[Any]) -> None:
        self._news.append(("heard", heartbeat, batches))

    def exited(self, heartbeat: int, exit: Exit) -> None:
        self._news.append(("exited", heartbeat, exit))

    def _obey(self) -> None:
        for calls in self._link.receive_values(wait=False):
            for method, *arguments in calls:
                if method == "look":
                    self._look(*arguments)
                else:
                    getattr(self.pool, method)(*arguments)

    def _look(self, question: int, with_stacks: set[int]) -> None:
        self.pool.look(with_stacks, lambda vitals: self._news.append(("looked", question, vitals)))


def main(link: int, arena: int, *inherited: int) -> None:
    with become_parent(link, arena, *inherited), contextlib.suppress(EOFError, ConnectionError):
        system.name_process("headrace host")
        host = _Host(socket.socket(fileno=link), Arena(arena))
        with contextlib.closing(host.pool):
            host.run()
