"""Events are read from JSONL, given a running total for their user by a trivial `Scan`, and written as JSONL."""

import random
from operator import itemgetter
from pathlib import Path
from typing import Any

import orjson

from headrace.engine import Flow
from headrace.nodes import ReadJsonl, Scan, WriteJsonl

from .workload import WORKERS, Contender, Inputs, Workload


def add_total(total: int, event: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    event["total"] = total = total + event["amount"]
    return total, event


def write_events(folder: Path, count: int, keys: int, files: int, varied: bool) -> None:
    """Write events whose users are equally likely numbers or, if `varied`, skewed strings beside a list."""
    rng = random.Random(0)
    for number in range(files):
        with (folder / f"{number:05}.jsonl").open("wb") as file:
            for index in range(count * number // files, count * (number + 1) // files):
                event: dict[str, Any] = {
                    "id": index,
                    "user": rng.randrange(keys),
                    "amount": rng.getrandbits(10),
                }
                if varied:
                    event |= {"user": f"user-{int(keys * rng.random() ** 3)}", "pages": [*range(index % 4)]}
                file.write(orjson.dumps(event, option=orjson.OPT_APPEND_NEWLINE))


class Keyed(Workload):
    def __init__(self, inputs: Inputs) -> None:
        count, keys, files = (1_600_000, 200_000, 7) if inputs.variant else (2_400_000, 50_000, 1)
        self.count = inputs.scaled(count)
        self.folder = inputs.generated(write_events, self.count, keys, files, inputs.variant)
        self.title = f"{self.count:,} events over {keys:,} keys"

    def flow(self, out: Path) -> Flow[Any]:
        totals = Scan(add_total, 0, key=itemgetter("user"), workers=WORKERS)
        return ReadJsonl(self.folder, workers=WORKERS) | totals | WriteJsonl(out)

    def loop(self, out: Path) -> None:
        totals: dict[object, int] = {}
        with (out / "all.jsonl").open("wb", 1 << 20) as sink:
            for path in sorted(self.folder.iterdir()):
                with path.open("rb", 1 << 20) as lines:
                    for event in map(orjson.loads, lines):
                        user = event["user"]
                        event["total"] = totals[user] = totals.get(user, 0) + event["amount"]
                        sink.write(orjson.dumps(event, option=orjson.OPT_APPEND_NEWLINE))

    def rivals(self) -> list[Contender]:
        return [Contender("a plain loop with orjson", self.loop)]
