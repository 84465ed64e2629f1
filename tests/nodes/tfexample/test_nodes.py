import subprocess
import sys

import numpy as np
import pytest
from support import collect, under_kills

from headrace.engine import Carrier, Code, StatusError, letter_files, read_letter
from headrace.nodes import Batch, Columns, Fuse, Map, ReadTFRecord, Source, Unbatch, WriteTFRecord
from headrace.nodes.tfexample import (
    EncodeExample,
    EncodeSequenceExample,
    FixedLen,
    FixedLenSequence,
    ParseExample,
    ParseSequenceExample,
    Ragged,
    Sparse,
    VarLen,
    encode_example,
    encode_examples,
)

SPEC = {"id": FixedLen((), "int64"), "tags": Ragged("bytes")}


def example(n):
    return {"id": n, "tags": [b"t\0"] * (n % 3)}


def plain(row):
    return {name: value.tolist() for name, value in row.items()}


def test_batches_under_kills():
    rows = [example(n) for n in range(400)]
    flow = Source(rows) | EncodeExample() | Batch(10) | ParseExample(SPEC, workers=2)
    batches = under_kills(flow, at=[2, 15, 30])
    assert [plain(row) for row in collect(Source(batches) | Unbatch(), inline=True)] == rows
    assert batches[0]["id"].flags.writeable


@pytest.mark.parametrize("inline", [True, False])
def test_single_records_in_a_flow_equal_the_calls(inline):
    spec = {
        **SPEC,
        "a": VarLen("int64"),
        "b": FixedLenSequence((), "int64", allow_missing=True),
        "c": Sparse("a", "b", "int64", 5),
        "d": FixedLen([2], "float32", 0.5),
        "e": FixedLen((), "float32", 0.1),
        "f": FixedLen((), "bytes", b"\0"),
    }
    records = [encode_example({**example(n), "a": range(n % 4), "b": [n] * (n % 4)}) for n in range(1500)]
    parse = ParseExample(spec)
    rows = collect(Source(records) | parse, inline=inline)
    assert [type(row) for row in rows] == [dict] * len(records)
    assert repr(rows[::29]) == repr([parse(record) for record in records[::29]])


def test_the_records_before_a_bad_one_arrive():
    records, seen = [encode_example(example(n)) for n in range(900)], []
    records[700] = b"\xff"
    with pytest.raises(StatusError, match="well-formed") as raised:
        for row in Source(records) | ParseExample(SPEC, workers=2):
            seen.append(row["id"])
    assert (raised.value.code, seen) == (Code.INVALID_ARGUMENT, list(range(700)))


def test_a_bad_record_costs_its_batch_nothing_else(tmp_path):
    bad = [encode_example({"id": 0.5}), b"\xff"]
    source = Source([[encode_example(example(1)), bad[0], encode_example(example(2)), bad[1]]])
    with pytest.raises(StatusError, match="record 1 of the batch: feature 'id' holds float32"):
        collect(source | ParseExample(SPEC), inline=True)
    with Carrier(source | ParseExample(SPEC, on_error="skip"), dead_letters=tmp_path, inline=True) as carrier:
        assert [batch["id"].tolist() for batch in carrier] == [[1, 2]]
    assert [read_letter(path).item for path in letter_files(tmp_path)] == bad


def test_columns_and_parsed_batches_encode_as_batches():
    columns = Columns(id=np.arange(5000), tags=np.array([b"a", b"b"] * 2500, object))
    flow = Source([columns]) | EncodeExample() | ParseExample(SPEC) | EncodeExample(batched=True)
    assert collect(flow) == [encode_examples(columns)]


def test_sequences_through_nodes():
    items = [({"id": n}, {"steps": [[n, n]] * n}) for n in range(4)]
    parse = ParseSequenceExample({"id": SPEC["id"]}, {"steps": FixedLenSequence([2], "int64")})
    found = collect(
        Source(items) | EncodeSequenceExample() | parse | EncodeSequenceExample() | parse, inline=True
    )
    assert [(plain(one.context), plain(one.feature_lists)) for one in found] == items
    assert [one.lengths["steps"] for one in found] == [0, 1, 2, 3]


def test_numba_is_needed_only_to_parse_and_its_absence_names_the_extra():
    code = """
import sys
sys.modules["numba"] = None
from headrace.nodes import FixedLen, ParseExample
parse = ParseExample({"x": FixedLen((), "int64", 0)})
print("built")
parse(b"")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "built\n"
    assert "pip install 'headrace[tfrecord]'" in result.stderr


def test_a_fused_step_may_change_a_parsed_row():
    def change(row):
        row["id"], row["half"] = "changed", np.float32(row["id"] / 2)
        return row

    flow = Source([encode_example({"id": 3})]) | Fuse(ParseExample({"id": SPEC["id"]}) | Map(change))
    assert collect(flow) == [{"id": "changed", "half": 1.5}]


def test_from_rows_to_files_and_back(tmp_path):
    rows = [example(n) for n in range(3000)]
    Carrier(Source(rows) | EncodeExample() | WriteTFRecord(tmp_path), inline=True).run()
    batches = collect(ReadTFRecord(tmp_path, batch_size=1024) | ParseExample(SPEC, workers=2))
    assert [len(batch["id"]) for batch in batches] == [1024, 1024, 952]
    assert [plain(row) for row in collect(Source(batches) | Unbatch(), inline=True)] == rows


def test_single_records_keep_the_order_of_a_specification_that_mixes_forms():
    spec = {
        "a": FixedLen((), "int64"),
        "r": Ragged("int64"),
        "x": FixedLen((), "float32"),
        "v": FixedLen(2, "int64"),
        "b": FixedLen((), "int64"),
        "w": FixedLen(2, "int64"),
    }
    rows = [{"a": n, "r": [n] * (n % 3), "x": n / 2, "v": [n, 1], "b": -n, "w": [2, n]} for n in range(600)]
    records = list(map(encode_example, rows))
    parsed = collect(Source(records) | ParseExample(spec), inline=True)
    assert repr([{name: value.tolist() for name, value in row.items()} for row in parsed]) == repr(rows)
    assert parsed[-1]["v"].flags.writeable
    assert collect(Source(records) | ParseExample({}), inline=True) == [{}] * 600


def test_a_row_that_is_kept_does_not_hold_the_other_rows():
    records = [encode_example({"v": [n] * 8}) for n in range(600)]
    for row in collect(Source(records) | ParseExample({"v": FixedLen(8, "int64")}), inline=True):
        assert row["v"].base is None
