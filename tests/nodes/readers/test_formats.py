import datetime
import decimal
import gzip
import io
import json
import math
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SHARED, collect

from headrace.engine import Carrier, Code, StatusError
from headrace.nodes import Columns, Map, ReadJsonl, ReadLines, ReadNpy, ReadParquet, ReadTFRecord, Scan

EMPTY = bytes.fromhex("0000000000000000 29039807 d8ea82a2")
ABC = bytes.fromhex("0300000000000000 b099490e 616263 6e57f121")


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")

    def save(content, name="data"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return save


def read(reader):
    return collect(reader, inline=True)


def lost(make, message):
    """The items that came before the loss was reported."""
    seen = []
    with pytest.raises(StatusError, match=message) as caught, Carrier(make(), inline=True) as carrier:
        seen.extend(carrier)
    assert caught.value.code == Code.DATA_LOSS
    return seen


class LinesInCrumbs(ReadLines):
    piece_bytes = 4


@given(
    st.text("a é\r\n\u2028\x0c"),
    st.integers(1, 4),
    st.integers(1, 3),
    st.sampled_from(["utf-8-sig", "utf-16"]),
)
def test_lines_are_those_of_open(save, text, size, shards, encoding):
    path = save(text.encode(encoding))
    with open(path, encoding=encoding) as file:
        lines = [line.removesuffix("\n") for line in file][::shards]
    options = {"encoding": encoding, "shard": (0, shards)}
    assert read(LinesInCrumbs(path, **options)) == read(ReadLines(path, **options)) == lines
    batches = [lines[start : start + size] for start in range(0, len(lines), size)]
    for kind in (LinesInCrumbs, ReadLines):
        assert read(kind(path, batch_size=size, **options)) == batches


def test_a_line_that_is_not_utf8_is_a_bad_row(save):
    path = save(b"one\ntw\xe9\nthree\n")
    with pytest.raises(StatusError, match=r"data, line 2, column 3: the byte 0xe9.*encoding="):
        read(ReadLines(path))
    assert read(ReadLines(path, on_error="skip", batch_size=5)) == [["one", "three"]]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(values | st.sampled_from([2**64, -(2**63) - 1, 2**64 - 1]), max_size=5))
def test_jsonl_reads_what_the_json_module_writes(save, rows):
    lines = list(map(json.dumps, rows))
    assert repr(read(ReadJsonl(save("\n".join(lines))))) == repr(list(map(json.loads, lines)))


class JsonlByArrow(ReadJsonl):
    uses_arrow = True


def mostly(usual, odd):
    return st.sampled_from([*usual * 12, *odd])


json_lines = st.builds(
    '{{"n": {}, "x": {}, "s": {}{}'.format,
    mostly(["1", "-7"], ["1.0", "1e2", '"3"', "null", "true", str(2**63), "01"]),
    mostly(["0.1", "2.5e-3", "4"], ["NaN", "Inf", "1e999", str(2**53 + 1), '"1.5"', "[]"]),
    mostly(['"é"', '"2024-01-31"'], ["5", r'"\ud800"', r'"\u0000"', '"\t"', "{}"]),
    mostly(["}", "}\r"], [', "z": 1}', ', "n": 2}', "} ", "\n}", '}{"n": 1, "x": 0.5, "s": ""}', "},"]),
)


@given(
    st.lists(json_lines, max_size=4),
    st.sampled_from([{}, {"types": {"x": float, "n": int}}, {"columns": ["x", "n"]}]),
)
def test_jsonl_batches_are_the_same_with_pyarrow(save, lines, options):
    path = save("\n".join(lines))
    plain, by_arrow = (
        read(kind(path, batch_size=2, on_error="skip", **options)) for kind in (ReadJsonl, JsonlByArrow)
    )
    assert repr(plain) == repr(by_arrow)


def test_jsonl_with_a_byte_order_mark_crlf_and_blank_lines(save):
    path = save('\ufeff{"a": "\u2028"}\r\n\r\n  \r\n\ufeff{"a": 2}')
    assert read(ReadJsonl(path)) == [{"a": "\u2028"}, {"a": 2}]


def test_jsonl_batches_change_no_value(save):
    rows = [
        {"n": 1, "x": 1, "big": 2**60 + 1, "mixed": True, "list": [1, 2]},
        {"n": None, "x": 2.5, "big": 0.5, "mixed": 1, "list": [3, 4], "late": "z"},
    ]
    (batch,) = read(ReadJsonl(save("\n".join(map(json.dumps, rows))), batch_size=2))
    assert batch.rows() == [{**rows[0], "late": None}, rows[1]]
    assert [column.dtype for column in batch.values()] == [np.int64, np.float64, *[object] * 4]


