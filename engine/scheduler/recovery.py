"""What follows when an interceptor exits. No clock and no I/O: the supervisor and the simulation both act on this."""

from collections.abc import Callable
from typing import NamedTuple

from ..errors import ItemTimeout, WorkerDied
from ..protocol.heartbeat import CLOSING, IDLE
from ..protocol.messages import Restarted
from .replica import Replica
from .restarts import CrashHistory, Death
from .router import Router


class Exit(NamedTuple):
    """How an interceptor ended."""

    code: int
    """The exit status, or minus the signal's number."""
    position: int
    """What its heartbeat showed."""
    timed_out: bool = False
    dismissed: bool = False
    """Its own supervisor killed it, because it was late in closing or in leaving an epoch."""
    lifetime_s: float = 0.0
    last_words: str = ""
    overdue: bool = False
    """It was dismissed whatever it was doing, because its time for closing was up."""
    step: int = 0
    """Which node of its chain had the item."""


class Recovery:
    """Owns each replica's record of deaths, and tells the router what an exit means."""

    def __init__(self, router: Router, note: Callable[[Replica, str], None] | None = None) -> None:
        """`note` is given a line on each death."""
        self._router, self._note = router, note
        self._specs = router.plan.specs
        self._histories = {
            r: CrashHistory(self._specs[r.stage].options.retries) for r in router.interceptors()
        }

    def exited(self, replica: Replica, exit: Exit) -> float | None:
        """Return the seconds after which to start the replica's next interceptor, or None if there is to be none.

        The last one must be gone for certain, and the router must have received all that it said.
        """
        router = self._router
        if router.broken is not None:
            router.exited(replica)
            return None
        if replica.closing or exit.dismissed or (exit.timed_out and stale_command(replica)):
            router.counts[replica.stage].recycles += replica.retiring or not replica.closing
            self.closed(replica, exit)
            return None if replica.dormant else 0.0
        return self._died(replica, exit)

    def closed(self, replica: Replica, exit: Exit) -> None:
        """For an interceptor that was told to end. If it failed in closing, it may have lost what it had to write."""
        death = Death(exit.code, None, False, False, replica.advances, exit.lifetime_s)
        if exit.position == CLOSING and (exit.overdue or (exit.code and not death.is_from_outside)):
            cause = "did not finish closing, and was killed" if exit.overdue else f"{death} while it closed"
            text = f"{self._specs[replica.stage].label(replica.index)} {cause}\n{exit.last_words}"
            self._router.break_down(WorkerDied(text.rstrip()))
        self._router.exited(replica)

    def _died(self, replica: Replica, exit: Exit) -> float | None:
        router, history, position = self._router, self._histories[replica], exit.position
        in_hand = position if router.item_in_hand(replica, position) else None
        chain, step = router.chains.members[replica.stage], 0 if in_hand is None else exit.step
        spec = self._specs[chain[step]]
        death = Death(exit.code, in_hand, position == IDLE, exit.timed_out, replica.advances, exit.lifetime_s)
        cause = f"took longer than timeout={spec.options.timeout}" if exit.timed_out else death
        text = f"{spec.label(replica.index)} {cause}"
        if position >= 0 and (not step or spec.keeps_positions):
            text += f" on item {position}"
        details = f"\n{exit.last_words}" if exit.last_words else ""
        if self._note is not None:
            self._note(replica, text)
        restart = history.judge(death)
        if restart is not None and restart.condemn:
            router.condemn(
                replica, position, step, (ItemTimeout if exit.timed_out else WorkerDied)(text + details)
            )
        replica.suspect = history.is_suspect and not exit.timed_out
        router.exited(replica)
        if restart is None:
            router.break_down(
                WorkerDied(f"{text}, and has died {history.deaths} times without progress{details}")
            )
            return None
        router.restarts += 1
        for number in chain:
            router.counts[number].restarts += 1
        router.post(router.caller, Restarted(f"{text}; restarting it"))
        return restart.delay_s


def stale_command(replica: Replica) -> int | None:
    """If the replica is at work for an epoch that is over: something to know that command by."""
    return id(replica.commands[0]) if replica.commands and replica.commands[0].stale else None
