"""Five trivial steps work on small dicts, so the cost lies in what the engine does for each item."""

import functools
import itertools
import multiprocessing
import operator
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from headrace.engine import Carrier, Flow
from headrace.nodes import Fuse, Map, Source

from .workload import WORKERS, Contender, Inputs, Workload

type Record = dict[str, Any]


def flat(index: int) -> Record:
    return {"id": index, "score": index * 0.5, "label": "item"}


def nested(index: int) -> Record:
    """The list varies in length, one value may be None, and one record in seven has another key."""
    record = {"id": index, "label": f"user {index % 999}", "score": index / 7, "parent": index % 5 or None}
    record["spans"] = [[start, index] for start in range(index % 3)]
    if index % 7 == 0:
        record["note"] = "gift"
    return record


def rescale(record: Record) -> Record:
    record["score"] *= 0.25
    return record


def bucket(record: Record) -> Record:
    return {**record, "bucket": record["id"] % 16}


def slow_bucket(record: Record) -> Record:
    """This takes about 5 microseconds. It is a fixed amount of work, so that waiting for a core does not shorten it."""
    total = record["id"] % 16
    for _ in itertools.repeat(None, 260):
        total = (total + 7) % 101
    return {**record, "bucket": total}


def shout(record: Record) -> Record:
    record["label"] = record["label"].upper()
    return record


def flag(record: Record) -> Record:
    record["kept"] = record["bucket"] < 8
    return record


def all_steps(make: Callable[[int], Record], middle: Callable[[Record], Record], index: int) -> Record:
    return flag(shout(middle(rescale(make(index)))))


def read_records(records: Iterable[Record]) -> int:
    """Read three fields of each record and the whole of every 251st, into a digest that depends on their order."""
    digest = 0
    for record in records:
        digest = hash((digest, index := record["id"], record["score"], record["kept"]))
        if not index % 251:
            digest += zlib.crc32(repr(record).encode())
    return digest


class Records(Workload):
    def __init__(self, inputs: Inputs) -> None:
        self.make, self.middle = nested if inputs.variant else flat, bucket
        self.count = inputs.scaled(1_000_000 if inputs.variant else 3_000_000)
        self.title = f"{self.count:,} {self.make.__name__} dicts through five trivial steps"

    def _steps(self, workers: int) -> list[Map[Any, Any]]:
        return [Map(step, workers=workers) for step in (self.make, rescale, self.middle, shout, flag)]

    def flow(self, out: Path) -> Flow[Any]:
        return functools.reduce(operator.or_, self._steps(WORKERS), Source(range(self.count)))

    def drive(self, carrier: Carrier[Any]) -> int:
        return read_records(carrier)

    def fused(self, out: Path) -> object:
        steps = functools.reduce(operator.or_, self._steps(1))
        return self.carry(Source(range(self.count)) | Fuse(steps, workers=WORKERS))

    def pool(self, out: Path, chunksize: int) -> int:
        steps = functools.partial(all_steps, self.make, self.middle)
        with multiprocessing.Pool(WORKERS) as pool:
            return read_records(pool.imap(steps, range(self.count), chunksize))

    def rivals(self) -> list[Contender]:
        pool = Contender("Pool.imap", self.pool, tuning=("chunksize", (1000, 4000, 16_000)))
        return [Contender("Headrace with Fuse", self.fused), pool]


class SlowRecords(Records):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.count, self.middle = inputs.scaled(700_000 if inputs.variant else 1_000_000), slow_bucket
        self.title = (
            f"{self.count:,} {self.make.__name__} dicts through five steps, one of about 5 microseconds"
        )

    def rivals(self) -> list[Contender]:
        return [each for each in super().rivals() if each.run != self.fused]
