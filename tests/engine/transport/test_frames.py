"""Frames that are divided by key, that hold encoded rows, or whose items were pickled late."""

import collections
import dataclasses
import itertools
import operator
import os
import random
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import collect

from headrace.engine import Carrier, EncodedRows, Many, Node
from headrace.engine.runtimes.simulation import JobKilled
from headrace.engine.testing import SimulatedCarrier
from headrace.engine.transport import keys, privacy, shapes
from headrace.nodes import FlatMap, Map, ReadJsonl, Reduce, Scan, Source, WriteJsonl

SHARED, REGISTRY, CACHE = [], weakref.WeakSet(), weakref.WeakValueDictionary()
Pair = collections.namedtuple("Pair", "a b")


class Plain:
    def __init__(self, value):
        self.value = value


@dataclasses.dataclass(slots=True)
class Slots:
    value: object


class Witness:
    """Leaves a mark in each process that loads it."""

    def __init__(self, folder, n):
        self.folder, self.n = folder, n

    def __reduce__(self):
        return _witnessed, (self.folder, self.n)


def _witnessed(folder, n):
    (folder / f"{n} {os.getpid()}").touch()
    return n


def count(total, item):
    return total + 1, (total, item)


def counted(items, key):
    totals = collections.defaultdict(itertools.count)
    return [(next(totals[key(item)]), item) for item in items]


@given(
    st.lists(st.integers(0, 2**64), min_size=1)
    | st.lists(st.integers(), min_size=1)
    | st.lists(st.text(st.characters()), min_size=1)
)
def test_many_keys_fall_into_the_groups_that_each_does_alone(values):
    values = list(itertools.islice(itertools.cycle(values), 300))
    assert keys.groups_of(values).tolist() == list(map(keys.group_of, values))


@pytest.mark.one_machine
@pytest.mark.parametrize("emit", [Many, iter])
def test_a_replica_loads_only_its_own_items(emit, tmp_path):
    def items(_):
        made = emit([Witness(tmp_path, n) for n in range(300)])
        return [made] if emit is Many else made

    class Emit(Node):
        stateless = deterministic = True
        process = staticmethod(items)

    flow = Source([0]) | Emit() | Map(abs, key=lambda item: getattr(item, "n", item), workers=3)
    assert collect(flow) == list(range(300))
    assert sorted(int(mark.name.split()[0]) for mark in tmp_path.iterdir()) == list(range(300))


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("make", [int, lambda n: {"n": n}, lambda n: [{n}, SHARED][: 1 + n % 2]])
def test_a_key_is_computed_once(make, workers, tmp_path):
    def key(item):
        with (tmp_path / "calls").open("a") as calls:
            calls.write(".")
        return len(repr(item))

    items = list(map(make, range(500)))
    flow = Source(range(500)) | Map(make) | Scan(count, 0, key=key, workers=workers)
    assert collect(flow) == counted(items, lambda item: len(repr(item)))
    assert len((tmp_path / "calls").read_text()) == 500


@pytest.mark.parametrize("key", [operator.itemgetter(0), lambda row: min(row[:1])])
def test_a_key_is_taken_as_it_was_when_its_item_was_emitted(key):
    def rows(_):
        reused = dataclasses.make_dataclass("Key", ["n"], unsafe_hash=True)(0)
        for reused.n in itertools.islice(itertools.cycle(range(7)), 700):
            yield reused, SHARED, {1}

    flow = Source([0]) | FlatMap(rows) | Reduce(lambda total, _: total + 1, 0, key=key, workers=2)
    assert sorted((key.n, total) for key, total in collect(flow)) == [(n, 100) for n in range(7)]


