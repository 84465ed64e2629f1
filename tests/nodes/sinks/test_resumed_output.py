"""What a resume, a rerun of a finished job and a restart make of the output folder."""

import contextlib
import copy
import fcntl
import os
import shutil
import stat
from pathlib import Path

import pytest

from headrace.engine import Carrier, Code, Context, Job, StatusError
from headrace.nodes import ReadJsonl, Source, WriteCsv, WriteJsonl, WriteNpy, WriteParquet, WriteTFRecord

ROWS = [{"n": number} for number in range(9)]
KINDS = [WriteJsonl, WriteCsv, WriteNpy, WriteParquet]


def interrupted(folder, kind=WriteJsonl, **options):
    """The state of a job that has two finished files, a full spool, and a row in the next, and then went further."""
    job, sink = Job("ab", checkpointed=True), kind(folder, rows_per_file=2, **options)
    with sink.claim(job), contextlib.closing(sink):
        sink.open(Context("sink", 0, 1, job))
        sink.restore(sink.snapshot())
        assert not list(sink.process_frame(ROWS[:4]))
        sink.commit(sink.snapshot())
        assert not list(sink.process_frame(ROWS[4:7]))
        state = copy.deepcopy(sink.snapshot())
        assert not list(sink.process_frame(ROWS[7:]))
    return state


def resume(folder, state, kind=WriteJsonl):
    job, sink = Job("ab", checkpointed=True, resumed=True, attempt=1), kind(folder, rows_per_file=2)
    with sink.claim(job):
        sink.open(Context("sink", 0, 1, job))
        with contextlib.closing(sink):
            sink.restore(state)
            assert not list(sink.process_frame(ROWS[7:]))
            sink.finish()
            sink.commit(sink.snapshot())
        job.finished = True


def run(folder, checkpoint=None, kind=WriteJsonl, rows=ROWS, **options):
    flow = Source(rows) | kind(folder, rows_per_file=2, **options)
    return Carrier(flow, inline=True, checkpoint=checkpoint).run()


