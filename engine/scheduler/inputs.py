"""How a node's input edges become one numbered stream."""

import collections
import functools
import sys
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..errors import GraphError
from ..graph.node import MessageType
from ..planning.plan import Spec
from ..protocol.selections import Indices
from .edge import Edge, Error
from .ranges import ItemRange
from .tasks import Task

_READY = int(MessageType.DATA_IS_READY)
_CARRIER = -1


class Taken(NamedTuple):
    size: int
    columns: list[ItemRange]
    claims: list[tuple[Edge, int]]
    """How many of the items came from each edge."""
    event: tuple[int, int] | None = None


class End(NamedTuple):
    error: Error | None = None


class Intake:
    """A source's input: nothing but positions."""

    runs_ahead = False
    """An input counts as processed while its outputs still wait for credit, and the next one does not wait for them."""

    def __init__(self, spec: Spec, edges: list[Edge], outlets: list[Edge], seed: tuple[int, int]) -> None:
        self.spec = spec
        self.edges = edges
        self.outlets = outlets
        self.open: collections.deque[Task] = collections.deque()
        """Taken, and not yet wholly passed on."""
        self.admits: Callable[[], int] = lambda: sys.maxsize
        """How many more items may enter the cycle that the node is part of."""
        self.in_loop = False
        """Its cycle holds no more items than it has admitted."""
        self.alarm: Callable[[float, Callable[[], object]], None] = lambda *_: None
        self.seed = seed
        self.closed = False
        """The node takes no more input."""
        self.state = 0
        """Whose turn it is, or how many draws were made."""

    def take(self, most: int) -> Taken | None:
        return Taken(most, [], [])

    @property
    def awaits_alarm(self) -> bool:
        return False

    @property
    def outlasts_readers(self) -> bool:
        """Whether the node goes on when nobody wants its outputs any more."""
        return self.spec.is_end

    def has_news(self) -> bool:
        """Whether there is something to take that is no item."""
        return False

    def end(self) -> End | None:
        """Whether no item will ever come. Every call of `take` comes after one of this."""
        return None


