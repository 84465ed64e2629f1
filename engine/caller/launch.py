"""What the caller prepares for the carrier's process, and the checks that need the user's code."""

import math
import os
from dataclasses import dataclass

from .. import system
from ..errors import GraphError
from ..pickling import Classes
from ..plan import Plan, Step

_THREAD_SETTINGS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)


@dataclass(frozen=True)
class Launch:
    plan: Plan
    shipments: list[bytes | None]
    """For each node its pickled `Step`, or None if it runs in a thread of the caller."""
    classes: dict[str, bytes]
    devices: dict[tuple[int, int], str]
    """CUDA_VISIBLE_DEVICES by node and replica."""


def prepare(plan: Plan, steps: list[Step], classes: Classes, segments: dict[int, object]) -> Launch:
    """The processes must inherit the descriptors that this adds to `segments`."""
    shipments = [_ship(plan, number, step, classes, segments) for number, step in enumerate(steps)]
    return Launch(plan, shipments, classes.seal(segments), _assign_gpus(plan, system.visible_gpus()))


def environment(plan: Plan, seed: int) -> dict[str, str]:
    """The caller's environment, with defaults for what it leaves open."""
    workers = sum(spec.options.replicas for spec in plan.specs if spec.inlets or spec.options.replicas > 1)
    threads = os.environ.get("OMP_NUM_THREADS", "").split(",")[0] or max(
        1, system.usable_cpus() // (workers or 1)
    )
    # With one hash seed, sets are in the same order after a resume as before.
    defaults = {
        **dict.fromkeys(_THREAD_SETTINGS, str(threads)),
        "PYTHONHASHSEED": str(seed % (2**32 - 1) + 1),
    }
    return {**defaults, **os.environ}


def _ship(plan: Plan, number: int, step: Step, classes: Classes, segments: dict[int, object]) -> bytes | None:
    spec = plan.specs[number]
    if step.node.runs_in_caller == "always":
        return None
    try:
        return classes.ship(step, segments)
    except Exception as error:
        name = spec.name
        for reader in plan.specs:
            for inlet in reader.inlets:
                if inlet.stage == number and inlet.key_slot is not None:
                    key, _ = step.reader_keys[inlet.key_slot]
                    name = name if _can_ship(key) else reader.name
        options = spec.options
        needs_no_process = options.replicas == 1 and not options.needs_process
        if name == spec.name and step.node.runs_in_caller == "if unpicklable" and needs_no_process:
            return None
        raise GraphError(
            f"node {name!r} cannot be sent to another process: {error}. Make such things inside the "
            "interceptor, with Setup(...) or in open()"
        ) from error


def _can_ship(value: object) -> bool:
    try:
        Classes().ship(value)
    except Exception:
        return False
    return True


def _assign_gpus(plan: Plan, visible: list[str]) -> dict[tuple[int, int], str]:
    free = dict.fromkeys(visible, 1.0)
    devices = {}
    for number, spec in sorted(enumerate(plan.specs), key=lambda entry: -entry[1].options.gpus):
        gpus = spec.options.gpus
        for replica in range(spec.options.replicas if gpus else 0):
            share = min(1.0, gpus)
            chosen = [device for device, left in free.items() if left > share - 1e-9][: math.ceil(gpus)]
            if len(chosen) < math.ceil(gpus):
                wanted = sum(each.options.gpus * each.options.replicas for each in plan.specs)
                raise GraphError(
                    f"node {spec.name!r} cannot have its GPUs: the graph asks for {wanted:g}, "
                    f"and {len(visible)} are visible"
                )
            for device in chosen:
                free[device] -= share
            devices[number, replica] = ",".join(chosen)
    return devices
