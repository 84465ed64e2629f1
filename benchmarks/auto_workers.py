"""`workers="auto"` beside every hand-picked count, on three shapes of graph. One pass, start-up included."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

from headrace.engine import Carrier, Flow
from headrace.nodes import FlatMap, Map, Source, Zip

from . import workloads
from .timing import Measurement, alternate, show


def one_heavy_step(first: Any, second: Any) -> Flow[int]:
    return Source(range(2500)) | Map(abs, workers=first) | Map(workloads.cpu, workers=second)


def expand_then_work(first: Any, second: Any) -> Flow[int]:
    pieces = FlatMap(lambda n: range(workloads.cpu(n) % 7, workloads.cpu(n) % 7 + 8), workers=first)
    return Source(range(250)) | pieces | Map(workloads.cpu, workers=second)


def two_branches(first: Any, second: Any) -> Flow[int]:
    numbers = Source(range(1200))
    return Zip(
        numbers | Map(workloads.cpu, workers=first), numbers | Map(workloads.uneven, workers=second)
    ) | Map(sum)


def _measure(shape: Callable[[Any, Any], Flow[int]], counts: tuple[Any, Any]) -> Measurement:
    began = time.perf_counter()
    with Carrier(shape(*counts)) as carrier:
        total = sum(carrier)
        return time.perf_counter() - began, total


def main(repeats: int) -> None:
    for shape in (one_heavy_step, expand_then_work, two_branches):
        choices = [("auto", "auto"), *itertools.product((1, 2), repeat=2)]
        contenders = {f"workers {a} and {b}": functools.partial(_measure, shape, (a, b)) for a, b in choices}
        show(
            f"auto, {shape.__name__.replace('_', ' ')}",
            "s",
            alternate(contenders, repeats),
            lower_is_better=True,
        )
