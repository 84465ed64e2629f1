"""Three cheap steps work on large arrays, which are then collated. The cost lies in moving the arrays."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

from headrace.engine import Carrier, Flow
from headrace.nodes import Batch, Map, Source

from ..contenders import spdl_pool
from .workload import WORKERS, Contender, Inputs, Workload, read_batches


def fill(shape: tuple[int, ...], index: int) -> np.ndarray:
    return np.full(shape, index, np.float32)


def centre(array: np.ndarray) -> np.ndarray:
    return array - 128


def scale(array: np.ndarray) -> np.ndarray:
    return array * 0.5


class Stages(Workload):
    def __init__(self, inputs: Inputs) -> None:
        batches, self.batch_size, self.shape = (
            (2000, 48, (80, 701)) if inputs.variant else (1400, 32, (3, 224, 224))
        )
        self.batches = inputs.scaled(batches)
        self.count, self.item_bytes = self.batches * self.batch_size, 4 * math.prod(self.shape)
        self.title = f"{self.count:,} arrays of {self.item_bytes // 1000} kB in batches of {self.batch_size}"

    def flow(self, out: Path) -> Flow[Any]:
        flow: Flow[Any] = Source(range(self.count))
        for step in functools.partial(fill, self.shape), centre, scale:
            flow |= Map(step, workers=WORKERS)
        return flow | Batch(self.batch_size, collate=True)

    def drive(self, carrier: Carrier[Any]) -> int:
        return read_batches(carrier)

    def _batch(self, number: int) -> np.ndarray:
        batch = np.empty((self.batch_size, *self.shape), np.float32)
        for row in range(self.batch_size):
            batch[row] = scale(centre(fill(self.shape, number * self.batch_size + row)))
        return batch

    def one_process(self, out: Path) -> int:
        return read_batches(map(self._batch, range(self.batches)))

    def spdl(self, out: Path) -> int:
        return read_batches(spdl_pool(self._batch, self.batches, self.batch_size * self.item_bytes)())

    def rivals(self) -> list[Contender]:
        return [
            Contender("SPDL's pool", self.spdl, ("spdl.pipeline",)),
            Contender("one process", self.one_process),
        ]
