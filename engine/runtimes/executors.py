"""The ways to run a graph: in the calling thread, in processes on this machine, or in processes on a Ray cluster."""

import dataclasses
import importlib.util
import inspect
import itertools
import os
import sys
from pathlib import Path

from .. import system
from ..errors import GraphError
from ..pickling import Classes
from ..planning.placement import devices_of, hosts_allowed, place, this_machine
from ..planning.plan import Plan, Step
from ..processes.launch import ClusterOptions, Initializer, SupervisorConfig, prepare
from ..world.reach import Reach
from .inline import InlineSession
from .local import LocalSession
from .session import Session

_RAY_STRIDE = 8
"""A call through Ray costs about a millisecond."""


class Executor:
    """Makes every check that can be made before anything starts, and then opens sessions."""

    def __init__(
        self,
        plan: Plan,
        steps: list[Step],
        initializer: Initializer | None,
        classes: Classes,
        inline: bool,
        name: str,
        address: str | None,
        attributes: Path | None,
    ) -> None:
        _check(inline, name, address)
        if initializer is not None and (
            not callable(initializer) or inspect.iscoroutinefunction(initializer)
        ):
            raise GraphError(f"initializer must be a plain function without arguments, not {initializer!r}")
        plan = dataclasses.replace(plan, stride=_RAY_STRIDE) if name == "ray" else plan
        self._plan, self._steps, self._classes = plan, steps, classes
        self._on_ray, self._address, self._attributes = name == "ray", address, attributes
        self._segments: dict[int, object] = {}
        self._launch = None if inline else prepare(plan, steps, initializer, classes, self._segments)
        self.inline, self._initializer = inline, initializer
        in_caller = [
            step.node.runs_in_caller == "always"
            if self._launch is None
            else self._launch.pickled_steps[number] is None
            for number, step in enumerate(steps)
        ]
        self.fed = [
            number for number, step in enumerate(steps) if in_caller[number] and step.node.draws_random
        ]
        """The nodes that draw from the caller's own random generators."""
        for step in () if inline else itertools.compress(steps, in_caller):
            _keep_hashed_keys_together(step)
        if self._launch is None:
            hosts_allowed(plan, [this_machine()], attributes)
        elif not self._on_ray:
            here = this_machine()
            devices = devices_of(place(plan, [here], attributes), {here: system.visible_gpus()})
            self._launch = dataclasses.replace(self._launch, devices=devices)

    def open(
        self, epoch: int, seed: int, trace: str | None, fences: list[int], folders: list[Path]
    ) -> Session:
        """The `fences` are held until no process is left, and all hosts must see the `folders`."""
        if self._launch is None:
            if self._initializer is not None:
                self._initializer()
            return InlineSession(self._plan, self._steps, self._classes, epoch, seed, trace)
        cluster = self._cluster(folders) if self._on_ray else None
        config = SupervisorConfig(self._launch, epoch, seed, trace, list(self._segments), cluster)
        return LocalSession(config, self._steps, self._classes, fences)

    def _cluster(self, folders: list[Path]) -> ClusterOptions:
        address, runtime_env, ray = self._address, None, sys.modules.get("ray")
        if address is None and ray is not None and ray.is_initialized():
            context = ray.get_runtime_context()
            address, runtime_env = context.gcs_address, dict(context.runtime_env)
        shared = [*folders, *(folder for step in self._steps for folder in step.node.shared_folders)]
        variables = {**os.environ, **(runtime_env or {}).get("env_vars", {})}
        return ClusterOptions(address, runtime_env, self._attributes, list(map(os.fspath, shared)), variables)


def _keep_hashed_keys_together(step: Step) -> None:
    """The caller hashes text otherwise than the workers do. So where it would find such keys, one worker gets all."""
    for slot, reader in enumerate(step.reader_keys):
        if Reach([reader.key]).uses_hash:
            step.reader_keys[slot], step.joins_keys = (
                reader._replace(key=lambda item: None, is_sent=False),
                True,
            )


def _check(inline: bool, name: str, address: str | None) -> None:
    if name not in ("local", "ray"):
        raise GraphError(f"executor must be 'local' or 'ray', not {name!r}")
    if name == "local":
        if address is not None:
            raise GraphError("address is that of a Ray cluster, so it needs the executor 'ray'")
    elif inline:
        raise GraphError("inline runs in the calling process, so it cannot have the executor 'ray'")
    elif (address or os.environ.get("RAY_ADDRESS", "")).startswith("ray://"):
        raise GraphError(
            "a ray:// address is for Ray Client, but the caller must run on a host of the cluster: "
            "start it there, as `ray job submit` does"
        )
    elif importlib.util.find_spec("ray") is None:
        raise GraphError("the executor 'ray' needs Ray: pip install 'headrace[ray]'")
