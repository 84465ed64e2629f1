import collections
import csv
import dataclasses
import datetime as dt
import decimal
import gzip
import io
import json
import math
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.engine import Carrier
from headrace.nodes import Columns, Source, WriteCsv, WriteJsonl, WriteNpy, WriteParquet, WriteTFRecord
from headrace.nodes.sinks import unguard_formula
from headrace.nodes.tfexample.records import Records

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass
class Point:
    a: object
    _b: object = 2


@pytest.fixture
def write(tmp_path):
    def write(kind, items, **options):
        Carrier(Source(items) | kind(tmp_path, overwrite=True, **options), inline=True).run()
        return sorted(tmp_path.glob("[!.]*"))

    return write


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(JSON | st.just([2**64, -(10**40)]), max_size=4))
def test_json_reads_back_exactly(rows):
    lines = WriteJsonl("unused").encode(rows).split(b"\n")[:-1]
    assert repr([json.loads(line) for line in lines]) == repr(rows)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.arange(4, dtype=">i4").reshape(2, 2).T, "[[0,2],[1,3]]"),
        (np.ma.array([1.5, np.nan], mask=[0, 1]), "[1.5,null]"),
        (
            [np.uint64(2**64 - 1), np.float64(0.1), np.bool_(1), np.array(3), np.str_("a")],
            '[18446744073709551615,0.1,true,3,"a"]',
        ),
        (np.datetime64("2020-01-02T03:04:05.123456789"), '"2020-01-02T03:04:05.123456789"'),
        (np.array(["2020-01-02", "NaT"], "M8[D]"), '["2020-01-02",null]'),
        (
            [dt.date(2020, 1, 2), pd.Timestamp("2020-01-02"), pd.NaT],
            '["2020-01-02","2020-01-02T00:00:00",null]',
        ),
        ([decimal.Decimal("0.10"), Path("a/b"), Pair(1, 2)], '[0.10,"a/b",[1,2]]'),
        (Point(10**30), '{"a":1000000000000000000000000000000,"_b":2}'),
        ({np.str_("k"): 1}, '{"k":1}'),
    ],
)
def test_json_of_other_types(value, text):
    assert WriteJsonl("unused").encode([value]).decode() == text + "\n"


@pytest.mark.parametrize(
    "value",
    [
        math.nan,
        [None, {"a": (math.inf,)}],
        np.float32("nan"),
        np.array([[-np.inf]]),
        Point(math.nan),
        np.array([math.nan], object),
        decimal.Decimal("NaN"),
        Columns(a=[math.nan]),
    ],
)
def test_json_makes_null_of_nan_only_when_asked(write, value):
    with pytest.raises(ValueError, match="nan='null'"):
        write(WriteJsonl, [value])
    (path,) = write(WriteJsonl, [value], nan="null")
    assert "null" in path.read_text()


@pytest.mark.parametrize(
    ("value", "cause"), [({1: 2}, "keys"), ({3}, "set"), ("\ud800", "surrogate"), (np.array([1j]), "complex")]
)
def test_json_refuses_what_would_not_read_back(write, value, cause):
    with pytest.raises(TypeError, match=cause):
        write(WriteJsonl, [value])


TEXT = st.text() | st.text("=+-@' \t\r\n\",;1.e")


@given(
    st.lists(TEXT, min_size=1, max_size=2, unique=True), st.lists(TEXT, min_size=1), st.sampled_from(",;\t")
)
def test_csv_text_round_trips_and_is_never_a_formula(names, texts, delimiter):
    sink = WriteCsv("unused", delimiter=delimiter)
    body = sink.encode([dict.fromkeys(names, text) for text in texts])
    table = list(csv.reader(io.StringIO((sink.header(0) + body).decode(), newline=""), delimiter=delimiter))
    assert [list(map(unguard_formula, row)) for row in table] == [names, *([t] * len(names) for t in texts)]
    for cell in (cell.strip() for row in table for cell in row):
        if cell.startswith(tuple("=+-@")) and cell != "-":
            float(cell.replace(",", "."))


def test_csv_guards_formulas_and_leaves_numbers(write):
    values = ["=1+1", "@SUM(A1)", "-2+3", " =A1", Path("=x"), "-5", "+1.5e3", "007", "a=b", -5, -math.inf]
    (path,) = write(WriteCsv, [{"=v": value} for value in values])
    assert path.read_text() == "'=v\n'=1+1\n'@SUM(A1)\n'-2+3\n' =A1\n'=x\n-5\n+1.5e3\n007\na=b\n-5\n-inf\n"
    (path,) = write(WriteCsv, [Columns(v=["=1+1"])])
    assert path.read_text() == "v\n'=1+1\n"
    (path,) = write(WriteCsv, [{"v": "=1+1"}], guard_formulas=False)
    assert path.read_text() == "v\n=1+1\n"


