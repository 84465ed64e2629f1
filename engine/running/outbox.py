"""Where an interceptor's outputs gather until they are published as a frame.

The thread that runs the node appends to `items` and `ends` without a lock. A second thread may publish at any
moment, so that an output does not wait behind a slow call. It only reads a prefix of both lists, and never
waits for credit, because whatever was appended is already covered.
"""

import bisect
import sys
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import system
from ..failure import Failure
from ..memory.arena import BEATS, IDLE, POSITION, Gauge
from ..memory.codec import Encoder, Holding
from ..memory.copying import FIELD_BYTES, NUMBERS, Copier
from ..memory.keys import groups_of
from ..messages import DEAD_LETTER, RUNNING, Blocked, Credit, Mark, Message, Published, credit_cost
from ..node import SKIP, Many, To
from ..plan import Spec, Step
from .replay import Replay

_FRAME_BYTES = 10 << 20
_PICKLE_BYTES = 512 << 10
"""The most that a frame holds in its pickle, by estimate, as opposed to blocks of their own."""
_LENT = -(1 << 62)

Waits = Generator[Any, None, None]
"""Work that yields None whenever it needs a message from the router to go on."""


def _references_to_a_fresh_value() -> int:
    for output in (object() for _ in "x"):
        count = sys.getrefcount(output)
    return count


_UNSHARED = _references_to_a_fresh_value()
"""A dict with no more references than this is out of its maker's reach, and needs no copy."""


class _Sealed(NamedTuple):
    place: int
    port: int
    groups: bytes
    holdings: list[Holding]


