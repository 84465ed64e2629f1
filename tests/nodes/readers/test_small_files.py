"""Small files among many go to the parser's workers whole, and give what the splitter's blocks would."""

import contextlib
import gzip
import itertools
import os
import pickle
import random
from unittest import mock

import pytest
from support import collect, under_kills

from headrace.engine import Carrier, Code, StatusError
from headrace.nodes import ReadCsv, ReadJsonl, ReadLines, ReadTFRecord, WriteJsonl
from headrace.nodes.readers import streams
from headrace.nodes.tfexample.records import frame

FILES, ROWS, LEAST_WORKERS = 5, 60, streams._LEAST_WORKERS
ALL = list(range(FILES * ROWS))


@pytest.fixture(autouse=True)
def several_blocks_in_a_file(monkeypatch):
    for kind in (ReadCsv, ReadJsonl, ReadLines, ReadTFRecord):
        monkeypatch.setattr(kind, "piece_bytes", 1024)
    monkeypatch.setattr(streams, "_LEAST_WORKERS", 1)


def line_of(number):
    return b'{"n": %d, "pad": "%b"}\n' % (number, random.Random(number).randbytes(30).hex().encode())


def write(folder, content=b"".join, files=FILES):
    folder.mkdir(exist_ok=True)
    for file in range(files):
        lines = list(map(line_of, range(file * ROWS, (file + 1) * ROWS)))
        (folder / f"{file}.gz").write_bytes(gzip.compress(content(lines)))
    return folder


def numbers(rows):
    return [row["n"] for row in rows]


def mode(hands_over):
    return contextlib.nullcontext() if hands_over else mock.patch.object(streams, "_SMALL_CONTENT_BYTES", 0)


def parser_inputs(reader):
    return Carrier(reader, inline=True).run().nodes[reader.kind].items_in


def outcome(reader):
    """The items up to the first error, that error, and the dead letters."""
    items, error, letters = [], None, []
    with Carrier(reader, inline=True) as carrier:
        try:
            for item in carrier:
                items.append(list(item.rows()) if hasattr(item, "rows") else repr(item))
            report = Carrier(reader, inline=True).run()
            letters = [(each.node, each.item, str(each.error)) for each in report.dead_letters]
        except StatusError as caught:
            error = caught.code, str(caught)
    return items, error, letters


def same_outcome(reader):
    with mode(hands_over=False):
        expected = outcome(reader)
    assert outcome(reader) == expected
    return expected


def test_one_worker_leaves_the_unpacking_to_the_splitter(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_LEAST_WORKERS", LEAST_WORKERS)
    assert parser_inputs(ReadJsonl(write(tmp_path))) > parser_inputs(ReadJsonl(tmp_path, workers=2)) == FILES


def test_which_files_are_handed_over(tmp_path, monkeypatch):
    class Mine(ReadJsonl):
        pass

    folder = write(tmp_path / "in")
    assert parser_inputs(ReadJsonl(folder)) == FILES
    assert parser_inputs(ReadJsonl(folder, workers=8, on_error="skip")) == FILES
    for reader in (
        ReadJsonl(sorted(folder.iterdir())[:3]),
        ReadJsonl(folder, retries=1),
        ReadJsonl(folder, types={"pad": lambda text: text}),
        Mine(folder),
    ):
        assert parser_inputs(reader) > 2 * FILES
    monkeypatch.setattr(streams, "_SMALL_CONTENT_BYTES", 4000)  # between a file's size and its content's
    assert parser_inputs(ReadJsonl(folder)) > 2 * FILES


@pytest.mark.parametrize(("count", "is_handed_over"), [(31, False), (32, True)])
def test_it_takes_more_plain_files(tmp_path, count, is_handed_over):
    (path := tmp_path / "a").write_text(("x" * 99 + "\n") * 15)
    assert parser_inputs(ReadLines([path] * count)) == count * (1 if is_handed_over else 2)


def test_small_files_beside_a_large_and_an_empty_one(tmp_path):
    write(tmp_path)
    (tmp_path / "2-large.gz").write_bytes(gzip.compress(b"".join(map(line_of, ALL))))
    (tmp_path / "3-empty").touch()
    rows = collect(ReadJsonl(tmp_path, workers=2), inline=True)
    assert numbers(rows) == ALL[: 2 * ROWS] + ALL + ALL[2 * ROWS :]
    large_blocks = parser_inputs(ReadJsonl(tmp_path / "2-large.gz"))
    assert parser_inputs(ReadJsonl(tmp_path)) == FILES + 1 + large_blocks


@pytest.mark.parametrize("options", [{}, {"batch_size": 25}, {"batch_size": 7, "shard": (1, 6)}])
@pytest.mark.parametrize(
    ("kind", "content"),
    [
        (ReadLines, b"".join),
        (ReadJsonl, b"\n".join),
        (ReadCsv, lambda lines: b"a;b\n" + b"".join(b'%d;"x\n%b"\n' % (len(n), n[-30:-3]) for n in lines)),
        (ReadTFRecord, frame),
    ],
)
def test_the_same_rows_and_batches(tmp_path, kind, content, options):
    reader = kind(write(tmp_path, content), workers=2, **options)
    assert parser_inputs(reader) == FILES
    items, error, _ = same_outcome(reader)
    assert items
    assert error is None


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_the_same_bad_rows(tmp_path, on_error):
    write(tmp_path, lambda lines: b"".join([*lines[:40], b"bad\n", *lines[40:], b'{"cut']))
    items, error, letters = same_outcome(ReadJsonl(tmp_path, workers=2, on_error=on_error))
    if on_error == "skip":
        assert (len(items), len(letters)) == (len(ALL), 2 * FILES)
    else:
        assert len(items) == 40
        assert "0.gz, line 41" in error[1]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda data: data[: len(data) // 2], Code.DATA_LOSS),
        (lambda data: data[:-6] + bytes(6), Code.DATA_LOSS),
        (lambda data: b"plain text", Code.DATA_LOSS),
        (lambda data: data + gzip.compress(b"1" * 3000), Code.RESOURCE_EXHAUSTED),
    ],
)
def test_damage_comes_after_the_same_rows_and_is_never_skipped(tmp_path, on_error, damage, code):
    for path in sorted(write(tmp_path).iterdir())[2:]:
        path.write_bytes(damage(path.read_bytes()))
    items, error, _ = same_outcome(ReadJsonl(tmp_path, workers=3, on_error=on_error, max_record_bytes=2000))
    assert len(items) >= 2 * ROWS
    assert error[0] == code
    assert "2.gz" in error[1]


