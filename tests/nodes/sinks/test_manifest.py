"""An output folder says what it holds, and readers believe it."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from support import finished, python, script

from headrace.engine import Carrier, Code, StatusError
from headrace.nodes import Map, ReadJsonl, ReadLines, Source, WriteJsonl, WriteParquet

FIRST, SECOND = "part-00000-0000000.jsonl", "part-00000-0000001.jsonl"


def write(items, folder, **options):
    Carrier(Source(items) | WriteJsonl(folder, rows_per_file=2, **options), inline=True).run()


def read(paths, **options):
    with Carrier(ReadJsonl(paths, **options), inline=True) as carrier:
        return list(carrier)


def refusal(paths):
    with pytest.raises(StatusError) as caught:
        ReadJsonl(paths)
    assert "allow_incomplete=True" in caught.value.message
    return caught.value


def is_unfinished(paths):
    error = refusal(paths)
    return error.code == Code.FAILED_PRECONDITION and "is unfinished" in error.message


def failing_once_there_is(path):
    def step(number):
        if path.exists():
            raise KeyError(number)
        return number

    return Source(range(10**9)) | Map(step, buffer=200)


def fail(folder, once_there_is=SECOND, **options):
    flow = failing_once_there_is(folder / once_there_is) | WriteJsonl(folder, rows_per_file=5000, **options)
    with pytest.raises(KeyError):
        Carrier(flow, inline=True).run()


def test_the_folder_of_a_failed_job_is_refused_however_it_is_named(tmp_path, monkeypatch):
    out = tmp_path / "day=2"
    write([1], tmp_path / "day=1")
    fail(out)
    parts = sorted(out.glob("part-*"))
    for paths in out, tmp_path, out / "*.jsonl", tmp_path / "**/part-*", tmp_path / "day=*", parts, parts[:1]:
        assert is_unfinished(paths)
    assert read(out, allow_incomplete=True) == list(range(5000 * len(parts)))
    assert read(parts[0]) == list(range(5000))
    monkeypatch.chdir(out)
    assert is_unfinished(".") and is_unfinished("*.jsonl")


def test_a_job_that_failed_before_its_first_file_is_not_overlooked(tmp_path):
    write([1], tmp_path / "a")
    fail(tmp_path / "b", once_there_is=".")
    for paths in "b", "b/*", ".", "*/*.jsonl", "**/*.jsonl", "**":
        assert is_unfinished(tmp_path / paths)
    write([2], tmp_path / "b")
    assert read(tmp_path) == [1, 2]


def test_other_files_in_an_unfinished_folder_can_be_read(tmp_path):
    (tmp_path / "input.txt").write_text("7\n")
    fail(tmp_path)
    assert read(tmp_path / "*.txt") == read([tmp_path / "input.txt"]) == [7]


def test_the_folder_of_a_killed_job_is_refused(tmp_path):
    text = f"""
        import os, signal
        from headrace.engine import Carrier
        from headrace.nodes import Map, Source, WriteJsonl

        def step(number, caller=os.getpid()):
            if os.path.exists("out/{FIRST}"):
                os.kill(caller, signal.SIGKILL)
            return number

        Carrier(Source(range(10**9)) | Map(step) | WriteJsonl("out", rows_per_file=5000)).run()
    """
    assert finished(python(script(tmp_path, text), cwd=tmp_path))[0] == -signal.SIGKILL
    assert is_unfinished(tmp_path / "out")


@pytest.mark.parametrize("inline", [False, True])
def test_a_sink_beside_a_loop_finishes_only_if_the_loop_does(tmp_path, inline):
    def carrier(name):
        numbers = Source(range(3))
        return Carrier(numbers | Map(str), numbers | WriteJsonl(tmp_path / name), inline=inline)

    with carrier("left") as left:
        next(iter(left))
    assert is_unfinished(tmp_path / "left")
    with carrier("whole") as whole:
        list(whole)
        assert read(tmp_path / "whole") == [0, 1, 2]


@pytest.mark.parametrize("published", [False, True])
def test_a_failed_epoch_counts_for_as_long_as_it_is_the_last_or_has_files(tmp_path, published):
    out, doomed = tmp_path / "out", tmp_path / "doomed"

    def numbers():
        if not doomed.exists():
            yield 1
            return
        while published and not (out / "part-00001-0000000.jsonl").exists():
            yield "x" * 10_000
        raise KeyError

    with Carrier(Source(numbers) | WriteJsonl(out, rows_per_file=100), inline=True) as carrier:
        carrier.run()
        assert read(out) == [1]
        doomed.touch()
        with pytest.raises(KeyError):
            carrier.run()
        assert is_unfinished(out)
        doomed.unlink()
        carrier.run()
    assert is_unfinished(out) if published else read(out) == [1, 1]


def test_a_sink_without_items_finishes(tmp_path):
    write([], tmp_path / "none")
    write([1], tmp_path / "some")
    assert read(tmp_path) == [1]
    with pytest.raises(StatusError, match=r"NOT_FOUND.*empty_file=True"):
        ReadJsonl(tmp_path / "none")


def test_an_overwrite_that_is_cut_short_anywhere_shows_the_old_rows_or_none(tmp_path, monkeypatch):
    rename, seen = Path.rename, []

    def watched(path, target):
        try:
            rows = [
                int(line)
                for file in ReadLines(tmp_path).files
                for line in Path(file.path).read_text().split()
            ]
        except StatusError as error:
            rows = error.code
        seen.append(rows)
        return rename(path, target)

    write(range(6), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", watched)
        write(range(10, 14), tmp_path, overwrite=True)
    whole = seen.count(list(range(6)))
    assert whole and seen[whole:] == [Code.FAILED_PRECONDITION] * 6
    assert read(tmp_path) == [10, 11, 12, 13]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("2\n")])
def test_a_finished_folder_that_has_lost_rows_is_refused_until_the_user_agrees(tmp_path, damage):
    write(range(6), tmp_path)
    damage(tmp_path / SECOND)
    for paths in tmp_path, tmp_path / "*.jsonl", tmp_path / SECOND:
        error = refusal(paths)
        assert error.code == Code.DATA_LOSS and SECOND in error.message
    assert read(tmp_path / "*[02].jsonl") == [0, 1, 4, 5]
    left = read(tmp_path, allow_incomplete=True)
    Path(error.message.rpartition("or delete ")[2]).unlink()
    assert read(tmp_path) == left and len(left) < 6


def test_a_copied_folder_with_added_files_is_read(tmp_path):
    write([1], tmp_path / "out")
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    (tmp_path / "copy" / SECOND).write_text("2\n")
    assert read(tmp_path / "copy") == [1, 2]


def test_a_damaged_or_newer_manifest_is_refused(tmp_path):
    write([1], tmp_path)
    manifest = tmp_path / ".headrace/manifest"
    manifest.write_text(json.dumps({"format": 99}))
    with pytest.raises(StatusError, match="newer version"):
        ReadJsonl(tmp_path)
    for text in "", "[]", '{"format": 1}':
        manifest.write_text(text)
        assert refusal(tmp_path).code == Code.DATA_LOSS
    write([2], tmp_path, overwrite=True)
    assert read(tmp_path) == [2]


def test_the_manifest_is_written_twice_however_many_files_there_are(tmp_path, monkeypatch):
    rename, targets = Path.rename, []
    monkeypatch.setattr(
        Path, "rename", lambda path, target: targets.append(target.name) or rename(path, target)
    )
    write(range(400), tmp_path)
    assert targets.count("manifest") == 2
    files = json.loads((tmp_path / ".headrace/manifest").read_text())["files"]
    assert files == {path.name: path.stat().st_size for path in tmp_path.glob("part-*")}


def test_other_libraries_read_the_folder(tmp_path):
    import pandas as pd
    import pyarrow.parquet as pq

    Carrier(Source([{"n": 1}, {"n": 2}]) | WriteParquet(tmp_path, rows_per_file=1), inline=True).run()
    assert pq.read_table(tmp_path)["n"].to_pylist() == pd.read_parquet(tmp_path)["n"].tolist() == [1, 2]
