import gzip
import itertools
import pickle
from functools import partial

import numpy as np
import pytest
from support import under_kills

from headrace.engine import Carrier, Context, EncodedRow, EncodedRows, Job
from headrace.nodes import (
    Columns,
    FileSink,
    Map,
    Source,
    WriteCsv,
    WriteJsonl,
    WriteNpy,
    WriteParquet,
)
from headrace.nodes.readers.transit import emitted
from headrace.nodes.sinks import batches


@pytest.fixture(autouse=True)
def _pack_small_batches(monkeypatch):
    monkeypatch.setattr(batches, "_LEAST_PACKED_ROWS", 1)


def objects(*values):
    return np.fromiter(values, object)


def table(number):
    texts = objects("plain", 'a "b"\n,c', None, "", "é\0" * (number % 9), "=1\r\n")
    return Columns(id=np.arange(6) + number, text=texts, x=np.linspace(0, number, 6, dtype="f4"))


def long_table(number):
    return Columns.concatenate([table(number)] * 100)


TABLES = [
    Columns(id=[1], text=objects(None), x=[1]),
    *map(table, range(4)),
    Columns(x=[0.5, np.nan], text=objects("other", "order"), id=[1, 2]),
    Columns(text=objects(None, "fields are missing")),
    Columns(id=[1, 2, 3], text=objects("a", None, "é"), new=objects(b"\0", None, b"")),
    Columns(id=[1, 2], text=objects("fine", "\ud800")),
    Columns(id=[1, 2], text=objects("mixed", 7)),
    Columns(id=objects("7", "text for a number")),
    Columns(id=np.ma.array([1, 2], mask=[0, 1]), text=np.ma.array(objects("a", "b"), mask=[1, 0])),
    table(0).take(slice(0)),
    *emitted(table(3), 4),
    {"id": 1, "text": "a row"},
    b"bytes",
    *map(table, range(4, 7)),
]
ARRAYS = [
    *np.arange(24.0).reshape(6, 2, 2),
    np.arange(4.0).reshape(2, 2).T,
    np.arange(4).reshape(2, 2),
    np.arange(4, dtype=">f4").reshape(2, 2),
    np.arange(4.0),
    np.arange(4.0).reshape(1, 4),
    np.full((2, 2), 1j),
    np.zeros(1000),
    [[1, 2], [3, 4]],
    b"bytes",
    *np.ones((3, 2, 2)),
]
CASES = {
    "jsonl": (WriteJsonl, TABLES),
    "jsonl with nulls": (partial(WriteJsonl, nan="null"), TABLES),
    "csv": (WriteCsv, TABLES),
    "csv with columns": (partial(WriteCsv, columns=["text", "id", "x"], delimiter=";"), TABLES),
    "parquet": (WriteParquet, TABLES),
    "parquet with a schema": (
        partial(WriteParquet, schema={"id": "int64", "text": "string", "x": "f4"}),
        TABLES,
    ),
    "npy": (WriteNpy, ARRAYS),
}


def parts(folder):
    return [path.read_bytes() for path in sorted(folder.glob("part-*"))]


def as_sent(sink, item):
    encoded = sink.input_encoder(item)
    if encoded is not item and type(encoded) is bytes:
        return EncodedRow(encoded)
    return pickle.loads(pickle.dumps(encoded))


def one_by_one(sink, items):
    return itertools.chain.from_iterable(map(sink.process, items))


def in_frames(sink, items):
    for is_encoded, group in itertools.groupby(items, lambda item: type(item) is EncodedRow):
        run = list(group)
        yield from sink.process_frame(
            EncodedRows(b"".join(run), np.cumsum(list(map(len, run)))) if is_encoded else run
        )


def written(sink, items, feed):
    """Return the files and the rejected rows."""
    with sink.claim(job := Job("ab")):
        sink.open(Context("sink", 0, 1, job))
        sink.restore(sink.snapshot())
        rejects = [(repr(reject.item), repr(reject.error)) for reject in feed(sink, items)]
        sink.finish()
        sink.commit(sink.snapshot())
        sink.close()
    return parts(sink.folder), rejects


