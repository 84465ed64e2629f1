"""What holds for every reader."""

import bz2
import functools
import gzip
import itertools
import lzma
import os
import pickle
import tracemalloc
import zlib
from compression import zstd

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import collect, under_kills

from headrace.engine import Carrier, Code, GraphError, StatusError
from headrace.nodes import ReadCsv, ReadJsonl, ReadLines, ReadNpy, ReadParquet, ReadTFRecord
from headrace.nodes.readers import files
from headrace.nodes.readers.compression import BrokenStream, decompress
from headrace.nodes.tfexample.records import frame

COMPRESS = {
    "gzip": functools.partial(gzip.compress, compresslevel=1),
    "zlib": zlib.compress,
    "bz2": bz2.compress,
    "xz": functools.partial(lzma.compress, preset=0),
    "zstd": zstd.compress,
}
COUNT = 3000
FORMATS = ["lines", "csv", "csv.gz", "jsonl", "tfrecord", "parquet", "npy"]


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    """For each format, a reader of rows 0, 1, 2, ... that are wide enough to take several steps."""
    folder = tmp_path_factory.mktemp("readers")
    pads = [np.random.default_rng(n).bytes(450).hex() for n in range(COUNT)]
    text = "".join(f"{n},{pad}\n" + "\n" * (n % 7 == 0) for n, pad in enumerate(pads))
    (folder / "lines").write_text(text.replace("\n\n", "\n"))
    (folder / "csv").write_text("n,pad\n" + text)
    (folder / "csv.gz").write_bytes(gzip.compress(f"n,pad\n{text}".encode(), 1))
    (folder / "jsonl").write_text("".join(f'{{"n": {n}, "pad": "{pad}"}}\n' for n, pad in enumerate(pads)))
    (folder / "tfrecord").write_bytes(frame(text.encode().split()))
    pq.write_table(pa.table({"n": range(COUNT), "pad": pads}), folder / "parquet", row_group_size=700)
    with open(folder / "npy", "wb") as file:
        np.save(file, np.array(list(enumerate(pads)), [("n", int), ("pad", "S900")]))
    kinds = [ReadLines, ReadCsv, ReadCsv, ReadJsonl, ReadTFRecord, ReadParquet, ReadNpy]
    return {name: functools.partial(kind, folder / name) for name, kind in zip(FORMATS, kinds, strict=True)}


def numbers(items):
    if hasattr(items, "rows"):
        items = items.rows()
    return [int(item["n"] if isinstance(item, dict) else item[:-901]) for item in items]


def in_batches(values, size):
    return [list(values[start : start + size]) for start in range(0, len(values), size)]


def lines(paths, **options):
    return collect(ReadLines(paths, **options), inline=True)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("workers", [1, 3])
def test_rows_and_batches_do_not_depend_on_workers(readers, name, workers):
    assert numbers(collect(readers[name](workers=workers), inline=True)) == list(range(COUNT))
    for size in (77, 2500):
        batches = collect(readers[name](workers=workers, batch_size=size), inline=True)
        assert list(map(numbers, batches)) == in_batches(range(COUNT), size)


@pytest.mark.parametrize("name", FORMATS)
def test_shards_of_one_file_are_even_and_hold_each_row_once(readers, name):
    shards = [numbers(collect(readers[name](shard=(index, 7)), inline=True)) for index in range(7)]
    assert sorted(itertools.chain(*shards)) == list(range(COUNT))
    assert set(map(len, shards)) == {428, 429}
    batches = collect(readers[name](shard=(3, 7), batch_size=50), inline=True)
    assert list(map(numbers, batches)) == in_batches(shards[3], 50)


def test_shards_take_whole_files_while_there_are_enough(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(f"{name}0\n{name}1\n")
    assert [lines(tmp_path, shard=(index, 2)) for index in (0, 1)] == [["a0", "a1", "c0"], ["b0", "b1", "c1"]]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("batch_size", "taken"), [(None, 1), (None, 2100), (100, 17)])
def test_resume_inside_a_file_with_other_workers(readers, name, batch_size, taken):
    with Carrier(readers[name](batch_size=batch_size, workers=2), inline=True) as carrier:
        loop = iter(carrier)
        items = list(itertools.islice(loop, taken))
        state = pickle.dumps(carrier.state_dict())
    assert b"nodes.readers" not in state
    with Carrier(readers[name](batch_size=batch_size, workers=3), inline=True) as carrier:
        carrier.load_state_dict(pickle.loads(state))
        items += carrier
    if batch_size:
        assert list(map(numbers, items)) == in_batches(range(COUNT), batch_size)
    else:
        assert numbers(items) == list(range(COUNT))


@pytest.mark.parametrize("name", FORMATS)
def test_under_kills(readers, name):
    batches = under_kills(readers[name](batch_size=30, workers=2), at=[0, 2, 4])
    assert list(map(numbers, batches)) == in_batches(range(COUNT), 30)


