"""JPEG files are read, decoded, cropped, converted to float32, normalised and collated."""

import io
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from headrace.engine import Carrier, Flow
from headrace.nodes import Batch, Map, Source

from .workload import WORKERS, Contender, Inputs, Workload, read_batches

_MEAN = np.array([123.7, 116.3, 103.5], np.float32).reshape(3, 1, 1)
_SCALE = 1 / np.array([58.4, 57.1, 57.4], np.float32).reshape(3, 1, 1)


def read(path: str) -> bytes:
    return Path(path).read_bytes()


def decode(data: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(data)))


class Crop:
    def __init__(self, side: int) -> None:
        self.side = side

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        top, left = ((length - self.side) // 2 for length in pixels.shape[:2])
        return pixels[top : top + self.side, left : left + self.side]


def convert(pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)


def normalise(image: np.ndarray) -> np.ndarray:
    return (image - _MEAN) * _SCALE


def write_photos(folder: Path, count: int, sizes: list[tuple[int, int]]) -> list[Path]:
    """Write smooth shapes with grain, which compress about as well as photographs."""
    rng = np.random.default_rng(0)
    paths = [folder / f"{number:05}.jpg" for number in range(count)]
    for path, (width, height) in zip(paths, itertools.cycle(sizes)):
        shapes = Image.fromarray(rng.integers(30, 225, (24, 32, 3), np.uint8)).resize((width, height))
        pixels = np.asarray(shapes) + rng.normal(0, 10, (height, width, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return paths


class Photos(Workload):
    """The same 250 files are read again and again. To the peers, this object is a dataset that does all the steps."""

    def __init__(self, inputs: Inputs) -> None:
        sizes = [(640, 480), (333, 500), (1024, 683), (320, 300)] if inputs.variant else [(500, 375)]
        count, side, self.batch_size = (2000, 288, 20) if inputs.variant else (3200, 224, 32)
        self.count, self.crop = inputs.scaled(count), Crop(side)
        files = sorted(map(str, inputs.generated(write_photos, 250, sizes).iterdir()))
        self.paths = list(itertools.islice(itertools.cycle(files), self.count))
        self.title = f"{self.count:,} JPEG files, cropped to {side} pixels, in batches of {self.batch_size}"

    def flow(self, out: Path) -> Flow[Any]:
        flow: Flow[Any] = Source(self.paths)
        for step in read, decode, self.crop, convert, normalise:
            flow |= Map(step, workers=WORKERS)
        return flow | Batch(self.batch_size, collate=True)

    def drive(self, carrier: Carrier[Any]) -> int:
        return read_batches(carrier)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> np.ndarray:
        return normalise(convert(self.crop(decode(read(self.paths[index])))))

    def _batch(self, indices: tuple[int, ...]) -> np.ndarray:
        batch = np.empty((len(indices), 3, self.crop.side, self.crop.side), np.float32)
        for row, index in enumerate(indices):
            batch[row] = self[index]
        return batch

    def one_process(self, out: Path) -> int:
        return read_batches(
            map(self._batch, itertools.batched(range(self.count), self.batch_size, strict=False))
        )

    def dataloader(self, out: Path, prefetch_factor: int) -> int:
        from torch.utils.data import DataLoader

        loader = DataLoader(self, self.batch_size, num_workers=WORKERS, prefetch_factor=prefetch_factor)
        return read_batches(batch.numpy() for batch in loader)

    def rivals(self) -> list[Contender]:
        return [
            Contender("one process", self.one_process),
            Contender("DataLoader", self.dataloader, ("torch.utils.data",), ("prefetch_factor", (2, 8))),
        ]
