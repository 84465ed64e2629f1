"""Memory follows the data: small files that could be made to take gigabytes."""

import gzip
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import collect, finished, python

from headrace.engine import Carrier, Code, StatusError
from headrace.nodes import ReadCsv, ReadJsonl, ReadSlots

MB = 1 << 20
MEASURE = """
import json, resource, sys
from headrace.engine import Carrier, StatusError
from headrace.nodes import *

def peak_mb():
    return next(int(line.split()[1]) >> 10 for line in open("/proc/self/status") if "VmHWM" in line)

resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
path, reader, summary = sys.argv[1:]
with Carrier(eval(reader), inline=True) as carrier:
    before = peak_mb()
    try:
        result = eval(summary, {"items": carrier})
    except StatusError as error:
        result = str(error)
print(json.dumps([result, peak_mb() - before]))
"""


def measured(path, reader, summary="sum(1 for _ in items)"):
    """The summary or the error, and the megabytes that reading took, in a process of its own under a cap."""
    # Arrow's own allocator gives memory back on a timer, which would make the peak depend on the machine's speed.
    environment = {**os.environ, "ARROW_DEFAULT_MEMORY_POOL": "system"}
    status, out, err = finished(python("-c", MEASURE, path, reader, summary, env=environment))
    assert status == 0, err
    return json.loads(out)