@pytest.mark.parametrize("batch_size", [None, 9])
def test_jsonl_types_and_columns(save, batch_size):
    path = save('{"n": "7", "x": 1, "z": 0}\n{"n": 1.5}\n[1]\n{"n": true}\n{}\n{"n": 2.0}\n')
    options = {"types": {"n": int, "x": float | None}, "columns": ["x", "n"], "batch_size": batch_size}
    items = read(ReadJsonl(path, on_error="skip", **options))
    assert repr(items[0].rows() if batch_size else items) == repr([{"x": 1.0, "n": 7}, {"x": None, "n": 2}])
    with pytest.raises(StatusError, match=r"data, line 2, column 'n': cannot read '1\.5' as int"):
        read(ReadJsonl(path, **options))


@pytest.mark.parametrize("kind", [list, list[str], list[str] | None])
def test_jsonl_takes_no_text_for_a_list(save, kind):
    path = save('{"tags": ["a"]}\n{"tags": "xy"}\n')
    assert read(ReadJsonl(path, types={"tags": kind}, on_error="skip")) == [{"tags": ["a"]}]


def test_jsonl_types_round_no_number(save):
    path = save('{"x": 12345678901234567.890}\n{"x": 2}\n')
    rows = read(ReadJsonl(path, types={"x": decimal.Decimal}))
    assert [str(row["x"]) for row in rows] == ["12345678901234567.890", "2"]
    with pytest.raises(StatusError, match="line 1, column 'x'"):
        read(ReadJsonl(path, types={"x": int}))


def test_a_batch_of_empty_objects_does_not_vanish(save):
    path = save('{}\n{}\n{"a": 1}\n')
    with pytest.raises(StatusError, match="pass columns="):
        read(ReadJsonl(path, batch_size=2))
    assert read(ReadJsonl(path, batch_size=2, on_error="skip")) == [{"a": [1]}]
    assert [batch.num_rows for batch in read(ReadJsonl(path, batch_size=2, columns=["a"]))] == [2, 1]


def test_a_bad_json_line_names_its_place_and_a_cut_one_is_data_loss(save):
    with pytest.raises(StatusError, match="data, line 3, column 7: not JSON") as caught:
        read(ReadJsonl(save('1\n\n{"a": }\n2\n')))
    assert caught.value.code == Code.INVALID_ARGUMENT
    assert read(ReadJsonl(save("1\n[2\n3],4\n" + "[" * 5000 + "\n5\n"), on_error="skip")) == [1, 5]
    assert lost(lambda: ReadJsonl(save('1\n{"a": ')), "data, line 2.*offset 8") == [1]


@pytest.mark.parametrize(
    ("compress", "name"), [(bytes, "r"), (gzip.compress, "r.gz"), (zlib.compress, "r.zlib")]
)
def test_tfrecord(save, compress, name):
    path = save(compress(ABC + EMPTY + ABC), name)
    assert read(ReadTFRecord(path)) == [b"abc", b"", b"abc"]
    assert read(ReadTFRecord(path, batch_size=2)) == [[b"abc", b""], [b"abc"]]
    assert read(ReadTFRecord(save(compress(b""), name))) == []


def test_every_cut_and_every_changed_byte_of_a_record_is_data_loss(save):
    for at in range(len(ABC)):
        changed = ABC[:at] + bytes([ABC[at] ^ 4]) + ABC[at + 1 :]
        for rest in (changed + ABC, ABC[: max(at, 1)]):
            assert lost(lambda rest=rest: ReadTFRecord(save(EMPTY + rest)), "data.*offset 16") == [b""]


def test_skipping_passes_over_a_damaged_payload_but_never_a_damaged_length(save):
    path = save(EMPTY + ABC.replace(b"abc", b"abd") + ABC)
    assert read(ReadTFRecord(path, on_error="skip", batch_size=3)) == [[b"", b"abc"]]
    assert (
        Carrier(ReadTFRecord(path, on_error="skip"), inline=True).run().nodes["ReadTFRecord"].dead_letters
        == 1
    )
    assert lost(lambda: ReadTFRecord(save(ABC + b"\1" + ABC[1:]), on_error="skip"), "offset 19") == [b"abc"]


