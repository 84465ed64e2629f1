"""Becoming a driver of a Ray cluster, and finding out which hosts it has."""

import collections
import logging
import os
import socket
import sys
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import ray

from headrace.storage import Code, StatusError

from .. import system
from ..planning.placement import Host
from ..planning.plan import Plan
from ..processes.launch import ClusterOptions, Streams
from .calls import DIRECT_CALLS

_CONNECT_S = 10.0
_SETTLE_S = 2.0
"""How long Ray may go on counting the CPUs of a job that has just ended."""


def silence_ray() -> Streams:
    """Ray prints news of the whole cluster, which its logs have too. Returns the real output and error streams."""
    streams = os.dup(1), os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    sys.stderr = open(streams[1], "w", buffering=1)  # noqa: SIM115
    return streams


def connect(options: ClusterOptions) -> None:
    address = options.address or os.environ.get("RAY_ADDRESS")
    os.environ.update(DIRECT_CALLS)
    system.reuse_freed_memory()
    try:
        if address and (head := urlsplit(f"//{address}")).port:  # Ray would keep trying for minutes
            socket.create_connection((head.hostname, head.port), _CONNECT_S).close()
        ray.init(address, runtime_env=options.runtime_env, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        where = f" at {address}" if address else ""
        raise StatusError(Code.UNAVAILABLE, f"cannot join the Ray cluster{where}: {error}") from None


def find_hosts(plan: Plan) -> list[Host]:
    """The live hosts, this one first. Each one's first name is its node id."""
    options = [spec.options for spec in plan.specs]
    wanted = {"CPU": sum(o.replicas for o in options), "GPU": sum(o.replicas * o.gpus for o in options)}
    deadline, own = time.monotonic() + _SETTLE_S, ray.get_runtime_context().get_node_id()
    while True:
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        free = collections.defaultdict(dict, ray._private.state.available_resources_per_node())
        settled = all(
            sum(free[each].get(kind, 0) for each in nodes)
            >= min(count, sum(node["Resources"].get(kind, 0) for node in nodes.values()))
            for kind, count in wanted.items()
        )
        if settled or time.monotonic() > deadline:
            return [_host(nodes[each], free[each]) for each in sorted(nodes, key=own.__ne__)]
        time.sleep(0.05)


def _host(node: Mapping[str, Any], free: Mapping[str, float]) -> Host:
    names = dict.fromkeys(
        node[key] for key in ("NodeID", "NodeName", "NodeManagerAddress", "NodeManagerHostname")
    )
    has = node["Resources"]
    memory = int(has.get("memory", 0) + has.get("object_store_memory", 0))
    reported = {"cores": has.get("CPU", 0), "gpus": has.get("GPU", 0), "memory": memory, **node["Labels"]}
    return Host(tuple(filter(None, names)), free.get("CPU", 0), int(free.get("GPU", 0)), reported)
