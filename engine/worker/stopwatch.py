"""How long an interceptor works on each command and, for some of them, what each node of its chain costs."""

import time

from .. import system
from ..protocol.messages import Cost

_LONGEST_GAP_S = 0.25
_GAP_SHARE = 0.25
"""The gaps between timed commands grow with the time that the chain has had its present length."""


class Stopwatch:
    """Times each command, and chooses those whose costs are measured."""

    def __init__(self, measures_costs: bool) -> None:
        self._measures_costs = measures_costs
        self._started = self._first_timed = self._next_timed = 0.0
        self._cpu_s = self._queued_s = 0.0
        self.is_timing = False
        """The command in hand is one whose costs are measured."""
        self.spent_s: list[float] = []
        self.calls: list[int] = []
        """The chain's loop adds to these two for each follower, by its number in the chain."""

    @property
    def busy_s(self) -> float:
        return time.perf_counter() - self._started

    def start(self, depth: int) -> None:
        self._started = now = time.perf_counter()
        if depth + 1 != len(self.calls):
            self._first_timed = self._next_timed = now
        self.is_timing = self._measures_costs and now >= self._next_timed
        if self.is_timing or not self.calls:
            self.spent_s, self.calls = [0.0] * (depth + 1), [0] * (depth + 1)
            self._next_timed = now + min(_LONGEST_GAP_S, (now - self._first_timed) * _GAP_SHARE)
            self._cpu_s, self._queued_s = time.process_time(), system.queued_s()

    def exclude(self, waited_s: float) -> None:
        self._started += waited_s

    def costs(self, inputs: int) -> list[Cost] | None:
        """The head is charged with all that is no follower's call, such as decoding and encoding."""
        if not self.is_timing:
            return None
        busy_s, cpu_s = self.busy_s, time.process_time() - self._cpu_s
        active_s = max(min(cpu_s, busy_s), busy_s - (system.queued_s() - self._queued_s))
        self.spent_s[0], self.calls[0] = max(0.0, busy_s - sum(self.spent_s[1:])), inputs
        shares = [spent_s / (busy_s or 1.0) for spent_s in self.spent_s]
        return [(n, active_s * share, cpu_s * share) for n, share in zip(self.calls, shares, strict=True)]
