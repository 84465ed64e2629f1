"""Which host, and which of its GPUs, each replica gets. One machine is a cluster of one.

How much will cross an edge is not known before the run, so every edge counts as heavy. A job takes as few hosts as
have a CPU for each replica, the caller's first. A node's workers are spread evenly over those, so that each frame can
find a reader where it was written, and a single worker goes next to its neighbours.
"""

import collections
import math
import socket
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from headrace.storage import StatusError

from .. import system
from ..errors import GraphError
from .plan import Plan, Spec

_LISTED_HOSTS = 8


@dataclass(frozen=True, eq=False)
class Host:
    names: tuple[str, ...]
    """What an attribute store may call it, the most particular first."""
    cpus: float
    """Free for this job, as are `gpus`."""
    gpus: int
    reported: Mapping[str, str | int | float] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.names[0]


class Place(NamedTuple):
    host: Host
    gpus: tuple[int, ...]
    """Indices into the host's free GPUs."""


def this_machine() -> Host:
    cpus, gpus = system.usable_cpus(), len(system.visible_gpus())
    reported = {"cores": cpus, "gpus": gpus, "memory": system.memory_bytes()}
    return Host((socket.gethostname(), "localhost"), cpus, gpus, reported)


def devices_of(
    places: Mapping[tuple[int, int], Place], gpus: Mapping[Host, Sequence[str]]
) -> dict[tuple[int, int], str]:
    """CUDA_VISIBLE_DEVICES for each replica that has GPUs, given the names of each host's."""
    return {
        replica: ",".join(gpus[host][n] for n in indices)
        for replica, (host, indices) in places.items()
        if indices
    }


def place(
    plan: Plan, hosts: Sequence[Host], attributes: Path | None, in_caller: Collection[int] = ()
) -> dict[tuple[int, int], Place]:
    """By node and replica. The first host is the caller's, where the nodes `in_caller` must be."""
    allowed = hosts_allowed(plan, hosts, attributes, in_caller)
    replicas = sum(spec.options.replicas for spec in plan.specs)
    needed = _fewest(hosts, replicas)
    crowding = max(1.0, replicas / (sum(host.cpus for host in needed) or 1))
    free_gpus = {host: [1.0] * host.gpus for host in hosts}
    load: collections.Counter[Host] = collections.Counter()
    workers = [collections.Counter[Host]() for _ in plan.specs]

    def cost(host: Host, stage: int, near: Collection[Host]) -> tuple[float, ...]:
        cpus = host.cpus or 1e-6
        if load[host] >= host.cpus * crowding:
            return 2, (load[host] + 1) / cpus
        return host not in needed, workers[stage][host] / cpus, host not in near

    places = {}
    for stage in sorted(range(len(plan.specs)), key=lambda n: (-plan.specs[n].options.gpus, len(allowed[n]))):
        spec = plan.specs[stage]
        near = {host for other in _neighbours(plan, stage) for host in workers[other]}
        share, count = min(1.0, spec.options.gpus), math.ceil(spec.options.gpus)
        for replica in range(spec.options.replicas):
            gpus = {
                h: [n for n, left in enumerate(free_gpus[h]) if left > share - 1e-9] for h in allowed[stage]
            }
            able = [host for host in allowed[stage] if len(gpus[host]) >= count]
            if not able:
                raise _too_few_gpus(plan, spec, allowed[stage])
            host = min(able, key=lambda host: cost(host, stage, near))
            for gpu in gpus[host][:count]:
                free_gpus[host][gpu] -= share
            load[host] += 1
            workers[stage][host] += 1
            places[stage, replica] = Place(host, tuple(gpus[host][:count]))
    return places


def hosts_allowed(
    plan: Plan, hosts: Sequence[Host], attributes: Path | None, in_caller: Collection[int] = ()
) -> list[Sequence[Host]]:
    """For each node, the hosts that meet its `where`."""
    allowed = [hosts[:1] if stage in in_caller else hosts for stage in range(len(plan.specs))]
    if attributes is None and all(spec.options.where is None for spec in plan.specs):
        return allowed
    from headrace.storage.constraints import parse_constraint

    rows, types = _attributes(hosts, attributes)
    for stage, spec in enumerate(plan.specs):
        if (where := spec.options.where) is not None:
            try:
                test = parse_constraint(where, types)
            except StatusError as error:
                raise GraphError(f"node {spec.name!r}: {error.message}") from None
            if not (meeting := [host for host in allowed[stage] if test(rows[host])]):
                shown = "".join(
                    f"\n  {host}: {_brief(rows[host])}" for host in allowed[stage][:_LISTED_HOSTS]
                )
                which = (
                    "the caller's host, which feeds it, does not meet"
                    if stage in in_caller
                    else "no host meets"
                )
                raise GraphError(f"node {spec.name!r} cannot be placed: {which} where={where!r}{shown}")
            allowed[stage] = meeting
    return allowed


def _attributes(
    hosts: Sequence[Host], folder: Path | None
) -> tuple[dict[Host, dict[str, str | int | float]], dict[str, str]]:
    """Each host's values, and each key's type. What is stored overrides what is reported under the same name."""
    from headrace.storage import AttributeStore
    from headrace.storage.attribute import REPORTED, TYPE_NAMES, from_text

    stored: dict[str, dict[str, str | int | float]] = {}
    types: dict[str, str] = {}
    if folder is not None:
        with AttributeStore(folder, create=False) as store:
            stored = store.hosts_to_values([name for host in hosts for name in host.names])
            types = store.cluster_attributes()
    said = [
        {name: value for key, value in host.reported.items() for name in (key, f"{REPORTED}/{key}")}
        for host in hosts
    ]
    for key in {key for row in said for key in row} - types.keys():
        values = [row[key] for row in said if key in row]
        counts = all(not isinstance(value, str) or value.isdecimal() for value in values)
        types[key] = TYPE_NAMES[int if counts else str]
    rows = {}
    for host, row in zip(hosts, said, strict=True):
        typed = {key: from_text(str(value), types[key]) for key, value in row.items()}
        rows[host] = {key: value for key, value in typed.items() if value is not None}
        for name in reversed(host.names):
            rows[host] |= stored.get(name, {})
    return rows, types


def _brief(row: Mapping[str, object]) -> str:
    return ", ".join(f"{key}={value}" for key, value in row.items() if not key.startswith("reported/"))


def _fewest(hosts: Sequence[Host], replicas: int) -> set[Host]:
    chosen: set[Host] = set()
    for host in (hosts[0], *sorted(hosts[1:], key=lambda host: -host.cpus)):
        if sum(each.cpus for each in chosen) < replicas:
            chosen.add(host)
    return chosen


def _neighbours(plan: Plan, stage: int) -> set[int]:
    readers = {n for n, spec in enumerate(plan.specs) if any(inlet.stage == stage for inlet in spec.inlets)}
    return readers | {inlet.stage for inlet in plan.specs[stage].inlets}


def _too_few_gpus(plan: Plan, spec: Spec, hosts: Sequence[Host]) -> GraphError:
    wanted = sum(each.options.gpus * each.options.replicas for each in plan.specs)
    free = " + ".join(str(host.gpus) for host in hosts if host.gpus) or "0"
    return GraphError(
        f"node {spec.name!r} cannot have its GPUs: the graph asks for {wanted:g}, and {free} are visible"
    )
