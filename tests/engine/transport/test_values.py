"""Any value survives an edge, is taken as it was when emitted, and belongs to its receiver."""

import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import itertools
import random
import threading
import typing
import zoneinfo
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import collect, edge_memory_bytes, wait_until

from headrace.engine import Carrier, Many, empty, share
from headrace.engine.testing import SimulatedCarrier
from headrace.engine.transport.codec import Encoder
from headrace.engine.transport.keys import group_of
from headrace.nodes import Batch, Columns, FlatMap, Map, Source, Unbatch, Zip

Point = collections.namedtuple("Point", "x y")
Suit = enum.Enum("Suit", "HEARTS SPADES")
Guard = enum.Enum("Guard", {"NONE": 0, "LOCK": threading.Lock()})
Marker = enum.Enum("Marker", {"NONE": 0, "MISSING": object()})
Score = enum.Enum("Score", {"NONE": 0, "UNKNOWN": float("nan")})

atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(st.characters()),
    st.binary(),
    st.binary().map(lambda data: data * 5000),
    st.binary().map(bytearray),
    st.datetimes(timezones=st.sampled_from([None, datetime.UTC, zoneinfo.ZoneInfo("Europe/Oslo")])),
    st.dates() | st.times() | st.timedeltas() | st.decimals() | st.uuids(),
    st.sampled_from([*Suit, Path("a/b"), np.uint8(3), np.True_, np.datetime64("2020-01-02", "ms")]),
    st.integers(0, 9).map(np.int64),
)
small_arrays = arrays.arrays(arrays.nested_dtypes(max_leaves=3), arrays.array_shapes(min_dims=0, min_side=0))
layouts = st.sampled_from(
    [np.asarray, np.transpose, lambda a: np.repeat(a, 3000), lambda a: np.repeat(a, 6000)[::-2]]
)
values = st.recursive(
    atoms | st.builds(lambda array, layout: layout(array), small_arrays, layouts),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(st.text() | st.integers(), inner),
        st.builds(Point, inner, inner),
    ),
    max_leaves=8,
)


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, np.ndarray):
        assert (got.dtype, got.shape, got.flags.writeable) == (sent.dtype, sent.shape, True)
        assert got.tolist() == sent.tolist() if sent.dtype.hasobject else got.tobytes() == sent.tobytes()
    elif isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    else:
        assert repr(got) == repr(sent)


@given(st.lists(values, max_size=6))
def test_any_value_survives_two_edges_and_a_saved_state(sent):
    flow = Source([None, *sent]) | Map(lambda x: x, workers=2)
    assert_same(collect(flow, inline=True)[1:], sent)
    with Carrier(flow | Batch(100) | FlatMap(iter), inline=True) as first:
        next(iter(first))
        state = first.state_dict()
    with Carrier(flow | Batch(100) | FlatMap(iter), inline=True) as second:
        second.load_state_dict(state)
        assert_same(list(second), sent)


def odd_arrays(rows):
    grid = np.arange(rows * 6).reshape(rows, 6)
    read_only = grid.copy()
    read_only.flags.writeable = False
    return [
        np.array(["a", "long text"] * rows),
        np.zeros(rows, [("a", "i2"), ("b", "f8", 3), ("c", "S4")]),
        np.array([{"a": 1}, None] * rows),
        np.zeros((0, rows), ">f8"),
        np.array(3.5),
        np.asfortranarray(grid),
        grid[::2, 1:4],
        grid.astype(">i4"),
        grid.astype("datetime64[s]"),
        np.ma.masked_greater(grid, 4),
        read_only,
    ]


@pytest.mark.parametrize("rows", [2, 5000])
def test_odd_arrays_arrive_equal_and_writable(rows):
    sent = odd_arrays(rows)
    sent += [{"inside": array} for array in sent]
    got = collect(Source(sent) | Map(lambda x: x, workers=2))
    assert_same(got, sent)
    assert got[5].flags.f_contiguous
    assert np.array_equal(got[9].mask, sent[9].mask)


