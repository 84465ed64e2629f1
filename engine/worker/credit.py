"""An interceptor's side of flow control: what its credit still lets it publish, and how large a frame may grow.

To ask `covers` for each item is slow. So `measure` sets two rooms aside, one for the frame's pickle and one for the
blocks beside it, and an item that fits those needs no other check.
"""

from ..protocol.messages import DEAD_LETTER, Credit, credit_cost
from ..transport.privacy import FIELD_BYTES

_FRAME_BYTES = 16 << 20
_PICKLE_BYTES = 1 << 20


class CreditWindow:
    """Owns the last `Credit`, and the count of what has been spent against it."""

    def __init__(self, window_bytes: int) -> None:
        self._frame_bytes = min(_FRAME_BYTES, window_bytes // 4)
        self.pickle_bytes = min(_PICKLE_BYTES, self._frame_bytes)
        """The most that a frame holds in its pickle, by estimate."""
        self._credit = Credit([], 0, 0, None)
        self.renewals = 0
        self._frames = self._bytes = 0
        self.items = [0] * (DEAD_LETTER + 1)
        """By port, the items that were taken one by one, as all are where a reader has set `buffer`."""
        self.room = self.full_room = self.block_room = self._full_block_room = 0

    def renew(self, credit: Credit) -> None:
        self._credit = credit
        self.renewals += 1

    def measure(self, checks_each: bool) -> None:
        """Call this while no output waits to be published."""
        credit = self._credit
        checks_each = checks_each or credit.items is not None or self._frames >= credit.frames
        free_bytes = 0 if checks_each else max(0, credit.bytes - self._bytes)
        self.room = self.full_room = min(free_bytes, self.pickle_bytes)
        self.block_room = self._full_block_room = min(free_bytes - self.room, self._frame_bytes)

    def charge(self, port: int, size: int, has_blocks: bool) -> None:
        """Count an item that was pickled."""
        self.items[port] += 1
        if has_blocks:
            self.block_room -= size
        # Blocks beyond their own room have used the credit that was set aside for the pickle.
        if not has_blocks or self.block_room < 0 < self.room:
            self.room -= size + FIELD_BYTES

    def spend(self, frame_bytes: int) -> None:
        self._frames += 1
        self._bytes += credit_cost(frame_bytes)

    def covers(self, port: int, size: int) -> bool:
        """Whether one more item may join the frame."""
        credit = self._credit
        waiting_bytes = self.full_room - self.room + self._full_block_room - self.block_room
        return (
            self._frames < credit.frames
            and self._bytes + waiting_bytes + size <= credit.bytes
            and not self._is_full(port)
        )

    def frame_is_full(self) -> bool:
        return self.full_room - self.room > self.pickle_bytes * 0.9 or self._blocks_are_full()

    def frame_is_due(self, port: int, may_wait: bool) -> bool:
        """After an item for this port: whether the frame should go out at once."""
        return (self._blocks_are_full() and not may_wait) or self._is_full(port)

    def _blocks_are_full(self) -> bool:
        return self._full_block_room - self.block_room >= self._frame_bytes

    def _is_full(self, port: int) -> bool:
        limits = self._credit.items
        return limits is not None and port in limits and self.items[port] >= limits[port]
