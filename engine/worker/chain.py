"""The steps that an interceptor runs after its own node, so that their items need no edge.

The head's outputs go through one loop, which we write for the chain's length: a call for each follower, and between
two calls a check that the item is the receiver's to change. Only names that we make up go into the code.
"""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..graph.node import SIGNALS, SKIP, Context, Many, To, items_of
from ..pickling import Classes
from ..planning.plan import Plan, Step
from ..protocol.failure import Failure
from ..protocol.heartbeat import POSITION, STEP, Heartbeat
from ..protocol.messages import Command, Route
from ..transport.ownership import SCALARS, Ownership
from .generators import part_ways, seed_generators
from .outbox import Outbox

_UNCHAINED = Route()

_LOOP = """
def through(outputs, heartbeat, items, ends, drop, spread, ownership, in_hand, spent, counts, encode, {calls}):
    item = None
    try:
        for item in outputs:
            if item is SKIP: continue
            if type(item) in SIGNALS:
                yield from spread(item)
                continue
            {steps}
            if type(item) in SIGNALS: ownership.take(item, False)
            {delivery}
            heartbeat[{step}] = 0
    except BaseException:
        in_hand.append(item)
        raise
"""
_STEP = """
            {shortcut}if type(item) is dict and references(item) == ALONE:
                for value in item.values():
                    if type(value) not in SCALARS:
                        value = None
                        item = ownership.take(item, True)
                        break
            elif type(item) not in SCALARS:
                is_alone = references(item) == ALONE
                item = ownership.take(item, is_alone)
            heartbeat[{step}] = {n}
            {call}
            if item is SKIP:
                drop((len(items), len(ends), {n}))
                heartbeat[{step}] = 0
                continue
"""
_AFTER_A_CLOSED_STEP = """if type(item) in CONTAINERS and ownership.only_plain: pass
            el"""
_CALL = "item = call{n}(item)"
_TIMED_CALL = "began = clock(); item = call{n}(item); spent[{n}] += clock() - began; counts[{n}] += 1"
_DISCARD = "drop((len(items), len(ends), {n}))"


def _references_to_a_variable() -> int:
    item: list[object] = []
    return sys.getrefcount(item)


@functools.cache
def _loop(are_closed: tuple[bool, ...], is_timed: bool, delivery: str) -> Callable[..., Iterator[Any]]:
    """`are_closed` has an entry for each node of the chain."""
    depth, call = len(are_closed) - 1, _TIMED_CALL if is_timed else _CALL
    numbers, shortcuts = range(1, depth + 1), [_AFTER_A_CLOSED_STEP * each for each in are_closed]
    text = _LOOP.format(
        calls="".join(f"call{n}, " for n in numbers),
        steps="".join(
            _STEP.format(n=n, step=STEP, call=call.format(n=n), shortcut=shortcuts[n - 1]) for n in numbers
        ),
        delivery=delivery.format(n=depth),
        step=STEP,
    )
    names: dict[str, Any] = {
        "SKIP": SKIP,
        "SIGNALS": SIGNALS,
        "SCALARS": SCALARS,
        "clock": time.perf_counter,
    }
    names |= {
        "references": sys.getrefcount,
        "ALONE": _references_to_a_variable(),
        "CONTAINERS": {dict, list, tuple},
    }
    exec(compile(text, f"{__file__}<compiled>", "exec"), names)
    return names["through"]  # type: ignore[no-any-return]


class _Member(NamedTuple):
    step: Step
    ctx: Context


