"""Random graphs in real processes under random SIGKILLs: `python tests/chaos.py [--kills N] [--seed S]`.

Each graph runs one calm epoch, which must equal its plain loop, and then epochs under kills, which must equal the
calm one. Half of those are left at a random item and resumed from `state_dict()` with other worker counts. Every
third graph ends in batches of arrays, which the loop changes, and of which it keeps some to the end.
"""

import argparse
import contextlib
import faulthandler
import itertools
import logging
import random
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import psutil
from graphs import Graph, build, outcome

from headrace.engine import Carrier
from headrace.nodes import Batch, Map

_KILLS_PER_GRAPH = 50
_HANG_S = 300
_DRAWN_AT_ONCE = 100


@dataclass
class Tally:
    graphs: int = 0
    epochs: int = 0
    kills: int = 0
    items: int = 0


def kill_and_wait(pid: int) -> None:
    """Kill an interceptor, and wait until its carrier has seen that."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        process.kill()
        process.wait()


@contextlib.contextmanager
def killing(carrier: Carrier[int], draw: random.Random) -> Iterator[None]:
    stop = threading.Event()

    def kill() -> None:
        for _ in range(_KILLS_PER_GRAPH):  # so that a slow graph does not get them all
            if stop.wait(draw.expovariate(1 / 0.015)):
                return
            if pids := [pid for pids in carrier.pids().values() for pid in pids]:
                kill_and_wait(draw.choice(pids))

    killer = threading.Thread(target=kill)
    killer.start()
    try:
        yield
    finally:
        stop.set()
        killer.join()


def _restarts(carrier: Carrier[int]) -> int:
    return carrier._sample().restarts  # a restart also counts for each node that shares the process


def _cases(seed: int, items: int) -> Iterator[tuple]:
    """Recipes, each with two tunings. Real kills do not repeat themselves, so nothing is shrunk."""
    import hypothesis  # not at the top, since the interceptors of some tests import this file
    from recipes import recipes, tunings

    drawn = []

    @hypothesis.settings(
        max_examples=_DRAWN_AT_ONCE,
        phases=[hypothesis.Phase.generate],
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        deadline=None,
    )
    @hypothesis.given(hypothesis.strategies.tuples(recipes(items=(items // 2, items)), tunings, tunings))
    def collect(case):
        drawn.append(case)

    for number in itertools.count(seed):
        hypothesis.seed(number)(collect)()
        # Hypothesis begins with the simplest, and follows each case with near copies of it.
        distinct = list({tuple(step.kind for step in case[0].steps): case for case in drawn}.values())
        drawn.clear()
        yield from random.Random(number).sample(distinct, len(distinct))


def _as_array(x: int) -> np.ndarray:
    return np.full(2100, x)


def _in_batches(graph: Graph, workers: int) -> Graph:
    flow = graph.flow | Map(_as_array, workers=workers) | Batch(4, collate=True)
    return Graph(flow, lambda: map(list, itertools.batched(graph.plain(), 4, strict=False)))


def _used(items: Iterator, kept: list, draw: random.Random) -> Iterator:
    """Give each batch of arrays as a list of numbers, and then change it."""
    for item in items:
        if isinstance(item, np.ndarray):
            batch, item = item, item[:, 0].tolist()
            assert (batch == batch[:, :1]).all()
            np.invert(batch, out=batch)
            kept += [(batch, item)] * (draw.random() < 0.02)
        yield item


def _torment(case: tuple, draw: random.Random, tally: Tally) -> None:
    recipe, tuning, retuning = case
    graph, retuned = build(recipe, tuning), build(recipe, retuning)
    if tally.graphs % 3 == 1:
        graph, retuned = _in_batches(graph, tuning[0].workers), _in_batches(retuned, retuning[0].workers)
    kept: list[tuple] = []
    with Carrier(graph.flow, max_errors=None) as first, Carrier(retuned.flow, max_errors=None) as second:
        calm = outcome(_used(first, kept, draw))
        assert calm == outcome(graph.plain()), f"this differs from its plain loop: {case}"
        while _restarts(first) + _restarts(second) < _KILLS_PER_GRAPH:
            resumes = bool(calm) and draw.random() < 0.5
            with killing(first, draw):
                items = itertools.islice(first, draw.randrange(len(calm))) if resumes else first
                got = outcome(_used(items, kept, draw))
                state = first.state_dict()
            if resumes:
                second.load_state_dict(state)
                with killing(second, draw):
                    got += outcome(_used(second, kept, draw))
            assert got == calm, f"this differs under kills: {case}"
            tally.epochs += 1
            tally.items += len(got)
    assert all((values == ~batch.T).all() for batch, values in kept), f"a kept array has changed: {case}"
    tally.graphs += 1
    tally.kills += _restarts(first) + _restarts(second)


def run(kills: int, seed: int, items: int = 1200, watchdog: bool = False) -> Tally:
    tally, cases, draw = Tally(), _cases(seed, items), random.Random(seed)
    while tally.kills < kills:
        if watchdog:
            faulthandler.dump_traceback_later(_HANG_S, exit=True)
        _torment(next(cases), draw, tally)
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("headrace").setLevel(logging.ERROR)
    began = time.monotonic()
    tally = run(arguments.kills, arguments.seed, watchdog=True)
    print(
        f"{tally.kills:,} kills in {tally.epochs:,} epochs of {tally.graphs} graphs, {time.monotonic() - began:.0f} s: "
        f"all {tally.items:,} items came once and in order"
    )
