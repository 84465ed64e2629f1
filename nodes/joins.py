"""Fan-in."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import numpy.typing as npt

from headrace.engine import End, Flow, GraphError, InputPolicy, NodeOptions, Pick, Transform


class AsTheyCome(InputPolicy):
    """Takes whatever comes first, from any number of inputs."""

    joins = is_racing = True


class Together(InputPolicy):
    """Takes one item from each input, as a tuple. If `strict`, inputs of unequal length are an error."""

    joins = True

    def __init__(self, strict: bool = True) -> None:
        self._strict = strict

    def pick(self, most: int) -> Pick | None:
        count = min([most, *(edge.ready for edge in self.node.edges)])
        return Pick(count, [(number, count) for number in range(len(self.node.edges))]) if count else None

    def end(self) -> End | None:
        """Look at the inputs in the order in which `zip` would."""
        edges = self.node.edges
        for edge in edges:
            if not edge.ready and not edge.ended:
                return None
            if edge.drained and (edge.error is not None or not self._strict):
                return End(edge.error)
            if edge.drained != edges[0].drained:
                short, long = (edge, edges[0]) if edge.drained else (edges[0], edge)
                return End(
                    GraphError(
                        f"node {self.node.name!r} has inputs of unequal length: {short.label} has ended, and "
                        f"{long.label} has leftovers (at least {long.queued}); a Zip with strict=False drops them"
                    )
                )
        return End() if edges and edges[0].drained else None


class Drawn(InputPolicy):
    """Draw number `state` picks the input. One that has ended is passed over, or else ends them all."""

    joins = True

    def __init__(self, weights: Sequence[float], stop_at_first: bool) -> None:
        self._weights, self._stop_at_first = weights, stop_at_first

    def pick(self, most: int) -> Pick | None:
        turns = self._turns(most)
        count = len(turns)
        for number, edge in enumerate(self.node.edges):
            places = np.flatnonzero(turns == number)
            if len(places) > edge.ready:
                count = min(count, int(places[edge.ready]))
        if not count:
            return None
        used, turns, counts = np.unique(turns[:count], return_inverse=True, return_counts=True)
        self.state += count
        return Pick(count, list(zip(used.tolist(), counts.tolist(), strict=True)), turns)

    def end(self) -> End | None:
        if not any(edge.drained for edge in self.node.edges):
            return None
        turns = self._turns(1)
        if len(turns) == 0:
            return End()
        edge = self.node.edges[turns[0]]
        return End(edge.error) if edge.drained else None

    def _turns(self, count: int) -> npt.NDArray[Any]:
        """Let the inputs race: each draw gives each an exponential time, and the first that has items wins.

        The winner does not depend on when the router learns that an input has ended.
        """
        edges = self.node.edges
        racing = [n for n, edge in enumerate(edges) if self._stop_at_first or edge.error or not edge.drained]
        if not racing:
            return np.zeros(0, np.intp)
        bits = np.random.PCG64([*self.node.seed, zlib.crc32(self.node.name.encode())])
        bits.advance(self.state * len(edges))
        times = -np.log1p(-np.random.Generator(bits).random((count, len(edges)))) / self._weights
        return np.take(racing, times[:, racing].argmin(axis=1))


class _Joined(Transform[Any, Any]):
    """Passes on what its policy has joined."""

    stateless = True
    draws_random = False

    def __init__(self, kind: str, policy: InputPolicy, rule: str, options: NodeOptions) -> None:
        super().__init__(**options)
        self._kind, self.input_policy, self._rule = kind, policy, rule

    def default_name(self) -> str:
        return self._kind

    def settings(self) -> Mapping[str, object]:
        return {"join": self._rule}

    def apply(self, item: Any) -> Any:
        return item


def _rule(name: str, strict: bool = False, weights: tuple[float, ...] = ()) -> str:
    """Saved state knows a join by this text."""
    return f"Join(rule={name!r}, strict={strict!r}, weights={weights!r}, patience=None)"


def _require(kind: str, flows: Sequence[Flow[Any]], least: int) -> None:
    if len(flows) < least:
        raise GraphError(f"{kind} was given too few flows")


class Zip(Flow[tuple[Any, ...]]):
    """Tuples of one item from each flow. Unequal lengths are an error, unless `strict=False`."""

    def __init__(self, *flows: Flow[Any], strict: bool = True, **options: Unpack[NodeOptions]) -> None:
        _require("Zip", flows, 2)
        super().__init__(_Joined("Zip", Together(strict), _rule("all", strict), options), flows)


class Merge[T](Flow[T]):
    """All items of all flows, as they come. Each flow's own order is kept."""

    def __init__(self, *flows: Flow[T], **options: Unpack[NodeOptions]) -> None:
        _require("Merge", flows, 1)
        super().__init__(_Joined("Merge", AsTheyCome(), _rule("any"), options), flows)


class Mix[T](Flow[T]):
    """Takes each item from a flow drawn by `weights`, fixed by the seed and the epoch.

    When a flow has ended the others go on, unless `stop_at_first=True`.
    """

    def __init__(
        self,
        *flows: Flow[T],
        weights: Iterable[float] | None = None,
        stop_at_first: bool = False,
        **options: Unpack[NodeOptions],
    ) -> None:
        shares = (1.0,) * len(flows) if weights is None else tuple(map(float, weights))
        if len(shares) != len(flows) or not all(0 < share < math.inf for share in shares):
            raise GraphError(
                f"Mix needs one positive weight for each of its {len(flows)} flows, not {shares}"
            )
        _require("Mix", flows, 1)
        rule = _rule("draw", stop_at_first, shares)
        super().__init__(_Joined("Mix", Drawn(shares, stop_at_first), rule, options), flows)
