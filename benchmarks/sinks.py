"""Each sink, by rows and by batches, beside the library call that a user would write instead.

Every contender starts from the same items in memory and ends with closed files, which are read back and compared.
Headrace's figures include the edge from the source, and leave out start-up. Name formats to time only those.

A second figure is the sink's share of all CPU time behind two workers, which limits the job on a large machine.
"""

import csv
import functools
import importlib.util
import json
import statistics
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import orjson
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from headrace.engine import Carrier
from headrace.nodes import Columns, Map, Source, WriteCsv, WriteJsonl, WriteNpy, WriteParquet, WriteTFRecord
from headrace.nodes.tfexample.records import Records

from .timing import alternate, show

ROWS = 100_000
BATCH = 16_384


def purchases(batches):
    rng = np.random.default_rng(0)
    names = np.array([f"product {number}" for number in range(1000)], object)
    return [
        Columns(
            id=np.arange(start, start + BATCH),
            user=rng.integers(10**6, size=BATCH),
            product=rng.choice(names, BATCH),
            price=rng.integers(10**4, size=BATCH) / 100,
        )
        for start in range(0, batches * BATCH, BATCH)
    ]


def numbers(batches):
    rng = np.random.default_rng(0)
    return [Columns({f"c{n}": rng.integers(10**n + 1, size=BATCH) for n in range(8)}) for _ in range(batches)]


def json_loop(rows, path):
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def orjson_loop(rows, path):
    with path.open("wb") as file:
        file.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)


def pandas_to_json(batches, path):
    with path.open("w") as file:
        for batch in batches:
            pd.DataFrame(dict(batch)).to_json(file, orient="records", lines=True)


def dict_writer(rows, path):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def pandas_to_csv(batches, path):
    with path.open("w", newline="") as file:
        for number, batch in enumerate(batches):
            pd.DataFrame(dict(batch)).to_csv(file, header=not number, index=False)


def arrow_writer(kind, batches, path):
    with kind(path, pa.table(dict(batches[0])).schema) as writer:
        for batch in batches:
            writer.write_table(pa.table(dict(batch)))


def tuned_parquet_writer(path, schema):
    integers = {field.name: "DELTA_BINARY_PACKED" for field in schema if field.type == pa.int64()}
    others = [name for name in schema.names if name not in integers]
    return pq.ParquetWriter(path, schema, use_dictionary=others, column_encoding=integers)


def from_pylist(rows, path):
    pq.write_table(pa.Table.from_pylist(rows), path)


def numpy_save(join, arrays, path):
    with path.open("wb") as file:
        np.save(file, join(arrays))


def tensorflow_writer(items, path):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for item in items:
            for record in [item] if isinstance(item, bytes) else item:
                writer.write(record)


def table_digest(read, paths):
    table = pa.concat_tables(map(read, paths))
    return len(table), zlib.crc32(table[0].to_numpy()), zlib.crc32(table[table.num_columns - 1].to_numpy())


def bytes_digest(read, paths):
    return functools.reduce(lambda crc, path: zlib.crc32(read(path), crc), paths, 0)


def ours(sink, items, digest, inline):
    """The second epoch is timed, so that the interceptors are up and their libraries loaded."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Carrier(Source(items) | sink(folder), inline=inline) as carrier,
    ):
        carrier.run()
        for path in Path(folder).glob("part-*"):
            path.unlink()
        return carrier.run().elapsed_s, digest(sorted(Path(folder).glob("part-*")))


def theirs(write, items, digest):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "out")
        write(items, path)
        path.unlink()
        began = time.perf_counter()
        write(items, path)
        return time.perf_counter() - began, digest([path])


def sink_share(sink, items, repeats):
    """Return the share of the sink's main thread, since a conversion has as many threads as there are cores."""

    def cpu_s(pid):
        caller = psutil.Process()
        main = next(thread for thread in psutil.Process(pid).threads() if thread.id == pid)
        everything = sum(
            sum(process.cpu_times()[:2]) for process in (caller, *caller.children(recursive=True))
        )
        return np.array([main.user_time + main.system_time, everything])

    made = Source(range(4 * len(items))) | Map(lambda number: items[number % len(items)], workers=2)
    with tempfile.TemporaryDirectory() as folder, Carrier(made | sink(folder, name="sink")) as carrier:
        carrier.run()
        shares, (pid,) = [], carrier.pids()["sink"]
        for _ in range(repeats):
            before_s = cpu_s(pid)
            carrier.run()
            shares.append(np.divide(*(cpu_s(pid) - before_s)))
    return statistics.median(shares)


