"""Headrace beside other loaders, pools and queues, with two workers each."""

import functools
import json
import subprocess
import sys
import time

from .timing import Measurement, alternate, show
from .workloads import WORKLOADS

_PEERS = {
    "spdl": "SPDL's pool",
    "dataloader": "DataLoader",
    "grain": "Grain",
    "pool": "Pool.imap",
    "mpire": "mpire",
    "faster_fifo": "faster-fifo",
}
_OTHERS = {
    "image": {"headrace_borrowed": "Headrace, borrowed"},
    "big": {"headrace_in_place": "Headrace, with empty"},
    "cpu": {"one_process": "one process"},
    "uneven": {"one_process": "one process"},
}
_BESIDE_POOL = {"row", "history", "ragged", "mixed", "text"}
"""These rows vary another, and have one peer."""
_PASS_S = 2.0
_CHECKED_SHARE = 10


def _measure(row: str, contender: str, chunk: int, count: int) -> Measurement:
    command = [sys.executable, "-m", "benchmarks.contenders", row, contender, str(chunk), str(count)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{contender} failed on {row}:\n{done.stderr}")
    figure, digest = json.loads(done.stdout)
    return figure, digest


def _tuned(row: str, contender: str, expected: object) -> tuple[int, int]:
    """The best chunk size, and a count that keeps a slow peer's pass short. Checks its results on the way."""
    workload = WORKLOADS[row]
    rates = {}
    for chunk in workload.chunks if contender in _PEERS else (1,):
        rates[chunk], digest = _measure(row, contender, chunk, workload.count // _CHECKED_SHARE)
        if digest != expected:
            raise AssertionError(f"{contender} gives other results on {row} than a plain loop")
    chunk = max(rates, key=rates.__getitem__)
    return chunk, min(workload.count, int(rates[chunk] * _PASS_S))


def throughput(row: str, repeats: int) -> None:
    workload = WORKLOADS[row]
    expected = workload.consume(map(workload.make, range(workload.count // _CHECKED_SHARE)))
    contenders, peers = {}, {"pool": _PEERS["pool"]} if row in _BESIDE_POOL else _PEERS
    for contender, label in {"headrace": "Headrace", **_OTHERS.get(row, {}), **peers}.items():
        chunk, count = _tuned(row, contender, expected)

        def measure(contender: str = contender, chunk: int = chunk, count: int = count) -> Measurement:
            rate, digest = _measure(row, contender, chunk, count)
            return rate, digest if count == workload.count else None

        contenders[label + (f", chunks of {chunk}" if chunk > 1 else "")] = measure
    show(row, "items/s", alternate(contenders, repeats))


def start(repeats: int) -> None:
    def measure(contender: str) -> Measurement:
        began = time.monotonic()
        first_at, first = _measure("start", contender, 1, 1000)
        return first_at - began, first

    contenders = {
        label: functools.partial(measure, name) for name, label in {"headrace": "Headrace", **_PEERS}.items()
    }
    show("start", "s to the first result", alternate(contenders, repeats), lower_is_better=True)