@pytest.mark.parametrize("rows", [2, 5000])
def test_odd_arrays_collate(rows):
    for array in odd_arrays(rows):
        [batch] = collect(Source([array, array]) | Batch(2, collate=True), inline=True)
        assert_same(batch[1, ...].copy(), array.copy())


def test_records_collate_inside_tuples():
    records = np.array([[(1, 2)], [(3, 4)]], "i4,i4")
    [(rows, scalars)] = collect(Source([(r, r[0]) for r in records]) | Batch(2, collate=True), inline=True)
    assert_same([rows, scalars], [records, records[:, 0]])


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_branch_changes_only_its_own_copy(size):
    def bump(x):
        x += 1
        return x

    source = Source(range(20)) | Map(lambda n: np.full(size, n))
    pairs = collect(Zip(source | Map(bump), source, source))
    assert [(a[-1], b[-1]) for a, b, _ in pairs] == [(n + 1, n) for n in range(20)]


def test_one_flow_zipped_with_itself_gives_separate_items():
    source = Source(range(50)) | Map(lambda n: [n])
    assert all(a == b and a is not b for a, b in collect(Zip(source, source), inline=True))


def test_a_generator_refills_what_it_yields():
    def refill():
        flat, nested, buffer, array = {}, {"list": []}, bytearray(1), np.zeros(10_000)
        for n in range(200):
            flat["n"], nested["list"][:], buffer[0], array[:] = n, [n], n, n
            yield from (flat, nested, (buffer,), array)

    got = collect(Source(refill))
    assert got[0::4] == [{"n": n} for n in range(200)]
    assert got[1::4] == [{"list": [n]} for n in range(200)]
    assert got[2::4] == [(bytes([n]),) for n in range(200)]
    assert [array[-1] for array in got[3::4]] == list(range(200))


def test_a_local_class_keeps_its_identity():
    @dataclasses.dataclass
    class Row:
        n: int

    @dataclasses.dataclass
    class OnlyInItems:
        n: int

    assert collect(Source(range(3)) | Map(Row, workers=2) | Map(lambda x: x)) == [Row(0), Row(1), Row(2)]
    assert collect(Source(OnlyInItems(n) for n in range(2)) | Map(lambda x: x)) == [
        OnlyInItems(0),
        OnlyInItems(1),
    ]


def test_a_huge_item_passes_and_its_memory_is_given_back():
    flow = Source(range(2000)) | Map(lambda n: bytes(300 << 20 if n == 5 else 100))
    with Carrier(flow) as carrier:
        assert [len(item) for item in carrier] == [300 << 20 if n == 5 else 100 for n in range(2000)]
        wait_until(lambda: 0 < edge_memory_bytes() < 20 << 20)


def filled(n):
    array = empty((100, 1000), "int32")
    array[:] = n
    return array


def test_empty_crosses_without_a_copy_and_is_then_read_only():
    def check(n):
        array = filled(n)
        yield {"array": array}
        yield array.flags.writeable

    got = collect(Source(range(50)) | FlatMap(check, workers=2))
    assert [(item["array"].min(), item["array"].max()) for item in got[::2]] == [(n, n) for n in range(50)]
    assert not any(got[1::2])
    assert filled(1).flags.owndata  # outside a step


def test_an_empty_array_that_its_step_keeps_is_never_reused():
    def first_again(n, kept=[]):  # noqa: B006
        kept.append(filled(n) if not kept else None)
        return kept[0] if n % 2 else filled(n)

    assert [a[-1, -1] for a in collect(Source(range(400)) | Map(first_again))] == [
        0 if n % 2 else n for n in range(400)
    ]