class Outbox:
    def __init__(
        self,
        spec: Spec,
        step: Step,
        encoder: Encoder,
        gauge: Gauge,
        window_bytes: int,
        send: Callable[[Message], None],
    ) -> None:
        self._spec = spec
        self._reader_keys = step.reader_keys
        self._encoder = encoder
        self.lock = encoder.lock
        self._copier = Copier()
        self._gauge = gauge
        self._frame_bytes = min(_FRAME_BYTES, window_bytes // 4)
        self._pickle_bytes = min(_PICKLE_BYTES, self._frame_bytes)
        self._send = send
        self.wanted_ports: frozenset[int] = frozenset()
        self.active = False
        """User code may be running, so outputs may gather."""
        self.orders_started = 0
        self.on_active: Callable[[], object] = lambda: None

        self.items: list[Any] = []
        self.ends: list[int] = []
        """For each finished input, the length of `items` after it."""
        self._sent = 0
        self._sealed: list[_Sealed] = []
        self._letters: dict[int, dict[str, Any]] = {}
        self._block_bytes = 0
        self._room = self._full_room = 0
        """The bytes that `take` may still take, and what it began with."""
        self._item_bytes = 4096.0

        self._done_before = 0
        self._carried = (0, 0)
        """An input, and how many of its outputs are not in `items`, being published or dropped."""
        self._single = self._spans_inputs = False
        self._replay: Replay | None = None
        self._started = 0.0

        self._credit = Credit([], 0, 0, None)
        self._credits = self._total_frames = self._total_bytes = 0
        self._total_items = [0] * (DEAD_LETTER + 1)

    @property
    def done(self) -> int:
        """The number of the order's inputs that are finished."""
        return self._done_before + len(self.ends)

    @property
    def busy_s(self) -> float:
        return time.perf_counter() - self._started

    def start(self, replay: Mark | None, first: int, single: bool, spans_inputs: bool) -> None:
        """Begin an order at its input `first`. `single` says that no input has more than one output."""
        self._done_before, self._carried = first, (0, 0)
        self._single, self._spans_inputs = single, spans_inputs
        self._replay = None if replay is None else Replay(self._spec.name, replay, spans_inputs)
        self._started = time.perf_counter()
        self._measure_room()
        self.active = True
        self.orders_started += 1
        self._gauge[BEATS] += 1
        self.on_active()

    def take(self, outputs: Iterable[Any], other: Callable[[Any], Iterable[Any]]) -> Waits:
        """Take copies of small values while there is room; flat ones without a call. `other` gets the rest."""
        items, numbers, copy, room = self.items, NUMBERS, self._copier.copy, self._room
        references = sys.getrefcount
        try:
            for output in outputs:
                kind = type(output)
                if kind in numbers:
                    left, item = room - FIELD_BYTES, output
                else:
                    if kind is dict:
                        item = output if references(output) == _UNSHARED else output.copy()
                        fields = item.values()
                    elif kind is tuple:
                        fields = item = output
                    elif kind is list:
                        fields = item = output.copy()
                    elif output is SKIP:
                        continue
                    else:
                        fields, item = (output,), output
                    left = room - FIELD_BYTES * len(fields)
                    for field in fields:
                        if type(field) not in numbers:
                            if type(field) is str:
                                left -= len(field)
                            else:
                                item, left = copy(output, room) if room > 0 else (None, 0)
                                break
                if left > 0:
                    room = left - 1
                    items.append(item)
                else:
                    self._room, room = room, _LENT
                    yield from other(output)
                    room = self._room
        finally:
            if room != _LENT:
                self._room = room

    def emit(self, item: Any) -> Waits:
        """Take any output, waiting for credit if need be."""
        port = 0
        if type(item) is To:
            if item.port not in self._spec.ports:
                raise ValueError(
                    f"there is no output {item.port!r}; the outputs are {list(self._spec.ports)}"
                )
            port, item = self._spec.ports.index(item.port), item.item
        if port not in self.wanted_ports:
            return
        if type(item) is Many:
            yield from self._emit_many(item.items, port)
            return
        if self._replay is not None and self._drops():
            return
        if self._full_room - self._room > self._pickle_bytes * 0.99:
            self.flush()
            if port == 0:
                yield from self.take((item,), self.emit)
                return
        groups = b""
        for key, keyed_port in self._reader_keys:
            groups += groups_of(key, [item]) if port == keyed_port else b"\0"
        holdings: list[Holding] = []
        try:
            with self.lock:
                record, size = self._encoder.seal(item, holdings)
            if not self._covers(port, size):
                self.flush()
                yield from self._wait(port, size)
        except BaseException:
            with self.lock:
                self._encoder.release(holdings)
            raise
        with self.lock:
            self._append(record, port, groups, holdings)
            if holdings:
                self._block_bytes += size
            else:
                self._room -= size + FIELD_BYTES
            if self._block_bytes >= self._frame_bytes or self._is_full(port):
                self.flush()

    def reject(self, letter: dict[str, Any], ends_input: bool) -> None:
        """Emit a dead letter. If it ends the input, no frame can hold the one without the other."""
        with self.lock:
            if ends_input and self._replay is not None:
                self._replay.give_up(self.done)
            if self._replay is None or not self._drops():
                self._letters[len(self.items)] = letter
                self._append(None, DEAD_LETTER, bytes(len(self._reader_keys)), [])
            if ends_input:
                self.ends.append(len(self.items))
                if len(self.items) > self._sent:
                    self._publish(RUNNING, skipped=letter["position"])
            self.flush()

    def end_inputs(self, count: int) -> None:
        """Finish this many inputs at once, after `process_frame`."""
        with self.lock:
            self.ends.append(len(self.items))
            self._done_before += count - 1

    def rewind(self) -> None:
        """The input in hand will be run again: drop the outputs that it has given so far."""
        with self.lock:
            self.flush()
            (done, given), self._carried = self._carried, (0, 0)
            if self._replay is not None:
                self._replay.take_back(done, given)
            elif given:
                self._replay = Replay(self._spec.name, Mark(done, given, None), self._spans_inputs)
            self._measure_room()

    def check_caught_up(self) -> None:
        if self._replay is not None:
            self._replay.check(self.done)

    def publish_waiting(self) -> None:
        """Publish what there is. This alone is safe to call from the second thread."""
        with self.lock:
            if len(self.items) > self._sent:
                self._publish(RUNNING)

    def flush(self) -> None:
        with self.lock:
            self.publish_waiting()
            self._clear()
            self._measure_room()

    def finish(self, outcome: int, failure: Failure | None = None) -> None:
        """Publish what is left of the order, with its outcome."""
        with self.lock:
            self._publish(outcome, failure)
            self._clear()
            self.active = False

    def abandon(self) -> None:
        with self.lock:
            for sealed in self._sealed:
                self._encoder.release(sealed.holdings)
                self._total_items[sealed.port] -= 1
            self._sealed, self._letters, self._block_bytes = [], {}, 0
            self._clear()
            self.active = False

    def take_credit(self, credit: Credit) -> None:
        with self.lock:
            self._credit = credit
            self._credits += 1
            self._encoder.free(credit.freed)

    def _append(self, record: object, port: int, groups: bytes, holdings: list[Holding]) -> None:
        self._sealed.append(tuple.__new__(_Sealed, (len(self.items), port, groups, holdings)))
        self.items.append(record)
        self._total_items[port] += 1

    def _emit_many(self, items: Sequence[Any], port: int) -> Waits:
        taken = 0
        while taken < len(items):
            if port == 0 and self._full_room and self._room < self._item_bytes:
                self.flush()
            count = 0 if port else max(0, int(self._room / self._item_bytes))
            if count:
                chunk = items[taken : taken + count]
                self.items += chunk
                self._room -= int(len(chunk) * self._item_bytes)
                taken += len(chunk)
            else:
                yield from self.emit(To(self._spec.ports[port], items[taken]))
                taken += 1

    def _drops(self) -> bool:
        assert self._replay is not None
        done = self.done
        if not self._replay.drops(done):
            self._replay = None
            self._measure_room()
            return False
        self._carried = (done, self._carried[1] + 1 if self._carried[0] == done else 1)
        return True

    def _covers(self, port: int, size: int) -> bool:
        waiting_bytes = self._full_room - self._room + self._block_bytes
        return (
            self._total_frames < self._credit.frames
            and self._total_bytes + waiting_bytes + size <= self._credit.bytes
            and not self._is_full(port)
        )

    def _is_full(self, port: int) -> bool:
        limits = self._credit.items
        return limits is not None and port in limits and self._total_items[port] >= limits[port]

    def _wait(self, port: int, size: int) -> Waits:
        position, self._gauge[POSITION] = self._gauge[POSITION], IDLE
        began = time.perf_counter()
        with self.lock:
            self.active = False
        while not self._covers(port, size):
            self._send(Blocked(port, size, self._credits))
            yield
        self.active = True
        self.on_active()
        self._started += time.perf_counter() - began
        self._measure_room()
        self._gauge[BEATS] += 1
        self._gauge[POSITION] = position

    def _measure_room(self) -> None:
        credit = self._credit
        room = max(0, min(self._pickle_bytes, credit.bytes - self._total_bytes))
        needs_a_look = credit.items is not None or self._replay is not None or 0 not in self.wanted_ports
        self._room = self._full_room = 0 if needs_a_look or self._total_frames >= credit.frames else room

    def _mark(self, count: int) -> tuple[int, int]:
        """`done` and `extra` after the first `count` of `items`."""
        ended = bisect.bisect_right(self.ends, count)
        done = self._done_before + ended
        extra = count - self.ends[ended - 1] if ended else count
        return done, extra + (self._carried[1] if self._carried[0] == done else 0)

    def _clear(self) -> None:
        self._carried = self._mark(len(self.items))
        self._done_before = self._carried[0]
        self.items.clear()
        self.ends.clear()
        self._sent = 0

    def _publish(self, outcome: int, failure: Failure | None = None, skipped: int | None = None) -> None:
        first, count = self._sent, len(self.items)
        done, extra = self._mark(count)
        if self._replay is not None and self._replay.is_behind(done):
            done = extra = 0
        elif extra and self._single:
            done, extra = done + 1, 0
        frame = ports = origins = letters = None
        groups: tuple[bytes, ...] = ()
        if count > first:
            items, sealed = self.items[first:count], self._sealed
            places = [entry.place - first for entry in sealed]
            if any(entry.port for entry in sealed):
                spread = np.zeros(len(items), np.uint8)
                spread[places] = [entry.port for entry in sealed]
                ports = spread.tobytes()
                letters = {place - first: letter for place, letter in self._letters.items()}
            if self._reader_keys:
                groups = self._groups(items, places)
            if self._spec.keyed:
                origins = self._done_before + np.searchsorted(self.ends[:], np.arange(first, count), "right")
            holdings = [holding for entry in sealed for holding in entry.holdings]
            offset, length = self._encoder.write(items, places, holdings, self._block_bytes)
            size = length + self._block_bytes
            frame = offset, length, size, len(items)
            self._sealed, self._letters, self._block_bytes, self._sent = [], {}, 0, count
            self._item_bytes = max(FIELD_BYTES, length / len(items))
            self._total_frames += 1
            self._total_bytes += credit_cost(size)
        busy_s = self.busy_s if outcome else 0.0
        private = system.private_bytes() if outcome and self._spec.options.max_memory else 0
        self._send(
            Published(
                outcome,
                done,
                extra,
                frame,
                ports,
                groups,
                origins,
                letters,
                failure,
                busy_s,
                private,
                skipped,
            )
        )

    def _groups(self, items: list[Any], places: list[int]) -> tuple[bytes, ...]:
        unsealed = np.ones(len(items), bool)
        unsealed[places] = False
        values = [items[index] for index in np.flatnonzero(unsealed).tolist()] if places else items
        groups = np.zeros((len(self._reader_keys), len(items)), np.uint8)
        for slot, (key, port) in enumerate(self._reader_keys):
            groups[slot, places] = [entry.groups[slot] for entry in self._sealed]
            if port == 0:
                groups[slot, unsealed] = np.frombuffer(groups_of(key, values), np.uint8)
        return tuple(row.tobytes() for row in groups)
