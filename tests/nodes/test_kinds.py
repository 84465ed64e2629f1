"""What each general kind computes."""

import collections
import dataclasses

import numpy as np
import pytest
from support import collect

from headrace.nodes import (
    Batch,
    Columns,
    Dedup,
    Filter,
    FlatMap,
    Fuse,
    Map,
    Mix,
    Rebatch,
    Reduce,
    Scan,
    Shuffle,
    ShuffleRows,
    Source,
    Take,
    Unbatch,
    Zip,
)


def run(flow, seed=0):
    return collect(flow, inline=True, seed=seed)


def test_source_takes_any_iterable():
    assert run(Source("ab")) == ["a", "b"]
    assert run(Source({"k": 1})) == ["k"]
    assert run(Source(lambda: range(2))) == [0, 1]
    assert [row.tolist() for row in run(Source(np.eye(2)))] == [[1, 0], [0, 1]]
    assert run(Source([])) == []


def test_none_is_an_item_like_any_other():
    assert run(Source([1, None]) | Map(lambda _: None) | Batch(5)) == [[None, None]]


def test_each_key_has_its_own_copy_of_the_initial_state():
    def remember(seen, x):
        seen.append(x)
        return seen, seen

    assert run(Source(range(4)) | Scan(remember, [], key=lambda x: x % 2)) == [[0], [1], [0, 2], [1, 3]]


def test_reduce():
    assert run(Source(range(5)) | Reduce(lambda a, b: a + b, 100)) == [110]
    assert run(Source([]) | Reduce(lambda a, b: a + b, 100)) == [100]
    keyed = [
        run(Source(range(90)) | Reduce(lambda a, b: a + b, 0, key=lambda x: x % 9, workers=n)) for n in (1, 4)
    ]
    assert keyed[0] == keyed[1]
    assert dict(keyed[0]) == {key: sum(range(key, 90, 9)) for key in range(9)}


def test_a_function_with_state():
    class Numbering:
        count = 0

        def __call__(self, item):
            self.count += 1
            return self.count

        def snapshot(self):
            return self.count

        def restore(self, state):
            self.count = state

    flow = Source("aaba") | Map(Numbering(), key=str, workers=2)
    assert run(flow) == run(flow) == [1, 2, 1, 3]


def test_batch_can_drop_the_last():
    assert run(Source(range(5)) | Batch(2, drop_last=True)) == [[0, 1], [2, 3]]


def test_collating_reaches_inside_and_unbatch_undoes_it():
    Pair = collections.namedtuple("Pair", "x label")
    items = [{"pair": Pair(np.full(2, n), n), "text": "a" * n, "tags": [n]} for n in range(3)]
    [batch] = run(Source(items) | Batch(3, collate=True))
    assert batch["pair"].x.tolist() == [[0, 0], [1, 1], [2, 2]]
    assert batch["pair"].label.dtype == np.int64
    assert (batch["text"], batch["tags"]) == (["", "a", "aa"], [[0], [1], [2]])
    again = run(Source([batch]) | Unbatch())
    assert [(item["pair"].x[0], item["pair"].label, item["text"]) for item in again] == [
        (n, n, "a" * n) for n in range(3)
    ]


def test_unbatch_splits_a_named_tuple_by_rows_even_with_an_empty_part():
    Parts = collections.namedtuple("Parts", "context lists")
    assert run(Source([Parts({}, {"n": np.arange(3)})]) | Unbatch()) == [
        Parts({}, {"n": n}) for n in range(3)
    ]


def test_collating_a_dataclass():
    @dataclasses.dataclass(frozen=True)
    class Row:
        n: float

    flow = Source([Row(1.0), Row(2.5)]) | Batch(2, collate=True)
    assert run(flow)[0].n.tolist() == [1.0, 2.5]
    assert run(flow | Unbatch()) == [Row(1.0), Row(2.5)]