def packed(folder, before, filler, megabytes, after):
    parts = [
        gzip.compress(before),
        gzip.compress(filler * (MB // len(filler))) * megabytes,
        gzip.compress(after),
    ]
    (path := folder / "data.gz").write_bytes(b"".join(parts))
    return path


@pytest.mark.parametrize(
    ("reader", "before", "blank", "after"),
    [
        ("ReadJsonl(path, batch_size=4096)", b'{"a": 1}\n', b"\n", b'{"a": 2}\n'),
        ("ReadCsv(path, batch_size=4096, types={'a': int})", b"a,b\n1,x\n", b"\r\n", b"2,y\n"),
    ],
)
def test_blank_lines_inside_a_batch_are_not_held(tmp_path, reader, before, blank, after):
    path = packed(tmp_path, before, blank, 16, after)
    batches, taken_mb = measured(path, reader, "[batch['a'].tolist() for batch in items]")
    assert batches == [[1, 2]]
    assert taken_mb < 100


def test_wide_blank_lines_take_less_memory_than_their_size(tmp_path):
    path = packed(tmp_path, b'{"a": 1}\n', b" " * 1023 + b"\n", 160, b'{"a": 2}\n')
    batches, taken_mb = measured(path, "ReadJsonl(path, batch_size=4096)")
    assert batches == 1
    assert taken_mb < 40


def test_rows_among_many_blank_lines_keep_their_batches_and_lines_across_a_resume(tmp_path):
    gap = (" " * 99 + "\n") * 15_000
    (path := tmp_path / "a").write_text(gap.join([*(f'{{"a": {n}}}\n' for n in range(7)), "oops\n"]))
    with Carrier(ReadJsonl(path, batch_size=3), inline=True) as carrier:
        items = iter(carrier)
        assert next(items) == {"a": [0, 1, 2]}
        state = carrier.state_dict()
    with Carrier(ReadJsonl(path, batch_size=3), inline=True) as carrier:
        carrier.load_state_dict(state)
        items = iter(carrier)
        assert next(items) == {"a": [3, 4, 5]}
        with pytest.raises(StatusError, match="line 105008,"):
            next(items)


@pytest.mark.parametrize("rows_above", [0, 200_000])
@pytest.mark.parametrize(("filler", "length"), [(b"\n", 24 * MB), (b'""', 12 * MB)])
def test_a_long_cell_takes_a_few_times_its_size_whatever_it_holds(tmp_path, rows_above, filler, length):
    path = packed(tmp_path, b"a,b\n" + b"1,\n" * rows_above + b'1,"', filler, 24, b'"\n2,x\n')
    lengths, taken_mb = measured(path, "ReadCsv(path)", "[len(row['b']) for row in items if row['b']]")
    assert lengths == [length, 1]
    assert taken_mb < 10 * 24


def test_a_row_of_millions_of_cells_is_refused_without_making_them(tmp_path):
    path = packed(tmp_path, b"a,b\n" + b"1,2\n" * 200_000 + b"1", b",abc", 24, b"\n")
    error, taken_mb = measured(path, "ReadCsv(path)")
    assert f"line 200002, column 3: the row has {6 * MB + 1} fields" in error
    assert taken_mb < 10 * 24


def test_the_search_for_a_header_ends_at_its_limit(tmp_path):
    path = packed(tmp_path, b"", b" " * 1023 + b"\n", 5, b"a,b\n1,2\n")
    with pytest.raises(StatusError, match=r"data\.gz: no header ends within 4 MiB.*skip_lines="):
        collect(ReadCsv(path), inline=True)
    assert collect(ReadCsv(path, skip_lines=5 * 1024), inline=True) == [{"a": "1", "b": "2"}]


def test_more_lines_to_skip_than_may_be_held_are_refused_and_not_read_as_rows(tmp_path):
    path = packed(tmp_path, b"", b"0,0\n", 2, b"1,2\n")
    with pytest.raises(StatusError, match="max_record_bytes"):
        collect(ReadCsv(path, names=["a", "b"], skip_lines=MB // 2, max_record_bytes=1000), inline=True)


def test_short_lines_after_a_long_one_come_in_several_blocks(tmp_path):
    path = packed(tmp_path, b"x" * (17 * MB), b"\n", 15, b"")
    lines, taken_mb = measured(path, "ReadLines(path, batch_size=4096)", "sum(map(len, items))")
    assert lines == 15 * MB
    assert taken_mb < 10 * 32


def test_a_batch_of_distinct_keys_is_refused_and_can_be_read_otherwise(tmp_path):
    (path := tmp_path / "a").write_text("".join(f'{{"k{n}": 1}}\n' for n in range(4096)) + '{"a": 1}\n')
    with pytest.raises(
        StatusError, match=r"limit is 8,388,608.*4,096 different keys; pass columns="
    ) as caught:
        collect(ReadJsonl(path, batch_size=4096), inline=True)
    assert caught.value.code == Code.RESOURCE_EXHAUSTED
    assert collect(ReadJsonl(path, batch_size=4096, on_error="skip"), inline=True) == [{"a": [1]}]
    first, _ = collect(ReadJsonl(path, batch_size=4096, columns=["k1"]), inline=True)
    assert first["k1"].tolist() == [None, 1, *[None] * 4094]


def test_sparse_batches_are_made_one_at_a_time(tmp_path):
    (path := tmp_path / "a").write_text("".join(f'{{"{n % 512}": ""}}\n' for n in range(40_960)))
    batches, taken_mb = measured(path, "ReadJsonl(path, batch_size=512)")
    assert batches == 80
    assert taken_mb < 80


def test_an_int_too_large_for_a_json_batch_is_a_bad_row(tmp_path):
    (path := tmp_path / "a").write_text(f'{{"n": 1}}\n{{"n": {2**63}}}\n')
    assert collect(ReadJsonl(path, batch_size=2, types={"n": int}, on_error="skip"), inline=True) == [
        {"n": [1]}
    ]


def test_one_long_list_does_not_pad_a_batch_of_slots_to_gigabytes(tmp_path):
    (path := tmp_path / "a").write_text("1 1\n" * 4095 + "10000" + " 1" * 10_000 + "\n")
    with pytest.raises(StatusError, match=r"limit is 33,554,432.*slot 'a' has 10,000") as caught:
        collect(ReadSlots(path, ["a"], batch_size=4096), inline=True)
    assert caught.value.code == Code.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("shape", ["plain", "list", "runs"])
def test_parquet_is_decoded_by_the_size_that_its_values_will_have(tmp_path, shape):
    steps = np.arange(32_769, dtype=np.int32)
    codes = pa.array((steps > 3000).astype(np.int32), mask=steps < 2000)[1:]
    column = pa.DictionaryArray.from_arrays(codes, ["a", "x" * 30_000])
    if shape == "list":
        column = pa.ListArray.from_arrays(np.maximum(steps - 100, 0), column)
    if shape == "runs":
        column = pa.ListArray.from_arrays(steps * 700, np.zeros(32_768 * 700, np.int8))
    pq.write_table(pa.table({"a": column}), tmp_path / "a", store_schema=False)
    rows, taken_mb = measured(
        tmp_path / "a", "ReadParquet(path, batch_size=64)", "sum(b.num_rows for b in items)"
    )
    assert rows == 32_768
    assert taken_mb < 400
