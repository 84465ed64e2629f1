"""Taking one WORK or FINISH command to its outcome.

The node's outputs (`calling`) go through its followers (`chain`) into the `outbox`. That is one loop over all the
inputs. If the node fails on one, the runner tries that one again, skips it or gives up, and starts the loop anew.
"""

import logging
import time
import types
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from ..errors import GraphError, ReplayError
from ..graph.inputs import MessageType
from ..graph.node import Context, EndOfStream, Event, Reject
from ..pickling import Classes
from ..planning.plan import Spec
from ..protocol.failure import ON_SOME_ITEM, Failure, brief
from ..protocol.heartbeat import BEATS, POSITION, STEP, Heartbeat
from ..protocol.messages import (
    DONE,
    FAILED,
    FINISH,
    STOPPED,
    WORK,
    Command,
    Followers,
    GaveBack,
    Message,
    Published,
)
from .batching import NOT_ONE_FOR_ONE, BatchError
from .calling import NodeCalls, positions_of
from .chain import OperatorChain
from .concurrency import PAUSE, PAUSE_S
from .instances import Instances
from .outbox import Outbox
from .retries import retry

log = logging.getLogger("headrace")

Try = Generator[Any, None, BaseException | None]
"""Work that yields when it must wait, and returns the node's error, if there was one."""


class _Over(Exception):
    """The command ends here, with inputs left."""

    def __init__(self, outcome: int, failure: Failure | None = None) -> None:
        self.outcome, self.failure = outcome, failure


