"""The supervisor's answers to the caller's questions.

Each request brings a socket for its answer, so that any thread or signal handler may ask. Frames that an answer
names are held until the caller closes that socket.
"""

import functools
import os
import pickle
import socket
import time

from ..memory.arena import Arena
from ..routing.replica import Replica
from ..routing.router import Router
from ..watching.activity import Sampler
from .child import Process
from .link import pack
from .poller import Peer, Poller
from .stacks import ASK, INSIST, QUESTION

_SNAPSHOT_WAIT_S = 0.25
_STACK_POLL_S = 0.05
_STACK_POLLS = 20
_PATIENT_POLLS = 8


class Control:
    def __init__(
        self,
        connection: socket.socket,
        poller: Poller,
        router: Router,
        arena: Arena,
        processes: dict[Replica, Process],
    ) -> None:
        self._poller, self._router, self._arena, self._processes = poller, router, arena, processes
        self._requests = Peer(poller, connection, self._read_request)
        self.sampler = Sampler(router, poller.later)
        self.cuts: list[tuple[Peer, int | None, float]] = []
        self._dumps: list[Peer] = []

    def answer_cuts(self, closing: bool) -> None:
        while self.cuts and (not self._router.snapshots_pending or time.monotonic() >= self.cuts[0][2]):
            peer, consumed, _ = self.cuts.pop(0)
            if closing:  # the epoch has been dropped
                peer.close()
            elif peer.is_open:
                _answer(peer, *self._router.cut(consumed))

    def _pids(self) -> dict[Replica, int]:
        return {replica: process.pid for replica, process in self._processes.items() if process.pid}

    def _read_request(self) -> None:
        data, fds, _, _ = socket.recv_fds(self._requests.socket, 1024, 1)
        if not fds:
            self._requests.close()
            return
        os.set_inheritable(fds[0], False)
        peer = Peer(self._poller, socket.socket(fileno=fds[0]), lambda: peer.close())
        what, consumed = pickle.loads(data)
        router, pids = self._router, self._pids()
        if what == "sample":
            _answer(peer, self.sampler.sample(pids))
        elif what == "pids":
            nodes = zip(router.plan.specs, router.replicas, strict=False)
            _answer(peer, {spec.name: [pids[r] for r in each if r in pids] for spec, each in nodes})
        elif what == "dump":
            self._dumps.append(peer)
            if len(self._dumps) == 1:
                self._begin_dump()
        else:
            router.request_snapshots()
            self.cuts.append((peer, consumed, time.monotonic() + _SNAPSHOT_WAIT_S))
            self._poller.later(_SNAPSHOT_WAIT_S, lambda: None)

    def _begin_dump(self) -> None:
        """Have each process that is at work write its stack into its crash log, and wait until the logs settle."""
        from ..watching.dump import sight

        sightings, held = sight(self._router, self._arena, self._pids())
        asked = {
            self._processes[replica]: sighting
            for replica, sighting in sightings.items()
            if sighting.pid and sighting.at_work
        }
        for process, sighting in asked.items():
            process.take_log()
            os.write(process.crash_log, QUESTION)
            os.kill(sighting.pid, ASK)

        def collect(polls: int, last_sizes: list[int]) -> None:
            alive = [process for process in asked if self._processes.get(process.replica) is process]
            sizes = [os.fstat(process.crash_log).st_size - len(QUESTION) for process in alive]
            for process, size in zip(alive, sizes, strict=True):
                if polls == _PATIENT_POLLS and not size:
                    os.kill(asked[process].pid, INSIST)
            if polls < _STACK_POLLS and (sizes != last_sizes or not all(sizes)):
                self._poller.later(_STACK_POLL_S, lambda: collect(polls + 1, sizes))
                return
            for process in alive:
                asked[process].stacks = process.take_log()
            while self._dumps:
                _answer(self._dumps.pop(), list(sightings.values()), held)

        collect(0, [])


def _answer(peer: Peer, value: object, held: object = None) -> None:
    if peer.is_open:
        peer.on_readable = functools.partial(lambda peer, _held: peer.close(), peer, held)
        peer.write(pack(value))