def test_csv_guards_a_formula_behind_characters_that_a_spreadsheet_drops(write):
    (path,) = write(WriteCsv, [{"\ufeff=1+1": "\0=1+1"}])
    assert path.read_text() == "'\ufeff=1+1\n'\0=1+1\n"


def test_csv_takes_each_form_of_row_and_heads_each_file(write):
    rows = [
        {"b": None, "a": 1},
        Pair(2, "x,y"),
        (3, dt.date(2020, 1, 2)),
        {"a": True},
        Columns(b=[0.5], a=[5]),
    ]
    paths = write(WriteCsv, rows, columns=["a", "b"], rows_per_file=3)
    assert [path.read_text() for path in paths] == ['a,b\n1,\n2,"x,y"\n3,2020-01-02\n', "a,b\nTrue,\n5,0.5\n"]


def test_csv_of_columns_opens_in_pandas(write):
    columns = Columns(
        i=np.array([1, -2, 3], ">i2"),
        f=[0.1, np.nan, -np.inf],
        m=np.ma.array([1, 2, 3], mask=[0, 1, 0]),
        t=np.array(["2020-01-02", "NaT", "2020-01-03"], "M8[D]"),
        s=['"é', "a\nb", "c"],
    )
    (path,) = write(WriteCsv, [columns])
    expected = {**columns, "i": [1, -2, 3], "m": [1, None, 3], "t": ["2020-01-02", None, "2020-01-03"]}
    pd.testing.assert_frame_equal(pd.read_csv(path), pd.DataFrame(expected))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"a": 1}, {"a": 1, "b": 2}], "'b' is not among"),
        ([{"a": [1]}], "list of the field 'a'"),
        ([{"a": b"x"}], "bytes of the field 'a'"),
        ([Columns(a=[[1]])], "arrays of the field 'a'"),
        ([[{"a": 1}]], "Unbatch"),
    ],
)
def test_csv_refuses(write, rows, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        write(WriteCsv, rows)


def test_parquet_schema_grows_with_the_rows(write):
    noon = dt.datetime(2020, 1, 2, 12, tzinfo=dt.timezone(dt.timedelta(hours=2)))
    rows = [
        {"a": 1, "b": None, "d": {"x": 1}},
        {"a": 2.5, "b": "x", "c": [], "t": noon},
        {"c": [1, None], "d": {"y": b"\0"}, "m": np.eye(2, dtype="f4")},
    ]
    (path,) = write(WriteParquet, rows)
    nothing = dict.fromkeys("abcdtm")
    assert pq.read_table(path).to_pylist() == [
        {**nothing, "a": 1, "d": {"x": 1, "y": None}},
        {**nothing, **rows[1]},
        {**nothing, "c": [1, None], "d": {"x": None, "y": b"\0"}, "m": [[1, 0], [0, 1]]},
    ]


def test_parquet_of_columns_keeps_values_and_types(write, tmp_path):
    columns = Columns(
        i=np.array([1, 2, 3], ">u2"),
        m=np.ma.array([1.5, 2, np.inf], mask=[0, 1, 0]),
        v=np.arange(12, dtype="f4").reshape(2, 2, 3).T,
        s=["a\0b", "", "é"],
        b=np.array([b"a\0b", b"", b"c"]),
        o=np.array(["a", None, "c"], object),
    )
    assert len(write(WriteParquet, [columns, columns], rows_per_file=4)) == 2
    table = pq.read_table(tmp_path)
    assert table.to_pydict() == {name: array.tolist() * 2 for name, array in columns.items()}
    assert table.schema.types[:3] == [pa.uint16(), pa.float64(), pa.list_(pa.list_(pa.float32(), 2), 2)]
    assert len(pd.read_parquet(tmp_path)) == 6


def test_parquet_follows_a_given_schema(write, tmp_path):
    schema = pa.schema(
        {"a": pa.uint64(), "b": pa.dictionary(pa.int32(), pa.string()), "c": pa.map_(pa.string(), pa.int8())}
    )
    write(
        WriteParquet, [{"a": 2**63}, (1, "x", {"k": 1})], schema=schema, rows_per_file=1, compression="zstd"
    )
    assert pq.read_table(tmp_path).to_pydict() == {"a": [2**63, 1], "b": [None, "x"], "c": [None, [("k", 1)]]}


def test_parquet_groups_many_small_batches(write, monkeypatch):
    monkeypatch.setattr("headrace.nodes.sinks.parquet_spool._GROUP_ROWS", 40)
    monkeypatch.setattr("headrace.nodes.sinks.parquet_spool._MOST_PIECES", 4)
    (path,) = write(WriteParquet, [Columns(a=np.arange(n, n + 3)) for n in range(0, 99, 3)])
    assert pq.ParquetFile(path).num_row_groups == 3
    assert pq.read_table(path)["a"].to_pylist() == list(range(99))


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ([1.5, True], {}),
        (["a", b"b"], {}),
        ([1, "1"], {}),
        ([[1.5, True]], {}),
        ([dt.date(2020, 1, 1), dt.datetime(2020, 1, 1, 12)], {}),
        ([dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, tzinfo=dt.UTC)], {}),
        ([2**64], {}),
        ([0.5, 2**53 + 1], {}),
        ([2**53 + 1, 0.5], {}),
        ([None, 1], {"rows_per_file": 1}),
        ([1.5], {"schema": {"a": pa.int64()}}),
        ([1], {"schema": {"b": pa.int64()}}),
        ([decimal.Decimal("0.12345678901234567890123"), 0.5], {}),
        ([0.5, decimal.Decimal("0.12345678901234567890123")], {}),
        ([["a"], [b"b"]], {}),
        ([{"x": b"a"}, {"x": "b"}], {}),
        ([[dt.timedelta(1), 1]], {}),
        ([[dt.time(1), 1]], {}),
        ([dt.time(1, tzinfo=dt.UTC)], {}),
        ([{}], {}),
        ([1e300], {"schema": {"a": pa.float32()}}),
        ([[2]], {"schema": {"a": pa.list_(pa.bool_())}}),
        ([dt.datetime(2020, 1, 1, 12)], {"schema": {"a": pa.date32()}}),
        ([{"k": 1.5}], {"schema": {"a": pa.map_(pa.string(), pa.int8())}}),
    ],
)
def test_parquet_refuses_to_change_a_value_or_the_schema_of_a_full_file(write, values, options):
    with pytest.raises((TypeError, ValueError), match=r"field 'a['.]|Field a "):
        write(WriteParquet, [{"a": value} for value in values], **options)


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (pd.Timedelta(1), None, pd.Timedelta(1)),
        (np.datetime64("2020-01-02"), None, dt.date(2020, 1, 2)),
        ([np.float16(1.5), 2049], None, [1.5, 2049]),
        ([1, 0, None], pa.list_(pa.bool_()), [True, False, None]),
        (dt.datetime(2020, 1, 2), pa.date32(), dt.date(2020, 1, 2)),
        ([0.1, math.inf], pa.list_(pa.float32()), [float(np.float32(0.1)), math.inf]),
    ],
)
def test_parquet_keeps_a_value_that_fits(write, value, kind, expected):
    (path,) = write(WriteParquet, [{"a": value}, {"a": None}], schema=kind and {"a": kind})
    assert pq.read_table(path)["a"].to_pylist() == [expected, None]