def test_two_keyed_readers_and_a_plain_one_share_a_divided_frame(tmp_path):
    rows = Source(range(2000)) | Map(
        lambda n: {"n": n, "kind": str(n % 7)} if n % 50 else {"n": n, "kind": "", "s": {n}}
    )
    by_kind = rows | Reduce(
        lambda total, row: total + row["n"], 0, key=lambda row: row["kind"].upper(), workers=3
    )
    by_n = rows | Scan(lambda t, row: (t + 1, t), 0, key=lambda row: abs(row["n"]) % 5, workers=2)
    with Carrier(rows, by_kind | WriteJsonl(tmp_path / "a"), by_n | WriteJsonl(tmp_path / "b")) as carrier:
        seen = list(carrier)
    assert [row["n"] for row in seen] == list(range(2000))
    totals = {kind: sum(row["n"] for row in seen if row["kind"] == kind) for kind in ["", *"0123456"]}
    assert dict(collect(ReadJsonl(tmp_path / "a"), inline=True)) == totals
    assert collect(ReadJsonl(tmp_path / "b"), inline=True) == [n // 5 for n in range(2000)]


@given(rows=st.lists(st.binary(max_size=3), min_size=1), data=st.data())
def test_encoded_rows_are_a_sequence(rows, data):
    encoded = EncodedRows(b"".join(rows), np.cumsum(list(map(len, rows))))
    span, places = data.draw(st.slices(len(rows))), data.draw(st.permutations(range(len(rows))))
    assert list(encoded[span]) == rows[span] and encoded[-1] == rows[-1]
    assert bytes(encoded.pick(np.array(places)).data) == b"".join(rows[place] for place in places)


@pytest.mark.parametrize("change", [{}, {"chain": False}, {"nan": "null"}])
def test_a_stateful_writer_of_encoded_rows_resumes_whatever_becomes_of_the_encoder(change, tmp_path):
    def carrier(nan="raise", **options):
        step = Scan(lambda t, n: (t + 1, {"t": t}), 0, key=lambda n: n % 5, workers=2)
        flow = Source(range(600)) | step | WriteJsonl(tmp_path / "out", nan=nan)
        return SimulatedCarrier(
            flow, draw=random.Random(2), crashes=5, checkpoint=tmp_path / "state", **options
        )

    with pytest.raises(JobKilled):
        carrier(kill_after=200).run()
    assert carrier(**change).run().resumed
    assert collect(ReadJsonl(tmp_path / "out"), inline=True) == [{"t": n // 5} for n in range(600)]


def registered():
    REGISTRY.add(made := Plain(1))
    return [made]


@pytest.mark.parametrize(
    ("make", "is_private"),
    [
        (lambda: {"a": [{1: {2, 3}}, (None, "x")], "b": np.zeros(3)}, True),
        (lambda: [Plain([1]), Slots({}), Pair([], 2.5)], True),
        (lambda: [SHARED], False),
        (lambda: Plain((SHARED,)), False),
        (lambda: [twice := [], twice], False),
        (lambda: [np.zeros(3)[1:]], False),
        (lambda: [iter([])], False),
        (lambda: [collections.defaultdict(list)], False),
        (lambda: {"x" * 20_000: {1}}, False),
        (registered, False),
        (lambda: [CACHE.setdefault("a", np.zeros(3))], False),
    ],
)
def test_which_items_can_be_pickled_later(make, is_private):
    assert bool(privacy.private_bytes(make())) == is_private


def test_irregular_items_are_taken_as_they_were_emitted():
    def irregular(n):
        SHARED[:] = [n]
        return [{n}, Plain([n]), (n, [{"a": n}]), [[SHARED]], SHARED, Slots(SHARED)][
            n % 6 if n % 97 < 6 else n % 3
        ]

    def shown(item):
        return repr(item.value if isinstance(item, Plain) else item)

    expected = [shown(irregular(n)) for n in range(5000)]
    assert list(map(shown, collect(Source(range(5000)) | Map(irregular, workers=2)))) == expected


def test_a_generator_may_change_the_irregular_item_that_it_has_yielded():
    def growing(_):
        for n in range(500):
            yield (item := [{n}])
            item.clear()

    assert collect(Source([0]) | FlatMap(growing)) == [[{n}] for n in range(500)]


def test_a_shape_widens_to_containers_of_any_length():
    shape = shapes.ATOM
    for item in ({"a": (1,), "b": {"x": 1}}, {"a": (1, 2), "b": {"y": 1}}, {"a": (), "b": {"z": 1}}):
        shape = shapes.shape_for(item, shape)
    assert shape == ("dict", ("a", "b"), (("flat", tuple, ()), ("flat", dict, ())))
