"""What is particular to several hosts. `make test-ray` runs these."""

import contextlib
import json
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import ROOT, SHARED, Gate, collect, finished, is_gone, python, script, wait_until

from headrace.engine import Carrier, GraphError, HostLost, StatusError, read_checkpoint, share
from headrace.nodes import FileSink, Map, Source, WriteJsonl
from headrace.storage import AttributeStore


@pytest.fixture(autouse=True)
def whole_cluster(hosts):
    hosts.restore()


def arena(pid):
    paths = [path for path in Path(f"/proc/{pid}/fd").iterdir() if path.exists()]
    return next(path.stat() for path in paths if os.readlink(path).startswith("/memfd:headrace "))


def arena_inode():
    return arena("self").st_ino


def sign(item):
    return (*item, arena_inode())


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()


def lines(folder):
    return b"".join(part.read_bytes() for part in sorted(folder.glob("[!.]*")))


def test_edges_cross_hosts_through_ray_and_stay_in_shared_memory_within_one(hosts, tmp_path):
    with AttributeStore(tmp_path) as store:
        store.add({hosts.id("east"): {"GPU": "nvidia"}, hosts.id("west"): {"GPU": "amd"}})
    table = share(np.arange(100_000))
    flow = (
        Source(range(40), where="zone=home")
        | Map(lambda n: (np.full(50_000, table[n]), arena_inode()), name="make", where="GPU=nvidia")
        | Map(sign, name="beside", where="AND(reported/zone=east:cores>=1)")
        | Map(lambda item: (*sign(item), os.environ["CUDA_VISIBLE_DEVICES"]), name="far", gpus=1)
    )
    with Carrier(flow, attributes=tmp_path) as carrier:
        arrays, *arenas, devices = zip(*carrier, strict=True)
        stats, pids = carrier.stats(), carrier.pids()
        assert [(array == n).all() for n, array in enumerate(arrays)] == [True] * 40
        for name, zone in {"Source": "home", "make": "east", "beside": "east", "far": "west"}.items():
            assert (stats[name].hosts, hosts.zone_of(*pids[name])) == ((hosts.id(zone),), zone)
        [make], [beside], [far] = map(set, arenas)
        assert make == beside and len({make, far, arena_inode()}) == 3
        assert stats["make"].remote_bytes == 0
        assert min(stats["beside"].remote_bytes, stats["far"].remote_bytes) >= 40 * 400_000
        assert set(devices) in ({"0"}, {"1"})
        _, out, _ = finished(
            python("-c", "import ray; ray.init(); print(sorted(ray.available_resources().items()))")
        )
        assert "('GPU', 1.0)" in out and "'CPU'" not in out


def test_copies_of_oversize_items_are_given_back(tmp_path):
    flow = Source([40 << 20] * 2) | Map(lambda size: np.ones(size, np.uint8), where="zone=east")
    sums = flow | Map(np.sum, where="zone=west", name="far") | WriteJsonl(tmp_path)
    with Carrier(flow, sums, memory=16 << 20) as carrier:
        assert [array.sum() for array in carrier] == [40 << 20] * 2
        for pid in (os.getpid(), *carrier.pids()["far"]):
            wait_until(lambda pid=pid: arena(pid).st_blocks * 512 < 20 << 20, "the pages to be given back")


def test_the_callers_ray_session_and_runtime_environment_hold_on_every_host(tmp_path):
    (tmp_path / "library").mkdir()
    script(tmp_path / "library", "NAME = 'shipped'", "extra.py")
    text = """
        import os, ray
        from headrace.engine import Carrier
        from headrace.nodes import Map, Source

        def look(seen):
            return [*seen, (os.environ["COLOUR"], __import__("extra").NAME)]

        shipped = {"env_vars": {"COLOUR": "red"}, "working_dir": "library"}
        ray.init(os.environ.pop("RAY_ADDRESS"), runtime_env=shipped)
        flow = Source([[]]) | Map(look, where="zone=home") | Map(look, where="zone=east")
        print(*Carrier(flow, executor="ray"))
    """
    status, out, err = finished(python(script(tmp_path, text), cwd=tmp_path))
    assert (status, out) == (0, f"{[('red', 'shipped')] * 2}\n"), err