def test_sinks_load_no_heavy_library_until_they_run():
    code = "import sys, headrace.nodes.sinks; assert not {'pyarrow', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("batched", [False, True])
def test_npy_stacks_rows(write, batched):
    whole = np.asfortranarray(np.arange(60, dtype=">f4").reshape(10, 2, 3))
    paths = write(
        WriteNpy, [whole[:7], whole[7:]] if batched else list(whole), batched=batched, rows_per_file=4
    )
    arrays = [np.load(path, mmap_mode="r") for path in paths]
    assert [(len(array), array.dtype) for array in arrays] == [(4, ">f4"), (4, ">f4"), (2, ">f4")]
    assert np.array_equal(np.concatenate(arrays), whole)


def test_npy_of_named_fields_is_a_record_array(write):
    (path,) = write(WriteNpy, [Columns(s=["abc"], v=[[1, 2]]), {"v": [3, 4], "s": "d"}])
    assert np.load(path)["s"].tolist() == ["abc", "d"] and np.load(path)["v"].tolist() == [[1, 2], [3, 4]]


def test_npy_never_takes_a_batch_for_one_row(write):
    with pytest.raises(TypeError, match="Columns"):
        write(WriteNpy, [{"x": np.arange(2)}], batched=True)
    (path,) = write(WriteNpy, [(1, 2), [3]], batched=True)
    assert np.load(path).tolist() == [1, 2, 3]


