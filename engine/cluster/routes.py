"""The way from the supervisor to each host: frames first, then the mail that names them, in order.

Calls to Ray wait on threads of their own. Those never touch the router's objects:
each hands its outcome back to the event loop.
"""

import collections
import contextlib
import functools
import itertools
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray.exceptions import RayError

from headrace.storage import HeadraceError

from ..processes.poller import Handoff, Peer
from ..request_ids import RecentRequestIds, unique_request_id
from ..scheduler.ranges import Frame
from ..transport.arena import Arena
from ..transport.link import pack
from .calls import Pickup, collect, insist
from .parcels import Copies, Unused, Want, gather

_UNDER_WAY = 3
"""Deliveries to one host. What comes meanwhile is gathered into the next."""
_REMEMBERED_FRAMES = 4096


class Route:
    """Gathers what is to go to one host, and sends it at each `flush`."""

    def __init__(self, name: str, actor: Any, arena: Arena, soon: Handoff) -> None:
        self.name, self.actor = name, actor
        self._arena, self._soon = arena, soon
        self._threads = ThreadPoolExecutor(_UNDER_WAY)
        self._under_way: dict[int, list[Frame]] = {}
        self._numbers = itertools.count()
        self._copied = RecentRequestIds(_REMEMBERED_FRAMES)
        self._held: list[Frame] = []
        self._wants: dict[Route, list[Want]] = {}
        self.calls: list[tuple[Any, ...]] = []
        """For the host's process pool."""

    def fetch(self, source: Route, frame: Frame, items: Any, oversize: bool) -> int:
        """Have these items of another host's frame arrive before the next calls. Returns about how many bytes."""
        serial, region, _, length = frame.ref
        if not self._copied.add(serial) and frame.size == length:
            return 0
        frame.adjust(held=1)
        self._held.append(frame)
        if oversize:
            frame.on_free += (functools.partial(self.give_up, Unused(region, serial)),)
        size = length + max(0, frame.size - length) * len(items) // frame.count
        self._wants.setdefault(source, []).append(Want(frame.ref, frame.size, items, size, oversize))
        return size

    def give_up(self, copy: Unused) -> None:
        raise NotImplementedError

    def _launch(self, number: int, work: Callable[[dict[Route, list[Want]]], object]) -> None:
        self._under_way[number], wants, self._held, self._wants = self._held, self._wants, [], {}
        self._threads.submit(work, wants).add_done_callback(
            lambda outcome: self._soon(lambda: self._landed(number, outcome.result()))
        )

    def _landed(self, number: int, _: object) -> None:
        for frame in self._under_way.pop(number):
            frame.adjust(held=-1)


class Away(Route):
    """To the actor on another host."""

    def __init__(self, name: str, actor: Any, arena: Arena, soon: Handoff, news: socket.socket) -> None:
        """What the host's process says is written to `news`."""
        super().__init__(name, actor, arena, soon)
        self._unused: list[Unused] = []
        threading.Thread(target=self._listen, args=(news,), daemon=True).start()

    def give_up(self, copy: Unused) -> None:
        self._unused.append(copy)

    def flush(self) -> None:
        if (self.calls or self._unused) and len(self._under_way) < _UNDER_WAY:
            number = next(self._numbers)
            head = unique_request_id(), number, self._unused, pack(self.calls)
            self.calls, self._unused = [], []
            self._launch(number, functools.partial(self._deliver, head))

    def _deliver(self, head: tuple[Any, ...], wants: dict[Route, list[Want]]) -> None:
        """The host fetches what lies on others itself. If one of those is lost, its own listener will say so."""
        ours = gather(
            self._arena, [want for source in wants if type(source) is Home for want in wants[source]]
        )
        pickups = [
            Pickup(source.name, source.actor, wants[source]) for source in wants if type(source) is Away
        ]
        insist(self.name, functools.partial(self.actor.deliver.remote, *head, ours, pickups), on=RayError)

    def _listen(self, news: socket.socket) -> None:
        with news, contextlib.suppress(OSError):
            try:
                for number in itertools.count(1):
                    call = functools.partial(self.actor.listen.remote, number)
                    if (data := insist(self.name, call)) is None:
                        return
                    news.sendall(data)
            except HeadraceError as error:
                self._soon(functools.partial(_raise, error))
                news.recv(1)  # the socket's end would tell of the loss too, but without the cause


class Home(Route):
    """To the supervisor's own host, where the caller is too. They share its arena, and need Ray only for frames."""

    def __init__(self, name: str, actor: Any, arena: Arena, soon: Handoff) -> None:
        super().__init__(name, actor, arena, soon)
        self._copies = Copies(arena)
        self.pool: Peer | None = None
        self.actions: list[Callable[[], object]] = []
        """To be done once the frames are here."""
        self._waiting: collections.deque[tuple[int, list[Callable[[], object]]]] = collections.deque()

    def give_up(self, copy: Unused) -> None:
        self._copies.discard([copy])

    def flush(self) -> None:
        if (self.calls or self.actions) and len(self._under_way) < _UNDER_WAY:
            if self.calls and self.pool is not None:
                self.actions.append(functools.partial(self.pool.write, pack(self.calls)))
            number = next(self._numbers)
            self._waiting.append((number, self.actions))
            self.calls, self.actions = [], []
            if self._wants:
                self._launch(number, self._collect)
        while self._waiting and self._waiting[0][0] not in self._under_way:
            for action in self._waiting.popleft()[1]:
                action()

    def _collect(self, wants: dict[Route, list[Want]]) -> None:
        self._copies.store(collect(Pickup(source.name, source.actor, each) for source, each in wants.items()))


def _raise(error: Exception) -> None:
    raise error
