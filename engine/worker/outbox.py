"""Takes an interceptor's outputs, and publishes them in frames, each with how far the command has come.

The thread that runs the node appends to the frame builder and to the tally without a lock. A second thread
may publish at any moment, so that an output does not wait behind a slow call. It only reads a prefix of each, and
never waits for credit, because whatever was appended is already covered.
"""

import itertools
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import numpy as np

from .. import system
from ..graph.node import Many, To, is_plain_transform
from ..planning.plan import Spec, Step
from ..protocol.failure import Failure
from ..protocol.heartbeat import BEATS, IDLE, POSITION, Heartbeat
from ..protocol.messages import (
    DEAD_LETTER,
    DONE,
    RUNNING,
    Blocked,
    Credit,
    Followers,
    Message,
    Progress,
    Published,
    Repeated,
)
from ..transport.atoms import LARGE_BYTES
from ..transport.codec import Encoder
from ..transport.decoder import Decoder
from ..transport.privacy import FIELD_BYTES
from ..transport.shapes import ATOM, EXHAUSTED, PRIVATE, Shape, shape_for
from .credit import CreditWindow
from .frames import FrameBuilder, PickledItem, Written
from .replay import Digest, Replay, checksum_of_output, checksums_of_frame, checksums_of_rows
from .stopwatch import Stopwatch
from .tally import Tally

_MOST_MISFITS = 4096
_FEW = 3
_AT_A_STRETCH = 64
_BULK_BYTES = 64 << 10
"""A reader makes all objects of a bulk at once. More would overflow its cache, and keep its garbage collector busy."""
_NO_FRAME = Written()

Waits = Generator[Any]
"""Work that yields None whenever it needs a message from the router to go on."""


