"""A sink of an earlier attempt lives on beside the resumed job, and must change nothing."""

import contextlib
import copy
import os
from pathlib import Path

import numpy as np
import pytest

from headrace.engine import Context, Job, StatusError
from headrace.nodes import WriteJsonl, WriteNpy, WriteParquet


def attempt(number):
    return Job("ab", checkpointed=True, resumed=number > 0, attempt=number)


def started(sink, job, state=None):
    sink.open(Context("sink", 0, 1, job))
    sink.restore(copy.deepcopy(state or sink.snapshot()))
    return sink


def write(sink, numbers):
    assert not list(sink.process_frame([{"n": np.int64(number)} for number in numbers]))
    return copy.deepcopy(sink.snapshot())


def end(sink):
    sink.finish()
    sink.commit(sink.snapshot())


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def unbroken(make, folder, count, job_id="ab"):
    job = Job(job_id)
    with make(folder).claim(job), contextlib.closing(started(make(folder), job)) as sink:
        write(sink, range(count))
        end(sink)
    return files(folder)


def jsonl(folder):
    return WriteJsonl(folder, rows_per_file=4, overwrite=True)


@pytest.mark.parametrize("replacing", [False, True])
@pytest.mark.parametrize("kind", [WriteJsonl, WriteNpy, WriteParquet])
@pytest.mark.parametrize("old_attempt", [0, 1])
def test_an_old_sink_that_keeps_going_changes_nothing(tmp_path, kind, replacing, old_attempt):
    def make(folder):
        return kind(folder, rows_per_file=4, overwrite=True)

    out = tmp_path / "out"
    if replacing:
        unbroken(make, out, 30, "cd")
    if old_attempt:
        with make(out).claim(attempt(0)):
            pass
    with make(out).claim(attempt(old_attempt)):
        old = started(make(out), attempt(old_attempt))
        state = write(old, range(5))

    def haunt(*acts):
        before = files(out)
        for act in acts:
            with contextlib.suppress(OSError, StatusError):
                act()
        assert files(out) == before

    job = attempt(old_attempt + 1)
    with make(out).claim(job), contextlib.closing(started(make(out), job, state)) as new:
        write(new, [5, 6])
        ended = {**state, "ended": True}
        haunt(lambda: write(old, [-1]), old.finish, lambda: old.commit(state), lambda: write(old, [-2] * 9))
        write(new, range(7, 10))
        end(new)
        haunt(lambda: old.commit(ended), lambda: old.restore(state), old.close)
        haunt(lambda: started(make(out), attempt(old_attempt)))
        job.finished = True
    assert files(out) == unbroken(make, tmp_path / "calm", 10)


@pytest.mark.parametrize("pause", range(7))
def test_an_old_sink_paused_before_any_change_of_the_view_fails_there(tmp_path, monkeypatch, pause):
    """It has two manifests to write, three old parts to remove and two to publish. The resume comes before one."""
    out, changes = tmp_path / "out", []
    unbroken(jsonl, out, 12, "cd")
    with jsonl(out).claim(attempt(0)):
        old = started(jsonl(out), attempt(0))
        write(old, range(5))
        old.finish()
        state = copy.deepcopy(old.snapshot())

    def pausing(act):
        def paused(*paths):
            if any(path.parent in (out, out / ".headrace") for path in paths):
                changes.append(paths)
                if len(changes) == pause + 1:
                    monkeypatch.undo()
                    job = attempt(1)
                    with jsonl(out).claim(job), contextlib.closing(jsonl(out)) as new:
                        started(new, job, state).commit(state)
                        job.finished = True
            return act(*paths)

        return paused

    monkeypatch.setattr(Path, "rename", pausing(Path.rename))
    with pytest.raises(FileNotFoundError), contextlib.closing(old):
        old.commit(state)
    assert len(changes) == pause + 1 and files(out) == unbroken(jsonl, tmp_path / "calm", 5)


def test_a_handle_of_the_old_staging_folder_is_of_no_use(tmp_path):
    with jsonl(tmp_path).claim(attempt(0)), contextlib.closing(started(jsonl(tmp_path), attempt(0))) as old:
        write(old, range(5))
    handle = os.open(tmp_path / ".headrace-ab", os.O_RDONLY)
    with jsonl(tmp_path).claim(attempt(1)), pytest.raises(FileNotFoundError):
        os.unlink("part-00000-0000000.jsonl.spool", dir_fd=handle)
    os.close(handle)


@pytest.mark.parametrize("renames", range(5))
def test_a_claim_that_was_cut_short_can_be_repeated(tmp_path, monkeypatch, renames):
    out, rename, left = tmp_path / "out", Path.rename, iter(range(renames))
    with jsonl(out).claim(attempt(0)), contextlib.closing(started(jsonl(out), attempt(0))) as old:
        state = write(old, range(5))
    assert (out / ".headrace-ab").is_dir()  # as earlier releases leave it

    def failing(path, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(Path, "rename", failing)
        with jsonl(out).claim(attempt(1)):
            pass
    with pytest.raises(StatusError, match="unfinished job"), WriteJsonl(out).claim(Job("cd")):
        pass
    job = attempt(1)
    with jsonl(out).claim(job), contextlib.closing(started(jsonl(out), job, state)) as new:
        end(new)
        job.finished = True
    assert files(out) == unbroken(jsonl, tmp_path / "calm", 5)


def test_an_old_sink_that_was_copying_its_spool_changes_nothing(tmp_path):
    out = tmp_path / "out"
    with jsonl(out).claim(attempt(0)), contextlib.closing(started(jsonl(out), attempt(0))) as old:
        state = write(old, range(5))
    with jsonl(out).claim(attempt(1)):
        unfinished_copy = (out / ".headrace-ab.1/copying").open("wb")
    job = attempt(2)
    with jsonl(out).claim(job), contextlib.closing(started(jsonl(out), job, state)) as new:
        with unfinished_copy:
            unfinished_copy.write(b"late")
        end(new)
        job.finished = True
    assert files(out) == unbroken(jsonl, tmp_path / "calm", 5)
