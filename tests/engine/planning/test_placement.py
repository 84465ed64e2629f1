"""Which host a replica gets, and `where` on one machine. What needs Ray is in cluster/."""

import collections
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import collect

from headrace.engine import Carrier, GraphError, Job, StatusError
from headrace.engine.planning.placement import Host, place
from headrace.engine.planning.planner import make_plan
from headrace.nodes import Batch, Map, Source
from headrace.storage import AttributeStore


def host(name, cpus, gpus=0, **reported):
    return Host((name,), cpus, gpus, reported)


def placed(flow, *hosts, attributes=None, in_caller=()):
    """For each node, the names of its workers' hosts, sorted and joined."""
    plan, _ = make_plan([flow], Job("job"), None, None)
    names = [[] for _ in plan.specs]
    for (stage, _), each in place(plan, hosts, attributes, in_caller).items():
        names[stage].append(str(each.host))
    return ["".join(sorted(each)) for each in names]


def chain(*workers):
    flow = Source(range(3))
    for count in workers:
        flow |= Map(str, workers=count)
    return flow


def test_a_job_that_fits_stays_with_the_caller():
    assert placed(chain(2, 1), host("a", 4), host("b", 64)) == ["a", "aa", "a"]


def test_a_job_takes_few_hosts_and_each_gets_a_share_of_every_wide_node():
    hosts = host("a", 0), host("b", 2), host("c", 5), host("d", 5)
    assert placed(chain(4, 4) | Batch(2), *hosts) == ["c", "ccdd", "ccdd", "d"]


@given(st.lists(st.integers(1, 12), max_size=5), st.lists(st.integers(0, 9), min_size=1, max_size=5))
def test_no_host_is_crowded_while_the_cluster_has_room(workers, cpus):
    hosts = [host(name, count) for name, count in zip("abcde", cpus, strict=False)]
    load = collections.Counter("".join(placed(chain(*workers), *hosts)))
    assert load.total() == 1 + sum(workers)
    if sum(cpus):
        assert all(load[str(each)] < each.cpus * max(1, load.total() / sum(cpus)) + 1 for each in hosts)


def test_constraints_and_gpus_come_before_nearness():
    flow = Source(range(3)) | Map(str, where="disks>=10", workers=2) | Map(str, gpus=0.5, workers=3)
    hosts = host("a", 8, disks="2"), host("b", 1, disks="12"), host("c", 2, gpus=1), host("d", 1, gpus=1)
    assert placed(flow, *hosts) == ["a", "bb", "ccd"]
    with pytest.raises(GraphError, match=r"asks for 1\.5, and 1 are visible"):
        placed(flow, *hosts[:3])


def test_what_is_stored_overrides_what_is_reported(tmp_path):
    with AttributeStore(tmp_path) as store:
        store.add({"a": {"zone": "west"}, "b": {"GPU": "nvidia"}, "gone": {"GPU": "amd"}})
    hosts = host("a", 1, zone="east"), host("b", 1, zone="east")
    for where, name in {
        "zone=east": "b",
        "zone=west": "a",
        "AND(reported/zone=east:GPU!=nvidia)": "a",
    }.items():
        assert placed(Source(range(3), where=where), *hosts, attributes=tmp_path) == [name]
    with pytest.raises(GraphError, match="no host meets where='GPU=amd'"):
        placed(Source(range(3), where="GPU=amd"), *hosts, attributes=tmp_path)
    with pytest.raises(GraphError, match="the caller's host, which feeds it, does not meet"):
        placed(Source(range(3), where="GPU"), *hosts, attributes=tmp_path, in_caller={0})


@pytest.mark.parametrize("inline", [False, True])
def test_where_on_one_machine(inline, tmp_path):
    flow = Source(range(3)) | Map(str, where="AND(GPU=nvidia:cores>=1:memory>1e6)")
    with pytest.raises(GraphError, match=r"(?s)'Map\(str\)' cannot be placed.*cores=\d+"):
        Carrier(flow, inline=inline)
    with pytest.raises(StatusError, match="no attribute store"):
        Carrier(flow, inline=inline, attributes=tmp_path / "absent")
    with AttributeStore(tmp_path) as store:
        store.add({socket.gethostname(): {"GPU": "nvidia"}})
    assert collect(flow, inline=inline, attributes=tmp_path) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("where", "options", "message"),
    [
        ("AND(GPU", {}, r"node 'Source': in the constraint 'AND\(GPU'"),
        (["GPU"], {}, "where must be a constraint"),
        (None, {"executor": "dask"}, "'local' or 'ray'"),
        (None, {"address": "auto"}, "needs the executor 'ray'"),
        (None, {"executor": "ray", "inline": True}, "inline runs in the calling process"),
        (None, {"executor": "ray", "address": "ray://localhost:10001"}, "must run on a host of the cluster"),
    ],
)
def test_wrong_options(where, options, message):
    with pytest.raises(GraphError, match=message):
        Carrier(Source(range(3), where=where), **options)