def test_several_damaged_payloads_are_skipped_in_their_places(save):
    bad = ABC.replace(b"abc", b"abd")
    path = save(bad + ABC + bad + bad + EMPTY + bad)
    assert read(ReadTFRecord(path, on_error="skip")) == [b"abc", b""]
    assert read(ReadTFRecord(path, on_error="skip", batch_size=2)) == [[b"abc"], [b""]]


def test_a_long_record_is_refused_by_its_header_alone(save):
    with pytest.raises(StatusError, match=r"offset 16.*max_record_bytes=2") as caught:
        read(ReadTFRecord(save(EMPTY + ABC[:12]), max_record_bytes=2))
    assert caught.value.code == Code.RESOURCE_EXHAUSTED


def test_files_that_tensorflow_wrote():
    answers = sorted((SHARED / "data/tfrecord").glob("*.json"))
    if not answers:
        pytest.skip("TensorFlow's files are absent")
    for answer in answers:
        lengths = list(map(len, read(ReadTFRecord(answer.with_suffix("")))))
        assert lengths == json.loads(answer.read_text())["record_lengths"]


def parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def test_parquet_types(save):
    day, time = datetime.date(2024, 1, 31), datetime.datetime(2024, 1, 31, 12)
    table = pa.table(
        {
            "n": [2**62 + 1, None, 3],
            "x": pa.array([1.5, 2, 3], pa.float32()),
            "ok": [True, None, False],
            "text": ["a", None, "a"],
            "kind": pa.array(["u", "v", "u"]).dictionary_encode(),
            "day": [day, None, day],
            "time": [time, time, None],
            "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int16(), 2)),
            "list": [[1], [], None],
            "struct": [{"a": 1}, None, {"a": 2}],
        }
    )
    path = save(parquet(table, row_group_size=2))
    assert read(ReadParquet(path)) == table.to_pylist()
    (batch,) = read(ReadParquet(path, batch_size=5))
    assert {name: column.tolist() for name, column in batch.items()} == table.to_pydict()
    assert [batch[name].dtype for name in ("n", "x", "day", "vector")] == ["i8", "f4", "M8[D]", "i2"]
    assert list(read(ReadParquet(path, columns=["ok", "x"]))[0].items()) == [("ok", True), ("x", 1.5)]
    with pytest.raises(StatusError, match="no column 'y'"):
        ReadParquet(path, columns=["y"])


@given(st.integers(0, 30), st.integers(1, 12), st.integers(1, 12))
def test_parquet_batches_do_not_follow_row_groups(save, count, group, size):
    path = save(parquet(pa.table({"n": np.arange(count)}), row_group_size=group))
    batches = [batch["n"].tolist() for batch in read(ReadParquet(path, batch_size=size))]
    assert batches == [list(range(count)[start : start + size]) for start in range(0, count, size)]


def test_parquet_gives_only_the_columns_named(save):
    path = save(parquet(pa.table({"s": [{"x": 1}], "s.x": [9]})))
    assert read(ReadParquet(path, columns=["s.x"])) == [{"s.x": 9}]


@pytest.mark.parametrize("columns", [None, ["year", "n"], ["code"]])
def test_parquet_partition_folders_become_columns(tmp_path, columns):
    table = pa.table(
        {
            "n": range(5),
            "year": [2023, 2023, 2024, 2024, None],
            "code": ["007", "007", "12", "12", "12"],
            "shop": ["a/b ö", "a/b ö", "c", "c", None],
        }
    )
    pq.write_to_dataset(table, tmp_path, partition_cols=["year", "code", "shop"])
    rows = table.select(columns or table.column_names).to_pylist()
    assert read(ReadParquet(tmp_path, columns=columns)) == rows
    batches = read(ReadParquet(sorted(tmp_path.rglob("*.parquet")), columns=columns, batch_size=3))
    assert [row for batch in batches for row in batch.rows()] == rows
    assert read(ReadParquet(tmp_path, columns=columns, shard=(1, 3))) == rows[2:4]


def test_a_column_in_the_file_comes_before_a_folder_of_its_name(tmp_path):
    (tmp_path / "n=1").mkdir()
    pq.write_table(pa.table({"n": [1.5]}), tmp_path / "n=1/a.parquet")
    assert read(ReadParquet(tmp_path)) == [{"n": 1.5}]


