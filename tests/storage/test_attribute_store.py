import dataclasses
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from headrace.storage import Attribute, AttributeStore, Code, StatusError, table_file

GPU, FPGA, DOCKER = Attribute("GPU", "nvidia"), Attribute("FPGA", "asus"), Attribute("DOCKER", "docker-0")


@pytest.fixture
def store(tmp_path):
    with AttributeStore(tmp_path) as store:
        yield store


def stored(folder):
    with AttributeStore(folder) as store:
        return store.hosts_to_attributes()


def test_restarts_from_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(table_file, "MIN_LOG_BYTES", 0)  # so that closing leaves the log
    with AttributeStore(tmp_path) as store:
        store.add({"host0": {GPU, FPGA}, "host1": {GPU}})
        assert store.hosts_to_attributes() == {"host0": {GPU, FPGA}, "host1": {GPU}}
        store.remove({"host0": {GPU}})
        store.replace({"host0": {DOCKER}})
    assert stored(tmp_path) == {"host0": {DOCKER}, "host1": {GPU}}
    with AttributeStore(tmp_path) as store:
        store.replace({"host0": {GPU}})
        store.add({"host1": {DOCKER}})
    assert stored(tmp_path) == {"host0": {GPU}, "host1": {GPU, DOCKER}}


def test_restarts_from_the_mirror(tmp_path, monkeypatch):
    monkeypatch.setattr(table_file, "PAGES", 0)  # so that closing compacts
    with AttributeStore(tmp_path) as store:
        store.add({"host0": {GPU, FPGA}, "host1": {DOCKER}})
        for _ in range(5):
            store.remove({"host0": {GPU}})
            store.add({"host1": {DOCKER}})
            store.replace({"host0": {GPU}})
            store.add({"host1": {GPU}})
    assert stored(tmp_path) == {"host0": {GPU}, "host1": {DOCKER, GPU}}
    with AttributeStore(tmp_path) as store:
        store.replace({"host0": {Attribute("GPU2", "nvidia2")}})
    assert stored(tmp_path) == {"host0": {Attribute("GPU2", "nvidia2", "central")}, "host1": {DOCKER, GPU}}


def test_the_first_format_still_opens(tmp_path):
    """The sample has a mirror, a log of each verb, and a torn tail. It must never be made anew."""
    shutil.copytree(Path(__file__).parent / "format-1", tmp_path, dirs_exist_ok=True)
    with AttributeStore(tmp_path) as store:
        assert store.hosts_to_values(["h1", "h2", "h3"]) == {
            "h1": {"GPU": "nvidia", "cores": 32, "acme.org/rack": "Zürich 7"},
            "h2": {"load": 0.5, "ssd": True},
            "h3": {},
        }
        assert len(store.hosts("n>=0")) == 100
        store.add({"h3": {"cores": 1}})
        assert store.hosts("cores>0") == {"h1", "h3"}
        whole = store.hosts_to_attributes()
    assert (tmp_path / "attributes.journal").read_bytes().startswith(b"headrace\2")
    assert stored(tmp_path) == whole


def test_the_second_format_still_opens(tmp_path):
    """The sample has a mirror of several blocks, and a log. It must never be made anew."""
    shutil.copytree(Path(__file__).parent / "format-2", tmp_path, dirs_exist_ok=True)
    with AttributeStore(tmp_path) as store:
        assert store.values(7) == {"n": 7, "city": "Zürich"}
        assert store.attributes_to_hosts("n") == {"n": {str(n): n for n in range(1000)}}


def test_an_attribute_is_immutable_and_compares_on_all_fields():
    assert Attribute(" GPU ", "a", " central") == Attribute("GPU", "a")
    assert len({Attribute("a", value) for value in (1, 1.0, True, "1", 2)} | {Attribute("a", 1, "x")}) == 5
    with pytest.raises(dataclasses.FrozenInstanceError):
        GPU.value = "amd"


BAD_VALUES = [None, b"x", [1], float("nan"), float("inf"), 2**64, "x" * 4097, "\udc80", np.arange(2)]
BAD_NAMES = ["", "a.b", "-a", "a b", "é", "a" * 256, "a/b/c", "/a", 3]
BAD_HOSTS = ["", " ", None, 1.5, True, "h" * 4097, " fine "]


