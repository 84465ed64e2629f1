"""The loop that takes a head's outputs through its followers. It is written anew for each chain.

Each follower gets a piece of text: a check that the item is its own to change, a note in the heartbeat, and the call.
A *closed* step can reach nothing mutable but its argument, so what it returns needs no check, and it needs no note:
its error is traced by the variable `step`, and its crash by the careful run that follows.
"""

import sys
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

from ..graph.operators import unroll
from ..protocol.heartbeat import STEP, Heartbeat
from ..transport.ownership import SCALARS, Ownership
from ..transport.privacy import references_to_a_variable

Call = Callable[[Any], Any]
Loop = Callable[..., Generator[Any]]
"""`loop(outputs, items, ends, drop, spread, in_hand, timers)`. The three after `outputs` are the outbox's, `spread`
deals with an output that is no item, and `in_hand` is given the item on which a step has failed."""

_LOOP = """
def composed(outputs, items, ends, drop, spread, in_hand, timers):
    item, step = None, 0
    try:
        for item in outputs:
            if item is SKIP: continue
            if type(item) in SIGNALS:
                yield from spread(item)
                continue
            {steps}
            if type(item) in SIGNALS: ownership.take(item, False)
            DELIVERY
            heartbeat[STEP] = step = 0
    except GeneratorExit:
        raise
    except BaseException:
        heartbeat[STEP] = step or heartbeat[STEP]
        in_hand.append(item)
        raise
"""
_HAND_OVER = """
            if SHORTCUT: pass
            elif type(item) is dict and references(item) == ALONE:
                for value in item.values():
                    if type(value) not in SCALARS:
                        value = None
                        item = ownership.take(item, True)
                        break
            else:
                is_alone = references(item) == ALONE
                item = ownership.take(item, is_alone)
"""
_STEP = """
            BEFORE
            HAND_OVER
            ANNOUNCE step = {n}
            CALL
            if item is SKIP:
                drop((len(items), len(ends), {n}))
                heartbeat[STEP] = step = 0
                continue
"""
_IS_SCALAR = "type(item) is not dict and type(item) in SCALARS"
_IS_FROM_A_CLOSED_STEP = "type(item) in plain"
_YIELD = "yield (item, item := None)[0]"
"""The variable lets go first, so that the frame can find the item private."""
_CALL = "item = call{n}(item)"
_TIMED_CALL = "t1 = clock(); item = call{n}(item); timers[{n}].add(t0, t1, clock())"


def write_loop(
    calls: Sequence[Call],
    are_closed: Sequence[bool],
    is_read: bool,
    is_timed: bool,
    is_kept: bool,
    heartbeat: Heartbeat,
    ownership: Ownership,
) -> Loop:
    """The outputs of the last call are dropped unless it `is_read`. If each `is_kept`, it is handed over too."""

    def hand_over(place: int) -> str:
        follows_closed = place > 0 and are_closed[place - 1]
        return _HAND_OVER.replace(
            "SHORTCUT", _IS_FROM_A_CLOSED_STEP if follows_closed else _IS_SCALAR
        ).strip()

    delivery = _YIELD if is_read else f"drop((len(items), len(ends), {len(calls)}))"
    if is_kept:
        delivery = f"{hand_over(len(calls))}\n            {delivery}"
    steps = []
    for place, is_closed in enumerate(are_closed):
        step, is_last = _STEP.replace("HAND_OVER", hand_over(place)), place == len(calls) - 1
        step = step.replace("ANNOUNCE ", "" if is_closed and not is_last else "heartbeat[STEP] = ")
        step = step.replace("BEFORE", "t0 = clock()" if is_timed else "")
        steps.append(step.replace("CALL", _TIMED_CALL if is_timed else _CALL))
    names = {"heartbeat": heartbeat, "ownership": ownership, "plain": ownership.plain}
    names |= {"references": sys.getrefcount, "ALONE": references_to_a_variable(), "clock": time.perf_counter}
    frame = _LOOP.replace("DELIVERY", delivery)
    return unroll(frame, steps, calls, STEP=STEP, SCALARS=SCALARS, **names)  # type: ignore[no-any-return]
