"""One measurement in a process of its own: `python -m benchmarks.contenders ROW CONTENDER CHUNK COUNT`.

Each contender is a context manager that gives a function, which iterates over the results in order.
One pass warms the workers up, and a second one is timed from its first request to its last result.
"""

import contextlib
import functools
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from . import workloads
from .workloads import WORKLOADS

WORKERS = 2
Passes = Iterator[Callable[[], Iterable[Any]]]


def _chunk(make: Callable[[int], Any], size: int, count: int, number: int) -> list[Any]:
    return [make(index) for index in range(number * size, min(count, (number + 1) * size))]


def _in_chunks(row: str, size: int, count: int) -> tuple[Callable[[int], Any], int, Callable[[Any], Any]]:
    """The function to map, over how many numbers, and how to turn its results into items."""
    make = WORKLOADS[row].make
    if size == 1:
        return make, count, iter
    return functools.partial(_chunk, make, size, count), -(count // -size), itertools.chain.from_iterable


def one_process(row: str, chunk: int, count: int) -> Passes:
    yield lambda: map(WORKLOADS[row].make, range(count))


def headrace(row: str, chunk: int, count: int) -> Passes:
    from headrace.engine import Carrier
    from headrace.nodes import Map, Source

    with Carrier(Source(range(count)) | Map(WORKLOADS[row].make, workers=WORKERS)) as carrier:
        yield carrier.__iter__


def headrace_in_place(row: str, chunk: int, count: int) -> Passes:
    from headrace.engine import Carrier, empty
    from headrace.nodes import Map, Source

    def big(index: int) -> Any:
        array = empty(workloads.BIG, "float32")
        array.fill(index % 1000)
        return array

    with Carrier(Source(range(count)) | Map(big, workers=WORKERS)) as carrier:
        yield carrier.__iter__


def headrace_borrowed(row: str, chunk: int, count: int) -> Passes:
    from headrace.engine import Carrier
    from headrace.nodes import Map, Source

    with Carrier(Source(range(count)) | Map(WORKLOADS[row].make, workers=WORKERS)) as carrier:
        yield carrier.borrowed


def pool(row: str, chunk: int, count: int) -> Passes:
    import multiprocessing

    with multiprocessing.get_context("fork").Pool(WORKERS) as workers:
        yield lambda: workers.imap(WORKLOADS[row].make, range(count), chunk)


def mpire(row: str, chunk: int, count: int) -> Passes:
    from mpire import WorkerPool

    make, length, flatten = _in_chunks(row, chunk, count)
    with WorkerPool(WORKERS, keep_alive=True) as workers:
        yield lambda: flatten(workers.imap(make, range(length), chunk_size=1, max_tasks_active=16))


def faster_fifo(row: str, chunk: int, count: int) -> Passes:
    """Wired by hand: the workers take the chunks in turn, and each has a queue that is sized for them."""
    import multiprocessing
    import pickle

    from faster_fifo import Queue

    make, length, flatten = _in_chunks(row, chunk, count)
    chunk_bytes = WORKLOADS[row].result_bytes * chunk + 4096
    dumps = functools.partial(pickle.dumps, protocol=5)
    queues = [Queue(max(1 << 20, 4 * chunk_bytes), dumps=dumps) for _ in range(WORKERS)]
    processes = multiprocessing.get_context("fork")
    go = processes.Barrier(WORKERS + 1)

    def work(worker: int) -> None:
        while True:
            go.wait()
            for number in range(worker, length, WORKERS):
                queues[worker].put(make(number))

    def in_turn() -> Iterator[Any]:
        go.wait()
        return (queues[number % WORKERS].get() for number in range(length))

    for worker in range(WORKERS):
        processes.Process(target=work, args=(worker,), daemon=True).start()
    yield lambda: flatten(in_turn())


class Dataset:
    def __init__(self, make: Callable[[int], Any], length: int) -> None:
        self._make, self._length = make, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._make(index)


def dataloader(row: str, chunk: int, count: int) -> Passes:
    """Arrays go as tensors, which it moves through shared memory; all else in lists."""
    from torch.utils.data import DataLoader

    options: dict[str, Any] = {
        "num_workers": WORKERS,
        "persistent_workers": True,
        "multiprocessing_context": "fork",
    }
    dataset = Dataset(WORKLOADS[row].make, count)
    if row in ("image", "big"):
        loader = DataLoader(dataset, batch_size=None if chunk == 1 else chunk, **options)
        yield (
            lambda: loader if chunk == 1 else itertools.chain.from_iterable(batch.numpy() for batch in loader)
        )
    else:
        loader = DataLoader(dataset, batch_size=chunk, collate_fn=list, prefetch_factor=8, **options)
        yield lambda: itertools.chain.from_iterable(loader)


def grain(row: str, chunk: int, count: int) -> Passes:
    """It starts new workers for each pass, so one iterator serves both."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    make, length, flatten = _in_chunks(row, chunk, count)
    dataset = grain.MapDataset.range(length).map(make).repeat()
    in_order = dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    buffered = 2 if WORKLOADS[row].result_bytes > 1000 else 16
    results = iter(
        in_order.mp_prefetch(grain.MultiprocessingOptions(WORKERS, per_worker_buffer_size=buffered))
    )
    with contextlib.closing(results):
        yield lambda: flatten(itertools.islice(results, length))


class _Share:
    def __init__(self, make: Callable[[int], Any], numbers: range) -> None:
        self._make, self._numbers = make, numbers

    def __iter__(self) -> Iterator[Any]:
        return map(self._make, self._numbers)


def spdl_pool(
    make: Callable[[int], Any], length: int, result_bytes: int | None
) -> Callable[[], Iterator[Any]]:
    """Start two subprocesses, each with six segments unless the results are small. A pass hands out views."""
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    shares = [
        iterate_in_subprocess(
            functools.partial(_Share, make, range(worker, length, WORKERS)),
            buffer_size=3 if result_bytes else 16,
            daemon=True,
            arena=SharedMemorySegmentPool(result_bytes + 65536, 6) if result_bytes else None,
        )
        for worker in range(WORKERS)
    ]

    def in_turn() -> Iterator[Any]:
        iterators = [iter(share) for share in shares]
        for number in range(length):
            yield next(iterators[number % WORKERS])
        for iterator in iterators:
            next(iterator, None)

    return in_turn


def spdl(row: str, chunk: int, count: int) -> Passes:
    make, length, flatten = _in_chunks(row, chunk, count)
    result_bytes = WORKLOADS[row].result_bytes
    in_turn = spdl_pool(make, length, result_bytes * chunk if result_bytes >= 1000 else None)
    yield lambda: flatten(in_turn())


def main(row: str, contender: str, chunk: str, count: str) -> None:
    timed = row != "start"
    row = row if timed else "tiny"
    with contextlib.contextmanager(globals()[contender])(row, int(chunk), int(count)) as results:
        if not timed:
            first = next(iter(results()))
            print(json.dumps([time.monotonic(), first]), flush=True)
            return
        WORKLOADS[row].consume(results())
        began = time.perf_counter()
        digest = WORKLOADS[row].consume(results())
        print(json.dumps([int(count) / (time.perf_counter() - began), digest]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
