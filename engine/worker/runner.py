"""Running the inputs of one order through a node, with `retries` and `on_error`."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from types import GeneratorType
from typing import Any

from ..errors import GraphError, ReplayError
from ..graph.node import (
    Context,
    EndOfStream,
    Event,
    MessageType,
    Node,
    Reject,
    is_plain_transform,
    outputs_of,
)
from ..pickling import Classes
from ..planning.plan import Spec
from ..protocol.failure import ON_SOME_ITEM, Failure, brief
from ..protocol.heartbeat import BEATS, NO_ITEM, POSITION, STEP, Heartbeat
from ..protocol.messages import DONE, FAILED, FINISH, STOPPED, WORK, Command, GaveBack, Message, Published
from ..transport.decoder import Decoder
from ..transport.keys import NO_GROUP, group_of
from .chain import OperatorChain
from .concurrency import PAUSE, PAUSE_S, Calls, Pacer
from .instances import Instances
from .outbox import Outbox

log = logging.getLogger("headrace")

Ending = tuple[int, Failure | None]


class _Rejected(Exception):
    """Carries a `Reject` out of the loop when the node does not skip."""

    def __init__(self, reject: Reject) -> None:
        self.reject = reject


class Runner:
    def __init__(
        self,
        spec: Spec,
        ctx: Context,
        instances: Instances,
        decoder: Decoder,
        outbox: Outbox,
        chain: OperatorChain,
        heartbeat: Heartbeat,
        classes: Classes,
        send: Callable[[Message], None],
        passes: tuple[type[BaseException], ...],
        in_caller: bool,
    ) -> None:
        self._spec, self._ctx, self._instances, self._chain = spec, ctx, instances, chain
        self._decoder, self._outbox, self._heartbeat = decoder, outbox, heartbeat
        self._classes, self._send, self._passes = classes, send, passes
        self._node = node = instances.template
        self._options = options = dataclasses.replace(spec.options, retry_on=node.node_options.retry_on)
        self._single = is_plain_transform(node)
        self._uses_hook = spec.has_frame_hook and not (spec.keyed or options.handles_errors or options.rate)
        self._one_for_one = self._single and not self._uses_hook
        """Each output that is published finishes an input."""
        # A stateless generator that is cut short is run again from where it was seeded.
        self._seeds_commands = instances.owns_generators and node.stateless and not self._one_for_one
        self._pacer = Pacer(options, ctx.replica)
        self.calls = Calls(options, instances, self._pacer, heartbeat, classes) if spec.concurrent else None

        self.give_backs = self._size = 0
        self._may_give_back = False
        self._unbegun: Iterator[int] | None = None
        self._in_caller, self._deserted = in_caller, False

    def expect(self, command: Command) -> None:
        """Concurrent calls start as soon as their order arrives, so that none waits for the order before."""
        if self.calls is not None:
            first = command.replay.done if command.replay else 0
            self.calls.expect(command, _positions(command)[first:], self._inputs(command, first, own=True))

    def give_back(self) -> None:
        """Hand back all work after the item in hand, for other workers. The second thread calls this."""
        with self._outbox.lock:
            if self._may_give_back and self._outbox.active and self._unbegun is not None:
                self._may_give_back = False
                self._size -= len(
                    list(self._unbegun)
                )  # one step, which the node's thread cannot come between
                self.give_backs += 1
                self._send(GaveBack(self._size, self._outbox.stopwatch.busy_s))

    def desert(self) -> None:
        """The carrier has closed, and could not end the call that this thread of the caller is in."""
        self._deserted = True

    def run(self, command: Command) -> Generator[Any, None, int]:
        """Carry out a WORK or FINISH order, answer it, and return its outcome."""
        positions, replay, outbox = _positions(command), command.replay, self._outbox
        single, first = self._one_for_one and command.kind == WORK, 0
        if replay is not None and self._node.stateless:
            first, replay = (replay.done, None) if single else (replay.first, replay._replace(total=None))
        with outbox.lock:
            self._size, self._unbegun = len(positions), None
            self._may_give_back = self._spec.shares_work and command.kind == WORK and command.replay is None
        if command.event is not None:
            self._ctx.event = self._event(*command.event)
        if self._seeds_commands and first < len(positions):
            self._instances.seed(command.kind, positions[first])
        depth = command.route.depth if command.route else 0
        outbox.start(replay, first, single, self._spec.has_frame_hook and command.kind == WORK, depth)
        try:
            outcome, failure = yield from self._attempt(command, positions)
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

    def _attempt(self, command: Command, positions: Sequence[int]) -> Generator[Any, None, Ending]:
        outbox, options = self._outbox, self._options
        whole = self._uses_hook and command.kind == WORK and command.replay is None
        failed_at = tries = -1
        while True:
            try:
                if whole:
                    items = list(self._inputs(command, 0)) if command.columns else positions
                    yield from self._take(outputs_of(self._instances[0].process_frame(items)))
                    outbox.end_inputs(len(items))
                else:
                    yield from self._take(
                        self._chain.through(self._outputs(command, positions), command.careful)
                    )
                return DONE, None
            except self._passes:
                raise
            except ReplayError:
                raise
            except EndOfStream:
                if self._spec.keyed:
                    raise GraphError("a node with a key cannot end its input with EndOfStream") from None
                with outbox.lock:
                    self._may_give_back = False
                    outbox.end_inputs(self._size - outbox.done)
                return STOPPED if command.kind == WORK else DONE, None
            except _Rejected as rejected:
                return FAILED, self._failure(rejected.reject.error, f"on {brief(rejected.reject.item)}")
            except BaseException as error:
                with outbox.lock:
                    self._may_give_back = False
                if self._heartbeat[
                    STEP
                ]:  # a follower has no retries, and only the router knows its positions
                    shown = "".join(f": {brief(item)}" for item in self._chain.in_hand[:1])
                    return FAILED, self._failure(error, ON_SOME_ITEM + shown)
                if whole and self._node.stateless:  # go over it again to find the item
                    whole = False
                    outbox.rewind()
                    continue
                if whole or command.kind == FINISH:
                    return FAILED, self._failure(error, _span(command, positions))
                index = outbox.done
                position, condemned = positions[index], positions[index] in (command.condemned or ())
                tries, failed_at = tries + 1 if failed_at == index else 0, index
                delay_s = None if condemned or self.calls else options.retry_delay_s(error, tries)
                if delay_s is not None:
                    outbox.rewind()
                    yield from self._back_off(delay_s)
                    continue
                try:
                    item = next(iter(self._inputs(command, index, own=True)))
                except Exception:
                    return FAILED, self._failure(error, f"while decoding item {position}")
                # State that was built with this item cannot be built again without it.
                was_processed = (
                    self._spec.stateful and command.replay is not None and index < command.replay.done
                )
                if options.on_error != "skip" or (was_processed and not condemned):
                    return FAILED, self._failure(error, f"on item {position}: {brief(item)}")
                outbox.reject(self._letter(error, item, position), ends_input=True)

    def _take(self, outputs: Iterable[Any]) -> Generator[Any]:
        return self._outbox.take(self._while_wanted(outputs) if self._in_caller else outputs, self._emit)

    def _while_wanted(self, outputs: Iterable[Any]) -> Iterator[Any]:
        for output in outputs:
            if self._deserted:
                log.warning(
                    "node %r took %s after its carrier had closed; it is lost", self._spec.name, brief(output)
                )
                raise GeneratorExit
            yield output

    def _inputs(self, command: Command, first: int, own: bool = False) -> Iterable[Any]:
        if not command.columns:
            return _positions(command)[first:]
        return self._decoder.read(command.columns, self._spec.options.borrow and not own, first)

    def _outputs(self, command: Command, positions: Sequence[int]) -> Iterator[Any]:
        """Run the order's remaining inputs, marking in the outbox where each one ends."""
        outbox, heartbeat, first = self._outbox, self._heartbeat, self._outbox.done
        ends, outputs = outbox.ends, outbox.draft.items
        with outbox.lock:
            self._unbegun = unbegun = iter(positions[first : self._size])
        if self.calls is not None and command.kind == WORK:
            for index, position in enumerate(unbegun, first):
                yield from self.calls.result(
                    command, position, functools.partial(self._inputs, command, index, True)
                )
                ends.append(len(outputs))
            return
        inputs, call = iter(self._inputs(command, first)), self._callable(command)
        if self._single and command.kind == WORK:
            for heartbeat[0] in unbegun:
                yield call(next(inputs))
                ends.append(len(outputs))
        else:
            for heartbeat[0] in unbegun:
                if (result := call(next(inputs))) is not None:
                    yield from result if type(result) is GeneratorType else outputs_of(result)
                ends.append(len(outputs))

    def _callable(self, command: Command) -> Callable[[Any], Any]:
        """What to call for each of the order's remaining inputs."""
        instances, heartbeat, condemned = self._instances, self._heartbeat, command.condemned or {}
        method = "apply" if self._single else "process"
        if command.kind == FINISH:

            def finish(group: int) -> Any:
                heartbeat[POSITION] = NO_ITEM
                return instances[group].finish() if group in instances else ()

            return finish

        call: Callable[[Any], Any]
        if command.groups is None:
            call = getattr(instances[0], method)
        else:
            methods = _Methods(instances, method, self._node)
            next_method = map(methods.__getitem__, command.groups[self._outbox.done :]).__next__
            call = lambda item: next_method()(item)  # noqa: E731

        def guarded(item: Any) -> Any:
            if heartbeat[POSITION] in condemned:
                raise condemned[heartbeat[POSITION]]
            if seeds_each:
                instances.seed(command.kind, heartbeat[POSITION])
            if self._spec.options.rate:
                self._wait(self._pacer.reserve())
            return call(item)

        # A generator that is tried again must repeat what it has yielded, and so draw the same numbers.
        seeds_each = instances.owns_generators and self._options.retries and not self._single
        return guarded if condemned or seeds_each or self._spec.options.rate else call

    def _back_off(self, delay_s: float) -> Iterator[Any]:
        until = time.monotonic() + delay_s
        while (left_s := until - time.monotonic()) > 0:
            self._wait(min(left_s, 5 * PAUSE_S))
            yield PAUSE
        self._heartbeat[BEATS] += 1

    def _wait(self, delay_s: float) -> None:
        """This does not count against `timeout`."""
        position, self._heartbeat[POSITION] = self._heartbeat[POSITION], NO_ITEM
        time.sleep(delay_s)
        self._heartbeat[BEATS] += 1
        self._heartbeat[POSITION] = position

    def _emit(self, output: Any) -> Iterable[Any]:
        if output is PAUSE:
            return (PAUSE,)
        if type(output) is not Reject:
            return self._outbox.emit(output)
        if self._spec.options.on_error != "skip":
            raise _Rejected(output)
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


def _positions(command: Command) -> Sequence[int]:
    return range(*command.positions) if isinstance(command.positions, tuple) else command.positions.tolist()


def _span(command: Command, positions: Sequence[int]) -> str:
    if command.kind == FINISH:
        return "in finish()"
    return f"on item {positions[0]}" + (f" to {positions[-1]}" if len(positions) > 1 else "")


class _Methods(dict[int, Callable[[Any], Any]]):
    """For each key group, the method of its instance."""

    def __init__(self, instances: Instances, method: str, node: Node[Any, Any]) -> None:
        self._instances = instances
        self._method = method
        self._key = node.node_options.key

    def __missing__(self, group: int) -> Callable[[Any], Any]:
        if group == NO_GROUP:
            return self._without_group
        self[group] = getattr(self._instances[group if self._instances.grouped else 0], self._method)
        return self[group]

    def _without_group(self, item: Any) -> None:
        assert self._key is not None
        group_of(self._key(item))
        raise GraphError("the key function failed on this item once, and then succeeded")
