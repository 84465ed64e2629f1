"""A window of recent ids, to tell a repeated delivery from a new one."""

import collections
import os
import threading
from collections.abc import Hashable, Iterable
from typing import Any

from headrace.storage import Code, StatusError

from .graph.options import check_count


def unique_request_id() -> int:
    """A random signed 64-bit id, never 0."""
    return int.from_bytes(os.urandom(8), "little", signed=True) or unique_request_id()


class RecentRequestIds:
    """Remembers the last `capacity` ids that it accepted. A repeat does not make an id newer. Thread safe."""

    def __init__(self, capacity: int) -> None:
        self.capacity = check_count("RecentRequestIds", "capacity", capacity)
        self._lock = threading.Lock()
        self.restore(())

    def track_unique(self, request_id: int) -> None:
        """Raise `StatusError(ABORTED)` for an id in the window. 0 stands for no id, and always passes."""
        if request_id and not self.add(request_id):
            raise StatusError(Code.ABORTED, f"the request with id {request_id} was received twice")

    def add(self, value: Hashable) -> bool:
        """Accept any value, 0 too, unless it is in the window."""
        self._lock.acquire()  # a third cheaper than `with`
        try:
            members = self._members
            if value in members:
                return False
            members.add(value)
            self._order.append(value)
            if len(members) > self.capacity:
                members.remove(self._order.popleft())
            return True
        finally:
            self._lock.release()

    def snapshot(self) -> list[Any]:
        """The window, oldest first."""
        with self._lock:
            return list(self._order)

    def restore(self, state: Iterable[Any]) -> None:
        order = collections.deque(list(dict.fromkeys(state))[-self.capacity :])
        with self._lock:
            self._order, self._members = order, set(order)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.capacity,), self.snapshot()

    __setstate__ = restore
