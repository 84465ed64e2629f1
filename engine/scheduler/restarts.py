"""What to do when an interceptor dies. No clock and no I/O.

A fault (a segmentation fault, an abort, `os._exit`) is the process's own doing. SIGKILL and its like mostly come
from outside, but are also how the system ends a process that takes too much memory, so they count too, only
less. Any progress clears the record: kills that are spread over a job never add up.
"""

import signal
from dataclasses import dataclass

_FROM_OUTSIDE = {-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP}
_FAULT_WEIGHT = 5
_ITEM_BUDGET = 10
"""Two faults or ten kills on one item, for each try that `retries` allows."""
_LOOP_BUDGET = 25
_PROMPT_RESTARTS = 3
_FIRST_DELAY_S = 0.01
_LONGEST_DELAY_S = 1.0
_CALM_S = 30.0


@dataclass(frozen=True)
class Death:
    code: int
    """The exit status, or minus the signal's number."""
    position: int | None
    """The item in hand."""
    idle: bool
    timed_out: bool
    advances: int
    lifetime_s: float

    @property
    def is_from_outside(self) -> bool:
        return self.code in _FROM_OUTSIDE

    def __str__(self) -> str:
        if self.code >= 0:
            return f"exited with status {self.code}"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-self.code, f'signal {-self.code}')}"


@dataclass(frozen=True)
class Restart:
    delay_s: float = 0.0
    condemn: bool = False
    """The item in hand is to blame."""


class CrashHistory:
    """One replica's recent deaths."""

    def __init__(self, retries: int) -> None:
        self._tries = retries + 1
        self._progress = self._weight = self.deaths = 0
        self._blame: dict[int, int] = {}

    @property
    def is_suspect(self) -> bool:
        return self._weight > _PROMPT_RESTARTS

    def judge(self, death: Death) -> Restart | None:
        """None means that the replica is in a crash loop."""
        outside = death.is_from_outside
        if death.advances != self._progress or (death.idle and death.lifetime_s > _CALM_S):
            self._progress, self._weight, self.deaths = death.advances, 0, 0
            self._blame.clear()
        if death.idle and outside:
            return Restart()
        weight = _ITEM_BUDGET if death.timed_out else 1 if outside else _FAULT_WEIGHT
        self.deaths += 1
        if death.position is not None:
            self._blame[death.position] = self._blame.get(death.position, 0) + weight
            if self._blame[death.position] >= _ITEM_BUDGET * self._tries:
                del self._blame[death.position]
                self._weight = self.deaths = 0
                return Restart(condemn=True)
        self._weight += weight
        if self._weight >= _LOOP_BUDGET * self._tries:
            return None
        if self.deaths <= _PROMPT_RESTARTS:
            return Restart()
        return Restart(min(_LONGEST_DELAY_S, _FIRST_DELAY_S * 2 ** min(20, self.deaths - _PROMPT_RESTARTS)))
