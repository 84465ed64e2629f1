"""The journal and the checkpoint store on a real disk."""

import contextlib
import os
import resource
import threading

import pytest

from headrace.storage import CheckpointStore, Code, StatusError, checkpoints
from headrace.storage.disk import Reading
from headrace.storage.journal import Journal, read_journal

EDITS = [b"first", b"second edit", b"third"]


@pytest.fixture
def path(tmp_path):
    with contextlib.closing(Journal(tmp_path / "test.journal")) as journal:
        journal.recover()
        journal.rewrite(b"mirror")
        for edit in EDITS:
            journal.append(edit)
    return journal.path


def recovered(path):
    with contextlib.closing(Journal(path)) as journal:
        return list(map(bytes, journal.recover().edits))


def refusal(action, *arguments):
    with pytest.raises(StatusError) as caught:
        action(*arguments)
    return caught.value


def test_a_cut_at_any_byte_keeps_the_whole_edits_before_it(path):
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        if b"mirror" in whole[:size]:
            assert recovered(path) == [edit for edit in EDITS if edit in whole[:size]]
        else:
            assert refusal(recovered, path).code == Code.DATA_LOSS


def test_damage_at_any_byte_is_refused_untouched_or_is_harmless(path):
    whole, harmless = path.read_bytes(), 0
    for at in range(len(whole)):
        damaged = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        path.write_bytes(damaged)
        try:
            assert recovered(path) == EDITS
            harmless += 1
        except StatusError as error:
            assert str(path) in str(error) and path.read_bytes() == damaged
    assert harmless == 5 * 8  # the seals


def test_a_newer_format_is_refused_untouched(path):
    path.write_bytes(newer := b"headrace\3" + path.read_bytes()[9:])
    error = refusal(recovered, path)
    assert error.code == Code.FAILED_PRECONDITION and "version 3" in str(error)
    assert path.read_bytes() == newer


def test_a_read_that_a_writer_overtook_is_not_damage(path, monkeypatch):
    read, gaps = Reading.read, [b"second edit"]

    def overtaken(*arguments):
        data = read(*arguments)
        return data.replace(gaps[0], bytes(len(gaps.pop()))) if gaps and gaps[0] in data else data

    monkeypatch.setattr(Reading, "read", overtaken)
    assert read_journal(path).edits == EDITS and not gaps


def test_compaction_keeps_the_permissions(path):
    path.chmod(0o640)
    with contextlib.closing(Journal(path)) as journal:
        journal.recover()
        journal.rewrite(b"new")
    assert path.stat().st_mode & 0o777 == 0o640


def test_checkpoints_are_private_and_only_the_last_is_kept(tmp_path):
    folder = tmp_path / "new" / "state"
    with contextlib.closing(CheckpointStore(folder)) as store:
        assert store.load() is None
        for number in range(5):
            store.save(bytes([number]) * 100_000)
    with contextlib.closing(CheckpointStore(folder)) as store:
        assert store.load() == b"\4" * 100_000
    assert sum(path.stat().st_size for path in folder.iterdir()) < 101_000
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


def test_a_checkpoint_of_the_first_format_still_loads(tmp_path):
    written = "686561647261636501000000d7f94595ec3f71410500000000000000e79b168c7361766564d7f94595ec3f7141"
    (tmp_path / "checkpoint.journal").write_bytes(bytes.fromhex(written))
    with contextlib.closing(CheckpointStore(tmp_path)) as store:
        assert store.load() == b"saved"


def test_an_open_folder_is_made_private_unless_it_has_other_uses(tmp_path):
    tmp_path.chmod(0o777)
    CheckpointStore(tmp_path).close()
    assert tmp_path.stat().st_mode & 0o777 == 0o700
    tmp_path.chmod(0o777)
    (tmp_path / "notes.txt").touch()
    assert refusal(CheckpointStore, tmp_path).code == Code.PERMISSION_DENIED
    assert tmp_path.stat().st_mode & 0o777 == 0o777


def test_the_folder_of_another_user_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    assert "another user" in str(refusal(CheckpointStore, tmp_path))


def test_a_second_job_is_refused(tmp_path):
    with contextlib.closing(CheckpointStore(tmp_path)):
        assert "locked" in str(refusal(CheckpointStore, tmp_path))


def test_a_rerun_waits_for_the_processes_that_hold_the_fence(tmp_path, monkeypatch):
    with contextlib.closing(CheckpointStore(tmp_path)) as store:
        inherited = os.dup(store.fence)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_FENCE_WAIT_S", 0)
        assert "still alive" in str(refusal(CheckpointStore, tmp_path))
    dying = threading.Timer(0.05, os.close, [inherited])
    dying.start()
    CheckpointStore(tmp_path).close()
    dying.join()


def test_a_save_that_does_not_fit_leaves_the_last_one(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.closing(CheckpointStore(tmp_path)) as store:
        store.save(b"small")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        try:
            error = refusal(store.save, bytes(2 << 20))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert error.code == Code.RESOURCE_EXHAUSTED and str(tmp_path) in str(error)
        assert store.load() == b"small" and not list(tmp_path.glob("*.writing"))
