"""On a large machine, a process that there is only one of sets the limit: at 2% of all CPU time, it feeds 50 cores."""

import collections
import tempfile
from pathlib import Path
from typing import Any

import psutil

from headrace.engine import Carrier

from .workload import Workload


def single_processes(carrier: Carrier[Any]) -> dict[str, psutil.Process]:
    """Return the caller, the carrier's own processes, and each process that is the only one of some node."""
    nodes = {name: set(pids) for name, pids in carrier.pids().items()}
    single = {"the caller": psutil.Process()}
    for process in psutil.Process().children(recursive=True):
        names = [name for name, pids in nodes.items() if process.pid in pids]
        if not names:
            single[f"the carrier (pid {process.pid})"] = process
        elif any(len(nodes[name]) == 1 for name in names):
            single[" + ".join(names)] = process
    return single


def _cpu_s() -> collections.Counter[int]:
    caller = psutil.Process()
    processes = caller, *caller.children(recursive=True)
    return collections.Counter({process.pid: sum(process.cpu_times()[:2]) for process in processes})


def cpu_shares(workload: Workload, repeats: int) -> dict[str, list[float]]:
    """Return each single process's share of all CPU time in each epoch. A first epoch takes the start-up away."""
    shares = collections.defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory() as out, Carrier(workload.flow(Path(out))) as carrier:
        workload.drive(carrier)
        for _ in range(repeats):
            before_s = _cpu_s()
            workload.drive(carrier)
            used_s = _cpu_s() - before_s
            for name, process in single_processes(carrier).items():
                shares[name].append(used_s[process.pid] / used_s.total())
    return dict(shares)