def compare(title, sink, items, count, digest, peers, repeats):
    contenders = {
        "Headrace": functools.partial(ours, sink, items, digest, False),
        "Headrace, inline": functools.partial(ours, sink, items, digest, True),
        **{name: functools.partial(theirs, write, items, digest) for name, write in peers.items()},
    }
    show(title, "rows/s", {name: count / seconds for name, seconds in alternate(contenders, repeats).items()})
    print(f"  behind two workers, the sink has {sink_share(sink, items, repeats):.0%} of the CPU time")


def cases():
    """Format, what the items are, the sink, the items, their rows, the digest and the peers."""
    partial = functools.partial
    batches = purchases(16)
    rows = Columns.concatenate(batches).take(slice(ROWS)).rows()
    digest = partial(table_digest, pyarrow.json.read_json)
    yield (
        "jsonl",
        "rows",
        WriteJsonl,
        rows,
        ROWS,
        digest,
        {"json.dumps": json_loop, "orjson.dumps": orjson_loop},
    )
    yield "jsonl", "batches", WriteJsonl, batches, 16 * BATCH, digest, {"pandas to_json": pandas_to_json}

    digest = partial(table_digest, pyarrow.csv.read_csv)
    yield "csv", "rows", WriteCsv, rows, ROWS, digest, {"csv.DictWriter": dict_writer}
    peers = {
        "pandas to_csv": pandas_to_csv,
        "pyarrow CSVWriter": partial(arrow_writer, pyarrow.csv.CSVWriter),
    }
    yield "csv", "batches", WriteCsv, batches, 16 * BATCH, digest, peers

    digest = partial(table_digest, pq.read_table)
    yield "parquet", "rows", WriteParquet, rows, ROWS, digest, {"pyarrow from_pylist": from_pylist}
    peers = {
        "pyarrow ParquetWriter": partial(arrow_writer, pq.ParquetWriter),
        "the same, with delta encoding": partial(arrow_writer, tuned_parquet_writer),
    }
    yield "parquet", "batches", WriteParquet, batches, 16 * BATCH, digest, peers
    yield "parquet", "6.5M rows of numbers", WriteParquet, numbers(20) * 20, 400 * BATCH, digest, peers

    vectors = np.random.default_rng(0).random((ROWS, 128), np.float32)
    digest = partial(bytes_digest, np.load)
    yield "npy", "rows", WriteNpy, list(vectors), ROWS, digest, {"np.save": partial(numpy_save, np.stack)}
    peers = {"np.save": partial(numpy_save, np.concatenate)}
    yield "npy", "batches", partial(WriteNpy, batched=True), np.split(vectors, 100), ROWS, digest, peers

    records = list(map(bytes, vectors.view(np.uint8)))
    digest = partial(bytes_digest, Path.read_bytes)
    peers = {"tf.io.TFRecordWriter": tensorflow_writer} if importlib.util.find_spec("tensorflow") else {}
    yield "tfrecord", "rows", WriteTFRecord, records, ROWS, digest, peers
    packed = [Records.pack(records[start : start + 1000]) for start in range(0, ROWS, 1000)]
    yield "tfrecord", "batches", WriteTFRecord, packed, ROWS, digest, peers


def main(repeats: int, formats: tuple[str, ...] = ()) -> None:
    for name, form, *case in cases():
        if name in formats or not formats:
            compare(f"write {name}, {form}", *case, repeats)


if __name__ == "__main__":
    main(3, tuple(sys.argv[1:]))
