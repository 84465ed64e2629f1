"""This module makes one measurement in a fresh process, so that no contender pays for another's imports or heap."""

import ctypes
import importlib
import multiprocessing
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from .workload import CHECKOUT, Contender, Workload

_PR_SET_CHILD_SUBREAPER = 36


class Cost(NamedTuple):
    elapsed_s: float
    cpu_s: float


def in_fresh_process[T](function: Callable[..., T], *arguments: object) -> T:
    with tempfile.NamedTemporaryFile() as answer:
        command = [sys.executable, "-m", __name__, answer.name]
        done = subprocess.run(
            command, input=pickle.dumps((function, arguments)), capture_output=True, cwd=CHECKOUT
        )
        if done.returncode:
            raise RuntimeError(f"a measurement ended with status {done.returncode}:\n{done.stderr.decode()}")
        return pickle.load(answer)


def _cpu_s() -> float:
    """Add up this process, its live descendants, and the ended ones that any of those has waited for."""
    caller = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (caller, *caller.children(recursive=True)))


def measure(workload: Workload, contender: Contender) -> tuple[Cost, object]:
    """Return the cost of one run, and the digest of its results."""
    for module in contender.imports:
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        out.mkdir()
        cpu_before_s, began = _cpu_s(), time.perf_counter()
        digest = contender.run(out)
        cost = Cost(time.perf_counter() - began, _cpu_s() - cpu_before_s)
        if digest is None:
            digest = workload.digest_files(sorted(out.glob("*.json*")), contender.ordered)
    return cost, digest


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # This is the peers' fastest.
    ctypes.CDLL(None).prctl(
        _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0
    )  # Orphans stay descendants, so their CPU counts.
    function, arguments = pickle.load(sys.stdin.buffer)
    Path(sys.argv[1]).write_bytes(pickle.dumps(function(*arguments)))
