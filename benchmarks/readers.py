"""Each reader beside the library call that a user would write instead: `python -m benchmarks.readers [FORMAT ...]`.

Rates leave out start-up: the carrier has made one pass before it is timed, and the libraries are loaded.
"""

import contextlib
import csv
import functools
import gzip
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from headrace.engine import Carrier
from headrace.nodes import ReadCsv, ReadJsonl, ReadLines, ReadNpy, ReadParquet, ReadTFRecord
from headrace.nodes.tfexample.records import frame

from .timing import Measurement, alternate, show

ROWS = 1_000_000
BATCH = 4096
TYPES = {"user": int, "item": int, "price": float}

Peers = Mapping[str, Callable[[], Iterable[Any]]]


def table() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user": rng.integers(10**4, size=ROWS),
            "item": rng.integers(10**7, size=ROWS),
            "price": rng.integers(10**4, size=ROWS) / 100,
            "shop": [f"shop {n}" for n in rng.integers(500, size=ROWS)],
        }
    )


def compare(
    row: str, reader: Callable[..., Any], peers: Peers, touch: Callable[[Any], Any], repeats: int
) -> None:
    def measure(items: Callable[[], Iterable[Any]]) -> Measurement:
        began = time.perf_counter()
        digest = sum(map(touch, items()))
        return ROWS / (time.perf_counter() - began), digest

    with Carrier(reader(workers=2)) as workers, Carrier(reader(), inline=True) as inline:
        ours = {"workers=2": workers.__iter__, "inline=True": inline.__iter__}
        if row.endswith("rows"):
            ours = dict(reversed(ours.items()))
        contenders = {name: functools.partial(measure, items) for name, items in {**ours, **peers}.items()}
        alternate(contenders, 1)
        show(row, "rows/s", alternate(contenders, repeats))


def compare_tables(name: str, reader: Any, rows: Peers, batches: Peers, repeats: int) -> None:
    compare(f"{name}, by rows", reader, rows, itemgetter("item"), repeats)
    batched = functools.partial(reader, batch_size=BATCH)
    compare(f"{name}, by batches", batched, batches, lambda batch: int(batch["item"].sum()), repeats)