@pytest.mark.parametrize(
    "bad",
    [
        *({"h": {{int: "cores", float: "load"}.get(type(value), "GPU"): value}} for value in BAD_VALUES),
        *({"h": {name: 1}} for name in BAD_NAMES),
        *({host: {"GPU": "a"}} for host in BAD_HOSTS),
        {"h": {"cores": "many"}},
        {"h": {"ssd": 1}},
        {"h": [Attribute("a", 1), Attribute("a", 2)]},
        {"h": 3},
    ],
    ids=lambda bad: ascii(bad)[:30],
)
def test_one_bad_entry_changes_nothing(store, bad):
    store.add({"old": {"ssd": True}})
    for change in store.add, store.replace:
        with pytest.raises(StatusError) as caught:
            change({"fine": {"GPU": "a", "cores": 1, "load": 0.5}, **bad})
        assert caught.value.code == Code.INVALID_ARGUMENT
    assert stored(store.directory) == store.hosts_to_attributes() == {"old": {Attribute("ssd", True)}}


def test_values_come_back_as_they_were(store):
    values = {"a": ' x,"y"\n\0é ', "b": -(2**63), "c": 2**64 - 1, "d": 0.1, "e": 1.0, "f": False, "g": ""}
    store.add(
        {np.int64(7): values, "np": {"b": np.int8(3), "d": np.float32(2), "f": np.True_, "a": np.str_("s")}}
    )
    with AttributeStore(store.directory) as reader:
        assert repr(reader.values(7)) == repr(values)
        assert repr(reader.values("np")) == repr({"b": 3, "d": 2.0, "f": True, "a": "s"})


def test_queries_give_snapshots(store):
    store.add({"h1": (given := {"GPU": "a", "x/n": 1}), "h2": "ssd", "h3": "ssd"})
    store.add({"h1": {"GPU": "b"}})
    store.replace({"h3": [], "never": []})
    given.clear()
    store.values("h1").clear()
    store.hosts_to_values()["h1"].clear()
    assert store.attributes("h1") == {Attribute("GPU", "b"), Attribute("n", 1, "x")}
    assert store.attributes("never") == set()
    assert store.cluster_attributes("x") == {"x/n": "number"}
    assert store.attributes_to_hosts(["central/GPU", "ssd", "none"]) == {
        "GPU": {"h1": "b"},
        "ssd": {"h2": ""},
    }
    assert store.hosts_to_attributes(["h3", "never"]) == {"h3": set()}
    assert store.hosts_to_attributes(prefixes=["x"]) == {
        "h1": {Attribute("n", 1, "x")},
        "h2": set(),
        "h3": set(),
    }


def test_reported_attributes_are_seen_but_not_stored(store):
    store.add({"h1": [GPU, Attribute("cores", 4, "reported")]})
    store.replace({"h2": {"cores": 8}, "h3": {"cores": 2}}, prefix="reported")
    assert store.hosts("reported/cores>=4") == {"h1", "h2"}
    assert stored(store.directory) == {"h1": {GPU}}
    with pytest.raises(StatusError, match="prefix"):
        store.replace({"h1": [GPU]}, prefix="reported")
    store.replace({"h1": []}, prefix=None)
    store.remove({"h2": "reported/cores"})
    assert store.attributes_to_hosts() == {"reported/cores": {"h3": 2}}


@pytest.mark.parametrize(
    ("constraint", "hosts"),
    list(
        {
            "java=8": "a",
            "java!=8": "bc",
            "java=8,1.10": "ab",
            "java=1.1": "",
            "java != 8, 1.10": "c",
            "cores=16.0": "b",
            "cores<16": "a",
            "ssd=true": "a",
            "ssd": "ab",
            'x/note="a:b (c)"': "c",
            "unknown>3": "",
            "AND(central/java!=8:cores>=16)": "b",
            "or( and(java=8 : cores<=4) : x/note )": "ac",
        }.items()
    ),
)
def test_constraints(store, constraint, hosts):
    store.add({"a": {"java": "8", "cores": 4, "ssd": True}, "b": {"java": "1.10", "cores": 16, "ssd": False}})
    store.add({"c": {"x/note": "a:b (c)"}})
    assert store.hosts(constraint) == set(hosts)