def test_borrowing_gives_read_only_views():
    flow = Source(range(30)) | Map(filled, workers=2)
    with Carrier(flow) as carrier:
        seen = [(view[0, 0], view.flags.writeable, view.flags.owndata) for view in carrier.borrowed()]
    assert seen == [(n, False, False) for n in range(30)]
    assert collect(flow | Map(lambda view: view.flags.writeable, borrow=True)) == [False] * 30


def test_a_shared_array_is_in_memory_once():
    table = share({"rows": np.arange(1 << 20)})

    def look(n):
        address = table["rows"].ctypes.data
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "headrace-shared" in line]
        return table["rows"][n], any(int(low, 16) <= address < int(high, 16) for low, high in spans)

    assert collect(Source(range(9)) | Map(look, workers=2)) == [(n, True) for n in range(9)]
    assert not table["rows"].flags.writeable


def test_equal_keys_share_a_group_that_never_changes():
    def group(key):
        group_of.__self__.clear()
        return group_of(key)

    ones = [1, 1.0, True, np.int64(1), np.float32(1), decimal.Decimal(1), fractions.Fraction(1), 1 + 0j]
    assert {group(one) for one in ones} == {group(1)}
    noon = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)
    assert group(noon) == group(noon.astimezone(datetime.timezone(datetime.timedelta(hours=2))))
    assert [group(key) for key in (1, "user", np.str_("user"), b"user", (1, "a"), None)] == [
        119,
        30,
        30,
        30,
        63,
        105,
    ]
    with pytest.raises(TypeError, match="no hash that processes agree on"):
        group(object())


def test_no_view_can_change_an_empty_array_once_it_is_emitted():
    def refill(_):
        array = empty((100, 100))
        flat = array.reshape(-1)
        for n in range(6):
            flat[:] = n
            yield array

    assert [array[0, 0] for array in collect(Source([0]) | FlatMap(refill))] == list(range(6))


def test_a_memory_map_is_opened_again_and_not_copied(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(3_000_000).reshape(-1, 3))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")[5::200_000]
    carrier = Carrier(
        Source(rows)
        | Map(lambda row: (row[1], "rows.npy" in Path("/proc/self/maps").read_text(), rows[0, 0]))
    )
    with carrier:
        assert list(carrier) == [(row[1], True, 15) for row in rows]


@dataclasses.dataclass(frozen=True)
class Reading:
    place: object
    value: object


class Label(str):
    pass


def _like_items(leaves):
    """Makers of items that have one shape, apart from what they are given."""
    return st.sampled_from(
        [
            lambda x: x,
            lambda x: {"a": x, "b": "text"},
            lambda x: {"outer": {"inner": (1, x)}, "list": [x, 2.5]},
            lambda x: Point(x, ()),
            lambda x: Reading({1: x}, np.arange(4).reshape(2, 2)),
        ]
    ).flatmap(
        lambda make: st.lists(st.tuples(leaves, st.integers(1, 20)), max_size=6).map(
            lambda runs: [make(leaf) for leaf, count in runs for _ in range(count)]
        )
    )


@given(
    _like_items(values | arrays.arrays("f4", arrays.array_shapes(min_dims=0, min_side=0)).map(np.transpose))
)
def test_items_that_break_the_shape_of_those_before_survive(sent):
    assert_same(collect(Source(sent) | Map(lambda x: x, key=lambda x: 0), inline=True), sent)


def test_near_misses_of_a_shape_stay_what_they_are():
    shared, grid = [1], np.ones((2, 3))
    usual = {"a": [1], "b": [2], "c": grid}
    misses = [
        {"b": [1], "a": [2], "c": grid},
        {Label("a"): [1], "b": [2], "c": grid},
        collections.OrderedDict(usual),
        {**usual, "a": [Label("x")]},
        {**usual, "c": grid.astype(">f8")},
        {**usual, "c": np.asfortranarray(grid)},
        {**usual, "a": shared, "b": shared},
    ]
    sent = [item for miss in misses for item in (*[usual] * 100, miss)]
    got = collect(Source(sent), inline=True)
    assert_same(got, sent)
    assert got[-102]["c"].flags.f_contiguous
    assert got[-1]["a"] is got[-1]["b"]
    assert len({id(item["a"]) for item in got}) == len(got)