class OperatorChain:
    """Owns the followers that this interceptor has loaded, and passes the head's outputs through them."""

    def __init__(
        self,
        plan: Plan,
        stage: int,
        head: Step,
        ctx: Context,
        load: Callable[[int], Step],
        outbox: Outbox,
        heartbeat: Heartbeat,
        classes: Classes,
    ) -> None:
        """`load` gives a new copy of the step with this number."""
        self._plan, self._stages, self._load = plan, [stage, *plan.followers(stage)], load
        self._outbox, self._heartbeat, self._classes = outbox, heartbeat, classes
        self._members = [_Member(head, ctx)]
        self._route, self._ownership = _UNCHAINED, Ownership(classes)
        self.in_hand: list[Any] = []
        """After a follower has failed, its input."""
        ctx.at_work = lambda: self.at_work

    @property
    def at_work(self) -> Context:
        """The context of the node that is running, or that has just failed."""
        return self._members[self._heartbeat[STEP]].ctx

    def follow(self, command: Command, life: int, passes: tuple[type[BaseException], ...]) -> Failure | None:
        """Load or drop followers until they are those that the command asks for, or one fails to load."""
        self._heartbeat[STEP] = 0
        self._route = route = command.route or _UNCHAINED
        del self._members[route.depth + 1 :]
        for stage in self._stages[len(self._members) : route.depth + 1]:
            try:
                self._add(stage, life, int(command.positions[0]))
            except passes:
                raise
            except BaseException as error:
                return Failure.capture(
                    error, self._plan.specs[stage].name, "while loading its code", self._classes
                )
        head = self._members[0].ctx
        for _, ctx in self._members[1:]:
            ctx.epoch, ctx.seed = head.epoch, head.seed
        self._outbox.draft.reader_keys = self._members[-1].step.reader_keys
        return None

    def through(self, outputs: Iterable[Any], careful: bool) -> Iterable[Any]:
        """Return what becomes of the head's outputs. If `careful`, publish all there is before each of them."""
        outbox, route, encoder = self._outbox, self._route, self._members[-1].step.encoder
        if not route.depth and (encoder is None or outbox.is_replaying):
            return outputs
        delivery = (
            _DISCARD if not route.is_read else "yield item" if encoder is None else "yield encode(item)"
        )
        followers = (self._plan.specs[stage] for stage in self._stages[1 : route.depth + 1])
        loop = _loop((False, *(spec.is_closed for spec in followers)), outbox.stopwatch.is_timing, delivery)

        def run(items: Iterable[Any]) -> Iterator[Any]:
            if outbox.is_replaying or careful or route.doomed:
                items = self._guarded(items, careful)
            return loop(items, *arguments)

        def spread(output: Any) -> Iterable[Any]:
            is_item = type(output) is Many or (type(output) is To and output.port in self.at_work.ports)
            return run(items_of([output])) if is_item else (output,)

        self.in_hand.clear()
        arguments = (
            *(self._heartbeat, outbox.draft.items, outbox.ends, outbox.drops.append),
            *(
                spread,
                self._ownership,
                self.in_hand,
                outbox.stopwatch.spent_s,
                outbox.stopwatch.calls,
                encoder,
            ),
            *(step.node.apply for step, _ in self._members[1:]),  # type: ignore[attr-defined]
        )
        return run(outputs)

    def _add(self, stage: int, life: int, position: int) -> None:
        head, spec = self._members[0], self._plan.specs[stage]
        ctx = dataclasses.replace(
            head.ctx, name=spec.name, inputs=(self._members[-1].ctx.name,), ports=spec.ports
        )
        ctx.unrepeatable = self._plan.why_unrepeatable(stage)
        if not spec.keeps_positions:
            ctx.unrepeatable = (
                "it shares a process with a step that drops items; pass chain=False to the carrier"
            )
        step = self._load(stage)
        if spec.options.replicas > 1:  # it may draw, and must not repeat what it drew in another process
            path = ctx.replica, life, position, self._stages[0] + 1
            part_ways([step.node], *path)
            if not head.step.node.draws_random:
                seed_generators(ctx.rng(1, *path))
        step.node.open(ctx)
        self._members.append(_Member(step, ctx))

    def _guarded(self, outputs: Iterable[Any], careful: bool) -> Iterator[Any]:
        """A replay counts the head's outputs, for a follower may be random, and drop others than it did before."""
        outbox, heartbeat, doomed = self._outbox, self._heartbeat, self._route.doomed
        for output in outputs:
            if output is not SKIP and type(output) not in SIGNALS:
                if outbox.is_replaying and outbox.is_repeated(output, 0):
                    continue
                if careful:
                    outbox.publish_waiting()
                if doomed is not None and heartbeat[POSITION] == doomed.position:
                    heartbeat[STEP] = doomed.step
                    raise doomed.error
            yield output