def test_a_file_that_has_changed_is_an_error(tmp_path):
    reader = ReadJsonl(write(tmp_path), on_error="skip")
    os.truncate(tmp_path / "3.gz", 10)
    items, error, _ = same_outcome(reader)
    assert len(items) == 3 * ROWS
    assert "3.gz has changed" in error[1]


def state_after(taken, reader):
    with Carrier(reader, inline=True, memory=1 << 18) as carrier:
        loop = iter(carrier)
        rows = list(itertools.islice(loop, taken))
        return rows, pickle.loads(pickle.dumps(carrier.state_dict()))


def rest_of(state, reader, **options):
    with Carrier(reader, inline=True, **options) as carrier:
        carrier.load_state_dict(state)
        return list(carrier)


@pytest.mark.parametrize("hands_over", [False, True])
@pytest.mark.parametrize("taken", [1, 2 * ROWS + 31])
def test_a_resume_inside_a_file_keeps_the_mode(tmp_path, hands_over, taken):
    with mode(hands_over):
        rows, state = state_after(taken, ReadJsonl(write(tmp_path), workers=2))
    with mode(not hands_over):
        assert numbers(rows + rest_of(state, ReadJsonl(tmp_path, workers=3))) == ALL


@pytest.mark.parametrize("taken", [1, ROWS + 1])
def test_a_state_without_a_pin_hands_nothing_over(tmp_path, taken):
    with mode(hands_over=False):
        rows, state = state_after(taken, ReadJsonl(write(tmp_path)))
    assert numbers(rows + rest_of(state | {"pinned": {}}, ReadJsonl(tmp_path))) == ALL


def test_a_resume_that_allows_changes_finds_moved_and_added_files(tmp_path):
    rows, state = state_after(ROWS + 1, ReadJsonl(write(tmp_path / "old")))
    rows += rest_of(state, ReadJsonl(write(tmp_path / "new", files=FILES + 3)), allow_changes=True)
    assert numbers(rows)[: len(ALL)] == ALL


def copy_job(folder, on_error="raise", **options):
    flow = ReadJsonl(folder / "in", on_error=on_error) | WriteJsonl(folder / "out")
    return Carrier(flow, checkpoint=folder / "state", inline=True, **options).run()


def test_a_job_that_failed_on_a_row_goes_on_with_skipping(tmp_path):
    write(tmp_path / "in", lambda lines: b"".join([*lines[:40], b"bad\n", *lines[40:]]))
    with pytest.raises(StatusError, match="line 41"):
        copy_job(tmp_path)
    report = copy_job(tmp_path, on_error="skip")
    assert (report.resumed, len(report.dead_letters)) == (True, FILES)
    assert numbers(collect(ReadJsonl(tmp_path / "out"), inline=True)) == ALL


def test_a_job_goes_on_without_the_last_file_on_which_it_failed(tmp_path):
    (damaged := write(tmp_path / "in") / "last.gz").write_text("plain text")
    with pytest.raises(StatusError, match=r"last\.gz"):
        copy_job(tmp_path)
    damaged.unlink()
    assert copy_job(tmp_path, allow_changes=True).resumed
    assert numbers(collect(ReadJsonl(tmp_path / "out"), inline=True)) == ALL


@pytest.mark.parametrize("hands_over", [False, True])
def test_under_kills(tmp_path, hands_over):
    with mode(hands_over):
        rows = under_kills(ReadJsonl(write(tmp_path), workers=2), at=[0, 2, 4], memory=1 << 18)
    assert numbers(rows) == ALL