def test_collating_never_cuts_strings():
    assert run(Source([np.array(["a"]), np.array(["long"])]) | Batch(2, collate=True))[0].tolist() == [
        ["a"],
        ["long"],
    ]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([np.zeros(2, "int8"), np.zeros(2, "float32")], "dtypes"),
        ([{"x": np.zeros(2)}, {"x": np.zeros(3)}], r"the item\['x'\] has the shapes"),
        ([{"x": 1}, {"y": 1}], "keys"),
        ([2**53 + 1, 0.5], "exactly"),
    ],
)
def test_collating_never_casts_silently(items, message):
    with pytest.raises(ValueError, match=message):
        run(Source(items) | Batch(2, collate=True))


def test_shuffle_is_a_permutation_within_its_buffer():
    got = run(Source(range(3000)) | Shuffle(100))
    assert sorted(got) == list(range(3000)) != got
    assert all(item < place + 101 for place, item in enumerate(got))
    assert got == run(Source(range(3000)) | Map(int, workers=3, buffer=7) | Shuffle(100))
    assert got != run(Source(range(3000)) | Shuffle(100), seed=1)


def test_dedup_forgets_first_in_first_out_and_knows_zero():
    assert run(Source([0, 2, 0, 3, 2, 0]) | Dedup(int, window=2)) == [0, 2, 3, 0]


def test_zip_can_stop_at_the_shortest():
    assert run(Zip(Source("abc"), Source(range(10**12)), strict=False)) == [("a", 0), ("b", 1), ("c", 2)]


def test_mix_follows_its_weights_and_its_seed():
    def mixed(workers=1, **options):
        left, right = Source(range(4000)) | Map(int, workers=workers), Source(range(-1, -4001, -1))
        return Mix(left, right, weights=[3, 1], **options)

    got = run(mixed())
    assert 0.72 < np.mean(np.array(got[:4000]) >= 0) < 0.78
    assert [x for x in got if x >= 0] == list(range(4000))
    assert [x for x in got if x < 0] == list(range(-1, -4001, -1))
    assert got == collect(mixed(workers=3), seed=0) != run(mixed(), seed=1)
    short = run(mixed(stop_at_first=True))
    assert 3999 in short and short == got[: len(short)] != got


def tables():
    return Source(
        [
            Columns(n=np.arange(start, start + 70), twice=np.arange(start, start + 70) * 2)
            for start in range(0, 700, 70)
        ]
    )


def test_rebatch():
    got = run(tables() | Rebatch(300))
    assert [part.num_rows for part in got] == [300, 300, 100]
    assert Columns.concatenate(got) == Columns(n=np.arange(700), twice=np.arange(700) * 2)


def test_shuffled_rows_stay_whole():
    rows = run(tables() | ShuffleRows(200) | Unbatch())
    assert sorted(rows, key=lambda row: row["n"]) == [{"n": n, "twice": 2 * n} for n in range(700)] != rows


def test_columns_must_be_equally_long():
    with pytest.raises(ValueError, match="equally long"):
        Columns(a=[1], b=[1, 2])


@pytest.mark.parametrize(
    "chain",
    [
        Map(lambda x: x * 3) | Filter(lambda x: x % 2) | Dedup(lambda x: x % 5, 3),
        FlatMap(range) | Batch(4) | Take(9) | Unbatch() | Batch(5),
        Batch(7) | Take(3) | Reduce(lambda a, b: a + b, []),
        Take(0) | Reduce(max, -1),
    ],
)
def test_a_fused_chain_equals_the_chain(chain):
    assert run(Source(range(20)) | Fuse(chain)) == run(Source(range(20)) | chain) != []


def test_fused_draws_differ_and_do_not_depend_on_workers():
    chain = FlatMap(lambda x: (x, x)) | Map(lambda _, rng: rng.random(), rng=True)
    draws = run(Source(range(50)) | Fuse(chain))
    assert len(set(draws)) == 100
    assert draws == run(Source(range(50)) | Fuse(chain, workers=3))


def test_a_batch_is_snapshotted_only_while_it_is_empty():
    held = []

    class Watched(Batch):
        def snapshot(self):
            held.append(len(state := super().snapshot()))
            return state

    flow = Source(range(200)) | Map(lambda n: np.full(1 << 20, n, "u1")) | Watched(7, collate=True)
    assert collect(flow | Map(len), inline=True) == [7] * 28 + [4]
    assert len(held) > 2 and not any(held)
