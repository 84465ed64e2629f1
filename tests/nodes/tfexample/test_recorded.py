"""What TensorFlow 2.22.1 answered for the files in `data/`."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from support import SHARED, collect

from headrace.engine import Code, StatusError
from headrace.nodes import ReadTFRecord
from headrace.nodes.tfexample import FixedLen, ParseExample, Ragged
from headrace.nodes.tfexample.records import Records, frame

FILES = [path.with_suffix("") for path in sorted(Path(__file__).with_name("data").glob("*.json"))]
FILES.append(SHARED / "data/tfrecord/tfx_penguin.tfrecord.gz")
DTYPES = {"int64": "int64", "float": "float32", "bytes": "bytes"}


@pytest.fixture(params=FILES, ids=lambda path: path.name)
def recorded(request):
    if not request.param.exists():
        pytest.skip("the file is not in this repository")
    answers = json.loads(Path(f"{request.param}.json").read_text())
    stream = request.param.read_bytes()
    if answers["compression"]:
        stream = zlib.decompress(stream, zlib.MAX_WBITS | 32)
    return stream, Records.pack(collect(ReadTFRecord(request.param), inline=True)), answers


def as_recorded(value):
    """As JSON text, in which -0.0 differs from 0.0."""

    def convert(value):
        if isinstance(value, list):
            return [convert(each) for each in value]
        if isinstance(value, bytes):
            return value.hex()
        return value if np.isfinite(value) else str(value)

    return json.dumps(convert(value if isinstance(value, bytes) else value.tolist()))


def test_framing(recorded):
    stream, records, answers = recorded
    assert [len(record) for record in records] == answers["record_lengths"]
    assert frame(records) == stream


def test_every_feature_of_every_record(recorded):
    _, records, answers = recorded
    for record, example in zip(records, answers["examples"], strict=True):
        for name, feature in example.items():
            kind, values = next(iter(feature.items()), ("int64", []))
            assert as_recorded(ParseExample({name: Ragged(DTYPES[kind])})(record)[name]) == json.dumps(values)


def test_parse_example(recorded):
    _, records, answers = recorded
    for case in answers["parse_example"]:
        name, dtype, default = case["feature"], DTYPES[case["dtype"]], case.get("default")
        if dtype == "bytes" and default is not None:
            default = bytes.fromhex(default)
        form = Ragged(dtype) if case["shape"] == "ragged" else FixedLen(case["shape"], dtype, default)
        parse = ParseExample({name: form})
        if "raises" in case:
            with pytest.raises(StatusError, match=rf"record \d+ of the batch: feature '{name}'") as raised:
                parse(records)
            assert raised.value.code == Code.INVALID_ARGUMENT
        else:
            assert as_recorded(parse(records)[name]) == json.dumps(case["values"])
            assert [as_recorded(parse(one)[name]) for one in records] == list(map(json.dumps, case["values"]))
