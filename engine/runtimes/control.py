"""The supervisor's answers to the caller's questions.

Each request brings a socket for its answer, so that any thread or signal handler may ask. Frames that an answer
names are held until the caller closes that socket.
"""

import functools
import os
import pickle
import socket
import time
from collections.abc import Callable, Collection, Sequence

from ..observing.activity import Sampler
from ..observing.stats import Vitals
from ..processes.backend import Backend
from ..processes.poller import Peer, Poller
from ..scheduler.ranges import ItemRange, replace_held
from ..scheduler.replica import Replica
from ..scheduler.router import Router
from ..transport.arena import Arena
from ..transport.link import pack

_SNAPSHOT_WAIT_S = 0.25
_WRITING_WAIT_S = 10.0

Seen = dict[Replica, Vitals]


class Control:
    """Owns the caller's open questions, and the frames that their answers name."""

    def __init__(
        self, connection: socket.socket, poller: Poller, router: Router, arena: Arena, backend: Backend
    ) -> None:
        self._poller, self._router, self._arena, self._backend = poller, router, arena, backend
        self._requests = Peer(poller, connection, self._read_request)
        self.sampler = Sampler(router, poller.later)
        self.cuts: list[tuple[Peer, int | None, float]] = []
        self._dumps: list[Peer] = []

    def answer_cuts(self, closing: bool) -> None:
        while self.cuts and not self._awaits_snapshots(time.monotonic() - self.cuts[0][2]):
            peer, consumed, _ = self.cuts.pop(0)
            if closing:  # the epoch has been dropped
                peer.close()
            elif peer.is_open:
                self._answer(peer, *self._router.cut(consumed))

    def _awaits_snapshots(self, waited_s: float) -> bool:
        """A cut is right without them, but holds all the input since the last ones."""
        patience_s = _WRITING_WAIT_S if self._router.snapshots_under_way else _SNAPSHOT_WAIT_S
        return self._router.snapshots_pending and waited_s < patience_s

    def _read_request(self) -> None:
        data, fds, _, _ = socket.recv_fds(self._requests.socket, 1024, 1)
        if not fds:
            self._requests.close()
            return
        os.set_inheritable(fds[0], False)
        peer = Peer(self._poller, socket.socket(fileno=fds[0]), lambda: peer.close())
        what, consumed = pickle.loads(data)
        if what == "sample":
            self._look((), lambda seen: self._answer(peer, self.sampler.sample(seen)))
        elif what == "pids":
            self._look((), lambda seen: self._answer(peer, self._pids(seen)))
        elif what == "dump":
            self._dumps.append(peer)
            if len(self._dumps) == 1:
                self._dump()
        else:
            self._router.request_snapshots()
            self.cuts.append((peer, consumed, time.monotonic()))
            self._poller.later(_SNAPSHOT_WAIT_S, lambda: None)

    def _look(self, with_stacks: Collection[int], then: Callable[[Seen], object]) -> None:
        replicas = {replica.heartbeat: replica for replica in self._router.interceptors()}
        self._backend.look(
            with_stacks, lambda seen: then({replicas[heartbeat]: seen[heartbeat] for heartbeat in seen})
        )

    def _pids(self, seen: Seen) -> dict[str, list[int]]:
        return {
            spec.name: [seen[replica].pid for replica in self._router.workers_of(number) if replica in seen]
            for number, spec in enumerate(self._router.plan.specs)
        }

    def _dump(self) -> None:
        from ..observing.dump import is_at_work, sight

        def answer(seen: Seen) -> None:
            sightings, held = sight(self._router, self._arena, seen)
            while self._dumps:
                self._answer(self._dumps.pop(), sightings, held)

        self._look(
            {replica.heartbeat for replica in self._router.interceptors() if is_at_work(replica)}, answer
        )

    def _answer(self, peer: Peer, value: object, held: Sequence[ItemRange] = ()) -> None:
        if peer.is_open:
            replace_held((), held)
            peer.on_readable = lambda: (peer.close(), replace_held(held, ()))  # type: ignore[func-returns-value]
            self._backend.bring(held, functools.partial(peer.write, pack(value)))
