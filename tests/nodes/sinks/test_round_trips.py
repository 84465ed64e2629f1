"""What a sink writes, the reader of that format gives back."""

import numpy as np
import pytest
from support import collect

from headrace.engine import Carrier
from headrace.nodes import (
    ReadCsv,
    ReadJsonl,
    ReadNpy,
    ReadParquet,
    ReadTFRecord,
    Source,
    WriteCsv,
    WriteJsonl,
    WriteNpy,
    WriteParquet,
    WriteTFRecord,
)

TEXTS = ["007", "-5", 'a,"b"\r\nc', " é ", "a;b", "last"]
ROWS = [{"n": str(number), "text": text} for number, text in enumerate(TEXTS)]
FORMATS = {
    "jsonl": (WriteJsonl, ReadJsonl, {}, ROWS),
    "csv": (WriteCsv, ReadCsv, {}, ROWS),
    "parquet": (WriteParquet, ReadParquet, {}, ROWS),
    "npy": (WriteNpy, ReadNpy, {"batched": True}, list(np.eye(6))),
    "tfrecord": (WriteTFRecord, ReadTFRecord, {}, [text.encode() for text in TEXTS]),
}


def run(job):
    Carrier(job, inline=True).run()


@pytest.mark.parametrize("kind", FORMATS)
def test_by_rows_and_by_batches(tmp_path, kind):
    write, read, options, rows = FORMATS[kind]
    run(Source(rows) | write(tmp_path / "rows", rows_per_file=4))
    run(read(tmp_path / "rows", batch_size=3) | write(tmp_path / "batches", rows_per_file=5, **options))
    for folder in "rows", "batches":
        np.testing.assert_equal(collect(read(tmp_path / folder), inline=True), rows)


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_compressed_records(tmp_path, compression):
    run(Source([b"a", b""]) | WriteTFRecord(tmp_path, compression=compression))
    assert collect(ReadTFRecord(tmp_path), inline=True) == [b"a", b""]


def test_guarded_text(tmp_path):
    rows = [{"text": text} for text in ["=1+1", "'=1+1", "'quoted'", "-5", "@me"]]
    run(Source(rows) | WriteCsv(tmp_path))
    assert collect(ReadCsv(tmp_path, unguard_formulas=True), inline=True) == rows


@pytest.mark.parametrize("names", [["a;b"], ["a", "b"]])
def test_blank_csv_rows_are_kept(tmp_path, names):
    rows = [dict.fromkeys(names, text) for text in ["", "x;y", " ", ""]]
    run(Source(rows) | WriteCsv(tmp_path))
    assert collect(ReadCsv(tmp_path), inline=True) == rows


def test_a_job_may_overwrite_its_own_input(tmp_path):
    run(Source(range(5000)) | WriteJsonl(tmp_path, rows_per_file=100))
    run(ReadJsonl(tmp_path) | WriteJsonl(tmp_path, rows_per_file=70, overwrite=True))
    assert collect(ReadJsonl(tmp_path), inline=True) == list(range(5000))


@pytest.mark.parametrize("kind", FORMATS)
def test_an_empty_file_reads_back_as_no_rows_and_is_written_only_then(tmp_path, kind):
    write, read, _, rows = FORMATS[kind]
    for name, items in ("none", []), ("full", rows[:4]):
        run(Source(items) | write(tmp_path / name, empty_file=True, rows_per_file=4))
        assert len(list((tmp_path / name).glob("[!.]*"))) == 1
        np.testing.assert_equal(collect(read(tmp_path / name), inline=True), items)
