"""The router's record of one interceptor, which outlives the process."""

import collections
from collections.abc import Callable

from ..protocol.messages import Blocked, Credit, Message, Published, credit_cost
from .ranges import Frame, ItemRange, Region, replace_held
from .recycling import RecyclePolicy
from .tasks import Subtask

_FRAMES_PER_GRANT = 8


class Replica:
    """Owns one worker's unfinished commands, its mail, and the account of its credit."""

    def __init__(
        self, stage: int, index: int, heartbeat: int, window_bytes: int, wake: Callable[[int], None]
    ) -> None:
        self.stage = stage
        self.index = index
        self.heartbeat = heartbeat
        self.host = ""
        """On a cluster, where it runs."""
        self.window_bytes = window_bytes
        self._wake = wake
        self.mail: list[Message] = []
        self.commands: collections.deque[Subtask] = collections.deque()
        """What the interceptor has been told to do and has not finished."""
        self._held: collections.deque[list[ItemRange]] = collections.deque()
        """The inputs of each command. The interceptor may read them even after their task was dropped."""
        self.unread_bytes = 0
        self.region: Region | None = None
        """None while no interceptor is there."""
        self.advances = 0
        """Rises whenever the replica achieves something new."""
        self.lives = 0
        """How many interceptors it has had."""
        self.suspect = False
        """Its last interceptor may have been killed by an item."""
        self.dormant = True
        """It is not needed, because its node has workers enough or runs in its writer's processes."""
        self.vacate()

    def vacate(self) -> None:
        """Forget an interceptor that has exited."""
        if self.region is not None:
            self.region.close()
        self.region = None
        self.mail.clear()
        self.drop_commands()
        self.blocked: Blocked | None = None
        self.retiring = self.closing = self.held_up = False
        self.give_backs = 0
        self.recycling = RecyclePolicy()
        self.credits = self._frames = self._bytes = 0
        self._items_by_port: collections.Counter[int] = collections.Counter()

    def add_command(self, subtask: Subtask) -> None:
        self.commands.append(subtask)
        self._held.append(replace_held((), subtask.columns))

    def finish_command(self) -> None:
        self.commands.popleft()
        replace_held(self._held.popleft(), ())
        self.held_up = False

    def drop_commands(self) -> None:
        while self.commands:
            self.finish_command()

    def accept(self, message: Published, leased: bool) -> ItemRange | None:
        """The message's frame, if it has one. A snapshot is not `leased`: it counts against no credit."""
        if message.frame is None:
            return None
        assert self.region is not None
        kept = Frame(self.region, *message.frame, message.groups)
        if not leased:
            return ItemRange.of(kept)
        if message.ports is None:
            self._items_by_port[0] += kept.count
        else:
            self._items_by_port.update(message.ports)
        cost = credit_cost(kept.size)
        self._frames += 1
        self._bytes += cost
        self.unread_bytes += cost
        kept.on_read = self._read
        return ItemRange.of(kept)

    @property
    def is_available(self) -> bool:
        return self.region is not None and not (self.retiring or self.closing or self.held_up)

    def has_room(self, size: int = 1) -> bool:
        return self.unread_bytes + size <= self.window_bytes or not self.unread_bytes

    def credit(
        self, item_room: dict[int, int] | None, frames: int = _FRAMES_PER_GRANT, size: int = 0
    ) -> Credit:
        """Let the interceptor publish what fits its window, or else one item of `size`."""
        assert self.region is not None
        freed, self.region.freed, self.region.freed_bytes = self.region.freed, [], 0
        items = item_room and {port: self._items_by_port[port] + room for port, room in item_room.items()}
        self.blocked = None
        self.credits += 1
        room = max(size, self.window_bytes - self.unread_bytes)
        return Credit(freed, self._frames + frames, self._bytes + room, items)

    def _read(self, frame: Frame) -> None:
        if self.blocked is not None or self.unread_bytes >= self.window_bytes:
            self._wake(self.stage)
        self.unread_bytes -= credit_cost(frame.size)
