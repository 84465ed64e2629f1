"""Checkpoints of whole jobs, and the saved state of a loop."""

import collections
import itertools
import json
import os
import pickle
import re
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import ROOT, SHARED, collect, finished, first_time, forever, is_gone, python, script, wait_until

from headrace.engine import Carrier, Code, GraphError, HeadraceError, StatusError, TooManyErrors
from headrace.nodes import Batch, Filter, FlatMap, Map, ReadDeadLetters, Scan, Shuffle, Source, WriteJsonl

ROWS = 30_000
JOB = f"""
    import os, pathlib, threading
    from headrace.nodes import Map, ReadCsv, Scan, WriteJsonl

    def hold(row):
        if row["n"] == int(os.environ.get("HOLD", -1)):
            pathlib.Path("held").touch()
            threading.Event().wait()
        with open(os.environ["TRACE"], "a") as trace:
            trace.write("%d\\n" % row["n"] if row["n"] % 1000 == 0 else "")
        return row

    def check(row):
        if row["n"] % {ROWS // 3} == 5:
            raise ValueError("bad row")
        return row

    def add(total, row):
        return total + row["n"], {{"n": row["n"], "total": total}}

    def flow(workers=3):
        return (
            ReadCsv("in.csv", types={{"n": int}})
            | Map(check, on_error="skip", workers=workers)
            | Scan(add, 0, key=lambda row: row["n"] % 101, workers=workers)
            | Map(hold)
            | WriteJsonl("out", rows_per_file=4000)
        )
"""