@pytest.mark.parametrize(
    "constraint",
    [
        "",
        "AND()",
        "AND(a=1",
        "a=1:b=2",
        "a==1",
        "a>x",
        "a>1,2",
        "java>8",
        "IN(a)",
        "AND(a=1,b=2)",
        "OR(" * 9999,
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_constraint_is_refused(store, constraint):
    store.add({"a": {"java": "8"}})
    with pytest.raises(StatusError, match="in the constraint"):
        store.hosts(constraint)


def test_one_writer_at_a_time(store):
    store.add({"h1": GPU})
    with AttributeStore(store.directory) as second:
        with pytest.raises(StatusError, match="locked"):
            second.add({"h2": GPU})
        store.add({"h3": GPU})
        store.close()
        second.add({"h2": GPU})
        assert second.hosts() == {"h1", "h2", "h3"}
    with pytest.raises(StatusError, match="closed"):
        store.hosts()


def test_threads_share_a_store(store):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda n: store.add({n: {"n": n}}) or str(n) in store.hosts("n>=0"), range(60)))
    assert len(stored(store.directory)) == 60


def test_the_file_follows_the_state_and_not_its_history(store):
    for round_ in range(400):
        store.add({host: {"text": f"{round_:1000}"} for host in range(10)})
    assert (store.directory / "attributes.journal").stat().st_size < 400_000  # of 4 MB written


def test_a_damaged_store_is_refused_untouched(store):
    store.add({"h1": GPU})
    store.close()
    path = store.directory / "attributes.journal"
    path.write_bytes(damaged := path.read_bytes().replace(b"nvidia", b"nvidea"))
    with pytest.raises(StatusError, match=r"DATA_LOSS.*attributes.journal is damaged"):
        AttributeStore(store.directory)
    assert path.read_bytes() == damaged


def test_damage_in_a_large_store_stops_every_writer_and_each_query_that_meets_it(store):
    store.add({n: {"text": f"<{n}>" * 20} for n in range(1000)})
    store.close()
    path = store.directory / "attributes.journal"
    whole = path.read_bytes()
    at = whole.index(b"<", len(whole) // 2)
    path.write_bytes(damaged := whole[:at] + b"(" + whole[at + 1 :])
    refused = []
    with AttributeStore(store.directory) as reader:
        for n in range(1000):
            try:
                assert reader.values(n) == {"text": f"<{n}>" * 20}
            except StatusError as error:
                assert error.code == Code.DATA_LOSS
                refused.append(n)
        assert 0 < len(refused) < 500
        for action in reader.hosts, lambda: reader.add({"new": "a"}):
            with pytest.raises(StatusError, match="DATA_LOSS"):
                action()
    assert path.read_bytes() == damaged


WRITER = """
import itertools, sys
from headrace.storage import AttributeStore
with AttributeStore(sys.argv[1]) as store:
    for n in itertools.count(store.values("a").get("n", 0) + 1):
        store.add({host: {"n": n, "padding": "x" * 2000} for host in "ab"})
        print(n, flush=True)
"""


def test_a_reader_sees_whole_changes_while_writers_are_killed(store):
    for _ in range(3):
        with subprocess.Popen(
            [sys.executable, "-c", WRITER, store.directory], stdout=subprocess.PIPE
        ) as writer:
            try:
                for _ in range(300):
                    acknowledged = int(writer.stdout.readline())
                    seen = store.attributes_to_hosts("n")["n"]
                    assert seen["a"] == seen["b"] >= acknowledged
            finally:
                writer.kill()
            acknowledged = max([acknowledged, *map(int, writer.stdout)])
        with AttributeStore(store.directory) as reopened:
            assert reopened.values("a") == reopened.values("b")
            assert reopened.values("a")["n"] - acknowledged in (0, 1)


def test_a_closed_store_that_was_cut_short_is_refused(tmp_path):
    with AttributeStore(tmp_path) as store:
        store.add({"h1": GPU})
        store.add({"h2": GPU})
    path = tmp_path / "attributes.journal"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(StatusError) as caught:
        AttributeStore(tmp_path)
    assert caught.value.code == Code.DATA_LOSS


def test_a_closed_store_holds_no_file_open(store):
    store.add({"h1": GPU})
    with AttributeStore(store.directory) as reader:
        assert reader.attributes("h1") == {GPU}
    store.close()
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(store.directory))]


def test_a_store_that_is_dropped_unclosed_frees_its_lock(tmp_path):
    AttributeStore(tmp_path).add({"h1": GPU})
    AttributeStore(tmp_path).add({"h2": GPU})
    assert stored(tmp_path) == {"h1": {GPU}, "h2": {GPU}}


def test_a_filter_may_be_one_numbered_host_or_an_array(store):
    store.add({0: {"n": 0}, 1: {"n": 1}, 2: {"n": 2}})
    assert store.hosts_to_values(0) == store.hosts_to_values(np.array([0])) == {"0": {"n": 0}}
