"""Many shapes of item and graph, each beside a tuned `Pool.imap` or a plain loop.

`python -m benchmarks.wide [WORD ...]` runs the cases whose names hold one of the words.
"""

import collections
import contextlib
import datetime
import decimal
import functools
import itertools
import multiprocessing
import operator
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from headrace.engine import Carrier, Flow, Graph
from headrace.nodes import Batch, Filter, FlatMap, Fuse, Map, Scan, Shuffle, Source

from .pipelines.many_cores import single_processes
from .timing import Measurement, alternate
from .workloads import cpu, image, tiny

WORKERS = 2
Results = Callable[[], Iterable[Any]]


@dataclass
class Row:
    id: int
    score: float
    label: str


def blob(size: int, index: int) -> bytes:
    return index.to_bytes(8) + bytes(size - 8)


def array(size: int, index: int) -> Any:
    return np.full(size // 4, index, np.float32)


def text(index: int) -> str:
    return f"line {index} of a text, with about as many letters as a short sentence has"


def row(index: int) -> Row:
    return Row(index, index * 0.5, "item")


def nested(index: int) -> dict[str, Any]:
    return {"id": index, "user": {"name": "item", "age": index % 90}, "tags": ["a", "b", index]}


def sale(index: int) -> dict[str, Any]:
    at = datetime.datetime(2020, 1, 1) + datetime.timedelta(seconds=index)
    return {"id": index, "at": at, "price": decimal.Decimal(index) / 100}


def document(index: int) -> dict[str, Any]:
    lines = [{"sku": f"s{line}", "count": line} for line in range(index % 4)]
    return {"id": index, "lines": lines, "note": None if index % 2 else ["gift"]}


def labelled(index: int) -> tuple[Any, int]:
    return np.full((3, 64, 64), index, np.float32), index


def tokens(index: int) -> list[int]:
    return list(range(index, index + 512))


def features(index: int) -> dict[str, Any]:
    return {name: np.full(8, index, np.float32) for name in _FEATURES}


_FEATURES = [f"feature {number}" for number in range(50)]


def bump(item: dict[str, Any]) -> dict[str, Any]:
    return {**item, "id": item["id"] + 1}


def bumped(times: int, index: int) -> dict[str, Any]:
    item = tiny(index)
    for _ in range(times):
        item = bump(item)
    return item


def nap(index: int) -> int:
    """Stands in for work on a core of its own."""
    time.sleep(0.004)
    return index


def user(item: dict[str, Any]) -> int:
    return item["id"] % 1000


def tally(count: int, item: dict[str, Any]) -> tuple[int, tuple[int, int]]:
    return count + 1, (item["id"], count)


def _tallied(count: int) -> Iterator[tuple[int, int]]:
    counts = collections.defaultdict[int, int](int)
    for item in map(tiny, range(count)):
        key = user(item)
        counts[key], output = tally(counts[key], item)
        yield output


def _shuffled(size: int, count: int) -> Iterator[dict[str, Any]]:
    items = map(tiny, range(count))
    held = list(itertools.islice(items, size))
    for item in items:
        slot = random.randrange(size)
        held[slot], item = item, held[slot]
        yield item
    random.shuffle(held)
    yield from held


def _collated(size: int, number: int) -> dict[str, Any]:
    items = list(map(features, range(number * size, (number + 1) * size)))
    return {name: np.stack([item[name] for item in items]) for name in _FEATURES}


def _time(results: Results, ordered: bool = True) -> Measurement:
    """Seconds for one pass. The digest is the number of results and, if their order is fixed, the last."""
    began = time.perf_counter()
    [(count, last)] = collections.deque(enumerate(results(), 1), maxlen=1)
    elapsed_s = time.perf_counter() - began
    return elapsed_s, (count, repr(last[:999] if isinstance(last, bytes) else last) if ordered else None)


def _warm_up(carrier: Carrier[Any]) -> None:
    """Rates leave out start-up, and a short pass may be over before the last worker has imported its code."""
    _time(carrier.__iter__)
    for pid in set(itertools.chain(*carrier.pids().values())):
        while psutil.Process(pid).status() != psutil.STATUS_SLEEPING:
            time.sleep(0.01)


@contextlib.contextmanager
def _pool(
    make: Callable[[int], Any], count: int, workers: int, ordered: bool
) -> Iterator[tuple[str, Results]]:
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        imap = functools.partial(pool.imap if ordered else pool.imap_unordered, make, range(count))
        chunks = {max(1, count // workers // share) for share in (8, 64)}
        best = min(chunks, key=lambda chunk: _time(functools.partial(imap, chunk))[0])
        yield f"Pool, chunks of {best}", functools.partial(imap, best)


@dataclass
class Case:
    """`flow` gives `count` results. So does `make` on each number in a pool, or else `loop`."""

    flow: Flow[Any]
    count: int
    make: Callable[[int], Any] | None = None
    loop: Callable[[int], Iterable[Any]] | None = None
    workers: int = WORKERS
    ordered: bool = True
    inline: bool = False

    def __call__(self, repeats: int) -> str:
        with contextlib.ExitStack() as stack:
            if self.make is not None:
                peer, theirs = stack.enter_context(_pool(self.make, self.count, self.workers, self.ordered))
            else:
                assert self.loop is not None
                peer, theirs = "a plain loop", functools.partial(self.loop, self.count)
            carrier = stack.enter_context(Carrier(self.flow, inline=self.inline))
            _warm_up(carrier)
            passes = {"ours": carrier.__iter__, "theirs": theirs}
            timers = {name: functools.partial(_time, each, self.ordered) for name, each in passes.items()}
            ours_s, theirs_s = alternate(timers, repeats).values()
        return f"{self.count / ours_s:>12,.0f}/s {theirs_s / ours_s:>6.2f}x {peer}"


def _mapped(make: Callable[[int], Any], count: int, workers: int = WORKERS, ordered: bool = True) -> Case:
    flow = Source(range(count)) | Map(make, workers=workers, ordered=ordered)
    return Case(flow, count, make, workers=workers, ordered=ordered)


def _tiny(count: int, workers: int = WORKERS) -> Flow[Any]:
    return Source(range(count)) | Map(tiny, workers=workers)


def _chain(nodes: int, count: int, fused: bool = False) -> Case:
    """The pool runs all steps in one function."""
    steps = [Map(fn, workers=1 if fused else WORKERS) for fn in (tiny, *[bump] * (nodes - 1))]
    chain = functools.reduce(operator.or_, steps)
    flow = Source(range(count)) | (Fuse(chain, workers=WORKERS) if fused else chain)
    return Case(flow, count, functools.partial(bumped, nodes - 1))


def _keyed(workers: int, count: int) -> Case:
    return Case(_tiny(count) | Scan(tally, 0, key=user, workers=workers), count, loop=_tallied)


def _wired(count: int) -> Case:
    graph = Graph()
    step = graph.add(Map(tiny, workers=WORKERS))
    graph.connect(Source(range(count)), step)
    return Case(graph.flow(step), count, tiny)


def _inline(make: Callable[[int], Any], count: int) -> Case:
    return Case(Source(range(count)) | Map(make), count, loop=lambda n: map(make, range(n)), inline=True)


def flow(count: int) -> Flow[Any]:
    """For `headrace run`."""
    return _tiny(count) | Filter(lambda item: item["id"] < 0)


def _command(repeats: int, count: int = 2_000_000) -> str:
    def command() -> Measurement:
        job = "from benchmarks.wide import flow"
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "job.py").write_text(job)
            began = time.perf_counter()
            run = [sys.executable, "scripts/launch.py", f"{folder}/job.py", str(count)]
            subprocess.run(run, check=True, capture_output=True, env={**os.environ, "PYTHONPATH": "."})
            return time.perf_counter() - began, None

    def call() -> Measurement:
        return Carrier(flow(count)).run().elapsed_s, None

    command_s, call_s = alternate({"command": command, "call": call}, repeats).values()
    return f"{count / command_s:>12,.0f}/s {call_s / command_s:>6.2f}x run() in a program that has started"


def _tenfold(build: Callable[[int], Flow[Any]], count: int, repeats: int) -> str:
    def measure(count: int) -> tuple[float, int]:
        with Carrier(build(count)) as carrier:
            next(iter(carrier))
            elapsed_s, _ = _time(carrier.__iter__)
            others = psutil.Process().children(recursive=True)
            return elapsed_s, sum(process.memory_full_info().pss for process in others)

    (small_s, small_bytes), (large_s, large_bytes) = measure(count), measure(10 * count)
    return f"{large_s / small_s:>13.1f}x the time, and {small_bytes >> 20} to {large_bytes >> 20} MiB"


def _limits(flow: Flow[Any], count: int, repeats: int) -> str:
    """The rate that is reached, and that at which each process that there is only one of would have its core busy."""

    def cpu_s(process: psutil.Process) -> float:
        return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9

    with Carrier(flow) as carrier:
        _warm_up(carrier)
        single = single_processes(carrier)
        before = {name: cpu_s(process) for name, process in single.items()}
        elapsed_s, _ = _time(carrier.__iter__)
        rates = {name: count / (cpu_s(process) - before[name]) for name, process in single.items()}
    return f"{count / elapsed_s:>12,.0f}/s of: " + ", ".join(
        f"{name} {rate:,.0f}" for name, rate in rates.items()
    )


def _batched(make: Callable[[int], Any], count: int, collate: bool = True) -> Flow[Any]:
    return Source(range(count)) | Map(make, workers=WORKERS) | Batch(32, collate=collate)


CASES: dict[str, Callable[[int], str]] = {
    "item: 10 bytes": _mapped(functools.partial(blob, 10), 400_000),
    "item: 1 kB of bytes": _mapped(functools.partial(blob, 1000), 100_000),
    "item: 100 kB of bytes": _mapped(functools.partial(blob, 100_000), 2000),
    "item: array of 100 bytes": _mapped(functools.partial(array, 100), 40_000),
    "item: array of 10 kB": _mapped(functools.partial(array, 10_000), 10_000),
    "item: array of 1 MB": _mapped(functools.partial(array, 1_000_000), 200),
    "item: array of 100 MB": _mapped(functools.partial(array, 100_000_000), 4),
    "item: string": _mapped(text, 400_000),
    "item: dataclass": _mapped(row, 100_000),
    "item: nested dict": _mapped(nested, 100_000),
    "item: dict with a time and a decimal": _mapped(sale, 30_000),
    "item: documents of varying shape": _mapped(document, 30_000),
    "item: array of 49 kB and label": _mapped(labelled, 3000),
    "item: list of 512 numbers": _mapped(tokens, 10_000),
    "item: dict of 50 arrays": _mapped(features, 1000),
    "chain: 2 nodes": _chain(2, 300_000),
    "chain: 20 nodes": _chain(20, 40_000),
    "chain: 20 steps in a Fuse": _chain(20, 100_000, fused=True),
    **{f"workers: {n}, tiny": _mapped(tiny, 400_000, n) for n in (1, 8, 64)},
    "workers: 64, cpu": _mapped(cpu, 400, 64),
    "kind: unordered": _mapped(tiny, 400_000, ordered=False),
    **{f"kind: keyed Scan, {n} workers": _keyed(n, 200_000) for n in (2, 16)},
    "kind: FlatMap": Case(
        Source(range(0, 400_000, 100)) | FlatMap(lambda n: map(tiny, range(n, n + 100)), workers=WORKERS),
        400_000,
        tiny,
    ),
    "kind: Shuffle of 200,000": Case(
        _tiny(600_000) | Shuffle(200_000), 600_000, loop=functools.partial(_shuffled, 200_000), ordered=False
    ),
    "kind: Batch of dicts of 50 arrays": Case(_batched(features, 1280), 40, functools.partial(_collated, 32)),
    "way: Graph": _wired(400_000),
    "way: inline, tiny": _inline(tiny, 300_000),
    "way: inline, image": _inline(image, 2000),
    "way: command": _command,
    "tenfold: tiny": functools.partial(_tenfold, _tiny, 400_000),
    "tenfold: images in batches": functools.partial(_tenfold, functools.partial(_batched, image), 2000),
    "tenfold: keyed Scan": functools.partial(_tenfold, lambda count: _keyed(2, count).flow, 150_000),
    "limit: tiny": functools.partial(_limits, _batched(tiny, 500_000, collate=False), 500_000),
    "limit: image": functools.partial(_limits, _batched(image, 3200), 3200),
    "limit: 64 workers that wait 4 ms": functools.partial(_limits, _mapped(nap, 16_000, 64).flow, 16_000),
}


def main(repeats: int, words: Iterable[str] = ("",)) -> None:
    print("\nwide (Headrace's rate, and how many times that is the peer's)")
    for name, case in CASES.items():
        if any(word in name for word in words):
            print(f"  {name:<36}{case(repeats)}", flush=True)


if __name__ == "__main__":
    from benchmarks import wide  # so that the workers import these functions, as the pool's have

    wide.main(3, sys.argv[1:] or ("",))
