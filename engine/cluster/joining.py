"""Joining a Ray cluster: which hosts it has, and a carrier on each that the job is placed on."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.storage import Code, StatusError

from .. import system
from ..caller.launch import ClusterOptions
from ..errors import GraphError
from ..placement import Host, Place
from .actor import HostCarrier
from .calls import DIRECT_CALLS, insist

_ACTOR_THREADS = 6
_SETTLE_S = 2.0
"""How long Ray may go on counting the CPUs of a job that has just ended."""
_GRANT_S = 120.0


def silence_ray() -> tuple[int, int]:
    """Ray prints news of the whole cluster, which its logs have too. Returns the real output and error streams."""
    streams = os.dup(1), os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    sys.stderr = open(streams[1], "w", buffering=1)  # noqa: SIM115
    return streams


def connect(options: ClusterOptions) -> None:
    os.environ.update(DIRECT_CALLS)
    system.reuse_freed_memory()
    try:
        ray.init(
            options.address, runtime_env=options.runtime_env, logging_level=logging.ERROR, log_to_driver=False
        )
    except Exception as error:
        where = "" if options.address is None else f" at {options.address}"
        raise StatusError(Code.UNAVAILABLE, f"cannot join the Ray cluster{where}: {error}") from None


def survey(replicas: int, gpus: float, suspects: Iterable[str]) -> list[Host]:
    """The live hosts, this one first. Each one's first name is its node id."""
    deadline, own = time.monotonic() + _SETTLE_S, ray.get_runtime_context().get_node_id()
    while True:
        nodes = sorted(
            (node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"] != own
        )
        free = collections.defaultdict(dict, ray._private.state.available_resources_per_node())
        settled = all(
            sum(free[node["NodeID"]].get(kind, 0) for node in nodes)
            >= min(wanted, sum(node["Resources"].get(kind, 0) for node in nodes))
            for kind, wanted in (("CPU", replicas), ("GPU", gpus))
        )
        if settled or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    hosts = [_host(node, free[node["NodeID"]]) for node in nodes]
    return [dataclasses.replace(host, cpus=0) if str(host) in suspects else host for host in hosts]


def _host(node: Mapping[str, Any], free: Mapping[str, float]) -> Host:
    names = (node[key] for key in ("NodeID", "NodeName", "NodeManagerAddress", "NodeManagerHostname"))
    has = node["Resources"]
    memory = int(has.get("memory", 0) + has.get("object_store_memory", 0))
    reported = {"cores": has.get("CPU", 0), "gpus": has.get("GPU", 0), "memory": memory, **node["Labels"]}
    return Host(
        tuple(dict.fromkeys(filter(None, names))), free.get("CPU", 0), int(free.get("GPU", 0)), reported
    )


def start_carriers(places: Iterable[Place]) -> dict[Host, Any]:
    """An actor on each host, which holds the CPUs and GPUs of its replicas. More replicas than free CPUs share."""
    replicas: collections.Counter[Host] = collections.Counter()
    gpus: dict[Host, set[int]] = collections.defaultdict(set)
    for host, indices in places:
        replicas[host] += 1
        gpus[host].update(indices)
    remote: Any = ray.remote(concurrency_groups={"reading": 2}, runtime_env={"env_vars": DIRECT_CALLS})(
        HostCarrier
    )
    return {
        host: remote.options(
            num_cpus=min(count, math.floor(host.cpus)),
            num_gpus=len(gpus[host]),
            max_concurrency=_ACTOR_THREADS,
            # Unlike a label selector, this fails if the host has gone.
            scheduling_strategy=NodeAffinitySchedulingStrategy(str(host), soft=False),
        ).remote()
        for host, count in replicas.items()
    }


def inspect(actors: Mapping[Host, Any], folders: Sequence[str]) -> dict[Host, list[str]]:
    """Check that every host sees the folders, by a file made for the purpose. Returns each one's GPUs."""
    with contextlib.ExitStack() as stack:
        tokens = [
            stack.enter_context(tempfile.NamedTemporaryFile(dir=f, prefix=".probe-")).name for f in folders
        ]
        asked = {actor.survey.remote(tokens): host for host, actor in actors.items()}
        _, late = ray.wait(list(asked), num_returns=len(asked), timeout=_GRANT_S)
        if late:
            raise StatusError(
                Code.RESOURCE_EXHAUSTED,
                f"Ray has not started a carrier on {_describe(asked[late[0]])} within {_GRANT_S:.0f} s; "
                "another job may have taken its CPUs or GPUs",
            )
        gpus = {}
        for first, host in asked.items():
            gpus[host], missing = insist(
                str(host), functools.partial(actors[host].survey.remote, tokens), first
            )
            if missing:
                raise GraphError(
                    f"{_describe(host)} does not see the caller's folder {os.path.dirname(missing[0])}; on a "
                    "cluster, checkpoint and output folders must be on a file system that all hosts share, "
                    "at the same path"
                )
    return gpus


def _describe(host: Host) -> str:
    return f"the host {host.names[-1]} (Ray node {host})"
