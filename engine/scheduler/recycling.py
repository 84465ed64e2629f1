"""How near one interceptor is to being recycled, by `max_items` and `max_memory`."""

import sys

from ..graph.options import Options


class RecyclePolicy:
    def __init__(self) -> None:
        self.given = 0
        self._done = self._first_bytes = self._private_bytes = 0

    def finished(self, items: int, private_bytes: int) -> None:
        self._done += items
        self._private_bytes = private_bytes
        self._first_bytes = self._first_bytes or private_bytes

    def exceeds(self, options: Options) -> bool:
        if options.max_items and self.given >= options.max_items:
            return True
        return bool(options.max_memory and self._private_bytes > options.max_memory)

    def most_items(self, options: Options) -> int:
        """The largest task that would not carry it far past a limit, if it goes on leaking as it has."""
        most = options.max_items - self.given if options.max_items else sys.maxsize
        if options.max_memory:
            leak = (self._private_bytes - self._first_bytes) / max(1, self._done - 1)
            most = min(most, self._done, int((options.max_memory - self._private_bytes) / max(leak, 1)))
        return max(1, most)
