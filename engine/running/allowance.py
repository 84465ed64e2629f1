"""An interceptor's side of flow control: what its credit still lets it publish."""

from ..messages import DEAD_LETTER, Credit, credit_cost


class Allowance:
    def __init__(self) -> None:
        self._credit = Credit([], 0, 0, None)
        self.renewals = 0
        self._frames = self._bytes = 0
        self.items = [0] * (DEAD_LETTER + 1)
        """By port, the items that were taken one by one, as all are where a reader has set `buffer`."""

    def renew(self, credit: Credit) -> None:
        self._credit = credit
        self.renewals += 1

    def spend(self, frame_bytes: int) -> None:
        self._frames += 1
        self._bytes += credit_cost(frame_bytes)

    @property
    def unchecked_bytes(self) -> int:
        """How much may be taken without asking `covers` for each item."""
        credit = self._credit
        return 0 if credit.items is not None or self._frames >= credit.frames else credit.bytes - self._bytes

    def covers(self, port: int, frame_bytes: int) -> bool:
        """Whether one more item may join a frame that then has this size."""
        credit = self._credit
        return (
            self._frames < credit.frames
            and self._bytes + frame_bytes <= credit.bytes
            and not self.is_full(port)
        )

    def is_full(self, port: int) -> bool:
        limits = self._credit.items
        return limits is not None and port in limits and self.items[port] >= limits[port]