@pytest.mark.parametrize("name", FORMATS)
def test_progress_has_a_total_which_a_pass_reaches(readers, name):
    report = Carrier(readers[name](), inline=True).run()
    (source,) = [node for node in report.nodes.values() if node.is_source]
    assert source.items_in == source.total > 2


def resume(before, after):
    with Carrier(before(), inline=True) as carrier:
        loop = iter(carrier)
        next(loop)
        state = carrier.state_dict()
    with Carrier(after(), inline=True) as carrier:
        carrier.load_state_dict(state)
        return list(carrier)


def test_a_resume_says_what_differs(tmp_path, monkeypatch):
    def reader(text, name="a.csv", **options):
        def make():
            (tmp_path / name).write_text(text)
            os.utime(tmp_path / name, (0, next(clock)))
            return ReadCsv(tmp_path, **options)

        return make

    clock = itertools.count()
    same = reader("n\n1\n2\n")
    assert resume(same, same) == [{"n": "2"}]
    for other, message in [
        (reader("n\n1\n3\n"), r"a\.csv.*was '6 bytes, checksum"),
        (reader("n\n1\n2\n", types={"n": int}), "types.*'n'"),
        (reader("n\n1\n2\n", shard=(0, 2)), "shard"),
        (reader("n\n3\n", name="b.csv"), r"b\.csv.*was absent"),
    ]:
        with pytest.raises(StatusError, match=message):
            resume(same, other)
    monkeypatch.setattr(files, "_CHECKSUMMED_BYTES", 0)
    with pytest.raises(StatusError, match=r"a\.csv.*modified at"):
        resume(same, same)


def test_a_file_that_is_cut_during_the_run_is_data_loss(tmp_path):
    (path := tmp_path / "a").write_text(("x" * 999 + "\n") * 20_000)
    with (
        pytest.raises(StatusError, match=r"has changed.*offset 1000") as caught,
        Carrier(ReadLines(path), inline=True, memory=1 << 20) as carrier,
    ):
        for _ in carrier:
            os.truncate(path, 1000)
    assert caught.value.code == Code.DATA_LOSS


