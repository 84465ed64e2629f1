"""`Loader` beside PyTorch's DataLoader, with the same dataset and two workers each."""

import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from headrace.nodes import Loader

from .pipelines.photos import write_photos
from .timing import Measurement, alternate, show


class Photos:
    """Decodes a 500x375 JPEG file, and resizes its middle to a normalised 3x224x224 tensor."""

    def __init__(self, paths: list[Path], length: int) -> None:
        self.paths, self.length = paths, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with Image.open(self.paths[index % len(self.paths)]) as image:
            pixels = np.array(image.resize((224, 224), Image.Resampling.BILINEAR, (62, 0, 437, 375)))
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous().float().div_(255).sub_(0.45), index


class Rows(TensorDataset):
    """A class of the user's own, from which `Loader` too must fetch row by row."""


def epoch(loader: Loader | DataLoader) -> Measurement:
    """Items a second. The loop reads every page of every batch."""
    began, total = time.perf_counter(), 0.0
    for inputs, labels in loader:
        total += inputs.view(-1)[::1024].sum().item() + labels.sum().item()
    return len(loader.dataset) / (time.perf_counter() - began), total


def compare(row: str, dataset: object, batch_size: int, workers: int, repeats: int) -> None:
    forking = {"multiprocessing_context": "fork"} if workers else {}
    loaders = {
        "Loader": Loader(dataset, batch_size, num_workers=workers),
        "DataLoader": DataLoader(dataset, batch_size, num_workers=workers, **forking),
    }
    if workers:
        loaders["DataLoader, persistent, prefetch_factor=4"] = DataLoader(
            dataset, batch_size, num_workers=workers, persistent_workers=True, prefetch_factor=4, **forking
        )
    waits = {}
    for name, loader in loaders.items():
        began, batches = time.perf_counter(), iter(loader)
        next(batches)
        waits[name] = time.perf_counter() - began
        for _ in batches:
            pass
    show(
        row, "items/s", alternate({n: functools.partial(epoch, each) for n, each in loaders.items()}, repeats)
    )
    if isinstance(dataset, Photos):
        show("the first batch of the first epoch, measured once", "s", waits, lower_is_better=True)


def main(repeats: int) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        compare(
            "JPEG files, batches of 32",
            Photos(write_photos(Path(folder), 32, [(500, 375)]), 1024),
            32,
            2,
            repeats,
        )
    tensors = torch.rand(30_000, 20), torch.arange(30_000)
    for kind in TensorDataset, Rows:
        for workers in 2, 0:
            row = f"rows of 20 floats in a {kind.__name__}, batches of 64, num_workers={workers}"
            compare(row, kind(*tensors), 64, workers, repeats)
    compare("the same Rows one by one, num_workers=0", Rows(*(t[:5000] for t in tensors)), 1, 0, repeats)


if __name__ == "__main__":
    main(3)
