"""Headrace beside Ray Data: on one machine, and on a cluster where every item crosses hosts.

Run it as `python tests/loopback.py python -m benchmarks ray-data cluster`. The cluster is three Ray nodes on this
machine: the caller's, without CPUs, and two with one each.
"""

import contextlib
import functools
import itertools
import logging
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from . import contenders
from .isolation import is_isolated
from .timing import Measurement, alternate, show
from .workloads import WORKLOADS

_BLOCKS = {
    "image": (16, 64, 128),
    "big": (1, 4),
    "tiny": (20_000, 100_000),
    "cpu": (50, 125),
    "uneven": (50, 125),
}
"""The numbers of items in a block that are tried for Ray Data."""
_SHARES = {"image": 5, "big": 2, "tiny": 2}
"""By how much a row is shortened, so that a pass of Ray Data's takes seconds."""


def _columns(row: str, block: dict[str, Any]) -> Any:
    """Ray Data is fastest on columns, so it gets them."""
    import pyarrow

    items = [WORKLOADS[row].make(index) for index in block["id"].tolist()]
    if row == "tiny":
        return pyarrow.Table.from_pylist(items)
    return {"item": items[0][None] if len(items) == 1 and row == "big" else np.array(items)}


def _ray_data(row: str, block: int, count: int) -> Iterator[Any]:
    import ray

    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order, context.enable_progress_bars = True, False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    numbers = ray.data.range(count, override_num_blocks=-(count // -block))
    dataset = numbers.map_batches(functools.partial(_columns, row), batch_size=None)
    form = "pyarrow" if row == "tiny" else "numpy"
    for batch in dataset.iter_batches(batch_size=None, batch_format=form, prefetch_batches=4):
        yield from batch.to_pylist() if row == "tiny" else batch["item"]


def _timed(row: str, count: int, results: Callable[[], Iterable[Any]], block: int = 0) -> Measurement:
    """Ray Data plans each pass anew, so its time counts from the arrival of its first `block`."""
    began, items = time.perf_counter(), iter(results())
    if block:
        items, began = itertools.chain([next(items)], items), time.perf_counter()
    digest = WORKLOADS[row].consume(items)
    return (count - block) / (time.perf_counter() - began), digest


def _headrace(row: str, count: int, executor: str) -> Measurement:
    from headrace.engine import Carrier
    from headrace.nodes import Map, Source

    if executor == "local":
        with contextlib.contextmanager(contenders.headrace)(row, 1, count) as results:
            return [_timed(row, count, results) for _ in range(2)][-1]
    with Carrier(Source(range(count)) | Map(WORKLOADS[row].make, workers=2), executor="ray") as carrier:
        return [_timed(row, count, carrier.__iter__) for _ in range(2)][-1]


def _compare(row: str, executor: str, repeats: int) -> None:
    count = WORKLOADS[row].count // _SHARES.get(row, 1)
    passes = {
        block: functools.partial(_timed, row, count, functools.partial(_ray_data, row, block, count), block)
        for block in _BLOCKS[row]
    }

    def warm(block: int) -> Measurement:
        """Ray ends idle workers, so a short pass starts them again."""
        WORKLOADS[row].consume(_ray_data(row, block, 4 * block))
        return passes[block]()

    best = max(passes, key=lambda block: warm(block)[0])
    both = {
        "Headrace": functools.partial(_headrace, row, count, executor),
        f"Ray Data, blocks of {best}": functools.partial(warm, best),
    }
    show(row + (", across hosts" if executor == "ray" else ""), "items/s", alternate(both, repeats))


@contextlib.contextmanager
def _cluster(*cpus: int) -> Iterator[None]:
    if not is_isolated():
        sys.exit("Start Ray only through tests/loopback.py, as `make bench` does.")
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for count in cpus:
            cluster.add_node(num_cpus=count, object_store_memory=1 << 30, include_dashboard=False)
        ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False)
        yield
    finally:
        ray.shutdown()
        cluster.shutdown()


def _start() -> Measurement:
    """From a new process, which starts Ray, to the first result."""
    first = "next(ray_data._ray_data('tiny', 500, 1000))"
    program = f"import time; from benchmarks import ray_data; {first}; print(time.monotonic())"
    began = time.monotonic()
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1]) - began, None


def main(repeats: int) -> None:
    with _cluster(2):
        for row in _BLOCKS:
            _compare(row, "local", repeats)
    show("start", "s to the first result", alternate({"Ray Data": _start}, repeats))


def across_hosts(repeats: int) -> None:
    with _cluster(0, 1, 1):
        for row in ("image", "tiny"):
            _compare(row, "ray", repeats)
