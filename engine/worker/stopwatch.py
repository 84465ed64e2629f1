"""How long an interceptor works on each command and, for some of them, what each node of its chain costs."""

import time
from dataclasses import dataclass

from .. import system
from ..protocol.messages import Cost

_NOISE = 1.25
"""A virtual machine loses time that the system does not report, so up to this much of the CPU time is no waiting."""
_SLOW_S = 0.12
_MUCH_SLOWER = 2
_LONGEST_GAP_S = 1.0
_GAP_SHARE = 0.5
"""The gaps between timed commands grow with the time that the chain has had its present length."""


@dataclass(slots=True)
class Timer:
    """The time that one follower has taken during a command."""

    calls: int = 0
    hand_over_s: float = 0.0
    call_s: float = 0.0

    def add(self, began: float, called: float, ended: float) -> None:
        self.calls += 1
        self.hand_over_s += called - began
        self.call_s += ended - called


class Stopwatch:
    """Times each command, and chooses those whose costs are measured."""

    def __init__(self, measures_costs: bool) -> None:
        self._measures_costs = measures_costs
        self._started = self._first_timed = self._next_timed = 0.0
        self._cpu_s = self._queued_s = self._timed_s = 0.0
        self.is_timing = False
        """The command in hand is one whose costs are measured."""
        self.timers: list[Timer] = []
        """The chain's loop adds to these, by each follower's number in the chain."""

    @property
    def busy_s(self) -> float:
        return time.perf_counter() - self._started

    def start(self, depth: int) -> None:
        self._started = now = time.perf_counter()
        if depth + 1 != len(self.timers):
            self._first_timed = self._next_timed = now
        self.is_timing = self._measures_costs and now >= self._next_timed
        if self.is_timing:
            self.timers = [Timer() for _ in range(depth + 1)]
            self._next_timed = now + min(_LONGEST_GAP_S, (now - self._first_timed) * _GAP_SHARE)
            self._cpu_s, self._queued_s = time.process_time(), system.queued_s()

    def exclude(self, waited_s: float) -> None:
        self._started += waited_s

    def costs(self, inputs: int) -> list[Cost] | None:
        """The head is charged with all that is not a follower's, such as decoding and encoding."""
        if not self.is_timing:
            if self._measures_costs and self.busy_s > max(_SLOW_S, self._timed_s * _MUCH_SLOWER):
                # Some step may wait now and then.
                self._first_timed = self._next_timed = time.perf_counter()
            return None
        busy_s, cpu_s = self.busy_s or 1e-9, time.process_time() - self._cpu_s
        self._timed_s = busy_s
        active_s = busy_s - (system.queued_s() - self._queued_s)
        active = (active_s if active_s > cpu_s * _NOISE else min(cpu_s, busy_s)) / busy_s
        followers = self.timers[1:]
        head = Timer(
            inputs, 0.0, max(0.0, busy_s - sum(each.hand_over_s + each.call_s for each in followers))
        )
        return [
            Cost(each.calls, each.call_s * active, each.call_s * cpu_s / busy_s, each.hand_over_s * active)
            for each in (head, *followers)
        ]
