import copy
import errno
import os
import resource
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import under_kills

from headrace.engine import Carrier, Code, Context, GraphError, Job, StatusError
from headrace.nodes import (
    Columns,
    FileSink,
    Map,
    Source,
    WriteCsv,
    WriteJsonl,
    WriteNpy,
    WriteParquet,
    WriteTFRecord,
)


def contents(folder):
    """All but the folder of the manifest."""
    paths = sorted(set(folder.iterdir()) - {folder / ".headrace"})
    return {path.name: path.is_file() and path.read_bytes() for path in paths}


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


def numbers(folder):
    return [int(line) for data in visible(folder).values() for line in data.split()]


def write(items, folder, checkpoint=None, **options):
    job = Source(items) | WriteJsonl(folder, **options)
    return Carrier(job, inline=True, checkpoint=checkpoint).run()


def refusal(call, *args, **options):
    with pytest.raises(StatusError) as caught:
        call(*args, **options)
    return caught.value


def run_until(stop, folder, checkpoint=None, **options):
    """Write 0 to 9,999, failing at `stop`. A checkpoint is taken whenever one can be."""

    def step(number):
        if number == stop:
            raise KeyError(number)
        return number

    job = Source(range(10_000)) | Map(step, buffer=200) | WriteJsonl(folder, rows_per_file=1000, **options)
    carrier = Carrier(
        job, inline=True, checkpoint=checkpoint, checkpoint_every=0, allow_changes=True
    )  # of `stop`
    if stop is None:
        return carrier.run()
    with pytest.raises(KeyError):
        carrier.run()
    return None


def test_files_roll_by_rows_or_bytes_and_sort_in_order(tmp_path):
    write(range(25), tmp_path / "rows", rows_per_file=2)
    assert len(contents(tmp_path / "rows")) == 13 and numbers(tmp_path / "rows") == list(range(25))
    write(range(100, 110), tmp_path / "bytes", bytes_per_file=10)
    assert list(map(len, contents(tmp_path / "bytes").values())) == [12, 12, 12, 4]


def test_no_items_leave_an_empty_folder(tmp_path):
    write([], tmp_path / "a" / "b")
    assert contents(tmp_path / "a" / "b") == {}


def test_each_epoch_has_its_own_files_and_none_is_written_twice(tmp_path):
    with Carrier(Source(range(3)) | WriteJsonl(tmp_path), inline=True) as carrier:
        carrier.run()
        carrier.run()
        carrier.set_epoch(0)
        assert refusal(carrier.run).code == Code.ALREADY_EXISTS
    assert list(contents(tmp_path)) == ["part-00000-0000000.jsonl", "part-00001-0000000.jsonl"]
    assert numbers(tmp_path) == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("name", ["part-00000-0000000.csv", "mine.jsonl"])
def test_other_output_is_refused_and_left_alone(tmp_path, name):
    (tmp_path / name).write_text("7\n")
    error = refusal(write, [1], tmp_path)
    assert error.code == Code.ALREADY_EXISTS and name in error.message
    assert contents(tmp_path) == {name: b"7\n"} and os.listdir(tmp_path) == [name]


def test_overwrite_deletes_only_part_files(tmp_path):
    write(range(9), tmp_path, rows_per_file=2)
    for name in "mine.jsonl", "part-1.txt", ".hidden":
        (tmp_path / name).write_text("7")
    write([1], tmp_path, overwrite=True)
    mine = dict.fromkeys(["mine.jsonl", "part-1.txt", ".hidden"], b"7")
    assert contents(tmp_path) == {**mine, "part-00000-0000000.jsonl": b"1\n"}


@pytest.mark.parametrize("checkpointed", [False, True])
def test_old_output_stays_until_the_new_is_whole(tmp_path, checkpointed):
    out, checkpoint = tmp_path / "out", tmp_path / "state" if checkpointed else None
    write(range(-20, 0), out, rows_per_file=1)
    run_until(9000, out, checkpoint, overwrite=True)
    assert numbers(out) == list(range(-20, 0))
    run_until(None, out, checkpoint, overwrite=True)
    assert numbers(out) == list(range(10_000)) and len(contents(out)) == 10