class _Any(Intake):
    """One input, or several that take turns as they have items."""

    def take(self, most: int) -> Taken | None:
        for _ in self.edges:
            self.state = (self.state + 1) % len(self.edges)
            if self.edges[self.state].ranges:
                return self._take_from(self.state, most)
        return None

    def _take_from(self, inlet: int, most: int) -> Taken:
        edge = self.edges[inlet]
        count = len(edge.ranges[0])
        if count > most:
            count = -(count // (count // -most))  # equal slices, rather than a scrap at the end
        return Taken(count, [edge.take(count)], [(edge, count)], (_READY, inlet) if self.spec.join else None)

    def end(self) -> End | None:
        ended = True
        for edge in self.edges:
            if not edge.drained:
                ended = False
            elif edge.error is not None:
                return End(edge.error)
        return End() if ended else None


class _Keyed(_Any):
    """One input. Each task costs an order to every replica, so it takes in as many runs as are waiting."""

    def take(self, most: int) -> Taken | None:
        [edge], ranges, count = self.edges, list[ItemRange](), 0
        while edge.ranges and (not ranges or count + len(edge.ranges[0]) <= most):
            ranges += self._take_from(0, most).columns
            count += len(ranges[-1])
        if not ranges:
            return None
        turns = np.repeat(np.arange(len(ranges)), [len(item_range) for item_range in ranges])
        return Taken(count, [ItemRange.interleave(ranges, turns)], [(edge, count)])


class _Patient(_Any):
    """One input, whose items count in groups. `state` is the size of the group that is not complete."""

    _group = _overdue = 0
    _timing = False

    @property
    def awaits_alarm(self) -> bool:
        return self._timing and self._overdue != self._group

    def take(self, most: int) -> Taken | None:
        assert self.spec.join is not None and self.spec.join.patience is not None
        size, patience_s = self.spec.join.patience
        taken = None
        if self.edges[0].ranges:
            taken = self._take_from(0, most)
            completed, self.state = divmod(self.state + taken.size, size)
            self._timing &= not completed
        elif self._timing and self._overdue == self._group:
            taken, self.state, self._timing = (
                Taken(1, [], [], (int(MessageType.TIME_IS_UP), _CARRIER)),
                0,
                False,
            )
        if self.state and not self._timing:
            self._timing, self._group = True, self._group + 1
            self.alarm(patience_s, functools.partial(self._ring, self._group))
        return taken

    def _ring(self, group: int) -> None:
        self._overdue = max(self._overdue, group)


class _Loop(_Any):
    """Items that come round go first, and new ones enter only while the cycle has room to turn."""

    def take(self, most: int) -> Taken | None:
        for inlet, edge in sorted(enumerate(self.edges), key=lambda entry: not entry[1].in_cycle):
            if edge.ranges and (count := most if edge.in_cycle else min(most, self.admits())) > 0:
                return self._take_from(inlet, count)
        return None

    def end(self) -> End | None:
        """An error from outside comes after the items that are still going round."""
        if any(edge.in_cycle and edge.drained and edge.error for edge in self.edges):
            return super().end()
        return super().end() if all(edge.drained for edge in self.edges if edge.in_cycle) else None


class _Messages(_Any):
    """Items, and the other events: the start, each acknowledgement, and each input's end."""

    runs_ahead = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._acknowledged = [0] * len(self.outlets)
        self._unstopped = set(range(len(self.edges))) or {_CARRIER}
        self._started = False
        for edge in self.outlets:
            edge.is_watched = True

    @property
    def outlasts_readers(self) -> bool:
        return self.spec.is_end or self.spec.cycle is not None  # it is owed its peers' STOP

    def take(self, most: int) -> Taken | None:
        if any(edge.ranges and edge.buffer is not None for edge in self.edges):
            most = 1  # each item's credit goes back when its handler returns
        if (news := self._news()) is None:
            return super().take(most)
        kind, number, count = news
        if kind == MessageType.DATA_IS_USELESS:
            count = min(most, count)
            self._acknowledged[number] += count
            number = self.outlets[number].port
        elif kind == MessageType.STOP:
            self._unstopped.remove(number)
        self._started = True
        return Taken(count, [], [], (int(kind), number))

    def has_news(self) -> bool:
        return not self.closed and self._news() is not None

    def end(self) -> End | None:
        end = super().end()
        over = not self._unstopped and self._is_quiet() and self._news() is None
        return end if over or (end is not None and end.error is not None) else None

    def _is_quiet(self) -> bool:
        return not self.open and all(edge.cancelled or not edge.load for edge in self.outlets)

    def _news(self) -> tuple[MessageType, int, int] | None:
        if not self._started:
            return MessageType.START, _CARRIER, 1
        for number, edge in enumerate(self.outlets):
            if edge.finished > self._acknowledged[number]:
                return MessageType.DATA_IS_USELESS, number, edge.finished - self._acknowledged[number]
        for number in self._unstopped:
            if self._is_quiet() if number == _CARRIER else self.edges[number].drained:
                return MessageType.STOP, number, 1
        return None


class _All(Intake):
    def take(self, most: int) -> Taken | None:
        if not all(edge.ranges for edge in self.edges):
            return None
        count = min(most, *(len(edge.ranges[0]) for edge in self.edges))
        return Taken(count, [edge.take(count) for edge in self.edges], [(edge, count) for edge in self.edges])

    def end(self) -> End | None:
        """Look at the inputs in the order in which `zip` would."""
        assert self.spec.join is not None
        for edge in self.edges:
            if not edge.ranges and not edge.ended:
                return None
            if edge.drained and (edge.error is not None or not self.spec.join.strict):
                return End(edge.error)
            if edge.drained != self.edges[0].drained:
                short, long = (edge, self.edges[0]) if edge.drained else (self.edges[0], edge)
                return End(
                    GraphError(
                        f"node {self.spec.name!r} has inputs of unequal length: {short.label} has ended, and "
                        f"{long.label} has leftovers (at least {long.queued}); a Zip with strict=False drops them"
                    )
                )
        return End() if self.edges[0].drained else None


class _Draw(Intake):
    """Draw number `state` picks the input. A draw that picks an input which has ended picks again."""

    def take(self, most: int) -> Taken | None:
        turns = self._turns(most)
        count = len(turns)
        for number, edge in enumerate(self.edges):
            places = np.flatnonzero(turns == number)
            if len(places) > (ready := len(edge.ranges[0]) if edge.ranges else 0):
                count = min(count, int(places[ready]))
        if not count:
            return None
        used, turns, counts = np.unique(turns[:count], return_inverse=True, return_counts=True)
        claims = [(self.edges[number], n) for number, n in zip(used.tolist(), counts.tolist(), strict=True)]
        self.state += count
        return Taken(count, [ItemRange.interleave([edge.take(n) for edge, n in claims], turns)], claims)

    def end(self) -> End | None:
        assert self.spec.join is not None
        if not any(edge.drained for edge in self.edges):
            return None
        turns = self._turns(1)
        if len(turns) == 0:
            return End()
        edge = self.edges[turns[0]]
        return End(edge.error) if edge.drained else None

    def _turns(self, count: int) -> Indices:
        """Let the inputs race: each draw gives each an exponential time, and the first that has items wins.

        The winner does not depend on when the router learns that an input has ended.
        """
        join = self.spec.join
        assert join is not None
        racing = [n for n, edge in enumerate(self.edges) if join.strict or edge.error or not edge.drained]
        if not racing:
            return np.zeros(0, np.intp)
        bits = np.random.PCG64([*self.seed, zlib.crc32(self.spec.name.encode())])
        bits.advance(self.state * len(self.edges))
        times = -np.log1p(-np.random.Generator(bits).random((count, len(self.edges)))) / join.weights
        return np.take(racing, times[:, racing].argmin(axis=1))


def make_intake(spec: Spec, edges: list[Edge], outlets: list[Edge], seed: tuple[int, int]) -> Intake:
    rules = {"any": _Any if spec.cycle is None else _Loop, "all": _All, "draw": _Draw, "messages": _Messages}
    kind: type[Intake] = (
        rules[spec.join.rule if spec.join else "any"] if edges or spec.takes_messages else Intake
    )
    if spec.join is not None and spec.join.patience is not None:
        kind = _Patient
    elif spec.keyed and spec.cycle is None:
        kind = _Keyed
    return kind(spec, edges, outlets, seed)
