"""How a node's input edges become one numbered stream."""

import zlib
from typing import NamedTuple

import numpy as np

from .edge import Edge, Error
from .errors import GraphError
from .plan import Spec
from .runs import Indices, Run


class Taken(NamedTuple):
    size: int
    columns: list[Run]
    claims: list[tuple[Edge, int]]
    """How many of the items came from each edge."""


class End(NamedTuple):
    error: Error | None = None


class Intake:
    """A source's input: nothing but positions."""

    def __init__(self, spec: Spec, edges: list[Edge], seed: tuple[int, int]) -> None:
        self.spec = spec
        self.edges = edges
        self.seed = seed
        self.closed = False
        """The node takes no more input."""
        self.state = 0
        """Whose turn it is, or how many draws were made."""

    def take(self, most: int) -> Taken | None:
        return Taken(most, [], [])

    def end(self) -> End | None:
        """Whether no item will ever come. Every call of `take` comes after one of this."""
        return None


class _Any(Intake):
    """One input, or several that take turns as they have items."""

    def take(self, most: int) -> Taken | None:
        for _ in self.edges:
            self.state = (self.state + 1) % len(self.edges)
            edge = self.edges[self.state]
            if edge.runs:
                count = len(edge.runs[0])
                if count > most:
                    count = -(count // (count // -most))  # equal slices, rather than a scrap at the end
                return Taken(count, [edge.take(count)], [(edge, count)])
        return None

    def end(self) -> End | None:
        ended = True
        for edge in self.edges:
            if not edge.drained:
                ended = False
            elif edge.error is not None:
                return End(edge.error)
        return End() if ended else None


class _All(Intake):
    def take(self, most: int) -> Taken | None:
        if not all(edge.runs for edge in self.edges):
            return None
        count = min(most, *(len(edge.runs[0]) for edge in self.edges))
        return Taken(count, [edge.take(count) for edge in self.edges], [(edge, count) for edge in self.edges])

    def end(self) -> End | None:
        """Look at the inputs in the order in which `zip` would."""
        assert self.spec.join is not None
        for edge in self.edges:
            if not edge.runs and not edge.ended:
                return None
            if edge.drained and (edge.error is not None or not self.spec.join.strict):
                return End(edge.error)
            if edge.drained != self.edges[0].drained:
                short, long = (edge, self.edges[0]) if edge.drained else (self.edges[0], edge)
                return End(
                    GraphError(
                        f"node {self.spec.name!r} has inputs of unequal length: {short.label} has ended, and "
                        f"{long.label} has leftovers (at least {long.queued}); pass strict=False to drop them"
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
            if len(places) > (ready := len(edge.runs[0]) if edge.runs else 0):
                count = min(count, int(places[ready]))
        if not count:
            return None
        used, turns, counts = np.unique(turns[:count], return_inverse=True, return_counts=True)
        claims = [(self.edges[number], n) for number, n in zip(used.tolist(), counts.tolist(), strict=True)]
        self.state += count
        return Taken(count, [Run.interleave([edge.take(n) for edge, n in claims], turns)], claims)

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
        return np.take(racing, times[:, racing].argmin(axis=1))  # type: ignore[no-any-return]


def make_intake(spec: Spec, edges: list[Edge], seed: tuple[int, int]) -> Intake:
    rule = spec.join.rule if spec.join else "any"
    return ({"any": _Any, "all": _All, "draw": _Draw}[rule] if edges else Intake)(spec, edges, seed)
