"""The work that every contender does, and how the consumer touches each result."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

IMAGE = (3, 224, 224)
BIG = (4 << 20,)


def image(index: int) -> Any:
    return np.full(IMAGE, index % 1000, np.float32)


def big(index: int) -> Any:
    return np.full(BIG, index % 1000, np.float32)


def tiny(index: int) -> dict[str, Any]:
    return {"id": index, "score": index * 0.5, "label": "item"}


def _spin(index: int, rounds: int) -> int:
    """Only small, cached integers: with allocation, this loop's speed varies by a tenth with the heap's layout."""
    total = index % 100
    for _ in itertools.repeat(None, rounds):
        total = (total + 7) % 101
    return total + index


def cpu(index: int) -> int:
    return _spin(index, 56_000)


def text(index: int) -> int:
    """Work of about the same length as `cpu`, of a more usual kind."""
    return len("".join([str(number * number).upper() for number in range(12_000)])) + index


def row(index: int) -> tuple[Any, ...]:
    return index, "text", [index, index + 1]


def history(index: int) -> dict[str, Any]:
    return {
        "id": index,
        "item": index + 7,
        "time": index * 3,
        "history": tuple(range(index, index + index % 11)),
    }


def ragged(index: int) -> dict[str, Any]:
    events = [{"kind": kind, "value": 0.5} for kind in range(index % 3)]
    return {"id": index, "user": {"name": "x", "tags": ["a", "b"][: index % 3]}, "events": events}


def mixed(index: int) -> Any:
    return (index, None) if index % 3 else {0: index, 1: [index]}


def uneven(index: int) -> int:
    """One item in 50 costs 100 times more. Which ones follows no pattern that a round robin could fit."""
    heavy = index % 50 == (index // 50 * 2654435761 >> 8) % 50
    return _spin(index, 1_400_000 if heavy else 14_000)


def _sum_arrays(results: Any) -> float:
    total = 0.0
    for array in results:
        flat = np.asarray(array).reshape(-1)
        total = total % 1e6 * 3 + float(flat[0]) + float(flat[-1])
    return total


def _sum_dicts(results: Any) -> int:
    total = 0
    for item in results:
        total += item["id"]
    return total


def _sum_firsts(results: Any) -> int:
    total = 0
    for item in results:
        total += item[0]
    return total


@dataclass(frozen=True)
class Workload:
    make: Callable[[int], Any]
    count: int
    consume: Callable[[Any], object]
    result_bytes: int
    chunks: tuple[int, ...]
    """The chunk sizes that are tried for the peers."""


WORKLOADS = {
    "image": Workload(image, 20_000, _sum_arrays, 602_112, (1, 4, 16)),
    "big": Workload(big, 400, _sum_arrays, 16 << 20, (1,)),
    "tiny": Workload(tiny, 4_000_000, _sum_dicts, 100, (1000, 4000, 16_000)),
    "row": Workload(row, 3_000_000, _sum_firsts, 100, (1000, 4000)),
    "history": Workload(history, 2_000_000, _sum_dicts, 200, (250, 1000, 4000)),
    "ragged": Workload(ragged, 1_000_000, _sum_dicts, 300, (250, 1000, 4000)),
    "mixed": Workload(mixed, 3_000_000, _sum_firsts, 100, (1000, 4000)),
    "text": Workload(text, 4000, sum, 100, (8, 32)),
    "cpu": Workload(cpu, 4000, sum, 100, (8, 32)),
    "uneven": Workload(uneven, 6000, sum, 100, (2, 16)),
}
