"""tf.Example beside tf.data: 40 scalar features, checksums verified, the consumer touching every value.

TENSORFLOW_PYTHON names an interpreter that has TensorFlow. It runs this module too, and serves one measurement
for each line on its input. Every rate is that of a second pass, so that start-up and tracing are left out.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .timing import Measurement, alternate, show

DTYPES = {f"{dtype}_{n}": dtype for dtype in ("int64", "float32") for n in range(20)}
BATCH = 1024
FILES = 4
RECORDS = {"large": 384 * BATCH, "small": 20 * BATCH}
CALLS = {"parse batch": 50, "parse one": 300, "encode batch": 1, "encode one": 1000}


def make_columns(count: int, seed: int = 0) -> dict[str, Any]:
    """The floats are eighths, so that sums are exact in any order."""
    rng = np.random.default_rng(seed)
    return {
        name: rng.integers(1 << 20, size=count)
        if dtype == "int64"
        else rng.integers(999, size=count).astype(dtype) / 8
        for name, dtype in DTYPES.items()
    }


def rate(dataset: Callable[[], Iterable[Any]], size: str, batched: bool) -> Measurement:
    for _ in range(2):
        started, total = time.perf_counter(), 0.0
        for item in dataset():
            total += (
                sum(float(values.sum()) for values in item.values())
                if batched
                else sum(map(float, item.values()))
            )
    return RECORDS[size] / (time.perf_counter() - started), total


def call_rate(call: Callable[[], object], what: str) -> Measurement:
    call()
    started = time.perf_counter()
    for _ in range(CALLS[what]):
        call()
    return CALLS[what] * (BATCH if "batch" in what else 1) / (time.perf_counter() - started), None


def files(folder: str, size: str) -> list[str]:
    return [f"{folder}/{size}-{n}.tfrecord" for n in range(FILES)]


def tensorflow_flow(folder: str, size: str, batched: bool, tuning: str) -> Measurement:
    import tensorflow as tf

    spec = {name: tf.io.FixedLenFeature((), dtype) for name, dtype in DTYPES.items()}
    parallel = {"autotuned": tf.data.AUTOTUNE, "serial": None}.get(tuning, 2)

    def read(paths: Any) -> Any:
        records = tf.data.TFRecordDataset(paths, buffer_size=1 << 20).batch(BATCH)
        return records.map(
            lambda batch: tf.io.parse_example(batch, spec), None if tuning == "by file" else parallel
        )

    paths = files(folder, size)
    if tuning == "by file":
        dataset = tf.data.Dataset.from_tensor_slices(paths).interleave(read, 2, num_parallel_calls=2)
    else:
        dataset = read(paths)
    options = tf.data.Options()
    options.autotune.enabled = tuning == "autotuned"
    dataset = dataset.prefetch(tf.data.AUTOTUNE if tuning == "autotuned" else 4).with_options(options)
    if batched:
        return rate(dataset.as_numpy_iterator, size, True)

    def rows() -> Iterator[dict[str, Any]]:
        """Many times faster than `unbatch`, or than parsing one record at a time."""
        for batch in dataset.as_numpy_iterator():
            yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))

    return rate(rows, size, False)


def tensorflow_call(what: str) -> Measurement:
    import tensorflow as tf

    def encode(row: dict[str, Any]) -> bytes:
        example = tf.train.Example()
        features = example.features.feature
        for name, value in row.items():
            (features[name].int64_list if type(value) is int else features[name].float_list).value.append(
                value
            )
        return example.SerializeToString()

    spec = {name: tf.io.FixedLenFeature((), dtype) for name, dtype in DTYPES.items()}
    columns = [column.tolist() for column in make_columns(BATCH).values()]
    rows = [dict(zip(DTYPES, row, strict=True)) for row in zip(*columns, strict=True)]
    records = list(map(encode, rows))
    batch, parse = tf.constant(records), tf.function(lambda serialized: tf.io.parse_example(serialized, spec))

    def parse_one() -> dict[str, Any]:
        features = tf.train.Example.FromString(records[0]).features.feature
        return {
            name: (features[name].int64_list if dtype == "int64" else features[name].float_list).value[0]
            for name, dtype in DTYPES.items()
        }

    calls = {
        "parse batch": lambda: parse(batch),
        "parse one": parse_one,
        "encode batch": lambda: list(map(encode, rows)),
        "encode one": lambda: encode(rows[0]),
    }
    return call_rate(calls[what], what)


def headrace_flow(folder: str, size: str, batched: bool, inline: bool = False) -> Measurement:
    from headrace.engine import Carrier
    from headrace.nodes import FixedLen, ParseExample, ReadTFRecord

    spec = {name: FixedLen((), dtype) for name, dtype in DTYPES.items()}
    flow = ReadTFRecord(files(folder, size), batch_size=BATCH if batched else None) | ParseExample(
        spec, workers=2
    )
    with Carrier(flow, inline=inline) as carrier:
        return rate(lambda: carrier, size, batched)


def headrace_call(what: str) -> Measurement:
    from headrace.nodes import FixedLen, ParseExample, encode_example, encode_examples

    parse = ParseExample({name: FixedLen((), dtype) for name, dtype in DTYPES.items()})
    columns = make_columns(BATCH)
    records, row = encode_examples(columns), {name: column[0].item() for name, column in columns.items()}
    calls = {
        "parse batch": functools.partial(parse, records),
        "parse one": functools.partial(parse, records[0]),
        "encode batch": functools.partial(encode_examples, columns),
        "encode one": functools.partial(encode_example, row),
    }
    return call_rate(calls[what], what)


def write_files(folder: str, size: str) -> None:
    from headrace.nodes import encode_examples
    from headrace.nodes.tfexample.records import frame

    for seed, path in enumerate(files(folder, size)):
        Path(path).write_bytes(frame(encode_examples(make_columns(RECORDS[size] // FILES, seed))))


def serve() -> None:
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps({"flow": tensorflow_flow, "call": tensorflow_call}[name](*arguments)), flush=True)


@contextlib.contextmanager
def tensorflow() -> Iterator[Callable[..., Callable[[], Measurement]]]:
    python = os.environ.get("TENSORFLOW_PYTHON")
    if not python:
        raise SystemExit("set TENSORFLOW_PYTHON to an interpreter with TensorFlow; see docs/tf-example.md")
    with subprocess.Popen(
        [python, "-m", "benchmarks.tfexample", "serve"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"},
    ) as peer:

        def ask(*request: object) -> Measurement:
            print(json.dumps(request), file=peer.stdin, flush=True)
            return tuple(json.loads(peer.stdout.readline()))

        yield lambda *request: functools.partial(ask, *request)


FLOWS = {"batches": ("large", True), "small": ("small", True), "singles": ("small", False)}
TUNINGS = ("serial", "2 calls", "by file", "autotuned")


def main(repeats: int, parts: Iterable[str] = (*FLOWS, "calls")) -> None:
    with tempfile.TemporaryDirectory() as folder, tensorflow() as peer:
        for part in parts:
            if part == "calls":
                for what in CALLS:
                    other = "tf.io.parse_example in tf.function" if what == "parse batch" else "protobuf"
                    contenders = {
                        "Headrace": functools.partial(headrace_call, what),
                        other: peer("call", what),
                    }
                    show(f"tf.Example, {what}, as a call", "records/s", alternate(contenders, repeats))
                continue
            size, batched = FLOWS[part]
            write_files(folder, size)
            ours = functools.partial(headrace_flow, folder, size, batched)
            contenders = {"Headrace": ours, "Headrace, inline": functools.partial(ours, inline=True)}
            contenders |= {
                f"tf.data, {tuning}": peer("flow", folder, size, batched, tuning) for tuning in TUNINGS
            }
            row = f"tf.Example, {RECORDS[size]:,} records " + ("in batches" if batched else "one at a time")
            show(row, "records/s", alternate(contenders, repeats))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*FLOWS, "calls"], help=f"{', '.join(FLOWS)}, calls")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    serve() if options.parts == ["serve"] else main(options.repeats, options.parts)