def test_batches_arrive_plain_and_a_key_function_can_read_them(save):
    texts = ["a"] * 40 + ["b", None] * 20 + ["a"] * 40
    table = ReadParquet(save(parquet(pa.table({"s": texts}))), batch_size=40)
    lines = ReadLines(save("a\n1\nb\n2\na\n3\n", "lines"), batch_size=2)
    count = lambda seen, batch: (seen + 1, (seen, batch))  # noqa: E731
    for reader, key, kind in ((table, lambda b: b["s"][0], Columns), (lines, lambda b: b[0], list)):
        seen, batches = zip(*read(reader | Scan(count, 0, key=key, workers=2)), strict=True)
        assert seen == (0, 0, 1)
        assert set(map(type, batches)) == {kind}
    assert [text for batch in read(table) for text in batch["s"]] == texts


def test_damaged_parquet_is_data_loss_even_when_skipping(save):
    table = pa.table({"n": np.arange(2000)})
    data = parquet(table, row_group_size=1000, write_page_checksum=True, compression=None)
    lost(lambda: ReadParquet(save(data[:-20])), f"data.*offset {len(data) - 20}")
    start = pq.read_metadata(io.BytesIO(data)).row_group(1).column(0).dictionary_page_offset
    path = save(data[: start + 100] + b"\xff" + data[start + 101 :])
    assert len(lost(lambda: ReadParquet(path, on_error="skip"), f"offset {start}.*row group 1")) == 1000


def npy(array, **options):
    np.lib.format.write_array(file := io.BytesIO(), array, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "array",
    [
        np.arange(7),
        np.arange(7, dtype=np.float32),
        np.arange(42, dtype=">i2").reshape(7, 2, 3),
        np.asfortranarray(np.arange(21).reshape(7, 3)),
        np.array(["a", "bc", ""]),
        np.arange(5).astype("M8[s]"),
        np.zeros((4, 0)),
        np.ones((3, 300_000), np.float32),
    ],
)
def test_npy(save, array):
    path = save(npy(array))
    rows, batches = read(ReadNpy(path)), read(ReadNpy(path, batch_size=2))
    assert np.array_equal(rows, array)
    assert np.array(rows).dtype == array.dtype.newbyteorder("=") or rows[0].dtype == array.dtype
    assert len(batches) == math.ceil(len(array) / 2)
    assert np.array_equal(np.concatenate(batches), array)
    assert all(batch.dtype == array.dtype and batch.flags.writeable for batch in batches)


def test_npy_with_names(save):
    records = np.array([(1, 0.5), (2, 1.5)], [("n", "i4"), ("重", "f8")])
    path = save(npy(records, version=(3, 0)))
    assert read(ReadNpy(path)) == [{"n": 1, "重": 0.5}, {"n": 2, "重": 1.5}]
    assert read(ReadNpy(path, batch_size=2)) == [{"n": [1, 2], "重": [0.5, 1.5]}]
    assert read(ReadNpy(save(npy(np.eye(2))), column="x", batch_size=2)) == [{"x": np.eye(2)}]


def test_compressed_npy(save):
    array = np.arange(400_000).reshape(-1, 4)
    path = save(gzip.compress(npy(array), 1), "data.npy.gz")
    with Carrier(ReadNpy(path, batch_size=999, workers=2), inline=True) as carrier:
        for _ in range(2):
            assert np.array_equal(np.concatenate(list(carrier)), array)
    lost(lambda: ReadNpy(save(path.read_bytes()[:-3], "cut.npy.gz"), batch_size=999), "cut.npy.gz.*offset")
    short = gzip.compress(npy(array)[:-8], 1)
    lost(lambda: ReadNpy(save(short, "short.npy.gz"), batch_size=999), "offset 3200120")


def test_npy_that_cannot_be_read(save):
    data = npy(np.arange(10))
    lost(lambda: ReadNpy(save(data[:-1])), "data.*offset 207")
    lost(lambda: ReadNpy(save(data[:50])), "data.*offset 0")
    lost(lambda: ReadNpy(save(data + data)), "offset 208.*several arrays")
    for array, cause in ((np.array([{}]), "pickled"), (np.array(1), "single value")):
        with pytest.raises(StatusError, match=cause):
            ReadNpy(save(npy(array)))


NANOS = pa.time64("ns")