def parts(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def part(folder, number):
    [path] = folder.rglob(f"part-00000-{number:07}*")
    return path


def as_of_0_2(folder, state=None):
    """Take away all that version 0.2 did not write."""
    shutil.rmtree(folder / ".headrace")
    for path in folder.glob(".headrace-*/sizes"):
        path.unlink()
    if state is None:
        return None
    tail = {name: state["tail"][name] for name in ("number", "rows", "size", "length")}
    return {"format": 1, "tail": tail, "ended": state["ended"], "layout": state["layout"]}


def empty(path):
    os.truncate(path, 0)


def shorten(path):
    os.truncate(path, path.stat().st_size // 2 - 1)


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


def loses_data(*words):
    return pytest.raises(StatusError, match=".*".join(["^DATA_LOSS", *words, "restart=True", "--restart"]))


@pytest.mark.parametrize("kind", KINDS)
def test_sound_output_resumes_also_in_another_place(tmp_path, kind):
    state = interrupted(tmp_path / "out", kind)
    resume((tmp_path / "out").rename(tmp_path / "moved"), state, kind)
    run(tmp_path / "calm", kind=kind)
    assert parts(tmp_path / "moved") == parts(tmp_path / "calm")
    with loses_data("is gone"):
        resume(tmp_path / "elsewhere", state, kind)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("kind", [WriteCsv, WriteParquet])
@pytest.mark.parametrize(
    ("number", "damage"),
    [(number, damage) for number in (1, 2, 3) for damage in (Path.unlink, empty, shorten)]
    + [(2, zero), (3, zero)],
)
def test_a_resume_notices_a_damaged_file_or_spool(tmp_path, kind, overwrite, number, damage):
    if overwrite:
        run(tmp_path, rows=[1])
    state = interrupted(tmp_path, kind, overwrite=overwrite)
    damage(path := part(tmp_path, number))
    with loses_data(path.name.removesuffix(".spool")):
        resume(tmp_path, state, kind)


def test_a_resume_notices_a_damaged_header(tmp_path):
    state = interrupted(tmp_path, WriteCsv)
    with part(tmp_path, 2).open("r+b") as spool:
        spool.write(b"m")
    with loses_data():
        resume(tmp_path, state, WriteCsv)


@pytest.mark.parametrize("damage", [None, Path.unlink, empty])
def test_output_of_0_2_resumes_and_is_checked_as_far_as_it_can_be(tmp_path, damage):
    state = as_of_0_2(tmp_path, interrupted(tmp_path))
    if damage:
        damage(part(tmp_path, 1))
    with loses_data() if damage else contextlib.nullcontext():
        resume(tmp_path, state)
        assert list(Carrier(ReadJsonl(tmp_path), inline=True)) == ROWS


@pytest.mark.parametrize(
    "damage",
    [
        shutil.rmtree,
        lambda out: shutil.rmtree(out) or out.mkdir(),
        lambda out: [path.unlink() for path in out.glob("part-*")],
        lambda out: part(out, 2).unlink(),
        lambda out: empty(part(out, 4)),
    ],
)
@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_finished_job_whose_output_is_damaged_is_refused(tmp_path, damage, has_manifest):
    out, state = tmp_path / "out", tmp_path / "state"
    run(out, state)
    if not has_manifest:
        as_of_0_2(out)
    assert run(out, state).already_finished
    damage(out)
    before = sorted(tmp_path.rglob("*"))
    with loses_data():
        run(out, state)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("empty_file", [False, True])
def test_a_finished_job_without_rows_stays_finished(tmp_path, empty_file):
    for again in False, True:
        report = run(tmp_path / "out", tmp_path / "state", rows=[], empty_file=empty_file)
        assert report.already_finished == again


def test_a_finished_job_does_not_take_another_jobs_output_for_its_own(tmp_path):
    run(tmp_path / "out", tmp_path / "state")
    run(tmp_path / "out", overwrite=True)
    with pytest.raises(StatusError, match=r"another job.*restart=True"):
        run(tmp_path / "out", tmp_path / "state")


@pytest.mark.parametrize("kind", [*KINDS, WriteTFRecord])
def test_another_folder_makes_another_job(tmp_path, kind):
    run(tmp_path / "out", tmp_path / "state", kind, rows=[])
    assert run(tmp_path / "state/../out", tmp_path / "state", kind, rows=[]).already_finished
    with pytest.raises(StatusError, match=r"folder of node .* was .*out.* and is now .*other"):
        run(tmp_path / "other", tmp_path / "state", kind, rows=[])


def restart(folder, replaces="ab"):
    with WriteJsonl(folder).claim(Job("cd", checkpointed=True, replaces=replaces)):
        pass


@pytest.mark.parametrize("kind", [WriteJsonl, WriteCsv])
@pytest.mark.parametrize("left", ["unfinished", "finished", "unfinished by 0.2"])
def test_a_restart_removes_what_the_replaced_job_wrote(tmp_path, left, kind):
    (tmp_path / "notes.txt").write_text("mine")
    state = interrupted(tmp_path, kind)
    if left == "finished":
        resume(tmp_path, state, kind)
    elif left == "unfinished by 0.2":
        as_of_0_2(tmp_path)
    with pytest.raises(StatusError, match="ALREADY_EXISTS"):
        restart(tmp_path, replaces="ef")
    restart(tmp_path)
    assert sorted(os.listdir(tmp_path)) == [".headrace", ".headrace-cd", "notes.txt"]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_restart_keeps_the_files_that_the_replaced_job_was_to_overwrite(tmp_path, has_manifest):
    run(tmp_path)
    interrupted(tmp_path, overwrite=True)
    if not has_manifest:
        as_of_0_2(tmp_path)
    before = parts(tmp_path)
    with pytest.raises(StatusError, match="overwrite=True"):
        restart(tmp_path)
    assert parts(tmp_path) == before


def test_a_restart_removes_nothing_beside_a_part_that_the_user_added(tmp_path):
    resume(tmp_path, interrupted(tmp_path))
    (tmp_path / "part-00000-0000099.jsonl").write_text("1\n")
    with pytest.raises(StatusError, match="such as part-00000-0000099"):
        restart(tmp_path)
    assert len(parts(tmp_path)) == 6


def test_a_restart_that_was_cut_short_can_be_repeated(tmp_path, monkeypatch):
    def unlink(path, **_):
        if path.name.startswith("part-"):
            os.unlink(path)
            raise KeyboardInterrupt

    as_of_0_2(tmp_path, interrupted(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "unlink", unlink)
        restart(tmp_path)
    with pytest.raises(StatusError, match="is unfinished"):
        ReadJsonl(tmp_path)
    with WriteJsonl(tmp_path).claim(Job("ef", checkpointed=True, replaces="ab")):
        assert sorted(os.listdir(tmp_path)) == [".headrace", ".headrace-ef"]


def test_a_second_job_is_refused_where_other_hosts_see_no_lock_on_a_folder(tmp_path, monkeypatch):
    def as_on_nfs(fd, operation, flock=fcntl.flock):
        if stat.S_ISREG(os.fstat(fd).st_mode):
            assert fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_RDWR
            flock(fd, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    with WriteJsonl(tmp_path).claim(Job("ab")), pytest.raises(StatusError, match="another sink") as caught:
        run(tmp_path)
    assert caught.value.code == Code.FAILED_PRECONDITION