@pytest.mark.parametrize("memory", [None, 600_000])
def test_rows_hold_arrays_of_any_size_as_they_were_when_emitted(memory):
    def samples():
        scratch = np.empty(40_000, "i4")
        for n in range(400):
            scratch[:] = np.arange(n, n + len(scratch))
            yield (
                None if n % 29 == 0 else {"x": scratch[: n * 997 % 20_000 * 2 : 2], "y": (scratch[:2000], n)}
            )

    def first_number(sample):
        return sample and sample["y"][0][0]

    flow = Source(samples) | Map(lambda x: x, workers=2, key=first_number) | Map(lambda x: x, workers=2)
    assert_same(collect(flow, memory=memory), list(map(copy.deepcopy, samples())))


def test_members_of_a_local_enum_stay_themselves_in_rows():
    Side = enum.Enum("Side", "LEFT RIGHT")
    flow = Source(range(200)) | Map(lambda n: {"side": Side(n % 2 + 1)}) | Map(lambda row: row)
    assert [row["side"] for row in collect(flow)] == [Side.LEFT, Side.RIGHT] * 100


def test_a_time_whose_zone_cannot_be_pickled_fails_in_its_place():
    class Locked(datetime.tzinfo):
        def __reduce__(self):
            raise TypeError("no pickle")

    def row(n):
        return {"at": datetime.datetime(2020, 1, 1 + n % 28, tzinfo=Locked() if n == 150 else None)}

    flow = Source(range(200)) | Map(row, on_error="skip")
    assert collect(flow) == [row(n) for n in range(200) if n != 150]


@pytest.mark.parametrize("odd", [Guard.LOCK, Marker.MISSING, Score.UNKNOWN])
def test_a_member_that_cannot_travel_fails_in_its_place(odd):
    flow = Source(range(200)) | Map(lambda n: {"kind": odd if n == 150 else type(odd).NONE})
    rows = []
    with pytest.raises((TypeError, ValueError)), Carrier(flow, inline=True) as carrier:
        rows.extend(carrier)
    assert len(rows) == 150


def test_a_member_whose_class_cannot_be_pickled_fails_in_its_place():
    def row(n):
        if n != 150:
            return {"kind": n}
        Local = enum.Enum("Local", "ONLY")
        Local.lock = threading.Lock()
        return {"kind": Local.ONLY}

    flow = Source(range(200)) | Map(row, on_error="skip")
    assert collect(flow, inline=True) == [row(n) for n in range(200) if n != 150]


def test_a_time_whose_zone_came_from_a_file_fails_in_its_place():
    def row(n):
        utc = b"TZif" + bytes(35) + b"\1\0\0\0\4" + bytes(6) + b"UTC\0"
        zone = zoneinfo.ZoneInfo.from_file(io.BytesIO(utc), key="UTC") if n == 150 else None
        return {"at": datetime.datetime(2020, 1, 1 + n % 28, tzinfo=zone)}

    assert row(150)["at"].tzname() == "UTC"
    flow = Source(range(200)) | Map(row, on_error="skip")
    assert collect(flow, inline=True) == [row(n) for n in range(200) if n != 150]


@pytest.mark.parametrize("kind", [Path, decimal.Decimal])
def test_long_paths_and_decimals_count_against_memory_in_full(kind, monkeypatch):
    def write(*arguments, original=Encoder.write):
        frames.append(original(*arguments))
        return frames[-1]

    frames, memory = [], 400_000
    monkeypatch.setattr(Encoder, "write", write)
    flow = Source([0]) | FlatMap(lambda _: (kind(f"{n}{'1' * 2000}") for n in range(1000)))
    assert len(collect(flow, inline=True, memory=memory)) == 1000
    assert max(size for _, _, size in frames) <= memory