def expected():
    totals = [0] * 101
    for n in range(ROWS):
        if n % (ROWS // 3) != 5:
            yield {"n": n, "total": totals[n % 101]}
            totals[n % 101] += n


class Folder:
    def __init__(self, path):
        self.path = path
        script(path, JOB)
        (path / "in.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(ROWS)))

    def start(self, *arguments, hold=-1, every="0.02"):
        (self.path / "held").unlink(missing_ok=True)
        (self.path / "trace").write_text("")
        command = [ROOT / "scripts/launch.py", "job.py", "--checkpoint", "state", "--checkpoint-every", every]
        process = python(
            *command, *arguments, cwd=self.path, env={**os.environ, "HOLD": str(hold), "TRACE": "trace"}
        )
        if hold >= 0:
            wait_until(lambda: (self.path / "held").exists() or process.poll() is not None)
        return process

    def await_checkpoints(self, count):
        for _ in range(count):
            before = self.files("state")
            wait_until(lambda before=before: self.files("state") != before)

    def files(self, name):
        try:
            return {p.name: (p.stat().st_size, p.stat().st_mtime_ns) for p in (self.path / name).iterdir()}
        except FileNotFoundError:  # renamed meanwhile
            return self.files(name)

    def rows(self):
        parts = sorted((self.path / "out").glob("[!.]*"))
        return [json.loads(line) for part in parts for line in part.read_text().splitlines()]

    def first_traced(self):
        return int((self.path / "trace").read_text().split()[0])


@pytest.fixture
def job(tmp_path):
    return Folder(tmp_path)


def kill_everything(process):
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for member in family:
        member.suspend()
    for member in reversed(family):
        member.kill()
    finished(process)
    wait_until(lambda: all(is_gone(member.pid) for member in family))


def test_a_job_is_killed_twice_and_resumed_with_other_workers(job):
    whole = list(expected())
    for workers, hold in (("3", 9000), ("5", 21_000)):
        process = job.start(workers, hold=hold)
        job.await_checkpoints(8)
        kill_everything(process)
        assert job.rows() == whole[: len(job.rows())]
        assert len(job.rows()) % 4000 == 0  # whole files only
    assert job.first_traced() == 9000
    status, _, err = finished(job.start("2"))
    assert status == 0 and "resumed from the checkpoint" in err and "items skipped: 3" in err
    assert job.first_traced() == 21_000
    assert job.rows() == whole
    assert collect(ReadDeadLetters(job.path / "state"), inline=True) == [
        {"n": n} for n in (5, 10_005, 20_005)
    ]

    before = job.files("out"), job.files("state")
    status, _, err = finished(job.start())
    assert status == 0 and "already finished" in err
    assert (job.files("out"), job.files("state")) == before
    assert all(name.startswith("part-") for name in before[0].keys() - {".headrace"})
    assert (job.path / "state").stat().st_mode & 0o077 == 0


def test_a_job_is_killed_inside_a_checkpoint_write(job):
    dying = """
    import signal
    syncs, sync = [], os.fsync
    def fsync(fd):
        if "state" in os.readlink(f"/proc/self/fd/{fd}") and os.path.exists("held") and os.environ["HOLD"] != "-1":
            os.ftruncate(fd, os.fstat(fd).st_size - 100)
            os.kill(os.getpid(), signal.SIGKILL)
        sync(fd)
    os.fsync = os.fdatasync = lambda fd: fsync(fd) if os.path.isfile(f"/proc/self/fd/{fd}") else sync(fd)
    """
    script(job.path, JOB + dying)
    assert finished(job.start(hold=15_000))[0] == -signal.SIGKILL
    assert finished(job.start())[0] == 0
    assert job.rows() == list(expected())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_last_checkpoint(job, number):
    process = job.start(hold=12_000, every="1000")
    os.killpg(process.pid, number)
    status, _, err = finished(process)
    assert status == 128 + number and "The same command carries on" in err and "Traceback" not in err
    assert finished(job.start())[0] == 0
    assert job.first_traced() > 0
    assert job.rows() == list(expected())


def test_a_rerun_at_once_after_killing_only_the_caller(job):
    process = job.start(hold=12_000)
    status, _, err = finished(job.start())
    assert status == 1 and "state" in err  # two jobs on one checkpoint
    old = psutil.Process(process.pid).children(recursive=True)
    old[-1].suspend()
    process.kill()
    assert finished(job.start())[0] == 0
    assert all(is_gone(member.pid) for member in old)
    assert job.rows() == list(expected())
    finished(process)


def test_a_resume_after_changes(job):
    kill_everything(job.start(hold=9000))
    script(job.path, JOB.replace("| Map(hold)", "| Map(hold) | Map(dict)"))
    status, _, err = finished(job.start())
    assert status == 1 and "node 'Map(dict)' is new" in err

    script(job.path, JOB.replace('"bad row"', '"a bad row"'))
    data, stat = job.path / "in.csv", (job.path / "in.csv").stat()
    original = data.read_bytes()
    data.write_bytes(original + b"7\n")
    status, _, err = finished(job.start())
    assert status == 1 and "belongs to another job" in err and "in.csv" in err

    data.write_bytes(original)
    os.utime(data, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    status, _, err = finished(job.start())
    assert status == 0 and "the code of node 'Map(check)' has changed" in err
    assert job.rows() == list(expected())


def test_an_exhausted_budget_keeps_its_dead_letters_and_the_job_goes_on(tmp_path):
    def run(step):
        flow = Source(range(1000)) | Map(step, on_error="skip", name="step") | WriteJsonl(tmp_path / "out")
        return Carrier(flow, checkpoint=tmp_path / "state", max_errors=5).run()

    with pytest.raises(TooManyErrors):
        run(lambda n: 1 / 0)
    skipped = collect(ReadDeadLetters(tmp_path / "state"), inline=True)
    assert skipped == list(range(6))
    assert len(run(lambda n: n).dead_letters) == 6
    assert [int(line) for part in (tmp_path / "out").glob("[!.]*") for line in part.open()] == list(
        range(6, 1000)
    )


def training(workers):
    return Source(range(60)) | Shuffle(8) | Filter(lambda n: n % 7, workers=workers) | Batch(4)


def test_a_loop_is_saved_at_every_position():
    with Carrier(training(2)) as carrier:
        states, batches = [(carrier.state_dict(), 0)], []
        for _ in range(4):
            for batch in carrier:
                batches.append(batch)
                if len(batches) <= 13:
                    states.append((pickle.loads(pickle.dumps(carrier.state_dict())), len(batches)))
    assert batches[:13] != batches[13:26]
    with Carrier(training(3)) as second, Carrier(training(1), inline=True) as third:
        for state, position in states:
            second.load_state_dict(state)
            got = list(itertools.islice(second, 2))
            third.load_state_dict(second.state_dict())
            got += [batch for _ in range(3) for batch in third]
            assert len(got) >= 39 - position
            assert got == batches[position : position + len(got)]


def test_an_unordered_loop_resumes_with_the_same_items():
    flow = Source(range(5000)) | Map(str, workers=3, ordered=False)
    with Carrier(flow) as first, Carrier(flow) as second:
        got = list(itertools.islice(first, 1234))
        second.load_state_dict(first.state_dict())
        assert sorted(map(int, got + list(second))) == list(range(5000))


def test_a_loop_is_saved_inside_an_endless_generator():
    flow = Source([10]) | FlatMap(itertools.count)
    with Carrier(flow) as first, Carrier(flow) as second:
        assert list(itertools.islice(first, 5)) == [10, 11, 12, 13, 14]
        second.load_state_dict(first.state_dict())
        assert list(itertools.islice(second, 400_000)) == list(range(15, 400_015))


def test_a_live_generator_resumes_by_skipping():
    with Carrier(Source(iter(range(50_000)))) as first, Carrier(Source(iter(range(50_000)))) as second:
        got = list(itertools.islice(first, 777))
        second.load_state_dict(first.state_dict())
        assert got + list(second) == list(range(50_000))


def test_saved_items_and_state_are_of_the_class_as_it_is_now(tmp_path):
    text = """
        import dataclasses, itertools, pathlib, pickle
        from headrace.engine import Carrier
        from headrace.nodes import Dedup, Map, Source

        @dataclasses.dataclass(frozen=True)
        class Row:
            n: int

        saved = pathlib.Path("saved")
        with Carrier(Source([n % 9 for n in range(90_000)]) | Map(Row) | Dedup(lambda row: row, 9)) as carrier:
            if saved.exists():
                carrier.load_state_dict(pickle.loads(saved.read_bytes()))
                print(list(carrier) == [Row(n) for n in range(3, 9)])
            else:
                list(itertools.islice(carrier, 3))
                saved.write_bytes(pickle.dumps(carrier.state_dict()))
    """
    assert [finished(python(script(tmp_path, text), cwd=tmp_path)) for _ in range(2)] == [
        (0, "", ""),
        (0, "True\n", ""),
    ]


def test_foreign_state_is_refused():
    state = Carrier(training(1), seed=1).state_dict()
    for flow, options, message in [
        (
            Source(range(61)) | Shuffle(8) | Filter(lambda n: n) | Batch(4),
            {},
            r"was 'range\(0, 60\)' and is now",
        ),
        (
            Source(range(60)) | Shuffle(8) | Filter(lambda n: n) | Batch(5),
            {},
            "n of node 'Batch' was 4 and is now 5",
        ),
        (training(1), {"seed": 2}, "the seed was 1 and is now 2"),
    ]:
        with pytest.raises(StatusError, match=message) as caught:
            Carrier(flow, **options).load_state_dict(state)
        assert caught.value.code is Code.FAILED_PRECONDITION
    with pytest.raises(StatusError, match="newer version"):
        Carrier(training(1)).load_state_dict({**state, "format": state["format"] + 1})


def test_a_graph_with_sinks_has_no_state_dict(tmp_path):
    with pytest.raises(GraphError, match="checkpoint="):
        Carrier(Source([1]) | WriteJsonl(tmp_path)).state_dict()


def stored_flow():
    keyed = Scan(lambda total, n: (total + n, total), 0, key=lambda n: f"k{n % 5}", workers=2)
    return Source(lambda: range(20_000)) | keyed | Batch(3, collate=True)


def test_state_stored_by_format_1_still_resumes():
    with Carrier(stored_flow()) as carrier:
        whole = [batch.tolist() for batch in carrier]
        carrier.load_state_dict(pickle.loads((ROOT / "tests/stored/state-1.pickle").read_bytes()))
        assert [batch.tolist() for batch in carrier] == whole[100:]


def test_closing_from_another_thread_is_no_finish(tmp_path):
    def job():
        hold = Map(lambda n: forever() if n == 500 and first_time(tmp_path / "held") else n)
        flow = Source(range(1000)) | hold | WriteJsonl(tmp_path / "out")
        return Carrier(flow, checkpoint=tmp_path / "state", checkpoint_every=0.001)

    carrier = job()
    closer = threading.Thread(target=lambda: (wait_until((tmp_path / "held").exists), carrier.close()))
    closer.start()
    with pytest.raises(HeadraceError, match="closed"):
        carrier.run()
    closer.join()
    assert job().run().resumed
    assert [int(line) for part in (tmp_path / "out").glob("[!.]*") for line in part.open()] == list(
        range(1000)
    )


def test_set_epoch_after_a_break_moves_the_state_on():
    with Carrier(training(1), inline=True) as carrier:
        next(iter(carrier))
        carrier.set_epoch(5)
        state, expected = carrier.state_dict(), list(carrier)
        carrier.load_state_dict(state)
        assert list(carrier) == expected


@pytest.mark.parametrize("make", [np.int64, lambda n: np.full(3, n), lambda n: {"path": Path(str(n))}])
def test_other_items_in_a_list_are_noticed(make):
    with pytest.raises(StatusError, match="checksum of the items"):
        Carrier(Source([make(1)])).load_state_dict(Carrier(Source([make(2)])).state_dict())


@pytest.mark.parametrize("public", [False, pytest.param(True, marks=pytest.mark.public)])
def test_the_purchases_example_with_its_workers_killed_and_killed_whole_twice(job, public, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import demo
    import purchases_plain

    data, rows = SHARED / "data/interactions/purchases.csv.gz", 1_464_471
    if not public:
        data, rows = job.path / "in.csv.gz", 60_000
        demo.generate(data, rows)
    elif not data.exists():
        pytest.skip("the public purchases are not here")
    stops = [rows * sixths // 6 for sixths in range(1, 6)]
    text = f"""
        import sys
        sys.path += {[str(ROOT / "examples"), str(ROOT / "tests")]}
        import purchases, support

        def flow(workers: int):
            return support.gated(purchases.flow({str(data)!r}, "out", workers), support.Gate(".", {stops}))
    """
    script(job.path, text)

    process, restarts = job.start("2"), collections.Counter()
    for stop in stops[:3]:
        wait_until((job.path / str(stop)).exists)
        [supervisor] = psutil.Process(process.pid).children()
        wait_until(lambda supervisor=supervisor: len(supervisor.children()) == 6)
        for interceptor in sorted(supervisor.children(), key=lambda each: each.name() == "gate"):
            interceptor.kill()
            line = next(line for line in process.stderr if "restarting" in line)
            restarts[re.search("node '(.*)'", line)[1]] += 1
    assert restarts == {"ReadCsv-split": 3, "ReadCsv": 3, "history": 6, "gate": 3, "WriteJsonl": 3}
    for stop, workers in zip(stops[3:], "53", strict=True):
        wait_until((job.path / str(stop)).exists)
        job.await_checkpoints(2)
        kill_everything(process)
        process = job.start(workers)
    assert finished(process)[0] == 0

    purchases_plain.convert(data, job.path / "plain")
    written = b"".join(part.read_bytes() for part in sorted((job.path / "out").glob("[!.]*")))
    assert hash(written) == hash((job.path / "plain").read_bytes())