def test_two_jobs_cannot_share_a_folder(tmp_path):
    with Carrier(Source([1]) | WriteJsonl(tmp_path), inline=True) as first:
        first.run()
        assert "another sink is writing" in refusal(write, [2], tmp_path, overwrite=True).message
    assert contents(tmp_path) == {"part-00000-0000000.jsonl": b"1\n"}


def test_an_unfinished_job_keeps_its_folder_unless_overwritten(tmp_path):
    out, state = tmp_path / "out", tmp_path / "state"
    run_until(500, out, state)
    assert "unfinished job" in refusal(write, [1], out).message
    write([1], out, overwrite=True)
    assert refusal(run_until, None, out, state, overwrite=True).code == Code.FAILED_PRECONDITION
    assert contents(out) == {"part-00000-0000000.jsonl": b"1\n"}


def test_the_staging_of_a_killed_job_without_checkpoint_is_cleared(tmp_path):
    (tmp_path / ".headrace-0123456789ab").mkdir()
    (tmp_path / ".headrace-0123456789ab" / "part-00000-0000000.jsonl.spool").write_text("9")
    write([1], tmp_path)
    assert contents(tmp_path) == {"part-00000-0000000.jsonl": b"1\n"}


def test_a_finished_job_writes_nothing_more(tmp_path):
    write(range(5), tmp_path / "out", tmp_path / "state")
    assert write(range(5), tmp_path / "out", tmp_path / "state").already_finished
    assert contents(tmp_path / "out") == {"part-00000-0000000.jsonl": b"0\n1\n2\n3\n4\n"}


def opened(sink, job):
    sink.open(Context("sink", 0, 1, job))
    sink.restore(sink.snapshot())
    return sink


def saved(sink):
    return copy.deepcopy(sink.snapshot())


@pytest.mark.parametrize("lost", ["folder", "part-00000-0000000.jsonl", ".*/*.spool"])
def test_a_resume_that_lacks_some_of_its_output_is_refused(tmp_path, lost):
    job = Job("ab", checkpointed=True)
    sink = WriteJsonl(tmp_path / "out", rows_per_file=2)
    with sink.claim(job):
        assert not list(opened(sink, job).process_frame([1, 2, 3]))
        state = saved(sink)
        sink.commit(state)
        sink.close()
    shutil.rmtree(sink.folder) if lost == "folder" else next(sink.folder.glob(lost)).unlink()
    job.resumed = True
    with pytest.raises(StatusError, match="is gone from"), sink.claim(job):
        sink.open(Context("sink", 0, 1, job))
        sink.restore(state)


def test_a_resume_with_smaller_files_writes_each_row_once(tmp_path):
    job = Job("ab", checkpointed=True)
    first, second = WriteJsonl(tmp_path), WriteJsonl(tmp_path, rows_per_file=2)
    with first.claim(job):
        assert not list(opened(first, job).process_frame(range(5)))
        state = saved(first)
        first.close()
        second.open(Context("sink", 0, 1, job))
        second.restore(state)
        assert not list(second.process_frame(range(5, 10)))
        second.finish()
        second.commit(saved(second))
        second.close()
    assert numbers(tmp_path) == list(range(10))