@pytest.mark.parametrize("schedule", range(6))
def test_documents_without_one_shape_survive_crashes(schedule):
    def documents(n):
        for k in range(n % 3):
            if n % 97 == 0:
                yield Many([n, k])
            elif n % 89 == 0:
                yield {"parts": [{n: np.full(30_000, k, "u1")}]}
            elif n % 83 == 0:
                yield threading.Lock()
            else:
                yield {"n": n} if 400 < n < 500 else {"parts": [{"k": k}] * (n % 4), "tags": {n}}

    def plain():
        for n in range(900):
            for document in documents(n):
                if isinstance(document, Many):
                    yield from document.items
                elif isinstance(document, dict):
                    yield document

    flow = Source(range(900)) | FlatMap(documents, workers=2, on_error="skip")
    flow |= Map(lambda x: x, workers=2, key=lambda x: len(str(x)))
    memory = [None, 400_000][schedule % 2]
    with SimulatedCarrier(flow, draw=random.Random(schedule), crashes=8, memory=memory) as carrier:
        assert_same(list(carrier), list(plain()))
        assert len(carrier.dead_letters) == sum(n % 3 > 0 for n in range(0, 900, 83))


def test_only_large_arrays_are_borrowed():
    flow = Source(range(300)) | Map(lambda n: (np.full(2000, n), np.full(3000, n)))
    with Carrier(flow, memory=1 << 20) as carrier:
        kept = [(small, large.flags.writeable) for small, large in carrier.borrowed()]
        assert [(set(small), writable) for small, writable in kept] == [({n}, False) for n in range(300)]


def test_a_key_function_may_need_a_writable_array():
    def first_byte(sample):
        return int(np.ctypeslib.as_ctypes(sample[0])[0])

    samples = Source(range(50)) | Map(lambda n: (np.full(50_000, n, "u1"), n))
    assert collect(samples | Map(lambda x: x[1], key=first_byte, workers=2), inline=True) == list(range(50))


@pytest.mark.parametrize("alone", [False, True])
def test_rows_and_their_blocks_share_one_credit(alone):
    def samples():
        while True:
            if alone:
                yield {np.uint8: np.zeros(80_000, "u1")}
                yield from [(np.zeros(0, "u1"), "x" * 8000)] * 11
            else:
                yield np.zeros(8000, "u1"), "x" * 8000

    memory = 400_000
    with SimulatedCarrier(Source(samples), draw=random.Random(0), memory=memory) as carrier:
        for _ in zip(range(300), carrier, strict=False):
            for _ in range(30):
                carrier.simulation.turn()
                [writer] = carrier.simulation.router.interceptors()
                assert writer.unread_bytes <= memory * 1.02


def test_a_row_that_fails_half_way_leaves_no_block_behind(monkeypatch):
    def place(*arguments, original=Encoder.place):
        if next(calls) == 45:
            raise MemoryError
        return original(*arguments)

    def pairs(_):
        return ((np.full(5000, n), np.full(5000, -n)) for n in range(300))

    def write(self, contents, held, original=Encoder.write):
        frames.append(([item for item, _ in held], len(contents[0])))
        return original(self, contents, held)

    calls, frames = itertools.count(), []
    monkeypatch.setattr(Encoder, "place", place)
    monkeypatch.setattr(Encoder, "write", write)
    flow = Source([0]) | FlatMap(pairs, retries=1)
    assert_same(collect(flow, inline=True, memory=2 << 20), list(pairs(0)))
    assert all(owners == sorted(2 * [*range(count)]) for owners, count in frames if owners)


def test_the_keys_of_a_dict_are_taken_as_they_were():
    class Key:
        pass

    def refill():
        yield from ({n: n} for n in range(20))
        key = Key()
        for key.n in range(50):
            yield {key: 0}

    assert [key.n for [key] in collect(Source(refill), inline=True)[20:]] == list(range(50))