@pytest.mark.parametrize("limit", [{}, {"rows_per_file": 4}, {"rows_per_file": 13}, {"bytes_per_file": 96}])
@pytest.mark.parametrize("case", CASES)
def test_files_and_rejects_are_the_same_for_encoded_items(tmp_path, case, limit):
    make, items = CASES[case]
    plain, sent = (
        pickle.loads(pickle.dumps(items)),
        [as_sent(make(tmp_path, **limit), item) for item in items],
    )
    expected = written(make(tmp_path / "plain", **limit), plain, one_by_one)
    assert all(expected) and list(map(type, sent)) != list(map(type, plain))
    for number, feed in enumerate([one_by_one, in_frames, FileSink.process_frame]):
        assert written(make(tmp_path / str(number), **limit), sent, feed) == expected


@pytest.mark.parametrize("make", [WriteJsonl, WriteCsv])
def test_the_sink_cuts_a_long_encoded_batch_without_encoding_it_again(tmp_path, make):
    items = [table(1), Columns.concatenate([table(2)] * 1500)]
    sink = make(tmp_path / "sent", rows_per_file=5000)
    sent = [as_sent(sink, item) for item in items]
    seen, encode_batch = [], sink.encode_batch
    sink.encode_batch = lambda batch: seen.append(batch.num_rows) or encode_batch(batch)
    expected = written(make(tmp_path / "plain", rows_per_file=5000), items, one_by_one)
    assert written(sink, sent, one_by_one) == expected and max(seen, default=0) <= 6


@pytest.mark.parametrize("make", [WriteJsonl, WriteCsv])
def test_a_mapped_array_is_encoded_like_the_array_that_an_edge_makes_of_it(tmp_path, make):
    np.save(tmp_path / "x.npy", np.full(2, 0.1, "f4"))
    mapped, sink = np.load(tmp_path / "x.npy", mmap_mode="r"), make(tmp_path)
    assert sink.encode_batch(Columns(x=mapped)) == sink.encode_batch(Columns(x=np.array(mapped)))


def test_a_readers_batch_is_encoded_like_columns(tmp_path):
    (batch,) = emitted(table(1), 6)
    assert type(WriteJsonl(tmp_path).input_encoder(batch)) is batches.EncodedBatch


def test_sinks_behind_encoding_workers_under_kills(tmp_path):
    sinks = {
        "csv": (WriteCsv, long_table),
        "parquet": (WriteParquet, long_table),
        "npy": (WriteNpy, lambda number: np.full(500, number)),
    }

    def flows(folder, workers):
        source = Source(range(200))
        return [
            source
            | Map(item, workers=workers, name=f"{kind} items")
            | make(folder / kind, bytes_per_file=100_000)
            for kind, (make, item) in sinks.items()
        ]

    Carrier(*flows(tmp_path / "calm", 1), inline=True).run()
    under_kills(*flows(tmp_path / "killed", 2), at=[10, 80, 150])
    for kind in sinks:
        assert len(parts(tmp_path / "calm" / kind)) > 3
        assert parts(tmp_path / "killed" / kind) == parts(tmp_path / "calm" / kind)


class WriteGzip(WriteJsonl):
    suffix = ".jsonl.gz"

    def convert(self, spool, target):
        target.write_bytes(gzip.compress(spool.read_bytes(), mtime=0))


class WriteUpper(WriteJsonl):
    def encode(self, rows):
        return super().encode(rows).upper()


class WriteText(FileSink):
    suffix = ".txt"

    def encode(self, rows):
        return "".join(f"{row}\n" for row in rows).encode()

    @staticmethod
    def input_encoder(row):
        return f"{row}\n".encode() if type(row) is str else row


def test_a_subclass_gets_its_items_as_they_are_if_it_looks_at_them(tmp_path):
    assert WriteGzip(tmp_path).input_encoder({"a": 1}) == b'{"a":1}\n'
    assert WriteUpper(tmp_path).input_encoder is None


def test_a_users_sink_may_have_an_encoder(tmp_path):
    Carrier(Source(["a", "b", b"c", 4]) | Map(lambda row: row, workers=2) | WriteText(tmp_path)).run()
    assert parts(tmp_path) == [b"a\nb\nb'c'\n4\n"]
