"""A `Loader`'s workers, as the caller sees them."""

import collections
import contextlib
import itertools
import logging
import weakref
from collections.abc import Iterator
from typing import Any

from headrace.engine import Carrier, Flow, GraphError

from .checksum import checksum
from .recipe import Recipe, Request
from .seeds import Seeder
from .workers import Fetch, Requests, Stream

log = logging.getLogger("headrace")


class WorkerPool:
    """Serves one pass at a time. Without workers it does the work in the caller."""

    def __init__(
        self, recipe: Recipe, iterable: bool, workers: int, epoch: int, timeout: float | None
    ) -> None:
        """`epoch` goes into the seed that `worker_init_fn` sees."""
        self._recipe = recipe
        self._first_epoch = epoch
        self._requests = Requests()
        self._seeder = Seeder(recipe.with_torch)
        self.checksum: object = None
        flows: list[Flow[Any]] = []
        if iterable:  # a carrier for each, so that the caller takes their batches in turn
            flows += [Stream(recipe, epoch, (number, workers), timeout) for number in range(workers)]
        elif workers:
            flows += [self._requests | Fetch(recipe, epoch, workers, timeout)]
        with contextlib.ExitStack() as stack:
            try:
                self._carriers = [stack.enter_context(Carrier(flow, seed=recipe.seed)) for flow in flows]
            except GraphError as error:
                raise GraphError(
                    f"Loader cannot send its dataset or functions to the workers: {error.__cause__ or error}. "
                    "Open files and connections on first use or in worker_init_fn, or set num_workers=0"
                ) from error
            self.pids()  # starts them all at once
            self.close = stack.pop_all().close

    def pids(self) -> list[int]:
        nodes = (node for carrier in self._carriers for node in carrier.pids().items())
        return [pid for name, pids in nodes if name != "sampler" for pid in pids]

    def fetch(self, requests: list[Request]) -> Iterator[Any]:
        if self._carriers:
            self._requests.waiting[:] = requests
            yield from self._carriers[0]
            return
        for request in requests:
            with self._seeder.kept():
                batch = self._recipe.fetch(self._seeder, request)
            yield batch

    def stream(self, epoch: int) -> tuple[int, Iterator[Any]]:
        """Into how many shares the iterable dataset falls, and its batches."""
        recipe = self._recipe
        if not self._carriers:
            seeds = recipe.start_stream(self._seeder, recipe.worker_seed(self._first_epoch, 0), None)
            return 1, self._seeder.apart(recipe.stream(self._seeder, seeds, epoch), 0)
        for carrier in self._carriers:
            carrier.set_epoch(epoch)
        first = iter(self._carriers[0])
        if not next(first) and len(self._carriers) > 1:
            log.warning(
                "%s does not shard itself by get_worker_info(), so one worker reads it: %d would repeat each item",
                type(recipe.dataset).__name__,
                len(self._carriers),
            )
            while len(self._carriers) > 1:
                self._carriers.pop().close()
        others = [itertools.islice(carrier, 1, None) for carrier in self._carriers[1:]]
        return len(self._carriers), _in_turn(collections.deque([first, *others]))


class Crews:
    """All of a loader's crews. Passes that overlap each have their own, and one may be kept for the next."""

    def __init__(self) -> None:
        self._all: weakref.WeakSet[WorkerPool] = weakref.WeakSet()
        self._idle: list[WorkerPool] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Crews, ()

    def pids(self) -> list[int]:
        return [pid for pool in list(self._all) for pid in pool.pids()]

    def close(self) -> None:
        self._idle.clear()
        while self._all:
            self._all.pop().close()

    @contextlib.contextmanager
    def lend(
        self,
        recipe: Recipe,
        iterable: bool,
        workers: int,
        epoch: int,
        timeout: float | None,
        persistent: bool | None,
    ) -> Iterator[WorkerPool]:
        """Workers for one pass: those of the last one if they will do."""
        keep = workers > 0 and (not iterable if persistent is None else persistent)
        current = checksum(recipe, only_shared=bool(persistent)) if keep else None
        pool = self._idle.pop() if self._idle else None
        if pool is not None and (current is None or pool.checksum != current):
            pool.close()
            pool = None
        if pool is None:
            pool = WorkerPool(recipe, iterable, workers, 0 if iterable and persistent else epoch, timeout)
            pool.checksum = current
            self._all.add(pool)
        try:
            yield pool
        except BaseException as error:
            keep = keep and isinstance(error, GeneratorExit)
            raise
        finally:
            if keep and not self._idle and pool in self._all:
                self._idle.append(pool)
            else:
                self._all.discard(pool)
                pool.close()


def _in_turn(streams: collections.deque[Iterator[Any]]) -> Iterator[Any]:
    while streams:
        stream = streams.popleft()
        for batch in itertools.islice(stream, 1):
            streams.append(stream)
            yield batch