def test_tuples_that_only_look_named_survive():
    class Tagged(tuple):
        _fields = ("n",)

    class Page(typing.NamedTuple):
        rows: list

        def __iter__(self):
            return iter([self.rows])

        def __len__(self):
            raise TypeError("a page has no length")

    tagged = Tagged([1])
    tagged.tag = "kept"
    assert [each.tag for each in collect(Source([tagged] * 9), inline=True)] == ["kept"] * 9
    assert collect(Source([Page([1])] * 9), inline=True) == [Page([1])] * 9


def test_rows_stay_whole_when_the_second_thread_fails_to_write_them():
    def pairs(_):
        write, failed = Encoder.write, threading.Event()

        def fail_once(*_):
            Encoder.write = write
            failed.set()
            raise MemoryError

        yield 0, "0"
        Encoder.write = fail_once
        yield 1, "1"
        failed.wait()
        yield from ((n, str(n)) for n in range(2, 5))

    assert collect(Source([0]) | FlatMap(pairs)) == [(n, str(n)) for n in range(5)]


def test_frames_stay_small_when_the_rows_of_a_bulk_grow(monkeypatch):
    def write(*arguments, original=Encoder.write):
        frames.append(original(*arguments))
        return frames[-1]

    frames = []
    monkeypatch.setattr(Encoder, "write", write)
    flow = Source([1, 4000]) | Map(lambda width: np.zeros((2000, width), "u1")) | Unbatch() | Map(len)
    assert collect(flow, inline=True) == [1] * 2000 + [4000] * 2000
    assert max(length for _, length, _ in frames) < 2 << 20


@pytest.mark.parametrize("options", [{}, {"buffer": 3}, {"key": len}])
def test_many_takes_any_sequence(options):
    def bulks(_):
        yield from ("first", Many(np.arange(600).reshape(300, 2)), {"a": 1}, Many([(n,) for n in range(300)]))
        yield Many(np.ones((2, 5000)))

    got = collect(Source([0]) | FlatMap(bulks) | Map(lambda x: x, **options), inline=True)
    assert_same(got, [each for out in bulks(0) for each in (out.items if type(out) is Many else [out])])


def test_rows_that_cross_in_bulk_own_their_memory():
    grid = np.asfortranarray(np.arange(3000).reshape(-1, 3))
    times = np.arange(1000).astype("datetime64[s]")
    columns = Columns(grid=grid, n=grid[:, 0], time=times)
    arrays, dicts = (collect(Source([batch]) | Unbatch(), inline=True) for batch in (grid, columns))
    assert_same(arrays, list(grid))
    assert_same(dicts, columns.rows())
    assert all(row.flags.owndata for row in [*arrays, *(item["grid"] for item in dicts)])


def test_a_sequence_whose_slices_are_short_is_an_error():
    class Lossy(list):
        def __getitem__(self, places):
            return Lossy(super().__getitem__(places))

        def __iter__(self):
            return iter(super().__getitem__(slice(1, None)))

        def __reduce__(self):
            return Lossy, (self.copy(),)

    with pytest.raises(ValueError, match="from a Lossy gave"):
        collect(Source([0]) | FlatMap(lambda _: [Many(Lossy(range(10)))]), inline=True)


def test_a_local_class_with_private_slots():
    class Secret:
        __slots__ = ("__word",)

        def __init__(self, word):
            self.__word = word

        def tell(self):
            return self.__word

    flow = Source([Secret("a"), Secret("b")]) | Map(lambda secret: Secret(secret.tell() * 2))
    assert [secret.tell() for secret in collect(flow)] == ["aa", "bb"]


def test_a_local_class_with_slots():
    @dataclasses.dataclass(slots=True)
    class Row:
        n: int

    assert collect(Source(range(3)) | Map(Row) | Map(lambda row: row)) == [Row(0), Row(1), Row(2)]