def test_a_path_a_list_a_folder_and_a_glob(tmp_path):
    for name in ("b.txt", "a[1].txt", "sub/c.txt", ".staged/d.txt", ".hidden.txt", "_SUCCESS"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert lines(tmp_path) == lines(tmp_path / "**/*.txt") == ["a[1].txt", "b.txt", "sub/c.txt"]
    assert lines(f"{tmp_path}/*.txt") == ["a[1].txt", "b.txt"]
    assert lines([tmp_path / "sub", tmp_path / "a[1].txt"]) == ["sub/c.txt", "a[1].txt"]


def test_what_spark_leaves_beside_its_output_is_not_read(tmp_path):
    for name in ("part-0", "_notes", "_SUCCESS", "_metadata", "_common_metadata", "_temporary/0/part-0"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    for paths in (tmp_path, tmp_path / "*", tmp_path / "**"):
        assert lines(paths) == ["_notes", "part-0"]
    assert lines(tmp_path / "**/part-*") == ["part-0"]
    assert lines(tmp_path / "_temporary") == lines(tmp_path / "_temporary/*/*") == ["_temporary/0/part-0"]


@pytest.mark.parametrize("name", ["lines", "csv", "jsonl"])
def test_text_that_a_crash_left_ending_in_zeros_is_data_loss(readers, tmp_path, name):
    (path := tmp_path / name).write_bytes(readers[name].args[0].read_bytes()[:5000] + bytes(3192))
    rows = []
    with (
        pytest.raises(StatusError, match=r"offset 5000.*zero bytes") as caught,
        Carrier(readers[name].func(path, on_error="skip"), inline=True) as carrier,
    ):
        for row in carrier:
            rows.append(row)
    assert caught.value.code == Code.DATA_LOSS
    assert numbers(rows) == list(range(5))


def test_no_input_is_an_error(tmp_path):
    for paths, message in [
        (tmp_path, "holds no files"),
        (tmp_path / "*.csv", "no file matches"),
        (tmp_path / "a.csv", "there is no file"),
        ([], "empty list"),
    ]:
        with pytest.raises(StatusError, match=message) as caught:
            ReadLines(paths)
        assert caught.value.code == Code.NOT_FOUND
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(GraphError, match="not a regular file"):
        ReadLines(tmp_path / "pipe")


@pytest.mark.parametrize(
    "options", [{"shard": (2, 2)}, {"shard": 1}, {"shard": 0}, {"batch_size": 0}, {"compression": "GZ"}]
)
def test_wrong_options_are_refused_at_once(options):
    with pytest.raises(GraphError, match="ReadLines"):
        ReadLines(__file__, **options)


@pytest.mark.parametrize("kind", COMPRESS)
def test_compression(tmp_path, kind):
    path = tmp_path / f"a.{'gz' if kind == 'gzip' else kind}"
    path.write_bytes(COMPRESS[kind](b"a\nb") + COMPRESS[kind](b"") + COMPRESS[kind](b"c\n") + bytes(8))
    assert lines(path) == lines(path.rename(tmp_path / "plain"), compression=kind) == ["a", "bc"]


@pytest.mark.parametrize("kind", COMPRESS)
def test_streams_may_be_split_anywhere_and_every_cut_is_noticed(kind):
    text = b"many words " * 30
    with gzip.GzipFile("named", "wb", fileobj=(named := pa.BufferOutputStream())) as file:
        file.write(text)
    one = named.getvalue().to_pybytes() if kind == "gzip" else COMPRESS[kind](text)

    def inflate(*chunks):
        reached = itertools.accumulate(map(len, chunks))
        return b"".join(piece for _, piece in decompress(zip(reached, chunks, strict=True), kind, 50))

    for at in range(1, 2 * len(one)):
        assert inflate((one + one)[:at], (one + one)[at:]) == text + text
        if at != len(one):
            with pytest.raises(BrokenStream):
                inflate((one + one)[:at])


@pytest.mark.parametrize("kind", ["gzip", "zlib", "bz2", "xz"])
def test_a_cut_or_damaged_stream_is_data_loss_even_when_skipping(tmp_path, kind):
    data = COMPRESS[kind](b"".join(b"%d\n" % n for n in range(5000)))
    for broken in (data[:-2], data[:-6] + bytes([data[-6] ^ 1]) + data[-5:], b"plain text\n" * 9):
        (tmp_path / "a").write_bytes(broken)
        with pytest.raises(StatusError, match=r"/a is cut or damaged at offset \d+") as caught:
            lines(tmp_path / "a", compression=kind, on_error="skip")
        assert caught.value.code == Code.DATA_LOSS


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", [ReadLines, ReadCsv])
def test_a_record_past_the_limit_is_refused_before_it_is_held(tmp_path, kind):
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(b'a\n1\n"') + gzip.compress(b"x" * (1 << 20)) * 500)

    def refused():
        with pytest.raises(StatusError, match=r"a\.gz.*offset 4.*max_record_bytes=1000000") as caught:
            collect(kind(path, max_record_bytes=10**6), inline=True)
        assert caught.value.code == Code.RESOURCE_EXHAUSTED

    assert peak_bytes(refused) < 12 << 20


def repeated(path, times):
    """The file's bytes with its rows so many times over, below one header."""
    if path.suffix == ".gz":
        rows = gzip.decompress(path.read_bytes()).removeprefix(b"n,pad\n")
        return path.read_bytes() + gzip.compress(rows, 1) * (times - 1)
    data = path.read_bytes()
    return data + data.removeprefix(b"n,pad\n") * (times - 1)


@pytest.mark.parametrize("name", ["csv", "csv.gz", "tfrecord"])
def test_memory_stays_flat_on_a_file_ten_times_the_size(readers, tmp_path, name):
    reader = readers[name]
    (tmp_path / name).write_bytes(repeated(reader.args[0], 2))
    (tmp_path / f"large-{name}").write_bytes(repeated(reader.args[0], 20))
    _, usual, large = (
        peak_bytes(Carrier(reader.func(tmp_path / each, batch_size=100), inline=True).run)
        for each in (name, name, f"large-{name}")
    )
    assert large < 1.5 * usual


@pytest.mark.parametrize("name", ["csv", "tfrecord"])
def test_a_shard_does_not_hold_the_rows_of_the_others(readers, tmp_path, name):
    reader = readers[name]
    (tmp_path / name).write_bytes(repeated(reader.args[0], 10))
    _, few, many = (
        peak_bytes(Carrier(reader.func(tmp_path / name, batch_size=500, shard=(0, n)), inline=True).run)
        for n in (2, 2, 50)
    )
    assert many < 1.5 * few


@pytest.mark.parametrize("name", ["csv.gz", "tfrecord"])
def test_a_shard_under_kills(readers, name):
    batches = under_kills(readers[name](batch_size=30, shard=(1, 3)), at=[0, 2, 4], memory=1 << 18)
    assert list(map(numbers, batches)) == in_batches(range(1, COUNT, 3), 30)


@pytest.mark.parametrize("batch_size", [None, 4])
def test_a_shard_names_the_places_in_the_file(tmp_path, batch_size):
    (path := tmp_path / "a").write_text('1\n\n2\n3\nx\n5\n"cut')
    with Carrier(ReadJsonl(path, shard=(1, 2), on_error="skip"), inline=True) as carrier:
        first, second = (str(letter.error) for letter in carrier.run().dead_letters)
    assert "line 5" in first
    assert "line 7" in second
    assert "offset 15" in second
    data = bytearray(frame([b"abc"] * 4))
    data[3 * 19 + 12] ^= 1
    path.write_bytes(data)
    with pytest.raises(StatusError, match="offset 57"):
        collect(ReadTFRecord(path, shard=(1, 2), batch_size=batch_size), inline=True)
