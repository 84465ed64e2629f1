"""A `Loader`'s workers, as the caller sees them."""

import collections
import contextlib
import ctypes
import itertools
import logging
import mmap
import pickle
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np

from headrace.engine import Carrier, Flow, GraphError

from .loader_order import Dice
from .loader_workers import Fetch, Recipe, Request, Requests, Stream

log = logging.getLogger("headrace")


class Crew:
    """Serves one pass at a time. Without workers it does the work in the caller."""

    def __init__(
        self, recipe: Recipe, iterable: bool, workers: int, epoch: int, timeout: float | None
    ) -> None:
        """`epoch` goes into the seed that `worker_init_fn` sees."""
        self._recipe = recipe
        self._first_epoch = epoch
        self._requests = Requests()
        self._dice = Dice(recipe.with_torch)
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
            with self._dice.kept():
                batch = self._recipe.fetch(self._dice, request)
            yield batch

    def stream(self, epoch: int) -> tuple[int, Iterator[Any]]:
        """Into how many shares the iterable dataset falls, and its batches."""
        recipe = self._recipe
        if not self._carriers:
            seeds = recipe.start_stream(self._dice, recipe.worker_seed(self._first_epoch, 0), None)
            return 1, self._dice.apart(recipe.stream(self._dice, seeds, epoch), 0)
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


def checksum(recipe: Recipe, only_shared: bool) -> object:
    """Changes when workers that were sent the recipe earlier are out of date.

    `only_shared` looks at nothing but tensors in shared memory, whose changes a forked worker would see.
    """
    summer = _Summer(only_shared)
    try:
        summer.dump(recipe)
    except Exception:  # sending it to new workers will say why
        return None
    return summer.total[0], summer.mappings


class _Summer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, only_shared: bool) -> None:
        self.total = total = [0]
        self.mappings: list[object] = []
        self._only_shared = only_shared
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", None)

        def add(data: Any) -> None:
            total[0] = zlib.crc32(pickle.PickleBuffer(data).raw(), total[0])

        self._add = add
        super().__init__(types.SimpleNamespace(write=(lambda data: None) if only_shared else add), protocol=5)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is self._tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # numpy cannot show every tensor
                array = obj.numpy()
                if self._only_shared and obj.is_shared():
                    self._add(array.tobytes())
                return tuple, ((array,),)
        if isinstance(obj, np.ndarray) and not obj.dtype.hasobject:
            if self._only_shared:
                return tuple, ()
            if (mapping := _mapping_of(obj)) is not None:  # maybe huge, so it counts by identity
                self.mappings.append(mapping)
                return str, (str(obj.__array_interface__),)
        return super().reducer_override(obj)


def _mapping_of(array: np.ndarray[Any, Any]) -> object:
    """For a view of a file, or of what `share` made, which the workers map too. Otherwise None."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    is_shared = not array.flags.writeable or getattr(array, "mode", None) in ("r+", "w+")
    return owner if isinstance(owner, mmap.mmap | ctypes.Array) and is_shared else None


def _in_turn(streams: collections.deque[Iterator[Any]]) -> Iterator[Any]:
    while streams:
        stream = streams.popleft()
        for batch in itertools.islice(stream, 1):
            streams.append(stream)
            yield batch
