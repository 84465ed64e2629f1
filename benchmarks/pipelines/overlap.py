"""Three steps that only wait have one worker each. If they overlap, a loop takes nearly three times as long."""

import functools
import time
from pathlib import Path
from typing import Any

from headrace.engine import Carrier, Flow
from headrace.nodes import Map, Source

from .workload import Contender, Inputs, Workload


def wait(wait_s: float, number: int) -> int:
    time.sleep(wait_s)
    return number + 1


class Overlap(Workload):
    def __init__(self, inputs: Inputs) -> None:
        """The quick inputs are no smaller, because start-up would then hide much of the overlap."""
        self.count, wait_ms = (400, 8) if inputs.variant else (1000, 3)
        self.step = functools.partial(wait, wait_ms / 1000)
        self.title = f"{self.count:,} numbers through three steps that each sleep {wait_ms} ms"

    def flow(self, out: Path) -> Flow[Any]:
        return Source(range(self.count)) | Map(self.step) | Map(self.step) | Map(self.step)

    def drive(self, carrier: Carrier[Any]) -> int:
        return hash(tuple(carrier))

    def loop(self, out: Path) -> int:
        return hash(tuple(self.step(self.step(self.step(number))) for number in range(self.count)))

    def rivals(self) -> list[Contender]:
        return [Contender("a plain loop", self.loop)]