def test_a_job_killed_just_before_its_clean_up_does_not_pass_for_unfinished(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        write([1], tmp_path / "out", tmp_path / "state")
    assert "already holds output" in refusal(write, [2], tmp_path / "out").message


def row(number):
    """Its fields come late and widen, and its text varies in length."""
    return {
        "id": number,
        "text": "é" * (number % 7),
        "x": None if number < 3 else number if number < 6 else 0.5,
    }


SINKS = {
    "jsonl": (WriteJsonl, row),
    "csv": (WriteCsv, row),
    "parquet": (WriteParquet, row),
    "npy": (WriteNpy, lambda number: np.full(3, number)),
    "tfrecord": (WriteTFRecord, lambda number: b"%d" % number),
    "tfrecord.gz": (lambda *a, **k: WriteTFRecord(*a, compression="gzip", **k), lambda n: b"%d" % n),
}
STEPS = st.lists(
    st.integers(1, 40) | st.sampled_from(["snapshot", "commit", "restart", "resume"]), max_size=16
)


@pytest.mark.parametrize("kind", SINKS)
@given(steps=STEPS)
def test_files_do_not_depend_on_frames_snapshots_or_crashes(tmp_path_factory, kind, steps):
    make, item = SINKS[kind]
    items = [item(number) for number in range(60)]

    def run(steps):
        folder, job = tmp_path_factory.mktemp("out"), Job("ab")
        with make(folder).claim(job):
            sink = opened(make(folder, bytes_per_file=400), job)
            position, views = 0, []
            latest = durable = 0, saved(sink)
            for step in [*steps, len(items)]:
                if step == "snapshot":
                    latest = position, saved(sink)
                elif step == "commit":
                    durable = latest
                    sink.commit(durable[1])
                elif step in ("restart", "resume"):
                    sink.close()
                    position, state = latest = latest if step == "restart" else durable
                    sink = make(folder, bytes_per_file=400)
                    sink.open(Context("sink", 0, 1, job))
                    sink.restore(copy.deepcopy(state))
                    sink.commit(durable[1])
                else:
                    assert not list(sink.process_frame(items[position : position + step]))
                    position += step
                views.append({path.name: path.read_bytes() for path in folder.glob("part-*")})
            sink.finish()
            sink.commit(saved(sink))
            sink.close()
        files = contents(folder)
        assert all(view.items() <= files.items() for view in views)
        return files

    if kind not in _ROW_BY_ROW:
        _ROW_BY_ROW[kind] = run([1] * len(items))
    assert len(_ROW_BY_ROW[kind]) > 1 and run(steps) == _ROW_BY_ROW[kind]


_ROW_BY_ROW = {}


def test_all_sinks_under_kills(tmp_path):
    def flows(folder):
        source = Source(range(30_000))
        return [
            source | Map(item, name=f"rows {kind}") | make(folder / kind, bytes_per_file=50_000, name=kind)
            for kind, (make, item) in SINKS.items()
            if kind != "tfrecord.gz"
        ]

    Carrier(*flows(tmp_path / "calm"), inline=True).run()
    under_kills(*flows(tmp_path / "killed"), at=[100, 12_000, 25_000])
    for folder in (tmp_path / "calm").iterdir():
        assert len(contents(folder)) > 3
        assert contents(tmp_path / "killed" / folder.name) == contents(folder)


JOB = """
    import os, signal, sys, time
    from pathlib import Path
    from headrace.engine import Carrier
    from headrace.nodes import Map, Source, WriteJsonl, WriteParquet

    folder, fatal, caller = Path(sys.argv[1]), os.environ["FATAL"], os.getpid()

    def step(number):
        if (folder / "parquet" / fatal).exists():
            os.kill(caller, signal.SIGKILL)
        if number > 19_000 and fatal != "none":
            time.sleep(0.01)  # the job must outlast the checkpoint that publishes the file
        return {"id": number}

    rows = Source(range(25_000)) | Map(step, workers=int(sys.argv[2]))
    sinks = WriteJsonl(folder / "jsonl", rows_per_file=3000), WriteParquet(folder / "parquet", rows_per_file=2000)
    Carrier(*(rows | sink for sink in sinks), checkpoint=folder / "state", checkpoint_every=0.01).run()
"""


def test_the_whole_job_killed_twice_ends_like_an_unbroken_one(tmp_path):
    def run(folder, fatal, workers):
        command = [sys.executable, "-c", textwrap.dedent(JOB), tmp_path / folder, str(workers)]
        return subprocess.run(command, capture_output=True, check=False, env={**os.environ, "FATAL": fatal})

    assert run("calm", "none", 1).returncode == 0
    for number, workers in (0, 1), (8, 2):
        assert run("killed", f"part-00000-{number:07}.parquet", workers).returncode == -9
        for kind in "jsonl", "parquet":
            assert visible(tmp_path / "killed" / kind).items() < contents(tmp_path / "calm" / kind).items()
    last = run("killed", "none", 3)
    assert last.returncode == 0, last.stderr
    for kind in "jsonl", "parquet":
        assert contents(tmp_path / "killed" / kind) == contents(tmp_path / "calm" / kind)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_full_disk_stops_the_job_skips_nothing_and_can_be_resumed(tmp_path, on_error):
    def job(room):
        class Cramped(WriteJsonl):
            def open(self, ctx):
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
                super().open(ctx)

        sink = Cramped(tmp_path / "out", on_error=on_error)
        return Carrier(Source(range(20_000)) | sink, checkpoint=tmp_path / "state", checkpoint_every=0)

    with pytest.raises(OSError, match=str(tmp_path / "out")) as caught:
        job(70_001).run()
    assert caught.value.errno == errno.EFBIG and not visible(tmp_path / "out")
    assert not job(2**62).run().dead_letters
    assert numbers(tmp_path / "out") == list(range(20_000))


def test_a_bad_row_is_named_or_skipped_alone(tmp_path):
    items = [{"a": 1.0}, Columns(a=[2.0, np.nan, 3.0]), {"a": b"raw"}, {"a": 4.0}]
    with pytest.raises(TypeError, match="bytes") as caught:
        write(items[2:], tmp_path)
    assert "b'raw'" in str(caught.value.__notes__) and contents(tmp_path) == {}
    assert [letter.position for letter in write(items, tmp_path, on_error="skip").dead_letters] == [1, 2]
    assert list(contents(tmp_path).values()) == [b'{"a":1.0}\n{"a":2.0}\n{"a":3.0}\n{"a":4.0}\n']


class WriteShouts(FileSink):
    suffix = ".txt"

    def header(self, rows):
        return b"%3d lines\n" % rows

    def encode(self, rows):
        return "".join(f"{row}\n" for row in rows).encode()

    def convert(self, spool, target):
        target.write_bytes(spool.read_bytes().upper())


def test_a_users_own_sink(tmp_path):
    Carrier(Source(list("abc")) | WriteShouts(tmp_path, rows_per_file=2), inline=True).run()
    assert list(contents(tmp_path).values()) == [b"  2 LINES\nA\nB\n", b"  1 LINES\nC\n"]


def test_a_header_that_grows_is_refused_before_it_covers_rows(tmp_path):
    class Growing(WriteShouts):
        def header(self, rows):
            return b"%d lines\n" % rows

    for on_error in "raise", "skip":
        with pytest.raises(GraphError, match="equally long"):
            Carrier(
                Source(range(15)) | Growing(tmp_path, rows_per_file=10, on_error=on_error), inline=True
            ).run()
        assert contents(tmp_path) == {}


def test_no_file_is_published_after_one_that_failed_to_convert(tmp_path):
    class Failing(WriteShouts):
        def convert(self, spool, target):
            super().convert(spool, target)
            if b"b" in spool.read_bytes():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(OSError, match="No space"):
        Carrier(Source(list("abc")) | Failing(tmp_path, rows_per_file=1), inline=True).run()
    assert list(contents(tmp_path).values()) == [b"  1 LINES\nA\n"]


def test_mistakes_in_the_set_up_are_named(tmp_path):
    (tmp_path / "file").touch()
    assert "is a file" in refusal(write, [1], tmp_path / "file").message
    with pytest.raises(GraphError, match="local folder"):
        WriteJsonl("s3://bucket/out")
    with pytest.raises(GraphError, match="rows_per_file"):
        WriteJsonl(tmp_path, rows_per_file=0)
    with pytest.raises(GraphError, match="does not define encode"):
        FileSink(tmp_path)
