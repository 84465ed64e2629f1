"""What the caller prepares for the carrier's process, and the checks that need the user's code."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import GraphError
from ..pickling import Classes
from ..planning.plan import Plan, Spec, Step
from ..world.modules import is_own, namespace_of
from ..world.settings import Calls, interpreter_flags
from ..world.values import ModuleValues, take_values
from .relay import Levels, log_levels

_THREAD_SETTINGS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)

Initializer = Callable[[], object]
Streams = tuple[int | None, int | None]


@dataclass(frozen=True)
class Launch:
    """What an interceptor needs in order to start."""

    plan: Plan
    pickled_steps: list[bytes | None]
    """For each node its pickled `Step`, or None if it runs in a thread of the caller."""
    classes: dict[str, bytes]
    values: ModuleValues
    initializer: bytes | None
    preloaded: list[str]
    """Modules of ours that the interceptors will need. None loads a library that starts threads."""
    settings: Calls = field(default_factory=dict)
    flags: list[str] = field(default_factory=interpreter_flags)
    devices: dict[tuple[int, int], str] = field(default_factory=dict)
    """CUDA_VISIBLE_DEVICES by node and replica."""
    argv: list[str] = field(default_factory=list)
    levels: Levels = field(default_factory=log_levels)


@dataclass(frozen=True)
class ClusterOptions:
    address: str | None
    runtime_env: dict[str, Any] | None
    attributes: Path | None
    folders: list[str]
    """All hosts must see them."""
    environment: dict[str, str]


@dataclass(frozen=True)
class SupervisorConfig:
    """What the supervisor is told when it starts."""

    launch: Launch
    epoch: int
    seed: int
    trace: str | None
    segments: list[int]
    cluster: ClusterOptions | None
    feeds: dict[int, int] = field(default_factory=dict)
    """For each node that runs in a thread of the caller, the descriptor of its socket."""
    caller_pid: int = field(default_factory=os.getpid)


def prepare(
    plan: Plan,
    steps: list[Step],
    initializer: Initializer | None,
    classes: Classes,
    segments: dict[int, object],
) -> Launch:
    """The processes must inherit the descriptors that this adds to `segments`."""
    pickled_steps = [_ship(plan, number, step, classes, segments) for number, step in enumerate(steps)]
    try:
        first = None if initializer is None else classes.ship(initializer, segments)
    except Exception as error:
        raise GraphError(f"the initializer cannot be sent to another process: {error}") from error
    values = take_values(
        classes.definitions.values(), lambda value: classes.ship(value, segments, of_module=True)
    )
    kinds = [name for step in steps if (name := type(step.node).__module__).startswith("headrace.")]
    imports_carrier = any("Carrier" in namespace_of(sys.modules[name]) for name in values if is_own(name))
    preloaded = [*kinds, *["headrace.engine.carrier"] * imports_carrier]
    launch = Launch(plan, pickled_steps, classes.seal(segments), values, first, preloaded)
    classes.definitions.clear()  # they may hold much, and the table outlives the carrier
    return launch


def environment(given: Mapping[str, str], replicas: Iterable[Spec], cpus: float, seed: int) -> dict[str, str]:
    """The `given` environment, with defaults for what it leaves open, for these replicas on one host."""
    workers = sum(bool(spec.inlets) or spec.options.replicas > 1 for spec in replicas)
    threads = given.get("OMP_NUM_THREADS", "").split(",")[0] or max(1, int(cpus) // (workers or 1))
    # With one hash seed, sets are in the same order after a resume as before.
    defaults = {
        **dict.fromkeys(_THREAD_SETTINGS, str(threads)),
        "PYTHONHASHSEED": str(seed % (2**32 - 1) + 1),
    }
    chosen = {name: value for name, value in given.items() if (name, value) != ("PYTHONHASHSEED", "random")}
    return {**defaults, **chosen}


def spawn(
    module: str,
    descriptors: Sequence[int],
    variables: Mapping[str, str],
    path: Sequence[str],
    flags: Sequence[str],
    folder: str | None = None,
    streams: Streams = (None, None),
    python: str = sys.executable,
) -> subprocess.Popen[bytes]:
    """A new Python in a session of its own, which calls the module's `main` with the descriptors."""
    boot = f"import sys; sys.path[:] = sys.argv[2:]; from {module} import main; main(*map(int, sys.argv[1].split()))"
    return subprocess.Popen(
        [python, *flags, "-c", boot, " ".join(map(str, descriptors)), *map(str, path)],
        stdin=subprocess.DEVNULL,
        stdout=streams[0],
        stderr=streams[1],
        env=variables,
        cwd=folder,
        pass_fds=descriptors,
        start_new_session=True,
    )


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
                    key = step.reader_keys[inlet.key_slot].key
                    name = name if _can_ship(key) else reader.name
        options = spec.options
        needs_no_process = options.replicas == 1 and not options.needs_process
        if name == spec.name and step.node.runs_in_caller == "if unpicklable" and needs_no_process:
            return None
        raise GraphError(
            f"node {name!r} cannot be sent to another process: {error}{_whereabouts(error)}. Make such things "
            "inside the interceptor, with Setup(...) or in open(), or in a module that it imports"
        ) from error


def _can_ship(value: object) -> bool:
    try:
        Classes().ship(value)
    except Exception:
        return False
    return True


def _whereabouts(error: Exception) -> str:
    """The globals and attributes that lead to what could not be pickled, from the notes that pickle adds."""
    names = re.findall(r"when serializing dict item '(\w+)'", "\n".join(getattr(error, "__notes__", ())))
    return f" (in {' in '.join(names[:-2][-3:])})" if names[:-2] else ""
