"""The carrier on a host, which Ray runs as an actor. It owns the host's arena and process, and moves their bytes.

Its methods run on several threads. Any call may come twice, since one that seemed to fail may have run, and
deliveries may overtake each other.
"""

import os
import select
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy.typing as npt
import ray

from .. import system
from ..pickling import sharing
from ..processes.launch import Launch
from ..request_ids import RecentRequestIds
from ..transport.arena import Arena
from .calls import Pickup, collect
from .host import HostProcess, Surroundings
from .parcels import Copies, Parcel, Unused, Want, gather

_REMEMBERED_DELIVERIES = 100_000
_LISTEN_MS = 5000
_NEWS_BYTES = 1 << 20


class Findings(NamedTuple):
    gpus: list[str]
    """Those that Ray has granted."""
    missing: list[str]
    """The paths that were asked about, and do not exist here."""
    python: str
    path: list[str]


class HostCarrier:
    """Owns one host's arena, and the process that runs its pool."""

    def __init__(self) -> None:
        system.reuse_freed_memory()
        self._arena = Arena()
        self._copies = Copies(self._arena)
        self._process: HostProcess | None = None
        self._delivering, self._listening = threading.Lock(), threading.Lock()
        self._delivered = RecentRequestIds(_REMEMBERED_DELIVERIES)
        self._early: dict[int, tuple[list[Unused], bytes, list[Parcel]]] = {}
        self._next = 0
        self._last_news: tuple[int, bytes | None] = (0, b"")

    def survey(self, paths: Sequence[str]) -> Findings:
        missing = [path for path in paths if not os.path.exists(path)]
        return Findings(list(map(str, ray.get_gpu_ids())), missing, sys.executable, sys.path)

    def open(self, launch: Launch, segments: dict[int, npt.NDArray[Any]], surroundings: Surroundings) -> None:
        with self._delivering:
            if self._process is None:
                copies = {theirs: sharing.new_segment(len(data)) for theirs, data in segments.items()}
                for theirs, (_, copy) in copies.items():
                    copy[:] = segments[theirs]
                ours = {theirs: fd for theirs, (fd, _) in copies.items()}
                self._process = HostProcess(launch, self._arena, ours, surroundings)

    @ray.method(concurrency_group="reading")  # two hosts may wait for each other in `deliver`
    def read(self, wants: list[Want]) -> Parcel:
        return gather(self._arena, wants)

    def deliver(
        self,
        request_id: int,
        number: int,
        unused: list[Unused],
        mail: bytes,
        parcel: Parcel,
        pickups: list[Pickup],
    ) -> None:
        """In the order of `number`: give up the `unused` copies, store the frames, and pass on the mail."""
        assert self._process is not None
        parcels = [parcel, *collect(pickups)]
        with self._delivering:
            if self._delivered.add(request_id):
                self._early[number] = unused, mail, parcels
            while self._next in self._early:
                unused, mail, parcels = self._early.pop(self._next)
                self._next += 1
                self._copies.discard(unused)
                self._copies.store(parcels)
                self._process.socket.sendall(mail)

    def listen(self, number: int) -> bytes | None:
        """For each higher number the next bytes from the host's process, which may be none; None if it has died."""
        assert self._process is not None
        with self._listening:
            if number > self._last_news[0]:
                poll = select.poll()
                poll.register(self._process.socket, select.POLLIN)
                news = self._process.socket.recv(_NEWS_BYTES) or None if poll.poll(_LISTEN_MS) else b""
                self._last_news = number, news
            return self._last_news[1]

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
