"""`python -m benchmarks [ROW ...]` runs the named rows, or all that need no environment of their own."""

import argparse
import functools
import importlib
import multiprocessing
from collections.abc import Callable
from pathlib import Path

from . import transport
from .pipelines import rows as pipelines
from .pipelines.workload import Inputs
from .workloads import WORKLOADS


def _module(name: str, function: str = "main") -> Callable[[int], None]:
    return lambda repeats: getattr(importlib.import_module(f"benchmarks.{name}"), function)(repeats)


ROWS: dict[str, Callable[[int], None]] = {
    **{row: functools.partial(transport.throughput, row) for row in WORKLOADS},
    "start": transport.start,
    "kills": _module("recovery", "kills"),
    "checkpoints": _module("recovery", "checkpoints"),
    "round-trip": _module("round_trip"),
    "wide": _module("wide"),
    "ray-data": _module("ray_data"),
    "cluster": _module("ray_data", "across_hosts"),
    "auto": _module("auto_workers"),
    "request-ids": _module("recovery", "request_ids"),
    **{name: _module(name) for name in ("readers", "sinks", "attributes", "loader", "seeing")},
}
WITH_OWN_PEERS = {name: _module(name) for name in ("tfexample", "trees")}

multiprocessing.set_start_method("fork")  # the peers' fastest, and no longer the default
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
known = [*pipelines.ROWS, "pipelines", *ROWS, *WITH_OWN_PEERS]
parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(known))
parser.add_argument("--repeats", type=int, help="rounds: 3, or 5 for a whole pipeline without --quick")
group = parser.add_argument_group("whole pipelines", "The row `pipelines` runs them all.")
group.add_argument("--quick", action="store_true", help="use smaller sizes and only the main peers")
group.add_argument("--variant", action="store_true", help="use inputs of other shapes and sizes")
group.add_argument(
    "--long", action="store_true", help="use four times the input, so that start-up counts for less"
)
group.add_argument("--only", metavar="NAME[,NAME]", help="run the contenders whose names hold one of these")
group.add_argument("--data", metavar="DIR", type=Path, default=Inputs.data, help="keep generated inputs here")
arguments = parser.parse_args()
if unknown := [row for row in arguments.rows if row not in known]:
    parser.error(f"there is no row {unknown[0]!r}")
if arguments.repeats is not None and arguments.repeats < 1:
    parser.error("--repeats must be at least 1")
plan = pipelines.Plan(
    Inputs(arguments.quick, arguments.variant, arguments.long, arguments.data.absolute()),
    arguments.repeats or (3 if arguments.quick else 5),
    arguments.only.split(",") if arguments.only else [],
)
for row in arguments.rows or ["pipelines", *ROWS]:
    if row == "pipelines":
        for each in pipelines.ROWS:
            plan.run(each)
    elif row in pipelines.ROWS:
        plan.run(row)
    else:
        (ROWS | WITH_OWN_PEERS)[row](arguments.repeats or 3)
