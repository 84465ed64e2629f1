"""`Loader`: a stand-in for PyTorch's DataLoader.

Every batch follows from the seed, the epoch and its position, so those three are the whole saved state. Samplers
run in the caller, where users change them. Workers get the indices a stretch at a time, each stretch being one
pass of a carrier, so that a sampler may be endless.
"""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from typing import Any, Self

import numpy as np

from headrace.engine import GraphError, HeadraceError, ReplayError, check_count, checksum

from ..collate import collate
from .order import Indices, Samplers, count_groups, groups, share_of
from .pool import Crews, WorkerPool
from .recipe import Recipe
from .seeds import Seeder, draw_seed, mix
from .state import VERSION, Place, check_state, fingerprint

_STRETCH_BATCHES = 256
"""For each worker. Between two stretches the loop waits for as long as one batch takes to make."""


class Loader:
    """Batches of a map-style or iterable dataset. The arguments up to `in_order` are those of a DataLoader.

    `multiprocessing_context`, `prefetch_factor`, `pin_memory_device` and `in_order` have no effect.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: object = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool | None = None,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int = 1,
    ) -> None:
        torch = sys.modules.get("torch")
        indexed = hasattr(dataset, "__getitem__") and not (
            torch and isinstance(dataset, torch.utils.data.IterableDataset)
        )
        sampled = sampler is not None or batch_sampler is not None
        self._iterable = not (indexed and (sampled or isinstance(dataset, Sized)))
        self._with_torch = torch is not None
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size = None if batch_size is None else check_count("Loader", "batch_size", batch_size)
        self.num_workers = check_count("Loader", "num_workers", num_workers, least=0)
        self.world_size = check_count("Loader", "world_size", world_size)
        self.rank = check_count("Loader", "rank", rank or 0, least=0)
        self.shuffle, self.drop_last, self.pin_memory = bool(shuffle), bool(drop_last), pin_memory
        self.timeout, self.worker_init_fn, self.generator = timeout, worker_init_fn, generator
        self.prefetch_factor, self.persistent_workers = prefetch_factor, persistent_workers
        self._given_seed = None if seed is None else check_count("Loader", "seed", seed, least=0)
        refusals = {
            "the dataset needs __getitem__ and __len__, or __iter__": (
                self._iterable and not isinstance(dataset, Iterable)
            ),
            "an iterable dataset takes no shuffle, sampler or batch_sampler": (
                self._iterable and (shuffle or sampled)
            ),
            "sampler excludes shuffle": sampler is not None and shuffle,
            "batch_sampler excludes batch_size, shuffle, sampler and drop_last": (
                batch_sampler is not None and (batch_size != 1 or shuffle or sampler is not None or drop_last)
            ),
            "drop_last needs a batch_size": batch_size is None and drop_last,
            "timeout must not be negative": timeout < 0,
            "timeout needs workers": timeout and not num_workers,
            "give seed or generator, not both": seed is not None and generator is not None,
            "world_size needs a rank below it": self.rank >= world_size or (rank is None and world_size > 1),
            "all ranks must shuffle alike, so give seed, not generator": world_size > 1
            and generator is not None,
            "the sampler already shards by rank, so leave out rank and world_size": (
                world_size > 1 and self._samplers.attribute("num_replicas", 1) > 1
            ),
        }
        for reason in itertools.compress(refusals, refusals.values()):
            raise GraphError(f"Loader: {reason}")

        self._batched = batch_size is not None
        if batch_sampler is not None:
            self.batch_size = None
        elif not (sampled or self._iterable):
            self.sampler = Indices(dataset, self.shuffle)
        self.collate_fn: Callable[[Any], Any] = (
            _default_collate(torch, self._batched) if collate_fn is None else collate_fn
        )
        self._seed = 0 if seed is None and world_size > 1 else self._given_seed
        self._next = self._latest = Place()
        self._crews = Crews()

    def __len__(self) -> int:
        source = next(each for each in (self.batch_sampler, self.sampler, self.dataset) if each is not None)
        share = count_groups(len(source), self.world_size, self.drop_last)  # type: ignore[arg-type]
        return count_groups(share, self.batch_size or 1, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        place = dataclasses.replace(self._next)
        if not place.position:  # a resumed pass has had its draw
            self._draw_seed()
        self._samplers.restore(place.sampler_state)
        place.sampler_state = self._samplers.state()
        self._next, self._latest = Place(place.epoch + 1), place
        return _Pass(self, self._batches(place))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def epoch(self) -> int:
        """The number of the next pass."""
        return self._next.epoch

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass, and tell a sampler or dataset that has `set_epoch`.

        Loaded state stays in force if it is of that epoch.
        """
        if check_count("set_epoch", "the epoch", epoch, least=0) != self._next.epoch:
            self._next = self._latest = Place(int(epoch))
        for part in (*self._samplers.both, self.dataset):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place of the next batch, as plain data; after a whole pass, the start of the next epoch."""
        if self._seed is None:
            self._draw_seed()
        place = self._latest
        return {
            "version": VERSION,
            "seed": self._seed,
            "epoch": place.epoch,
            "position": place.position,
            "sampler_state": place.sampler_state or self._samplers.state(),
            "witness": fingerprint(place.witness),
            "opening": place.opening,
            "rank": self._sampler_rank,
            "settings": self._settings(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from `state`."""
        check_state(state, self._settings(), self._given_seed)
        if state["seed"] != self._seed:
            self.close()
        witness = state["witness"] if self._iterable or state["rank"] == self._sampler_rank else None
        self._seed = state["seed"]
        opening = state.get("opening") if state["rank"] == self._sampler_rank else None
        self._next = self._latest = Place(
            state["epoch"], state["position"], state["sampler_state"], witness, opening
        )

    def pids(self) -> list[int]:
        """The live workers."""
        return self._crews.pids()

    def close(self) -> None:
        """End the workers now, not when the loader is dropped. Another pass starts new ones."""
        self._crews.close()

    def _batches(self, place: Place) -> Generator[Any]:
        pin = _pinner() if self.pin_memory and self._with_torch else _unchanged
        terms = self.num_workers, place.epoch, self.timeout or None, self.persistent_workers
        with self._crews.lend(self._recipe(), self._iterable, *terms) as pool:
            for witness, batch in (self._streamed if self._iterable else self._fetched)(pool, place):
                batch = pin(batch)
                place.position, place.witness, self._latest = place.position + 1, witness, place
                yield batch
        self._latest = self._next

    def _fetched(self, pool: WorkerPool, place: Place) -> Iterator[tuple[Any, Any]]:
        assert self._seed is not None
        # Without workers, a sampler that learns from the loop is not read ahead.
        size = _STRETCH_BATCHES * (self.num_workers or isinstance(self.sampler, Indices)) or 1
        stretches = groups(self._unread_indices(place), size)
        for stretch in Seeder(self._with_torch).apart(stretches, mix(self._seed, "order", place.epoch)):
            requests = [
                (place.epoch, position, each) for position, each in enumerate(stretch, place.position)
            ]
            yield from zip(([each] for each in stretch), pool.fetch(requests), strict=True)

    def _unread_indices(self, place: Place) -> Iterator[Any]:
        order: Any = self.sampler
        if self.batch_sampler is not None:  # which may fill the same list again
            order = (list(each) if isinstance(each, list | Iterator) else each for each in self.batch_sampler)
        indices = share_of(order, self.rank, self.world_size, self.drop_last)
        if self.batch_size is not None:
            indices = groups(indices, self.batch_size, self.drop_last)
        if place.position:
            last = list(itertools.islice(indices, place.position - 1, place.position))
            if not last or place.witness not in (None, fingerprint(last)):
                raise ReplayError(
                    f"Loader cannot resume at batch {place.position}: the sampler gives other indices than it did. "
                    "Put it back as it was when the epoch began, say by its set_epoch()"
                )
        yield from indices

    def _streamed(self, pool: WorkerPool, place: Place) -> Iterator[tuple[Any, Any]]:
        shares, batches = pool.stream(place.epoch)
        if place.witness not in (None, shares):
            raise ReplayError(
                f"Loader cannot resume: the dataset was read in {place.witness} shares and now in {shares}; "
                "one that shards itself needs the same num_workers"
            )
        batches = _checking_the_first(batches, place)
        if sum(1 for _ in itertools.islice(batches, place.position)) < place.position:
            raise ReplayError(f"Loader cannot resume: the dataset now ends before batch {place.position}")
        return zip(itertools.repeat(shares), batches)

    def _recipe(self) -> Recipe:
        assert self._seed is not None
        return Recipe(
            self.dataset,
            self.collate_fn,
            self.worker_init_fn,
            self._batched,
            self.batch_size,
            self.drop_last,
            self.rank,
            self.world_size,
            self._seed,
            self._with_torch,
        )

    def _draw_seed(self) -> None:
        """Only the first draw counts. The others leave torch's generator, and so dropout, as a DataLoader would."""
        if self._with_torch or self.generator is not None:
            drawn = draw_seed(self.generator)
            self._seed = drawn if self._seed is None else self._seed
        elif self._seed is None:
            self._seed = int(np.random.randint(2**62))

    def _settings(self) -> dict[str, Any]:
        sized = not self._iterable and isinstance(self.dataset, Sized)
        names = ("batch_size", "shuffle", "drop_last", "world_size")
        return {"len(dataset)": len(self.dataset) if sized else None} | {n: getattr(self, n) for n in names}

    @property
    def _samplers(self) -> Samplers:
        return Samplers(self.batch_sampler if self.sampler is None else self.sampler)

    @property
    def _sampler_rank(self) -> int:
        return int(self._samplers.attribute("rank", self.rank))


class _Pass(Iterator[Any]):
    """Unlike a generator it has a length, and does not seem complete after an error."""

    def __init__(self, loader: Loader, batches: Iterator[Any]) -> None:
        self._loader = loader
        self._batches = batches
        self._failed = False

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._failed:
            raise HeadraceError("this pass of the Loader has ended with an error; begin another")
        try:
            return next(self._batches)
        except BaseException as error:
            self._failed = not isinstance(error, StopIteration)
            raise


def _checking_the_first(batches: Iterator[Any], place: Place) -> Iterator[Any]:
    for batch in itertools.islice(batches, 1):
        found = checksum(batch)
        if place.opening not in (None, found):
            raise ReplayError("Loader cannot resume: the dataset begins with other items than it did")
        place.opening = found
        yield batch
        del batch
    yield from batches


def _unchanged(value: Any) -> Any:
    return value


def _default_collate(torch: Any, batched: bool) -> Any:
    if torch is None:
        return collate if batched else _unchanged
    return torch.utils.data.default_collate if batched else torch.utils.data.default_convert


def _pinner() -> Callable[[Any], Any]:
    torch = sys.modules["torch"]
    return torch.utils.data._utils.pin_memory.pin_memory if torch.cuda.is_available() else _unchanged
