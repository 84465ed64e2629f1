"""One replica of a node: it takes the router's messages and runs the user's code.

It never waits by itself. `step` does what can be done and returns, so the same class serves a process, a thread
of the caller, `inline=True` and the simulation in the tests.
"""

import collections
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from .arena import BEATS, CLOSING, IDLE, NO_ITEM, POSITION, Arena, Heap
from .codec import Decoder, Encoder
from .errors import GraphError, ReplayError
from .failure import Failure, brief
from .instances import Instances, seed_generators
from .keys import NO_GROUP, group_of
from .messages import (
    BEGIN,
    COMMIT,
    DONE,
    FAILED,
    FINISH,
    SNAPSHOT,
    STOPPED,
    WORK,
    Broken,
    Cancel,
    Close,
    Credit,
    Message,
    Order,
    Published,
    Seat,
    Shed,
)
from .node import SKIP, Context, EndOfStream, Node, Reject, Transform, defines
from .outbox import Outbox, Waits
from .pickling import Classes
from .plan import Plan, Step

Ending = tuple[int, Failure | None]


class _Rejected(Exception):
    """Carries a `Reject` out of the loop when the node does not skip."""

    def __init__(self, reject: Reject) -> None:
        self.reject = reject


class Interceptor:
    def __init__(
        self,
        plan: Plan,
        seat: Seat,
        step: Step,
        arena: Arena,
        classes: Classes,
        send: Callable[[Message], None],
        owns_generators: bool = True,
        passes: tuple[type[BaseException], ...] = (),
    ) -> None:
        """Exceptions in `passes` are not the node's failure; they leave `step` as they are."""
        self._spec = spec = plan.specs[seat.stage]
        self._node = node = step.node
        self._classes = classes
        self._send = send
        self.owns_generators = owns_generators = owns_generators and node.draws_random
        self._passes: tuple[type[BaseException], ...] = (GeneratorExit, *passes)
        self._gauge = gauge = arena.gauge(seat.gauge)
        self._ctx = Context(
            spec.name,
            seat.replica,
            spec.options.workers,
            plan.job,
            seat.epoch,
            seat.seed,
            lambda: gauge[POSITION],
        )
        self._decoder = Decoder(arena, classes)
        self._encoder = Encoder(Heap(arena, seat.region), classes, plan.window_bytes)
        self._instances = Instances(node, self._ctx, classes, owns_generators)
        self.outbox = Outbox(spec, step, self._encoder, gauge, plan.window_bytes, send)

        self._single = isinstance(node, Transform) and type(node).process is Transform.process
        self._shares_work = spec.options.workers > 1 and not spec.keyed
        self._has_hook = defines(node, "process_frame")
        self._uses_hook = self._has_hook and not (spec.keyed or spec.options.handles_errors)
        # A stateless generator that is cut short is run again from the start of its order, on the same seed.
        self._seeds_orders = owns_generators and node.stateless and not self._single

        self._orders: collections.deque[Order] = collections.deque()
        self._running: Waits | None = None
        self._blocked = False
        self._halted = DONE
        """After an input has stopped or failed the node: the outcome for the work that is still queued."""
        self._size = self._sheds = 0
        self._may_shed = False
        self._unbegun: Iterator[int] | None = None
        self.closing = False

    def open(self) -> bool:
        return self._guarded(NO_ITEM, "in open()", self._instances.open)

    def close(self) -> bool:
        self._cancel()
        return self._guarded(CLOSING, "in close()", self._instances.close)

    def deliver(self, message: Message) -> None:
        if type(message) is Order:
            self._orders.append(message)
        elif type(message) is Credit:
            self.outbox.take_credit(message)
            self._blocked = False
        elif type(message) is Cancel:
            self._cancel()
        elif type(message) is Close:
            self.closing = True

    @property
    def can_step(self) -> bool:
        return not self._blocked and bool(self._orders)

    def step(self) -> None:
        """Work on the oldest order until it is finished or needs credit."""
        if self._running is None:
            self._gauge[POSITION] = NO_ITEM
            self._running = self._carry_out(self._orders[0])
        self._encoder.activate()
        try:
            self._blocked = next(self._running, SKIP) is None
        finally:
            self._encoder.deactivate()
        if not self._blocked:
            self._gauge[POSITION] = IDLE
            self._running = None
            self._orders.popleft()

    def shed(self) -> None:
        """Hand back all work after the item in hand, for other workers. The second thread calls this."""
        with self.outbox.lock:
            if self._may_shed and self.outbox.active and self._unbegun is not None:
                self._may_shed = False
                self._size -= len(
                    list(self._unbegun)
                )  # one step, which the node's thread cannot come between
                self._sheds += 1
                self._send(Shed(self._size, self.outbox.busy_s))

    def _cancel(self) -> None:
        if self._running is not None:
            self._running.close()
            self.outbox.abandon()
        self._running, self._blocked = None, False
        while self._orders:
            self._orders.popleft()
            self._send(Published(STOPPED))

    def _guarded(self, activity: int, where: str, action: Callable[[], None]) -> bool:
        self._gauge[POSITION] = activity
        try:
            action()
        except self._passes:
            raise
        except BaseException as error:
            self._send(Broken(self._failure(error, where)))
            return False
        if activity != CLOSING:
            self._gauge[POSITION] = IDLE
        return True

    def _carry_out(self, order: Order) -> Waits:
        void = self._halted != DONE or order.sheds < self._sheds
        if (order.kind == WORK and void) or (order.kind == FINISH and self._halted == FAILED):
            self._send(Published(STOPPED))
        elif order.kind in (WORK, FINISH):
            yield from self._work(order)
        else:
            began = time.perf_counter()
            try:
                frame = self._administer(order)
            except self._passes:
                raise
            except BaseException as error:
                method = {BEGIN: "restore", SNAPSHOT: "snapshot", COMMIT: "commit"}[order.kind]
                self._halted = FAILED
                self._send(Published(FAILED, failure=self._failure(error, f"in {method}()")))
            else:
                self._send(Published(DONE, frame=frame, busy_s=time.perf_counter() - began))

    def _administer(self, order: Order) -> tuple[int, int, int, int] | None:
        snapshots = (blob for column in order.columns for blob in self._decoder.read([column]))
        if order.start is not None:
            self._ctx.epoch, self._ctx.seed, self.outbox.wanted_ports = order.start
            self._halted = DONE
            self._instances.begin(snapshots)
        elif order.kind == COMMIT:
            self._instances.commit(snapshots)
        elif self._halted != FAILED:
            blob = self._instances.snapshot()
            with self._encoder.lock:
                offset, length = self._encoder.write([blob], [], [], 0)
            return offset, length, length, 1
        return None

    def _work(self, order: Order) -> Waits:
        positions = (
            range(*order.positions) if isinstance(order.positions, tuple) else order.positions.tolist()
        )
        replay, outbox = order.replay, self.outbox
        first = 0
        if replay is not None and self._single and self._node.stateless and order.kind == WORK:
            first, replay = replay.done, None
        with outbox.lock:
            self._size, self._unbegun = len(positions), None
            self._may_shed = self._shares_work and order.kind == WORK and order.replay is None
        if self._seeds_orders:
            seed_generators(self._ctx, order.kind, positions[0])
        outbox.start(
            replay, first, self._single and order.kind == WORK, self._has_hook and order.kind == WORK
        )
        try:
            outcome, failure = yield from self._attempt(order, positions, first)
            if failure is None:
                outbox.check_caught_up()
            outbox.finish(outcome, failure)
        except self._passes:
            raise
        except BaseException as error:  # the replay went wrong, or the waiting outputs cannot be encoded
            outbox.abandon()
            outcome = FAILED
            self._send(Published(FAILED, failure=self._failure(error, self._span(order, positions))))
        self._halted = max(self._halted, outcome)

    def _attempt(self, order: Order, positions: Sequence[int], first: int) -> Generator[None, None, Ending]:
        """Run the order, applying `retries` and `on_error`. Return its outcome and failure."""
        outbox, options = self.outbox, self._spec.options
        whole = self._uses_hook and order.kind == WORK and order.replay is None
        unread = itertools.islice(self._inputs(order, positions), first, None)
        inputs: Iterator[Any] = unread
        failed_at = tries = -1
        while True:
            try:
                if whole:
                    items = list(inputs) if order.columns else positions
                    yield from outbox.take(self._instances[0].process_frame(items) or (), self._emit)
                    outbox.end_inputs(len(items))
                else:
                    yield from outbox.take(self._outputs(order, positions, inputs), self._emit)
                return DONE, None
            except self._passes:
                raise
            except ReplayError:
                raise
            except EndOfStream:
                if self._spec.keyed:
                    raise GraphError("a node with a key cannot end its input with EndOfStream") from None
                with outbox.lock:
                    self._may_shed = False
                    outbox.end_inputs(self._size - outbox.done)
                return STOPPED if order.kind == WORK else DONE, None
            except _Rejected as rejected:
                reject = rejected.reject
                return FAILED, self._failure(reject.error, f"on {brief(reject.item)}")
            except BaseException as error:
                with outbox.lock:
                    self._may_shed = False
                if whole and self._node.stateless:  # go over it again to find the item
                    whole, inputs = False, iter(self._inputs(order, positions))
                    outbox.rewind()
                    continue
                if whole or order.kind == FINISH:
                    return FAILED, self._failure(error, self._span(order, positions))
                index = outbox.done
                position = positions[index]
                try:
                    item = next(itertools.islice(self._inputs(order, positions, own=True), index, None))
                except Exception:
                    return FAILED, self._failure(error, f"while decoding item {position}")
                tries, failed_at = tries + 1 if failed_at == index else 0, index
                if tries < options.retries and position not in (order.condemned or ()):
                    outbox.rewind()
                    inputs = itertools.chain([item], unread)
                    self._gauge[BEATS] += 1
                elif options.on_error == "skip":
                    outbox.reject(self._letter(error, item, position), ends_input=True)
                else:
                    return FAILED, self._failure(error, f"on item {position}: {brief(item)}")

    def _inputs(self, order: Order, positions: Sequence[int], own: bool = False) -> Iterable[Any]:
        if not order.columns:
            return positions
        return self._decoder.read(order.columns, self._spec.options.borrow and not own)

    def _outputs(self, order: Order, positions: Sequence[int], inputs: Iterator[Any]) -> Iterator[Any]:
        """Run the order's remaining inputs, marking in the outbox where each one ends."""
        gauge, ends, outputs = self._gauge, self.outbox.ends, self.outbox.items
        with self.outbox.lock:
            self._unbegun = iter(positions[self.outbox.done : self._size])
        numbered = zip(self._unbegun, inputs)  # noqa: B905
        call = self._callable(order)
        if self._single and order.kind == WORK:
            for gauge[0], item in numbered:
                yield call(item)
                ends.append(len(outputs))
        else:
            for gauge[0], item in numbered:
                yield from () if (result := call(item)) is None else result
                ends.append(len(outputs))

    def _callable(self, order: Order) -> Callable[[Any], Any]:
        """What to call for each of the order's remaining inputs."""
        instances, gauge, condemned = self._instances, self._gauge, order.condemned
        method = "apply" if self._single else "process"
        if order.kind == FINISH:

            def finish(group: int) -> Any:
                gauge[POSITION] = NO_ITEM
                return instances[group].finish() if group in instances else ()

            return finish

        call: Callable[[Any], Any]
        if order.groups is None:
            call = getattr(instances[0], method)
        else:
            methods = _Methods(instances, method, self._node)
            next_method = map(methods.__getitem__, order.groups[self.outbox.done :]).__next__
            call = lambda item: next_method()(item)  # noqa: E731
        if not condemned:
            return call

        def spare(item: Any) -> Any:
            if gauge[POSITION] in condemned:
                raise condemned[gauge[POSITION]]
            return call(item)

        return spare

    def _emit(self, output: Any) -> Iterable[None]:
        if type(output) is not Reject:
            return self.outbox.emit(output)
        if self._spec.options.on_error != "skip":
            raise _Rejected(output)
        self.outbox.reject(self._letter(output.error, output.item, self._gauge[POSITION]), ends_input=False)
        return ()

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

    def _span(self, order: Order, positions: Sequence[int]) -> str:
        if order.kind == FINISH:
            return "in finish()"
        return f"on item {positions[0]}" + (f" to {positions[-1]}" if len(positions) > 1 else "")

    def _failure(self, error: BaseException, where: str) -> Failure:
        return Failure.capture(error, self._spec.name, where, self._classes)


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