def test_npy_rounds_only_to_a_given_dtype(write):
    (path,) = write(WriteNpy, [0.1, 2, math.inf], dtype="f4")
    assert np.load(path).tolist() == [np.float32(0.1), 2, math.inf]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([1, 2.5], "does not fit"),
        ([0.5, 2**53 + 1], "does not fit"),
        ([np.uint8(1), -1], "does not fit"),
        ([np.float32(1), 0.1], "does not fit"),
        (["a", "abc"], "does not fit"),
        ([{"a": 1}, {"b": 1}], "does not fit"),
        ([[1], [1, 2]], "shape"),
        ([None], "dtype object"),
        ([(1, "a")], "mixes"),
        ([[["a", 1]]], "mixes"),
        ([[2**53 + 1, 0.5]], "mixes"),
        ([[2**63 + 1, -1]], "mixes"),
        ([{"digest": b"ab\0"}], "zero"),
        ([[np.ma.array([1], mask=[1])]], "masked"),
        ([np.ma.array([1], mask=[1])], "masked"),
    ],
)
def test_npy_refuses_to_change_a_value(write, rows, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        write(WriteNpy, rows)


@pytest.mark.parametrize(
    ("compression", "expand"), [(None, bytes), ("gzip", gzip.decompress), ("zlib", zlib.decompress)]
)
def test_tfrecord_bytes(write, compression, expand):
    empty = bytes.fromhex("0000000000000000 29039807 d8ea82a2")
    abc = bytes.fromhex("0300000000000000 b099490e 616263 6e57f121")
    items = [b"", [b"abc"], Records.pack([b"abc", b""])]
    paths = write(WriteTFRecord, items, compression=compression, rows_per_file=3)
    assert [expand(path.read_bytes()) for path in paths] == [empty + abc + abc, empty]


def test_tfrecord_refuses_text(write):
    with pytest.raises(TypeError, match="a record is bytes, not str"):
        write(WriteTFRecord, ["abc"])


def test_json_of_columns_is_that_of_their_rows():
    columns = Columns(
        {'a"\n': np.array([1, -2], ">i2")},
        b=[True, False],
        m=np.ma.array([np.nan, 0.1], mask=[1, 0]),
        v=np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]]),
        s=["a,\r\n\x0b\u2028", ""],
        o=np.array([{"k": [10**20]}, None], object),
        t=np.array(["2020-01-02", "NaT"], "M8[D]"),
    )
    assert WriteJsonl("unused").encode_batch(columns) == WriteJsonl("unused").encode(columns.rows())


def test_parquet_keeps_a_dictionary_for_integers_only_where_it_pays(write):
    rng = np.random.default_rng(0)
    columns = Columns(id=np.arange(20_000), hashed=rng.choice(rng.integers(2**63, size=10), 20_000))
    (path,) = write(WriteParquet, [columns])
    group = pq.read_metadata(path).row_group(0)
    assert [group.column(number).has_dictionary_page for number in (0, 1)] == [False, True]
    assert Columns(pq.read_table(path).to_pydict()) == columns


def test_an_empty_file_has_the_columns_that_were_given(write):
    (path,) = write(WriteCsv, [], columns=["a", "b"], empty_file=True)
    assert path.read_text() == "a,b\n"
    (path,) = write(WriteParquet, [], schema={"a": pa.int8()}, empty_file=True)
    assert pd.read_parquet(path).dtypes.to_dict() == {"a": np.int8}
    (path,) = write(WriteNpy, [], dtype="f4", empty_file=True)
    assert (np.load(path).shape, np.load(path).dtype) == ((0,), np.float32)
    (path,) = write(WriteTFRecord, [], compression="gzip", empty_file=True)
    assert path.stat().st_size and gzip.decompress(path.read_bytes()) == b""


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_csv_of_columns_is_that_of_their_rows(delimiter):
    columns = Columns(
        a=np.array([1, -2], ">i2"),
        b=np.array([3, 4], "<i2"),
        c=[0.5, np.nan],
        d=[-np.inf, 2.25],
        s=["],[", ""],
        e=np.array([np.inf, 1.5], "f4"),
    )
    sink = WriteCsv("unused", delimiter=delimiter)
    assert sink.encode_batch(columns) == sink.encode(columns.rows())