@pytest.mark.parametrize(
    ("kind", "nest"),
    [
        (NANOS, lambda time: time),
        (pa.list_(NANOS), lambda time: [time]),
        (pa.large_list(NANOS), lambda time: [time]),
        (pa.struct({"t": NANOS}), lambda time: {"t": time}),
        (pa.map_(pa.string(), NANOS), lambda time: [("k", time)]),
    ],
)
def test_parquet_never_drops_the_nanoseconds_of_a_time(save, kind, nest):
    path = save(parquet(pa.table({"a": pa.array([nest(2000), None], kind)})))
    assert read(ReadParquet(path)) == [{"a": nest(datetime.time(microsecond=2))}, {"a": None}]
    path = save(parquet(pa.table({"a": pa.array([nest(2001), None], kind)})))
    for batch_size in None, 2:
        with pytest.raises(StatusError, match=r"data: column 'a'.*times_as_durations=True"):
            read(ReadParquet(path, batch_size=batch_size))
    exact = nest(np.timedelta64(2001, "ns"))
    assert read(ReadParquet(path, times_as_durations=True)) == [{"a": exact}, {"a": None}]
    assert read(ReadParquet(path, times_as_durations=True, batch_size=2))[0]["a"][0] == exact


@pytest.mark.parametrize("text", ["[1\n2]\n3,4,5\n", '"a\nb"\n1,2,3\n', '{"a": [{}\n{}]}\n{},0,{}\n'])
def test_json_values_that_span_or_share_lines_are_bad_rows(save, text):
    assert read(ReadJsonl(save(f"0\n{text}9\n"), on_error="skip")) == [0, 9]


@given(st.lists(st.none() | st.text("a\0\né😀", max_size=3), max_size=30), st.integers(1, 9))
def test_parquet_texts_arrive_as_they_are(save, texts, size):
    path = save(parquet(pa.table({"s": pa.array(texts, pa.string())}), row_group_size=7))
    assert [row["s"] for row in read(ReadParquet(path))] == texts
    batches = [batch["s"] for batch in read(ReadParquet(path, batch_size=size))]
    assert [text for batch in batches for text in batch] == texts
    assert all(batch.dtype == object for batch in batches)


@pytest.mark.parametrize("options", [{}, {"buffer": 3}, {"key": lambda row: str(row)[-3], "workers": 2}])
def test_rows_arrive_plain_however_the_next_node_takes_them(save, options):
    rows = [{"few": "ab"[n % 2], "many": f"é{n}", "n": n} for n in range(300)]
    lines = list(map(json.dumps, rows))
    for reader, expected in (
        (ReadParquet(save(parquet(pa.Table.from_pylist(rows)))), rows),
        (ReadJsonl(path := save("\n".join(lines), "lines")), rows),
        (ReadLines(path), lines),
    ):
        assert repr(read(reader | Map(lambda row: row, **options))) == repr(expected)


@pytest.mark.parametrize("kind", [ReadLines, ReadJsonl])
def test_skipping_does_not_garble_a_file_of_another_encoding(tmp_path, kind):
    (tmp_path / "wide").write_text("1\n2\n", "utf-16")
    with pytest.raises(StatusError, match=r"wide, line 1.*encoding='utf-16'"):
        collect(kind(tmp_path / "wide", on_error="skip"), inline=True)


def test_skipping_does_not_garble_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "packed", "w") as archive:
        archive.writestr(zipfile.ZipInfo("lines"), "1\n2\n3\n")
    with pytest.raises(StatusError, match=r"packed, line 1.*not UTF-8"):
        collect(ReadJsonl(tmp_path / "packed", on_error="skip"), inline=True)


def test_a_bad_first_byte_spoils_only_its_line(save):
    assert read(ReadLines(save(b"\xdcber\nsound\n"), on_error="skip")) == ["sound"]


@given(
    st.lists(st.none() | st.datetimes(), max_size=30),
    st.sampled_from(["date32", "timestamp[ms]", "timestamp[us]"]),
)
def test_parquet_dates_and_times_are_those_that_pyarrow_gives(save, moments, kind):
    column = pa.array(moments, pa.timestamp("us")).cast(kind, safe=False)
    path = save(parquet(pa.table({"at": column}), row_group_size=7))
    assert repr([row["at"] for row in read(ReadParquet(path))]) == repr(column.to_pylist())


@pytest.mark.parametrize("count", [-(2**63), 2**62])
def test_a_parquet_time_beyond_the_calendar_is_not_taken_for_something_else(save, count):
    path = save(parquet(pa.table({"at": pa.array([0, count], pa.timestamp("us"))})))
    with pytest.raises(OverflowError):
        read(ReadParquet(path))