class Runner:
    """Owns what becomes of an error, and how much of the command in hand is still this interceptor's."""

    def __init__(
        self,
        spec: Spec,
        ctx: Context,
        instances: Instances,
        calls: NodeCalls,
        chain: OperatorChain,
        outbox: Outbox,
        heartbeat: Heartbeat,
        classes: Classes,
        send: Callable[[Message], None],
        passes: tuple[type[BaseException], ...],
        in_caller: bool,
    ) -> None:
        self._spec, self._ctx, self._instances = spec, ctx, instances
        self._calls, self._chain, self._outbox, self._heartbeat = calls, chain, outbox, heartbeat
        self._classes, self._send, self._passes = classes, send, passes
        self._options = options = instances.template.node_options
        self._uses_hook = spec.has_frame_hook and not (spec.keyed or options.handles_errors or options.rate)
        self._one_for_one = calls.is_transform and not self._uses_hook
        """Each output that is published finishes an input."""

        self.give_backs = self._size = self._batch_size = 0
        self._may_give_back = False
        self._unbegun: Iterator[int] | None = None
        self._in_caller, self._deserted = in_caller, False

    def give_back(self) -> None:
        """Hand back all work after the item in hand, for other workers. The second thread calls this."""
        with self._outbox.lock:
            if self._may_give_back and self._outbox.active and self._unbegun is not None:
                self._may_give_back = False
                unbegun = list(self._unbegun)  # in one step, which the node's thread cannot come between
                self._size -= len(unbegun)
                self.give_backs += 1
                self._send(GaveBack(self._size, self._outbox.stopwatch.busy_s))

    def desert(self) -> None:
        """The carrier has closed, and could not end the call that this thread of the caller is in."""
        self._deserted = True

    def run(self, command: Command) -> Generator[Any, None, int]:
        """Carry out the command, answer it, and return its outcome."""
        positions, outbox = positions_of(command), self._outbox
        outcome, failure = DONE, None
        self._start(command, positions)
        try:
            try:
                yield from self._work(command, positions)
            except _Over as over:
                outcome, failure = over.outcome, over.failure
            if failure is None:
                outbox.check_caught_up()
            outbox.finish(outcome, failure)
        except self._passes:
            raise
        except BaseException as error:  # the replay went wrong, or the waiting outputs cannot be encoded
            outbox.abandon()
            outcome = FAILED
            self._send(Published(FAILED, failure=self._failure(error, _span(command, positions))))
        return outcome

    def _start(self, command: Command, positions: Sequence[int]) -> None:
        spec, replay, is_work = self._spec, command.replay, command.kind == WORK
        single, first = self._one_for_one and is_work, 0
        if replay is not None and not spec.stateful:
            first, replay = (replay.done, None) if single else (replay.first, replay._replace(total=None))
        with self._outbox.lock:
            self._size, self._unbegun = len(positions), None
            self._may_give_back = spec.shares_work and is_work and command.replay is None
        if command.event is not None:
            self._ctx.event = self._event(*command.event)
        if not (spec.stateful or self._one_for_one) and first < len(positions):
            # A stateless generator that is cut short is run again from where it was seeded.
            self._instances.seed(command.kind, positions[first])
        followers = command.followers or Followers()
        self._batch_size = followers.batch_size
        self._outbox.start(replay, first, single, spec.has_frame_hook and is_work, followers)

    def _work(self, command: Command, positions: Sequence[int]) -> Generator[Any]:
        outbox = self._outbox
        if self._uses_hook and command.kind == WORK and command.replay is None:
            if (error := (yield from self._try(command, self._calls.whole(command)))) is None:
                return
            if self._spec.stateful:
                raise _Over(FAILED, self._failure(error, _span(command, positions)))
            outbox.rewind()  # go over it again to find the item
        while True:
            with outbox.lock:
                self._unbegun = unbegun = iter(positions[outbox.tally.done : self._size])
            if (error := (yield from self._try(command, self._calls.each(command, unbegun)))) is None:
                return
            if command.kind == FINISH or outbox.tally.done == self._size:
                raise _Over(FAILED, self._failure(error, _span(command, positions)))
            yield from self._recover(command, positions[outbox.tally.done], error)

    @types.coroutine
    def _try(self, command: Command, outputs: Iterable[Any]) -> Try:
        outputs = self._chain.through(
            self._while_wanted(outputs) if self._in_caller else outputs, command.careful
        )
        try:
            yield from self._outbox.take(outputs, self._emit)
        except BaseException as error:
            if isinstance(error, (*self._passes, ReplayError, _Over)):
                raise
            with self._outbox.lock:
                self._may_give_back = False
            position = self._heartbeat[POSITION]
            if isinstance(error, BatchError) and error.__cause__ is not None:
                where = f"on item {position - position % self._batch_size} to {position}"
                failure = Failure.capture(error.__cause__, self._chain.batcher_name, where, self._classes)
                raise _Over(FAILED, failure) from None
            if isinstance(error, EndOfStream):
                if self._batch_size:
                    raise GraphError(NOT_ONE_FOR_ONE) from None
                if self._spec.keyed:
                    raise GraphError("a node with a key cannot end its input with EndOfStream") from None
                self._outbox.end_inputs(self._size - self._outbox.tally.done)
                raise _Over(STOPPED if command.kind == WORK else DONE) from None
            if self._heartbeat[STEP]:  # a follower has no retries, and only the router knows its positions
                where = f"on item {position}" if self._batch_size else ON_SOME_ITEM
                shown = "".join(f": {brief(item)}" for item in self._chain.in_hand[:1])
                raise _Over(FAILED, self._failure(error, where + shown)) from None
            return error
        return None

    def _recover(self, command: Command, position: int, error: BaseException) -> Generator[Any]:
        """The input in hand has failed. Try it again, or else skip it, or else end the command."""
        index, condemned = self._outbox.tally.done, position in (command.condemned or ())
        if not (condemned or self._calls.concurrent):  # a concurrent call has had its retries

            def again(_: int) -> Any:
                return self._try(command, self._calls.each(command, iter([position])))

            # No event loop is involved: what the coroutine's calls yield comes out here.
            if (last := (yield from retry(error, self._options, self._back_off, again).__await__())) is None:
                return
            error = last
        try:
            item = next(self._calls.inputs(command, index, own=True))
        except Exception:
            raise _Over(FAILED, self._failure(error, f"while decoding item {position}")) from None
        # State that was built with this item cannot be built again without it.
        was_processed = self._spec.stateful and command.replay is not None and index < command.replay.done
        may_skip = self._options.on_error == "skip" and self._instances.template.may_skip(item)
        if not may_skip or (was_processed and not condemned):
            raise _Over(FAILED, self._failure(error, f"on item {position}: {brief(item)}"))
        self._outbox.reject(self._letter(error, item, position), ends_input=True)

    @types.coroutine
    def _back_off(self, delay_s: float) -> Generator[Any]:
        self._outbox.rewind()
        until = time.monotonic() + delay_s
        while (left_s := until - time.monotonic()) > 0:
            self._calls.sleep(min(left_s, 5 * PAUSE_S))
            yield PAUSE
        self._heartbeat[BEATS] += 1

    def _while_wanted(self, outputs: Iterable[Any]) -> Iterator[Any]:
        for output in outputs:
            if self._deserted:
                log.warning(
                    "node %r took %s after its carrier had closed; it is lost", self._spec.name, brief(output)
                )
                raise GeneratorExit
            yield output

    def _emit(self, output: Any) -> Iterable[Any]:
        """Deal with an output that the outbox's own loop has not taken."""
        if output is PAUSE:
            return (PAUSE,)
        if type(output) is not Reject:
            return self._outbox.emit(output)
        if self._options.on_error != "skip":
            raise _Over(FAILED, self._failure(output.error, f"on {brief(output.item)}"))
        self._outbox.reject(
            self._letter(output.error, output.item, self._heartbeat[POSITION]), ends_input=False
        )
        return ()

    def _event(self, kind: int, number: int) -> Event:
        if number < 0:
            return Event(MessageType(kind))
        if kind == MessageType.DATA_IS_USELESS:
            return Event(MessageType(kind), self._spec.ports[number])
        return Event(MessageType(kind), self._ctx.inputs[number], self._spec.inlets[number].returns)

    def _letter(self, error: BaseException, item: Any, position: int) -> dict[str, Any]:
        failure = self._failure(error, "")
        return {
            "node": self._spec.name,
            "epoch": self._ctx.epoch,
            "position": position,
            "error": failure.summary,
            "traceback": failure.traceback,
            "pickled": self._classes.dumps(item),
        }

    def _failure(self, error: BaseException, where: str) -> Failure:
        return Failure.capture(error, self._chain.at_work.name, where, self._classes)


def _span(command: Command, positions: Sequence[int]) -> str:
    if command.kind == FINISH:
        return "in finish()"
    return f"on item {positions[0]}" + (f" to {positions[-1]}" if len(positions) > 1 else "")
