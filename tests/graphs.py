"""The graph over integers that a recipe stands for, with the plain loop that it must equal.

Every interceptor that starts imports this file, so it loads nothing slow at the top.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from headrace import engine
from headrace.engine import Flow, Many, Node, To, Transform
from headrace.nodes import (
    Batch,
    Cond,
    Dedup,
    Filter,
    FlatMap,
    Fuse,
    Map,
    Merge,
    Mix,
    Reduce,
    Scan,
    Shuffle,
    Source,
    Take,
    Unbatch,
    Zip,
)

MODULUS = 10_008


class Graph(NamedTuple):
    flow: Flow
    plain: Callable[[], Iterable[int]]


class Planted(Exception):
    """The error that a graph raises on purpose."""


def build(recipe, tuning):
    """The nodes take their options from the list `tuning` in turn."""
    builder = _Builder(tuning, recipe.items)
    return builder.apply(builder.source(recipe.items), recipe.steps)


def outcome(items):
    """The items, and last the planted error if there is one."""
    seen = []
    try:
        seen.extend(items)
    except Planted as error:
        seen.append(("error", *error.args))
    return seen


def scramble(x: int) -> int:
    return (x * 29 + 8) % MODULUS


async def scramble_later(x: int) -> int:
    import asyncio

    for _ in range(x % 3):  # so that calls overtake each other
        await asyncio.sleep(0)
    return scramble(x)


def is_kept(x: int) -> bool:
    return x % 3 != 0


def expand(x: int) -> Iterator[int]:
    yield from range(x, x + x // 4 % 4)


def accumulate(total: int, x: int) -> tuple[int, int]:
    return (total + x) % MODULUS, total


def key_of(x: int) -> int:
    return x % 7


def fussy(x: int) -> int:
    if x % 29 == 11:
        raise Planted(x)
    return x


def deadly(x: int) -> int:
    if x % 31 == 5:
        from headrace.engine.runtimes.simulation import Fault

        raise Fault
    return x


def wrap(x: int) -> object:
    """Every encoding: flat, pickled, a small array, and an array in a block of its own."""
    return [{"x": x}, {"x": [x]}, np.full(3, x), np.full(3000, x), {"x": np.full(3000, x)}][x % 5]


def unwrap(item: object) -> int:
    return int(np.mean(item["x"] if isinstance(item, dict) else item))


def gather(items: list[int], x: int) -> list[int]:
    items.append(x)
    return items


class ByFrames(Transform[int, int]):
    stateless = True

    def apply(self, item: int) -> int:
        return scramble(item)

    def process_frame(self, items: Iterable[int]) -> Iterator[int]:
        return map(scramble, items)


class Split(Node[int, object]):
    stateless = True
    outputs = ("low", "high")

    def process(self, item: int) -> Iterator[object]:
        yield Many([item % 100])
        yield To("high", item // 100)


class Spread(Node[int, int]):
    """Like a parser, it may lead a chain although it has any number of outputs for an input."""

    stateless = deterministic = True
    draws_random = False

    def process(self, item: int) -> Iterator[object]:
        yield Many(range(item, item + item % 7))
        yield from expand(fussy(item))


def _spread_out(x: int) -> Iterator[int]:
    yield from range(x, x + x % 7)
    yield from expand(x) if x % 29 != 11 else ()


def as_row(x: int) -> dict[str, object]:
    return {"x": x, "parts": [x]}


def from_row(row: dict[str, object]) -> int:
    row["parts"].append(1)
    return sum(row["parts"]) % MODULUS


def as_arrays(x: int) -> dict[str, object]:
    return {"x": x, "large": np.full(2100, x)}


def from_batch(batch: object) -> list[int]:
    """Each item plus its place in the batch, which shows where the batches were cut."""
    values = batch["large"][:, -1] + batch["x"] if isinstance(batch, dict) else [2 * x for x in batch]
    return [(int(x) + place) % MODULUS for place, x in enumerate(values)]


def _followers(n: int, workers: int) -> tuple[list[Node], Callable[[Iterable[int]], Iterable[int]]]:
    """Some steps that may follow, picked by `n`, and the same as one plain function."""
    choices = [[(Map, scramble)], [(Filter, is_kept)], [(Map, as_row), (Map, from_row)]]
    picked = [step for digit in np.base_repr(n % 81, 3) for step in choices[int(digit)]]

    def plain(items):
        for kind, function in picked:
            items = (map if kind is Map else filter)(function, items)
        return items

    return [kind(function, workers=workers) for kind, function in picked], plain


def _scan(items: Iterable[int], key: Callable[[int], int]) -> Iterator[int]:
    totals: dict[int, int] = {}
    for x in items:
        totals[key(x)], output = accumulate(totals.get(key(x), 0), x)
        yield output


def _dedup(items: Iterable[int], window: int) -> Iterator[int]:
    passed: list[int] = []
    for x in items:
        if x % 50 not in passed[-window:]:
            passed.append(x % 50)
            yield x


def _sorted(*inputs: Iterable[int]) -> Iterator[int]:
    yield from sorted(itertools.chain(*inputs))


def _looped(items: Iterable[int], body: Callable[[int], int]) -> Iterator[int]:
    for x in items:
        while x % 4:
            x = body(x + 1)
        yield x


class _Builder:
    """Each kind of step is a method, which takes the graph so far and the step's `n` and `inner`."""

    def __init__(self, tuning, items):
        self._tunings, self._items = itertools.cycle(tuning), items

    def apply(self, g, steps):
        for step in steps:
            g = getattr(self, f"_{step.kind}")(g, step.n, step.inner)
        return g

    def source(self, length):
        numbers, tuning = range(length), next(self._tunings)
        if length % 3 == 2:  # saved state tells the kinds of source apart, so this is no matter of tuning
            return Graph(Source(lambda: (x for x in numbers)), lambda: numbers)
        return Graph(
            Source(list(numbers) if length % 3 else numbers, workers=tuning.workers), lambda: numbers
        )

    def _options(self, parallel=True):
        workers, buffer, recycles, _ = next(self._tunings)
        max_items = max(5, self._items // 5) if recycles else None
        return {"workers": workers if parallel else 1, "buffer": buffer, "max_items": max_items}

    def _variant(self, count):
        return next(self._tunings).variant % count

    def _map(self, g, n, inner):
        return Graph(g.flow | Map(scramble, **self._options()), lambda: map(scramble, g.plain()))

    def _chain(self, g, n, inner):
        workers = next(self._tunings).workers
        followers, plain = _followers(n, workers)
        head = Map(fussy, on_error="skip", retries=self._variant(2), workers=workers)
        flow = functools.reduce(operator.or_, followers, g.flow | head)
        return Graph(flow, lambda: plain(x for x in g.plain() if x % 29 != 11))

    def _spread(self, g, n, inner):
        workers = next(self._tunings).workers
        followers, plain = _followers(n, workers)
        head = Spread(on_error="skip", retries=self._variant(2), workers=workers)
        flow = functools.reduce(operator.or_, followers, g.flow | head)
        return Graph(flow, lambda: plain(y for x in g.plain() for y in _spread_out(x)))

    def _batched(self, g, n, inner):
        """The workers may make these batches."""
        workers, size, collates = next(self._tunings).workers, 1 + n % 5, n % 2 == 1
        flow = g.flow | Map(scramble, workers=workers)
        flow = flow | Map(as_arrays, workers=workers) if collates else flow
        flow = flow | Batch(size, collates) | FlatMap(from_batch)
        batches = lambda: itertools.batched(map(scramble, g.plain()), size, strict=False)  # noqa: E731
        return Graph(flow, lambda: itertools.chain.from_iterable(map(from_batch, batches())))

    def _frames(self, g, n, inner):
        return Graph(g.flow | ByFrames(**self._options()), lambda: map(scramble, g.plain()))

    def _awaited(self, g, n, inner):
        step = Map(scramble_later, concurrency=1 + self._variant(6), **self._options())
        return Graph(g.flow | step, lambda: map(scramble, g.plain()))

    def _threads(self, g, n, inner):
        step = Map(scramble, concurrency=2 + self._variant(3), **self._options())
        return Graph(g.flow | step, lambda: map(scramble, g.plain()))

    def _filter(self, g, n, inner):
        return Graph(g.flow | Filter(is_kept, **self._options()), lambda: filter(is_kept, g.plain()))

    def _expand(self, g, n, inner):
        step = FlatMap(expand, key=key_of if n % 2 else None, **self._options())
        return Graph(g.flow | step, lambda: (y for x in g.plain() for y in expand(x)))

    def _scan(self, g, n, inner):
        step = Scan(accumulate, 0, **self._options(False))
        return Graph(g.flow | step, lambda: _scan(g.plain(), lambda _: 0))

    def _keyed_scan(self, g, n, inner):
        step = Scan(accumulate, 0, key=key_of, **self._options())
        return Graph(g.flow | step, lambda: _scan(g.plain(), key_of))

    def _batch(self, g, n, inner):
        size = 1 + n % 7
        flow = g.flow | Batch(size, n % 2 == 1, **self._options(False)) | Unbatch() | Map(int)
        return Graph(
            flow, lambda: itertools.chain.from_iterable(itertools.batched(g.plain(), size, strict=False))
        )

    def _take(self, g, n, inner):
        return Graph(g.flow | Take(n, **self._options(False)), lambda: itertools.islice(g.plain(), n))

    def _dedup(self, g, n, inner):
        step = Dedup(lambda x: x % 50, 1 + n % 20, **self._options(False))
        return Graph(g.flow | step, lambda: _dedup(g.plain(), 1 + n % 20))

    def _fail(self, g, n, inner):
        step = Map(fussy, key=key_of if n % 2 else None, **self._options())
        return Graph(g.flow | step, lambda: map(fussy, g.plain()))

    def _skip(self, g, n, inner):
        key = key_of if n % 2 else None
        step = Map(fussy, key=key, on_error="skip", retries=self._variant(2), **self._options())
        return Graph(g.flow | step, lambda: (x for x in g.plain() if x % 29 != 11))

    def _fault(self, g, n, inner):
        key = key_of if n % 2 else None
        step = Map(deadly, key=key, on_error="skip", retries=self._variant(2), **self._options())
        return Graph(g.flow | step, lambda: (x for x in g.plain() if x % 31 != 5))

    def _arrays(self, g, n, inner):
        unwrapping = Map(unwrap, borrow=self._variant(2) == 1, **self._options())
        return Graph(g.flow | Map(wrap, **self._options()) | unwrapping, g.plain)

    def _fuse(self, g, n, inner):
        def plain():
            totals = _scan((y for x in g.plain() for y in expand(x)), lambda _: 0)
            return map(sum, itertools.batched(totals, 3, strict=False))

        step = Fuse(FlatMap(expand) | Scan(accumulate, 0) | Batch(3) | Map(sum), **self._options(False))
        return Graph(g.flow | step, plain)

    def _ports(self, g, n, inner):
        split = g.flow | Split(**self._options())
        flow = Zip(split["high"], split["low"]) | Map(sum)
        return Graph(flow, lambda: (x // 100 + x % 100 for x in g.plain()))

    def _diamond(self, g, n, inner):
        other = self.apply(self._map(g, 0, ()), inner)
        flow = Zip(g.flow, other.flow, **self._options()) | Map(sum)
        return Graph(flow, lambda: map(operator.add, g.plain(), other.plain(), strict=True))

    def _zip(self, g, n, inner):
        other = self.apply(self.source(n), inner)
        flow = Zip(g.flow, other.flow, strict=False, **self._options()) | Map(sum)
        return Graph(flow, lambda: map(operator.add, g.plain(), other.plain(), strict=False))

    def _unordered(self, g, n, inner):
        """Steps that may change the order, and then a sort."""
        other, join = self.apply(self.source(n), inner), Mix if n % 2 else Merge
        flow = join(g.flow | Map(int, ordered=False, **self._options()), other.flow, **self._options())
        flow = flow | Shuffle(5) | Reduce(gather, []) | FlatMap(sorted)
        return Graph(flow, lambda: _sorted(g.plain(), other.plain()))

    def _loop(self, g, n, inner):
        """Each item goes round until it is a multiple of 4."""
        wiring, in_hand = engine.Graph(), [0]
        cond = wiring.add(Cond(lambda x: x % 4))
        entering = wiring.flow(cond, "loop") | Map(functools.partial(operator.add, 1), **self._options())
        body = self.apply(Graph(entering, lambda: in_hand), inner)
        wiring.connect(g.flow, cond)
        wiring.connect(body.flow, cond, buffer=self._options()["buffer"])

        def round_once(x):
            in_hand[0] = x
            [result] = body.plain()
            return result

        return Graph(wiring.flow(cond, "done"), lambda: _looped(g.plain(), round_once))