class Outbox:
    """Owns the outputs of the command in hand. It decides when a frame goes out, and drops what a replay repeats."""

    def __init__(
        self,
        spec: Spec,
        step: Step,
        encoder: Encoder,
        decoder: Decoder,
        heartbeat: Heartbeat,
        window_bytes: int,
        stopwatch: Stopwatch,
        send: Callable[[Message], None],
    ) -> None:
        self._spec, self._encoder, self._heartbeat, self._send = spec, encoder, heartbeat, send
        self.lock, self.stopwatch = encoder.lock, stopwatch
        self.wanted_ports: frozenset[int] = frozenset()
        self.active = False
        """User code may be running, so outputs may gather."""
        self.commands_started = 0
        self.on_active: Callable[[], object] = lambda: None

        self.builder = FrameBuilder(encoder, step)
        self._window = CreditWindow(window_bytes)
        self._misfits, self._next_review = 0, 1
        self._is_irregular = False
        """The last outputs have had no one shape."""
        self._decoder = decoder
        self.digest = Digest(cumulative=spec.stateful)
        # A stateless transform may be random: its outputs stand for their inputs, whatever they hold.
        self._checks = not (
            step.node.deterministic or (step.node.stateless and is_plain_transform(step.node))
        )
        self._bulk_item_bytes = 4096.0

        self.tally = Tally()
        self._spans_inputs = False
        self._replay: Replay | None = None

    @property
    def is_replaying(self) -> bool:
        return self._replay is not None

    def start(
        self, replay: Progress | None, first: int, single: bool, spans_inputs: bool, followers: Followers
    ) -> None:
        """Begin a command at its input `first`. `single` says that no input has more than one output."""
        self.tally.start(first, single, followers)
        self._spans_inputs = spans_inputs
        self.digest.reset(self.digest.value if self._spec.stateful and not self._spec.keyed else 0)
        self._replay = None if replay is None else self._replay_to(replay)
        self.stopwatch.start(followers.depth)
        self._measure_room()
        self.active = True
        self.commands_started += 1
        self._heartbeat[BEATS] += 1
        self.on_active()

    def take(self, outputs: Iterable[Any], other: Callable[[Any], Iterable[Any]]) -> Waits:
        """Take the outputs that fit the frame builder's shape and room. `other` gets the rest.

        After an exception the room is out of date, until the next `flush` or `start`.
        """
        outputs, builder, window = iter(outputs), self.builder, self._window
        streak = 0
        while True:
            before = len(builder.items)
            if (misfit := builder.take_rows(outputs, builder.columns, window, builder.place)) is EXHAUSTED:
                return
            streak = streak + 1 if len(builder.items) < before + _FEW else 0
            self._is_irregular = streak > _FEW
            yield from other(misfit)
            del misfit  # it may be large
            if streak > _FEW and window.room > 0:  # these outputs have no one shape
                self._misfits += _AT_A_STRETCH
                if (
                    misfit := builder.take_pickled(itertools.islice(outputs, _AT_A_STRETCH), window)
                ) is not EXHAUSTED:
                    yield from self._admit(misfit) if type(misfit) is PickledItem else other(misfit)
                del misfit

    def emit(self, item: Any) -> Iterable[Any]:
        """Take any output. The result must be iterated like `Waits`."""
        port = 0
        if type(item) is To:
            if item.port not in self._spec.ports:
                raise ValueError(
                    f"there is no output {item.port!r}; the outputs are {list(self._spec.ports)}"
                )
            port, item = self._spec.ports.index(item.port), item.item
        if port not in self.wanted_ports:
            return ()
        if type(item) is Many:
            return self._emit_many(item.items, port)
        if self._replay is not None and self.is_repeated(item, port):
            return ()
        if self._window.frame_is_full():
            self.flush()
            may_fit_now = port == 0
        else:
            may_fit_now = port == 0 and self._window.room > 0 and self._learns_from(item)
        return (
            self.take((item,), self.emit)
            if may_fit_now
            else self._admit(self.builder.pickle_item(item, port))
        )

    def reject(self, letter: dict[str, Any], ends_input: bool) -> None:
        """Emit a dead letter. If it ends the input, no frame can hold the one without the other."""
        builder = self.builder
        with self.lock:
            if ends_input and self._checks and not self.tally.single:
                self.flush()
                self.digest.rewind(
                    self.tally.done
                )  # a replay skips this input, so it would not give its outputs
            if ends_input and self._replay is not None:
                self._replay.give_up(self.tally.done)
            if self._replay is None or not self.is_repeated(None, DEAD_LETTER):
                builder.add(builder.dead_letter(letter))
            if ends_input:
                self.tally.ends.append(len(builder.items))
                if len(builder.items) > builder.sent:
                    self._publish(RUNNING, skipped=letter["position"])
            self.flush()

    def end_inputs(self, count: int) -> None:
        """Finish this many inputs at once, after `process_frame`."""
        with self.lock:
            self.tally.end_inputs(count, len(self.builder.items))

    def rewind(self) -> None:
        """The input in hand will be run again: drop the outputs that it has given so far."""
        with self.lock:
            self.flush()
            done, given = self.tally.take_carried()
            expected = self.digest.value
            self.digest.rewind(done)
            if self._replay is not None:
                self._replay.take_back(done, given)
            elif given:
                self._replay = self._replay_to(Progress(done, given, None, 0, expected))
            self._measure_room()

    def check_caught_up(self) -> None:
        """Raise unless a replay has repeated all that it had to. It is then over."""
        if self._replay is not None:
            self._replay.check(self.tally.done)
            self._replay = None

    def publish_waiting(self) -> None:
        """Publish what there is. This alone is safe to call from the second thread."""
        with self.lock:
            if len(self.builder.items) > self.builder.sent or self.tally.drops:
                self._publish(RUNNING)

    def flush(self) -> None:
        with self.lock:
            self.publish_waiting()
            self._clear()
            self._measure_room()

    def finish(self, outcome: int, failure: Failure | None = None) -> None:
        """Publish what is left of the command, with its outcome."""
        with self.lock:
            self._publish(outcome, failure)
            self._clear()
            self.active = False

    def abandon(self) -> None:
        with self.lock:
            for port in self.builder.abandon():
                self._window.items[port] -= 1
            self._clear()
            self.active = False

    def take_credit(self, credit: Credit) -> None:
        with self.lock:
            self._window.renew(credit)
            self._encoder.free(credit.freed)

    def _learns_from(self, misfit: Any) -> bool:
        """Now and then, expect the shape of an output that did not fit. A rare shape is soon given up again."""
        self._misfits += 1
        if self._misfits < self._next_review:
            return False
        self._next_review += min(self._next_review, _MOST_MISFITS)
        before = self.builder.shape
        self._expect(PRIVATE if self._is_irregular and before != PRIVATE else shape_for(misfit, before))
        return self.builder.shape != before

    def _expect(self, shape: Shape) -> None:
        if shape != self.builder.shape:
            with self.lock:
                if self.builder.has_rows:
                    self.flush()
                self.builder.reshape(shape)

    def _admit(self, pickled: PickledItem) -> Iterable[Any]:
        with self.lock:
            if not self._window.covers(pickled.port, pickled.size):
                return self._add_later(pickled)
            self._add(pickled)
        return ()

    def _add(self, pickled: PickledItem) -> None:
        self.builder.add(pickled)
        self._window.charge(pickled.port, pickled.size, bool(pickled.holdings))
        # The caller can own an array from `empty` only if the step has let go of it, so that waits a moment.
        if self._window.frame_is_due(pickled.port, any(owner is not None for _, owner in pickled.holdings)):
            self.flush()

    def _add_later(self, pickled: PickledItem) -> Waits:
        try:
            self.flush()
            yield from self._wait(pickled)
        except BaseException:
            with self.lock:
                self.builder.discard(pickled)
            raise
        with self.lock:
            self._add(pickled)

    def _emit_many(self, items: Sequence[Any], port: int) -> Waits:
        in_bulk = port == 0 and not (isinstance(items, np.ndarray) and items[:1].nbytes >= LARGE_BYTES)
        window, taken = self._window, 0
        while taken < len(items):
            if in_bulk and window.full_room:
                self._expect(ATOM)
                if window.room < self._bulk_item_bytes:
                    self.flush()
            if in_bulk and (count := int(window.room / self._bulk_item_bytes)) > 0:
                chunk = items[taken : taken + min(count, int(_BULK_BYTES / self._bulk_item_bytes) + 1)]
                bulk = self.builder.pickle_bulk(chunk)
                size = sum(map(len, bulk.pickles)) + len(chunk)
                self._bulk_item_bytes = max(FIELD_BYTES, size / len(chunk))
                if size > window.room + window.pickle_bytes:  # far larger than the last items: cut it anew
                    continue
                with self.lock:
                    self.builder.add_bulk(bulk)
                window.room -= size
            else:
                chunk = items[taken : taken + _AT_A_STRETCH]
                for item in chunk:
                    yield from self.emit(To(self._spec.ports[port], item))
                self._bulk_item_bytes = min(self._bulk_item_bytes, window.pickle_bytes)
            taken += len(chunk)

    def _replay_to(self, progress: Progress) -> Replay:
        progress = progress if self._checks else progress._replace(digest=None)
        return Replay(self._spec.name, progress, self._spans_inputs, self.digest)

    def is_repeated(self, item: Any, port: int) -> bool:
        """During a replay: count this output, and return True, if it was published before."""
        assert self._replay is not None
        done, checksum = self.tally.done, 0
        if not self._replay.is_behind(done):
            self.check_caught_up()
            self._measure_room()
            return False
        if self._checks and port != DEAD_LETTER:
            checksum = checksum_of_output(self.builder.as_sent(item), self._encoder.classes) ^ port
            self.digest.add(done, [checksum], 1)
        self._replay.drop(done, checksum)
        if self._replay.has_dropped_all and not self._spec.inlets:
            self._send(Repeated())
        self.tally.carry(done, 1)
        return True

    def _wait(self, pickled: PickledItem) -> Waits:
        position, self._heartbeat[POSITION] = self._heartbeat[POSITION], IDLE
        began = time.perf_counter()
        with self.lock:
            self.active = False
        while not self._window.covers(pickled.port, pickled.size):
            self._send(Blocked(pickled.port, pickled.size, self._window.renewals))
            yield
        self.active = True
        self.on_active()
        self.stopwatch.exclude(time.perf_counter() - began)
        self._measure_room()
        self._heartbeat[BEATS] += 1
        self._heartbeat[POSITION] = position

    def _measure_room(self) -> None:
        self._window.measure(checks_each=self._replay is not None or 0 not in self.wanted_ports)

    def _clear(self) -> None:
        self.tally.clear(len(self.builder.items))
        self.builder.clear()

    def _publish(self, outcome: int, failure: Failure | None = None, skipped: int | None = None) -> None:
        first, count = self.builder.sent, len(self.builder.items)
        written, origins, checksums = _NO_FRAME, None, None
        if count > first:
            written, contents = self.builder.write(count)
        done, extra, dropped = self.tally.reach(count)
        if count > first:
            in_hand = min(extra, count - first)
            if self._checks and (needed := count - first if self.digest.cumulative else in_hand):
                if isinstance(contents, list):
                    checksums = checksums_of_rows(contents[-needed:])
                else:
                    items = self._decoder.peek(contents, self._encoder.heap.region)
                    checksums = checksums_of_frame(items, range(count - first)[-needed:], written.ports)
                self.digest.add(done, checksums, in_hand)
        digest = self.digest.value if self._checks and (self.digest.cumulative or extra) else None
        if self._replay is not None and self._replay.is_behind(done):
            done = extra = 0
        else:
            done, extra = self.tally.settled(done, extra, count - first)
        if written.frame is not None:
            self._window.spend(written.frame[2])
            if self._spec.keyed:
                origins = self.tally.origins(first, count)
        busy_s = self.stopwatch.busy_s if outcome else 0.0
        private = system.private_bytes() if outcome and self._spec.options.max_memory else 0
        self._send(
            Published(
                outcome,
                done,
                extra,
                *written[:4],
                origins=origins,
                failure=failure,
                busy_s=busy_s,
                private_bytes=private,
                skipped=skipped,
                digest=digest,
                checksums=checksums if self._spec.keyed and self._spec.stateful else None,
                dropped=dropped,
                costs=self.stopwatch.costs(done) if outcome == DONE else None,
            )
        )
