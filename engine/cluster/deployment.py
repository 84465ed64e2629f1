"""A job's hold on a cluster: a carrier on each host that it is placed on, and the resources of its replicas."""

import contextlib
import dataclasses
import functools
import math
import os
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.storage import Code, StatusError

from ..errors import GraphError
from ..pickling import sharing
from ..planning.placement import Host, devices_of, place
from ..processes.launch import ClusterOptions, SupervisorConfig, environment
from ..transport.arena import Arena
from . import joining
from .actor import Findings, HostCarrier
from .calls import DIRECT_CALLS, insist, insist_on_all
from .host import HostProcess, Surroundings

_ACTOR_THREADS = 6
_GRANT_S = 600.0
"""Ray may have to install a runtime environment first."""
_CLOSE_S = 15.0


class Deployment:
    """Owns the connection to Ray, the place of each replica, and the actor on each host."""

    def __init__(self, config: SupervisorConfig, options: ClusterOptions, arena: Arena) -> None:
        """Returns when every host is ready to start interceptors. The caller's host shares `arena`."""
        self._config, self._options = config, options
        streams = joining.silence_ray()
        joining.connect(options)
        hosts = joining.find_hosts(config.launch.plan)
        self.home = hosts[0]
        self.places = place(config.launch.plan, hosts, options.attributes, config.feeds)
        self._replicas: dict[Host, list[tuple[int, int]]] = {}
        for (stage, replica), (host, _) in self.places.items():
            if stage not in config.feeds:
                self._replicas.setdefault(host, []).append((stage, replica))
        self.home_process: HostProcess | None = None
        with contextlib.ExitStack() as undo:
            self.actors = {host: self._start_carrier(host, undo) for host in self._replicas}
            undo.callback(self._end_interceptors)
            found = self._inspect(options.folders)
            placed = {
                assignment: self.places[assignment]
                for replicas in self._replicas.values()
                for assignment in replicas
            }
            devices = devices_of(placed, {host: findings.gpus for host, findings in found.items()})
            launch = dataclasses.replace(config.launch, devices=devices)
            around = {host: self._surroundings(host, findings) for host, findings in found.items()}
            if self.home in around:
                segments = {fd: fd for fd in config.segments}
                self.home_process = HostProcess(launch, arena, segments, around.pop(self.home), streams)
                undo.callback(self.home_process.close)
            if around:
                contents = {fd: np.frombuffer(sharing.inherited(fd), np.uint8) for fd in config.segments}
                common = ray.put(launch), ray.put(contents)
                calls = {
                    str(h): functools.partial(self.actors[h].open.remote, *common, around[h]) for h in around
                }
                list(insist_on_all(calls.items()))
            self.close = undo.pop_all().close

    def _start_carrier(self, host: Host, undo: contextlib.ExitStack) -> Any:
        """It waits for its GPUs. Its CPUs are reserved apart, and not waited for: another job may be first."""
        replicas = self._replicas[host]
        if cpus := min(len(replicas), math.floor(host.cpus)):
            group = ray.util.placement_group(
                [{"CPU": cpus}], bundle_label_selector=[{"ray.io/node-id": str(host)}]
            )
            undo.callback(ray.util.remove_placement_group, group)
        remote: Any = ray.remote
        build = remote(
            num_cpus=0,
            num_gpus=len({gpu for assignment in replicas for gpu in self.places[assignment].gpus}),
            max_concurrency=_ACTOR_THREADS,
            concurrency_groups={"reading": 2},
            runtime_env={"env_vars": DIRECT_CALLS},
            # Unlike a label selector, this fails if the host has gone.
            scheduling_strategy=NodeAffinitySchedulingStrategy(str(host), soft=False),
        )
        actor = build(HostCarrier).remote()
        undo.callback(ray.kill, actor)
        return actor

    def _inspect(self, folders: Sequence[str]) -> dict[Host, Findings]:
        """Also checks that every host sees the folders, by a file made for the purpose."""
        with contextlib.ExitStack() as stack:
            files = [
                stack.enter_context(tempfile.NamedTemporaryFile(dir=f, prefix=".probe-")) for f in folders
            ]
            paths = [file.name for file in files]
            asked = {actor.survey.remote(paths): host for host, actor in self.actors.items()}
            if late := ray.wait(list(asked), num_returns=len(asked), timeout=_GRANT_S)[1]:
                raise StatusError(
                    Code.RESOURCE_EXHAUSTED,
                    f"Ray has not started a carrier on {_describe(asked[late[0]])} within {_GRANT_S:.0f} s; "
                    "another job may have taken its GPUs",
                )
            found: dict[Host, Findings] = {
                host: insist(str(host), functools.partial(self.actors[host].survey.remote, paths), first)
                for first, host in asked.items()
            }
        for host, findings in found.items():
            for path in findings.missing:
                raise GraphError(
                    f"{_describe(host)} does not see the caller's folder {os.path.dirname(path)}; on a cluster, "
                    "checkpoint and output folders must be on a file system that all hosts share, at the same path"
                )
        return found

    def _surroundings(self, host: Host, findings: Findings) -> Surroundings:
        """The caller's own modules come first, then the host's packages, which a runtime environment decides."""
        specs = [self._config.launch.plan.specs[stage] for stage, _ in self._replicas[host]]
        own = [
            entry
            for entry in sys.path
            if not entry.startswith((f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"))
        ]
        return Surroundings(
            findings.python,
            environment(self._options.environment, specs, host.cpus, self._config.seed),
            os.getcwd(),
            list(dict.fromkeys([*own, *findings.path, *sys.path])),
        )

    def _end_interceptors(self) -> None:
        """On every host that answers, so that none is left when the job is resumed."""
        closing = [actor.close.remote() for actor in self.actors.values()]
        ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_S)


def _describe(host: Host) -> str:
    return f"the host {host.names[-1]} (Ray node {host})"