def as_numpy(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        yield {
            name: c.to_numpy(zero_copy_only=False)
            for name, c in zip(batch.schema.names, batch.columns, strict=True)
        }


def lines(path: Path) -> Iterator[str]:
    with gzip.open(path, "rt", newline="") if path.suffix == ".gz" else open(path, newline="") as file:
        yield from file


def time_csv(folder: Path, repeats: int, name: str = "table.csv") -> None:
    table().to_csv(path := folder / name, index=False)

    def by_dict_reader() -> Iterator[dict[str, Any]]:
        for row in csv.DictReader(lines(path)):
            row["user"], row["item"], row["price"] = int(row["user"]), int(row["item"]), float(row["price"])
            yield row

    batches = {
        "pandas.read_csv(chunksize=)": lambda: pd.read_csv(path, chunksize=BATCH),
        "pyarrow.csv.open_csv, to numpy": lambda: as_numpy(pyarrow.csv.open_csv(path)),
    }
    reader = functools.partial(ReadCsv, path, types=TYPES)
    compare_tables(f"ReadCsv of {name}", reader, {"csv.DictReader": by_dict_reader}, batches, repeats)


def time_jsonl(folder: Path, repeats: int) -> None:
    table().to_json(path := folder / "table.jsonl", orient="records", lines=True)
    rows = {
        "json.loads": lambda: map(json.loads, lines(path)),
        "orjson.loads": lambda: map(orjson.loads, lines(path)),
    }
    batches = {
        "pandas.read_json(chunksize=)": lambda: pd.read_json(path, lines=True, chunksize=BATCH),
        "pyarrow.json.open_json, to numpy": lambda: as_numpy(pyarrow.json.open_json(path)),
    }
    compare_tables("ReadJsonl", functools.partial(ReadJsonl, path), rows, batches, repeats)


def time_parquet(folder: Path, repeats: int) -> None:
    pq.write_table(pa.Table.from_pandas(table()), path := folder / "table.parquet", row_group_size=100_000)

    def arrow_batches() -> Any:
        return pq.ParquetFile(path).iter_batches(BATCH)

    rows = {
        "iter_batches, to_pylist": lambda: itertools.chain.from_iterable(
            b.to_pylist() for b in arrow_batches()
        )
    }
    batches = {"iter_batches, to numpy": lambda: as_numpy(arrow_batches())}
    compare_tables("ReadParquet", functools.partial(ReadParquet, path), rows, batches, repeats)


def time_lines(folder: Path, repeats: int) -> None:
    table().to_json(path := folder / "table.txt", orient="records", lines=True)

    def stripped() -> Iterator[str]:
        with open(path) as file:
            for line in file:
                yield line.rstrip("\n")

    def batches() -> Iterator[list[str]]:
        with open(path) as file:
            while batch := [line.rstrip("\n") for line in itertools.islice(file, BATCH)]:
                yield batch

    reader = functools.partial(ReadLines, path)
    compare("ReadLines, by rows", reader, {"for line in open()": stripped}, len, repeats)
    batched = functools.partial(reader, batch_size=BATCH)
    compare(
        "ReadLines, by batches", batched, {"islice(open())": batches}, lambda b: sum(map(len, b)), repeats
    )


def time_npy(folder: Path, repeats: int) -> None:
    np.save(
        path := folder / "rows.npy", np.random.default_rng(0).integers(100, size=(ROWS, 64), dtype=np.int32)
    )

    def slices(mode: Any) -> Iterator[Any]:
        array = np.load(path, mmap_mode=mode)
        for start in range(0, ROWS, BATCH):
            yield np.array(array[start : start + BATCH]) if mode else array[start : start + BATCH]

    reader = functools.partial(ReadNpy, path)
    compare(
        "ReadNpy, by rows",
        reader,
        {"for row in np.load()": lambda: np.load(path)},
        lambda row: row.item(0),
        repeats,
    )
    peers = {
        "slices of np.load()": lambda: slices(None),
        "copied slices of a memory map": lambda: slices("r"),
    }
    batched = functools.partial(reader, batch_size=BATCH)
    compare("ReadNpy, by batches", batched, peers, lambda batch: int(batch[:, 0].sum()), repeats)


def time_tfrecord(folder: Path, repeats: int) -> None:
    """The peer is TensorFlow, if it is installed."""
    payloads = np.random.default_rng(0).bytes(ROWS * 200)
    (path := folder / "data.tfrecord").write_bytes(
        frame(payloads[n : n + 200] for n in range(0, len(payloads), 200))
    )
    rows, batches = {}, {}
    with contextlib.suppress(ModuleNotFoundError):
        import tensorflow as tf

        options = tf.data.Options()
        options.autotune.enabled = False
        dataset = tf.data.TFRecordDataset(str(path), buffer_size=1 << 20)
        batches["tf.data, batched"] = dataset.batch(BATCH).with_options(options).as_numpy_iterator
        rows["tf.data, batched and flattened"] = lambda: itertools.chain.from_iterable(
            batches["tf.data, batched"]()
        )
    reader = functools.partial(ReadTFRecord, path)
    compare("ReadTFRecord, by rows", reader, rows, len, repeats)
    compare("ReadTFRecord, by batches", functools.partial(reader, batch_size=BATCH), batches, len, repeats)


def time_small(folder: Path, repeats: int) -> None:
    """A whole loop over 100 rows, with the start of its carrier."""
    table()[:100].to_csv(path := folder / "small.csv", index=False)

    def inline() -> list[Any]:
        with Carrier(ReadCsv(path), inline=True) as carrier:
            return list(carrier)

    def measure(read: Callable[[], list[Any]]) -> Measurement:
        began = time.perf_counter()
        rows = read()
        return (time.perf_counter() - began) * 1000, rows

    ways = {
        "inline=True": inline,
        "in processes": lambda: list(ReadCsv(path)),
        "csv.DictReader": lambda: list(csv.DictReader(lines(path))),
    }
    medians = alternate({name: functools.partial(measure, read) for name, read in ways.items()}, repeats)
    show("ReadCsv of 100 rows, with start-up", "ms", medians, lower_is_better=True)


FORMATS = {
    "lines": time_lines,
    "csv": time_csv,
    "csv.gz": functools.partial(time_csv, name="table.csv.gz"),
    "jsonl": time_jsonl,
    "parquet": time_parquet,
    "npy": time_npy,
    "tfrecord": time_tfrecord,
    "small": time_small,
}


def main(repeats: int, formats: Sequence[str] = ()) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in formats or FORMATS:
            FORMATS[name](Path(folder), repeats)


if __name__ == "__main__":
    main(3, sys.argv[1:])
