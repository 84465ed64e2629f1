"""How a `Loader` makes batches of its dataset."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .order import groups, share_of
from .seeds import Seeder, mix

Request = tuple[int, int, Any]
"""A batch of a map-style dataset: its epoch, its position, and its indices."""


@dataclass(frozen=True)
class Recipe:
    """How batches are made, in a worker or in the caller."""

    dataset: Any
    collate: Callable[[Any], Any]
    worker_init_fn: Callable[[int], object] | None
    batched: bool
    batch_size: int | None
    drop_last: bool
    rank: int
    world_size: int
    seed: int
    with_torch: bool

    def fetch(self, seeder: Seeder, request: Request) -> Any:
        epoch, position, indices = request
        seeder.seed(mix(self.seed, "batch", epoch, self.rank, position))
        if not self.batched:
            return self.collate(self.dataset[indices])
        if self.with_torch and (batch := _gather(self.dataset, indices, self.collate)):
            return batch
        if get_many := getattr(self.dataset, "__getitems__", None):
            return self.collate(get_many(indices))
        return self.collate([self.dataset[index] for index in indices])

    def start_stream(self, seeder: Seeder, seed: int, number: int | None) -> tuple[int, ...]:
        """Run `worker_init_fn`. The passes take their seeds from the generators as it leaves them."""
        with seeder.kept():
            seeder.seed(seed)
            if self.worker_init_fn is not None and number is not None:
                self.worker_init_fn(number)
            return seeder.draw()

    def stream(self, seeder: Seeder, seeds: tuple[int, ...], epoch: int) -> Iterator[Any]:
        """One pass over an iterable dataset. It draws alike on all ranks, which must all see the same items."""
        seeder.seed([mix(seed, epoch) for seed in seeds])
        items = share_of(self.dataset, self.rank, self.world_size, self.drop_last)
        pieces = items if self.batch_size is None else groups(items, self.batch_size, self.drop_last)
        for position, piece in enumerate(pieces):
            if self.world_size == 1:
                batch = self.collate(piece)
            else:
                with seeder.kept():  # each rank collates other items, and so may draw otherwise
                    seeder.seed(mix(*seeds, epoch, self.rank, position))
                    batch = self.collate(piece)
            yield batch

    def worker_seed(self, epoch: int, number: int) -> int:
        return mix(self.seed, "worker", epoch) + number


def _gather(dataset: Any, indices: Any, collate: Callable[[Any], Any]) -> list[Any] | None:
    """The batch of a plain `TensorDataset`, or of a `Subset` of one, without taking it apart into rows first."""
    torch, data = sys.modules["torch"], sys.modules["torch.utils.data"]
    whole = dataset.dataset if type(dataset) is data.Subset else dataset
    if type(whole) is not data.TensorDataset or collate is not data.default_collate:
        return None
    if any(type(tensor) is not torch.Tensor or tensor.is_nested for tensor in whole.tensors):
        return None
    rows = list(indices) if whole is dataset else [dataset.indices[index] for index in indices]
    if set(map(type, rows)) != {int}:
        return None
    picks = torch.tensor(rows, device="cpu")
    return [tensor[picks].contiguous() for tensor in whole.tensors]