def test_a_cluster_that_is_not_there_and_one_that_never_answers(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = "{}:{}".format(*silent.getsockname())
        script(tmp_path, "from headrace.nodes import Source; flow = Source([1])")
        job = python(
            ROOT / "scripts/launch.py", "job.py", "--executor", "ray", "--address", address, cwd=tmp_path
        )
        silent.accept()[0].close()
        job.send_signal(signal.SIGINT)
        assert finished(job) == (130, "", "Stopped.\n")
    with pytest.raises(StatusError, match=f"cannot join the Ray cluster at {address}.*refused"):
        collect(Source([1]), address=address)


def test_a_constraint_that_no_host_meets():
    with pytest.raises(GraphError, match=r"(?s)'Map\(str\)' cannot be placed.*zone=north.*zone=east"):
        collect(Source(range(3)) | Map(str, where="zone=north"))


def test_a_folder_that_the_other_hosts_do_not_see(tmp_path, monkeypatch):
    """This path means another folder to every process that works elsewhere."""
    monkeypatch.chdir(tmp_path)
    flow = Source(range(3)) | Map(str, workers=2)
    with pytest.raises(GraphError, match="does not see the caller's folder /proc/self/cwd/out"):
        Carrier(flow | WriteJsonl("/proc/self/cwd/out")).run()
    with pytest.raises(GraphError, match="does not see the caller's folder /proc/self/cwd/state"):
        Carrier(flow | WriteJsonl("out"), checkpoint="/proc/self/cwd/state").run()
    assert not list(tmp_path.glob("*/.probe-*"))


def test_calls_that_fail_and_may_have_run_change_nothing(monkeypatch):
    faults = {"num_failures": 8, "req_failure_prob": 1, "resp_failure_prob": 5, "in_flight_failure_prob": 0}
    monkeypatch.setenv(
        "RAY_testing_rpc_failure", json.dumps({"CoreWorkerService.grpc_client.PushTask": faults})
    )
    flow = Source(range(150)) | Map(lambda n: np.full(20_000, n), where="zone=east", buffer=2)
    assert collect(flow | Map(lambda array: int(array.sum()), where="zone=west")) == list(
        range(0, 3_000_000, 20_000)
    )
    logs = Path(os.environ["RAY_TMPDIR"], "ray/session_latest/logs").glob("python-core-driver-*")
    assert "Inject RPC response failure" in max(logs, key=os.path.getmtime).read_text()


def test_a_loop_ends_with_the_host_and_the_next_pass_runs_without_it(hosts):
    with Carrier(Source(range(10**9)) | Map(abs, workers=2)) as carrier:
        items = iter(carrier)
        assert next(items) == 0
        lost, pids = hosts.id("east"), carrier.pids()["Map(abs)"]
        hosts.remove("east")
        with pytest.raises(HostLost, match=lost):
            for expected, item in enumerate(items, 1):
                assert item == expected
        wait_until(lambda: all(map(is_gone, pids)), "the lost host's processes to end")
        assert next(iter(carrier)) == 0
        assert lost not in carrier.stats()["Map(abs)"].hosts


def test_a_host_is_lost_long_before_a_checkpoint_is_due(hosts, tmp_path):
    flow = (
        Source(range(1000))
        | Gate(tmp_path, [500]).with_options(where="zone!=home")
        | WriteJsonl(tmp_path / "out")
    )
    with (
        ThreadPoolExecutor() as pool,
        Carrier(flow, checkpoint=tmp_path / "state", checkpoint_every=600) as carrier,
    ):
        running = pool.submit(carrier.run)
        wait_until((tmp_path / "500").exists)
        hosts.remove(hosts.zone_of(*carrier.pids()["gate"]))
        assert running.result().resumed
    assert lines(tmp_path / "out") == b"".join(b"%d\n" % n for n in range(1000))


class WriteWithAttempt(FileSink):
    def open(self, ctx):
        super().open(ctx)
        self.attempt = ctx.job.attempt

    def encode(self, rows):
        return b"".join(b"%d %d\n" % (row, self.attempt) for row in rows)


class GateForEachAttempt(Gate):
    """The last position is for the second attempt. The first may run far ahead of a frozen sink, and a checkpoint
    would keep its outputs, so it must be stopped at an earlier one."""

    def open(self, ctx):
        super().open(ctx)
        *earlier, last = sorted(self.positions)
        self.positions = {last} if ctx.job.attempt else set(earlier)


def test_a_sink_that_outlives_its_host_changes_nothing(hosts, tmp_path):
    """It is frozen with orders in its queue, and wakes when its successor has written the same rows."""
    gate = GateForEachAttempt(tmp_path, [30_000, 150_000, 190_000]).with_options(where="zone=home")
    sink = WriteWithAttempt(tmp_path / "out", rows_per_file=25_000, where="zone!=home", name="sink")
    flow = Source(range(200_000), where="zone=home") | gate | sink
    carrier = Carrier(flow, checkpoint=tmp_path / "state", checkpoint_every=0.02)
    with ThreadPoolExecutor() as pool, carrier, contextlib.ExitStack() as cleanup:
        running = pool.submit(carrier.run)
        wait_until(lambda: carrier.stats()["sink"].items_in == 30_000)
        wait_until(lambda: read_checkpoint(tmp_path / "state").nodes["sink"].items_in == 30_000)
        wait_until(lambda: list(tmp_path.glob("out/part-*")), "a file to be committed")
        old_sink = psutil.Process(*carrier.pids()["sink"])
        old_sink.suspend()
        os.kill(*carrier.pids()["gate"], signal.SIGKILL)
        wait_until(lambda: carrier.stats()["gate"].items_out > 30_000)
        zone = hosts.zone_of(*carrier.pids()["sink"])  # the question went behind the sink's orders
        for supervising in old_sink.parents()[:2]:
            supervising.suspend()
            cleanup.callback(kill, supervising)
        hosts.remove(zone)
        wait_until((tmp_path / "190000").exists)
        old_sink.resume()
        wait_until(lambda: old_sink.status() == psutil.STATUS_SLEEPING)
        os.kill(*carrier.pids()["gate"], signal.SIGKILL)
        running.result()
    assert hash(lines(tmp_path / "out")) == hash(
        b"".join(b"%d %d\n" % (n, n >= 30_000) for n in range(200_000))
    )
    assert not list(tmp_path.glob("out/.headrace-*"))


@pytest.mark.parametrize("data", ["generated", "public"])
def test_the_purchases_example_loses_one_of_three_hosts(hosts, data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import demo
    import purchases

    file, rows = SHARED / "data/interactions/purchases.csv.gz", 1_464_471
    if data == "generated":
        file, rows = tmp_path / "in.csv.gz", 60_000
        demo.generate(file, rows)
    elif not file.exists():
        pytest.skip("the public purchases are not here")
    text = f"""
        import sys
        sys.path += {[str(ROOT / "examples"), str(ROOT / "tests")]}
        import purchases, support

        flow = support.gated(purchases.flow({str(file)!r}, "out"), support.Gate(".", [{rows // 2}]))
    """
    options = (
        "--executor",
        "ray",
        "--address",
        hosts.address,
        "--checkpoint",
        "state",
        "--checkpoint-every",
        0.1,
    )
    job = python(ROOT / "scripts/launch.py", script(tmp_path, text), *options, cwd=tmp_path)
    wait_until(lambda: (tmp_path / str(rows // 2)).exists() or job.poll() is not None)
    wait_until(lambda: read_checkpoint(tmp_path / "state").nodes.get("WriteJsonl", (0,))[0], "a checkpoint")
    workers = [p.pid for p in psutil.Process().children(recursive=True) if p.name() == "history"]
    hosts.remove(min(map(hosts.zone_of, workers), key="home".__eq__))
    status, _, log = finished(job)
    assert status == 0 and len(re.findall("was lost.*carrying on from the last checkpoint", log)) == 1, log

    Carrier(purchases.flow(file, tmp_path / "local"), executor="local").run()
    assert lines(tmp_path / "out").count(b"\n") == rows
    assert hash(lines(tmp_path / "out")) == hash(lines(tmp_path / "local"))


def test_the_manuals_sample(tmp_path):
    [sample] = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/ray.md").read_text())
    assert finished(python(script(tmp_path, sample), cwd=tmp_path)) == (0, "", "")
    assert lines(tmp_path / "out") == b"".join(b"%d\n" % n**2 for n in range(1000))
