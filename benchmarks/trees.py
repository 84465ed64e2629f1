"""Loading and sampling a tree of a million leaves, beside Paddle 2.6.2.

PADDLE_PYTHON names an interpreter that has Paddle; docs/trees.md says how to make one. Without it only
Headrace's figures are shown. For loads and calls, each contender has a process of its own, with Python's
collector off.
"""

import contextlib
import functools
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .timing import Measurement, alternate, show

LEAVES, NEGATIVES, USER_VALUES = 1_000_000, 6, 10
ROWS_PER_TARGET = 20 * (NEGATIVES + 1)
TARGETS = 4096
GRAPH_PASSES = 40


def inputs(leaves: Any) -> tuple[Any, Any]:
    picks = np.sort(leaves)[np.arange(TARGETS * (USER_VALUES + 1)) * 2654435761 % len(leaves)]
    return picks[TARGETS:].reshape(TARGETS, USER_VALUES), picks[:TARGETS]


class Contender:
    """The same calls on either TreeIndex. Paddle takes lists, and Headrace arrays."""

    def __init__(self, kind: str, path: str) -> None:
        start = time.perf_counter()
        if kind == "paddle":
            from paddle.distributed.fleet.dataset import TreeIndex
        else:
            from headrace.nodes import TreeIndex
        self._open, self._path, self._as_lists = TreeIndex, path, kind == "paddle"
        self._tree = TreeIndex("first", path)
        self._first_load_s = time.perf_counter() - start
        self._tree.init_layerwise_sampler([NEGATIVES] * 20, 1, 7)
        self._users, self._targets = inputs(np.load(path + ".npy"))

    def first_load(self) -> Measurement:
        return self._first_load_s, self._tree.emb_size()

    def load(self) -> Measurement:
        start = time.perf_counter()
        tree = self._open(str(start), self._path)
        return time.perf_counter() - start, tree.total_node_nums()

    def sample(self, batch: int, with_hierarchy: bool) -> Measurement:
        calls = [(self._users[n : n + batch], self._targets[n : n + batch]) for n in range(0, TARGETS, batch)]
        if self._as_lists:
            calls = [(users.tolist(), targets.tolist()) for users, targets in calls]
        digest, start = 0, time.perf_counter()
        for users, targets in calls:
            rows = self._tree.layerwise_sample(users, targets, with_hierarchy)
            last_positive = rows[-NEGATIVES - 1]
            digest += len(rows) + int(last_positive[0]) + int(last_positive[-2])
        return TARGETS * ROWS_PER_TARGET / (time.perf_counter() - start), digest


def serve(kind: str, path: str) -> None:
    gc.disable()
    contender = Contender(kind, path)
    for line in sys.stdin:
        method, *args = json.loads(line)
        print(json.dumps(getattr(contender, method)(*args)), flush=True)


@contextlib.contextmanager
def started(python: str, kind: str, path: Path) -> Iterator[Callable[..., Measurement]]:
    command = [python, "-m", "benchmarks.trees", kind, str(path)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, cwd=Path(__file__).parent.parent) as process:

        def ask(*request: object) -> Measurement:
            print(json.dumps(request), file=process.stdin, flush=True)
            return tuple(json.loads(process.stdout.readline()))

        ask("first_load")
        yield ask


def through_a_graph(carrier: Any, targets: int) -> Measurement:
    rows, start = 0, time.perf_counter()
    for samples in carrier:
        labels = samples["label"]
        rows += 1 if type(labels) is int else len(labels)
    assert rows == targets * ROWS_PER_TARGET
    return rows / (time.perf_counter() - start), None


def graphs(tree: Any, repeats: int, peer: dict[str, Callable[[], Measurement]]) -> None:
    from headrace.engine import Carrier
    from headrace.nodes import Columns, Source, TreeSample

    users, targets = inputs(tree.leaf_ids())
    batch = Columns(user=users, target=targets)
    batches = [batch.take(slice(n, n + 512)) for n in range(0, TARGETS, 512)] * GRAPH_PASSES
    records = [{"user": row["user"].tolist(), "target": row["target"]} for row in batch.rows()]
    for what, items, count in (
        ("Columns", batches, TARGETS * GRAPH_PASSES),
        ("dicts", records, len(records)),
    ):
        with Carrier(Source(items) | TreeSample(tree, NEGATIVES, workers=2)) as carrier:
            through_a_graph(carrier, count)
            ours = {"Headrace, TreeSample": functools.partial(through_a_graph, carrier, count)}
            show(f"tree sampling through a graph, {what}", "rows/s", alternate(ours | peer, repeats))


def building(count: int, branch: int = 2, dimensions: int = 0) -> Measurement:
    from headrace.nodes import build_tree

    rng = np.random.default_rng(0)
    by = (
        {"embeddings": rng.normal(size=(count, dimensions))}
        if dimensions
        else {"categories": rng.integers(1000, size=count)}
    )
    start = time.perf_counter()
    build_tree(np.arange(count), branch=branch, **by)
    return time.perf_counter() - start, None


def main(repeats: int) -> None:
    from headrace.nodes import TreeIndex, build_tree

    pythons = {"Headrace": sys.executable, "Paddle": os.environ.get("PADDLE_PYTHON")}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        path = Path(folder, "tree.pb")
        build_tree(np.arange(LEAVES), np.arange(LEAVES) % 1000).save(path)
        tree = TreeIndex("tree", path)
        np.save(f"{path}.npy", tree.leaf_ids())
        asks = {
            name: stack.enter_context(started(python, name.lower(), path))
            for name, python in pythons.items()
            if python
        }

        def each(*request: object) -> dict[str, Callable[[], Measurement]]:
            return {name: functools.partial(ask, *request) for name, ask in asks.items()}

        row = f"tree load, {path.stat().st_size / 1e6:.0f} MB"
        show(row, "s", alternate(each("load"), repeats), lower_is_better=True)
        show(f"{row}, in a new process with imports, once", "s", alternate(each("first_load"), 1), True)
        for batch, lifted in ((1, False), (16, False), (256, False), (4096, False), (256, True)):
            row = f"tree sampling, {batch} targets a call{', with hierarchy' * lifted}"
            show(row, "rows/s", alternate(each("sample", batch, lifted), repeats))
        paddle = (
            {"Paddle, 16 targets a call": each("sample", 16, False)["Paddle"]} if "Paddle" in asks else {}
        )
        graphs(tree, repeats, paddle)
    for row, args in (
        ("1M items by category", [LEAVES]),
        ("100,000 items by k-means on 32 values", [100_000, 2, 32]),
    ):
        show(f"tree build, {row}", "s", alternate({"Headrace": functools.partial(building, *args)}, repeats))


if __name__ == "__main__":
    serve(*sys.argv[1:]) if sys.argv[1:] else main(3)
