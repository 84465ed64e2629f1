"""The nodes behind a `Loader`, and what a dataset can learn about the worker that it is in."""

import importlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from headrace.engine import Context, EndOfStream, SourceNode, Transform

from .recipe import Recipe, Request
from .seeds import Seeder
from .stacking import Stacker

_worker_info: WorkerInfo | None = None


class WorkerInfo:
    """What `get_worker_info` returns. It notes whether the dataset has asked which share is its own."""

    rng = None
    worker_method = "multiprocessing"

    def __init__(self, number: int, workers: int, seed: int, dataset: Any) -> None:
        self.place = number, workers
        self.seed = seed
        self.dataset = dataset
        self.was_asked = False

    @property
    def id(self) -> int:
        self.was_asked = True
        return self.place[0]

    @property
    def num_workers(self) -> int:
        self.was_asked = True
        return self.place[1]


def get_worker_info() -> WorkerInfo | None:
    """In a worker of a `Loader`: its `id`, `num_workers`, `seed` and `dataset`. Elsewhere None."""
    return _worker_info


def _become_worker(info: WorkerInfo, with_torch: bool, stacker: Stacker) -> Seeder:
    global _worker_info
    _worker_info = info
    if with_torch:
        importlib.import_module("torch").set_num_threads(1)
        utils = sys.modules["torch.utils.data._utils"]
        utils.worker._worker_info = info
        utils.collate.default_collate_fn_map[sys.modules["torch"].Tensor] = stacker
    return Seeder(with_torch)


class Requests(SourceNode[Request]):
    """Gives out what the caller has put into `waiting` before the pass."""

    stateless = True
    draws_random = False
    deterministic = True
    runs_in_caller = "always"

    def __init__(self) -> None:
        super().__init__(name="sampler")
        self.waiting: list[Request] = []

    def process(self, item: int) -> Iterable[Request]:
        if request := self.waiting[item : item + 1]:
            return request
        raise EndOfStream


class Fetch(Transform[Request, Any]):
    """Makes batches of a map-style dataset."""

    stateless = True

    def __init__(self, recipe: Recipe, epoch: int, workers: int, timeout: float | None) -> None:
        super().__init__(name="Loader", workers=workers, timeout=timeout)
        self.draws_random = (
            recipe.worker_init_fn is None
        )  # the engine then parts the dataset's own generators
        self._recipe = recipe
        self._first_epoch = epoch

    def open(self, ctx: Context) -> None:
        recipe = self._recipe
        seed = recipe.worker_seed(self._first_epoch, recipe.rank * ctx.workers + ctx.replica)
        self._info = WorkerInfo(ctx.replica, ctx.workers, seed, recipe.dataset)
        self._stacker = Stacker()
        self._seeder = _become_worker(self._info, recipe.with_torch, self._stacker)
        # Another function might keep a tensor, and change it after it was sent.
        self._stacker.uses_edge_memory = (
            recipe.with_torch and recipe.collate is sys.modules["torch.utils.data"].default_collate
        )
        self._seeder.seed(seed)
        if recipe.worker_init_fn is not None:
            recipe.worker_init_fn(ctx.replica)

    def apply(self, item: Request) -> Any:
        recipe, (number, workers) = self._recipe, self._info.place
        self._info.seed = recipe.worker_seed(item[0], recipe.rank * workers + number)
        return self._stacker.for_the_edge(recipe.fetch(self._seeder, item))


class Stream(SourceNode[Any]):
    """One worker's pass over an iterable dataset: whether the dataset shards itself, and then the batches.

    It does if it has asked for its place by the end of its first batch, or if a `worker_init_fn` may have told
    it. If not, the other workers stay idle, and from then on this one is told that it is alone.
    """

    draws_random = False
    survives_errors = True  # a timeout ends the pass

    def __init__(self, recipe: Recipe, epoch: int, place: tuple[int, int], timeout: float | None) -> None:
        super().__init__(name=f"Loader[{place[0]}]", timeout=timeout)
        self._recipe = recipe
        self._first_epoch = epoch
        self._place = place

    def open(self, ctx: Context) -> None:
        recipe, (number, workers) = self._recipe, self._place
        self._ctx = ctx
        self._info = WorkerInfo(
            number, workers, recipe.worker_seed(self._first_epoch, number), recipe.dataset
        )
        self._seeder = _become_worker(self._info, recipe.with_torch, Stacker())
        self._seeds = recipe.start_stream(self._seeder, self._info.seed, number)
        self.restore(0)

    def process(self, item: int) -> Iterable[Any]:
        if output := list(itertools.islice(self._outputs, 1)):
            self._count += 1
            return output
        raise EndOfStream

    def snapshot(self) -> int:
        return self._count

    def restore(self, state: int) -> None:
        self._outputs, self._count = self._pass(), state
        self._ctx.read_past(self._outputs, state)

    def _pass(self) -> Iterator[Any]:
        recipe, info, epoch = self._recipe, self._info, self._ctx.epoch
        info.place, info.was_asked = self._place, recipe.worker_init_fn is not None
        info.seed = recipe.worker_seed(epoch, self._place[0])
        batches = recipe.stream(self._seeder, self._seeds, epoch)
        first = list(itertools.islice(batches, 1))
        shards_itself = info.was_asked or self._place[0] > 0
        if not shards_itself:
            info.place = 0, 1
        yield shards_itself
        if first:
            yield first.pop()
            yield from batches
