"""The steps that an interceptor runs after its own node, so that their items need no edge."""

import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import GraphError
from ..graph.node import SIGNALS, SKIP, Context, Many, To, items_of
from ..pickling import Classes
from ..planning.plan import Plan, Step
from ..protocol.failure import Failure
from ..protocol.heartbeat import POSITION, STEP, Heartbeat
from ..protocol.messages import Command, Doomed, Followers
from ..transport.ownership import Ownership
from .batching import NOT_ONE_FOR_ONE, batches
from .encoding import encoded
from .generators import part_ways, seed_from
from .loop import Loop, write_loop
from .outbox import Outbox

_UNCHAINED = Followers()

_FIRST_COMMANDS = 4
"""These check every item in full, so that one which no edge could carry fails in a small test too."""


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
        self._followers, self._ownership = _UNCHAINED, Ownership(classes)
        self._loops: dict[tuple[bool, ...], Loop] = {}
        self._commands = 0
        self._batcher: Step | None = None
        self.in_hand: list[Any] = []
        """After a follower has failed, its input."""
        ctx.at_work = lambda: self.at_work

    @property
    def at_work(self) -> Context:
        """The context of the node that is running, or that has just failed."""
        return self._members[self._heartbeat[STEP]].ctx

    @property
    def batcher_name(self) -> str:
        return self._plan.specs[self._plan.batcher(self._stages[0])].name

    @property
    def _writer(self) -> Step:
        """The step whose readers get the outputs."""
        return self._batcher if self._batcher and self._followers.batch_size else self._members[-1].step

    def follow(self, command: Command, life: int, passes: tuple[type[BaseException], ...]) -> Failure | None:
        """Load or drop followers until they are those that the command asks for, or one fails to load."""
        self._heartbeat[STEP] = 0
        self._followers = followers = command.followers or _UNCHAINED
        if len(self._stages) == 1 and not (followers.batch_size or self._batcher):
            return None
        if followers.depth + 1 != len(self._members):
            self.shorten(followers.depth)
        for stage in self._stages[len(self._members) : followers.depth + 1]:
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
        if followers.batch_size and self._batcher is None:
            self._batcher = self._load(self._plan.batcher(self._stages[0]))
        self._outbox.builder.write_for(self._writer)
        return None

    def shorten(self, depth: int) -> None:
        """Let go of all followers after so many, so that what they hold is finalised."""
        for step, _ in self._members[depth + 1 :]:
            vars(step.node).clear()
        del self._members[depth + 1 :]
        self._loops.clear()
        self._heartbeat[STEP] = 0

    def through(self, outputs: Iterable[Any], careful: bool) -> Iterable[Any]:
        """Return what becomes of the head's outputs. If `careful`, publish all there is before each of them."""
        if self._followers.batch_size:
            return self._in_batches(self._through_followers(outputs, careful))
        return self._encoded(self._through_followers(outputs, careful) if self._followers.depth else outputs)

    def _encoded(self, outputs: Iterable[Any]) -> Iterable[Any]:
        writer = self._writer
        return outputs if writer.encoder is None else encoded(writer.encoder, writer.node.outputs[0], outputs)

    def _in_batches(self, outputs: Generator[Any]) -> Iterator[Any]:
        outbox, make, left_over = self._outbox, self._writer.node.make_batch, list[Any]()
        assert make is not None
        yield from self._encoded(batches(make, self._followers.batch_size, outputs, outbox.tally, left_over))
        if left_over:
            with outbox.lock:
                outbox.publish_waiting()
                outbox.tally.inputs_per_output = 1
                outbox.builder.write_for(self._members[-1].step)
            yield from left_over

    def _through_followers(self, outputs: Iterable[Any], careful: bool) -> Generator[Any]:
        outbox, followers = self._outbox, self._followers
        self._commands += 1
        trusts = self._commands > _FIRST_COMMANDS and not careful
        form = followers.is_read, outbox.stopwatch.is_timing, followers.batch_size > 0, trusts
        if form not in self._loops and followers.doomed is None:
            self._loops[form] = self._write_loop(*form)
        loop = self._loops[form] if followers.doomed is None else self._write_loop(*form)

        def run(items: Iterable[Any]) -> Generator[Any]:
            if outbox.is_replaying or careful:
                items = self._guarded(items, careful)
            return loop(items, *arguments)

        def spread(output: Any) -> Iterable[Any]:
            if followers.batch_size:
                raise GraphError(NOT_ONE_FOR_ONE)
            is_item = type(output) is Many or (type(output) is To and output.port in self.at_work.ports)
            return run(items_of([output])) if is_item else (output,)

        self.in_hand.clear()
        timers = outbox.stopwatch.timers
        arguments = (
            outbox.builder.items,
            outbox.tally.ends,
            outbox.tally.drops.append,
            spread,
            self.in_hand,
            timers,
        )
        return run(outputs)

    def _write_loop(self, is_read: bool, is_timed: bool, is_kept: bool, trusts: bool) -> Loop:
        calls = [step.node.apply for step, _ in self._members[1:]]  # type: ignore[attr-defined]
        if (doomed := self._followers.doomed) is not None:
            calls[doomed.step - 1] = functools.partial(self._fail_on, doomed, calls[doomed.step - 1])
        are_closed = [trusts and self._plan.specs[n].is_closed for n in self._stages[1 : len(self._members)]]
        return write_loop(calls, are_closed, is_read, is_timed, is_kept, self._heartbeat, self._ownership)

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
                seed_from(ctx.rng(1, *path))
        step.node.open(ctx)
        self._members.append(_Member(step, ctx))

    def _guarded(self, outputs: Iterable[Any], careful: bool) -> Iterator[Any]:
        """A replay counts the head's outputs, for a follower may be random, and drop others than it did before."""
        outbox = self._outbox
        for output in outputs:
            if output is not SKIP and type(output) not in SIGNALS:
                if outbox.is_replaying and outbox.is_repeated(output, 0):
                    continue
                if careful:
                    outbox.publish_waiting()
            yield output

    def _fail_on(self, doomed: Doomed, call: Callable[[Any], Any], item: Any) -> Any:
        if self._heartbeat[POSITION] == doomed.position:
            raise doomed.error
        return call(item)
