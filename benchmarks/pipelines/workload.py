"""A workload holds its inputs, its Headrace flow and its peers. It is pickled to each measuring process."""

import abc
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.engine import Carrier, Flow

WORKERS = 2
CHECKOUT = Path(__file__).absolute().parents[2]


@dataclass(frozen=True)
class Inputs:
    """These settings choose the size and shape of a workload's inputs, and where generated ones are kept."""

    quick: bool = False
    variant: bool = False
    long: bool = False
    data: Path = Path(tempfile.gettempdir(), f"headrace-benchmarks-{os.getuid()}")

    def scaled(self, count: int) -> int:
        return count // 4 if self.quick else count * 4 if self.long else count

    def generated(self, write: Callable[..., object], *parameters: object) -> Path:
        """Return the folder that `write(folder, *parameters)` fills. It is called only if there is none yet."""
        folder = self.data / f"{write.__name__}-{zlib.crc32(repr(parameters).encode()):08x}"
        if not folder.exists():
            self.data.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.data) as unfinished:
                write(Path(unfinished), *parameters)
                Path(unfinished).rename(folder)
        return folder


@dataclass(frozen=True)
class Contender:
    """`run(out)` does the job, and either returns a digest of the results or writes them into the folder `out`."""

    name: str
    run: Callable[..., object]
    imports: tuple[str, ...] = ()
    """These modules are imported before the clock starts. The contender is left out if one is missing."""
    tuning: tuple[str, tuple[int, ...]] | None = None
    """This names a keyword of `run` and the values to try for it. The fastest on the quick inputs is used."""
    calls_home: bool = False
    """Such a peer is optional, and is only started without a network."""
    ordered: bool = True


class Workload(abc.ABC):
    """A subclass is made from `Inputs`, and sets `title` and `count`."""

    title: str
    count: int

    @abc.abstractmethod
    def flow(self, out: Path) -> Flow[Any]:
        """Return Headrace's flow. If it ends in a sink, that writes into `out`."""

    @abc.abstractmethod
    def rivals(self) -> list[Contender]:
        """Return the contenders that run beside `headrace`."""

    def drive(self, carrier: Carrier[Any]) -> object:
        """Run one epoch. A workload that has no sink reads the results here, and returns their digest."""
        carrier.run()
        return None

    def headrace(self, out: Path) -> object:
        return self.carry(self.flow(out))

    def carry(self, flow: Flow[Any]) -> object:
        with Carrier(flow) as carrier:
            return self.drive(carrier)

    def digest_files(self, paths: list[Path], ordered: bool) -> object:
        """Return a digest of the files' bytes that does not depend on where one file ends and the next begins."""
        size = crc = 0
        for data in map(Path.read_bytes, paths):
            size, crc = size + len(data), zlib.crc32(data, crc)
        return size, crc


def read_batches(batches: Iterable[Any]) -> int:
    """Read a value from each page of each float32 batch, and return a digest that depends on their order."""
    crc = 0
    for batch in batches:
        crc = zlib.crc32(repr(batch.shape).encode() + batch.reshape(-1)[::1024].tobytes(), crc)
    return crc
