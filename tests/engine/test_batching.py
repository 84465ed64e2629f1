"""Batches that the workers before a `Batch` make for it."""

import collections
import itertools
import os
import random
import signal
import time

import numpy as np
import pytest
from support import collect, first_time, wait_until

from headrace import engine
from headrace.engine import SKIP, Carrier, HeadraceError, WorkerDied
from headrace.engine.scheduler import stage
from headrace.engine.testing import SimulatedCarrier
from headrace.nodes import Batch, Filter, Map, ReadJsonl, Scan, Source, WriteJsonl
from headrace.nodes.collate import collate, collate_as_they_come

pytestmark = pytest.mark.one_machine
Pair = collections.namedtuple("Pair", "a b")
ROW = {"tags": []}


def same(x):
    return x


def large(n, dtype="i4", size=5000):
    return np.full(size, n, dtype)


def plain(items, size):
    return [list(batch) for batch in itertools.batched(items, size, strict=False)]


@pytest.fixture
def made_by_workers(monkeypatch):
    """In an inline carrier that chains, the number of batches in each frame that has passed a `Batch` by."""
    counts, emit = [], stage.Stage._emit

    def noting(self, output, batch_size):
        counts.extend([len(output.item_range)] * bool(batch_size))
        emit(self, output, batch_size)

    monkeypatch.setattr(stage.Stage, "_emit", noting)
    monkeypatch.setattr(Carrier, "_chains_inline", True)
    return counts


@pytest.mark.parametrize(
    ("steps", "is_allowed"),
    [
        (Map(same, workers=2) | Batch(7), True),
        (Map(same) | Map(same) | Batch(7, collate=True), True),
        (Map(same) | Filter(bool) | Batch(7), False),
        (Map(same, on_error="skip") | Batch(7), False),
        (Map(lambda x: x or SKIP) | Batch(7), False),
        (Map(lambda x: x or engine.SKIP) | Batch(7), False),
        (Map(same) | Batch(7, collate=lambda items: items), False),
        (Map(same) | Batch(7, max_wait=1000), False),
    ],
)
def test_workers_make_the_batches_where_the_steps_allow_it(steps, is_allowed, made_by_workers):
    with Carrier(Source(range(1, 5001)) | steps, inline=True) as carrier:
        assert [list(batch) for batch in carrier] == plain(range(1, 5001), 7)
        stats = carrier.stats()["Batch"]
    assert (stats.items_in, stats.items_out) == (5000, 715)
    assert sum(made_by_workers) > 600 if is_allowed else not made_by_workers


def test_batches_that_would_take_long_are_shared_among_the_workers(made_by_workers):
    flow = Source(range(64)) | Map(lambda x: time.sleep(0.01) or x) | Batch(32)
    assert collect(flow, inline=True) == plain(range(64), 32) and not made_by_workers


@pytest.mark.parametrize(
    "make",
    [
        large,
        lambda n: {"image": large(n), "more": (large(n, "f8").reshape(50, -1).T, n), "name": str(n)},
        lambda n: Pair(large(n), [large(n)]),
        lambda n: large(n) if n else None,
        lambda n: large(n, "U1" if n < 2 else "U2"),
        lambda n: {"a": large(n), "b": large(-n)} if n % 2 else {"b": large(-n), "a": large(n)},
        lambda n: np.ma.masked_equal(large(n), 1) if n else large(n),
    ],
)
def test_stacking_as_the_items_come_gives_what_collate_does(make):
    expected, got = collate(list(map(make, range(4)))), collate_as_they_come(4, map(make, range(4)))
    np.testing.assert_equal(got, expected)
    assert repr(got) == repr(expected)


def test_items_of_a_batch_are_taken_as_they_were_emitted_and_share_nothing(made_by_workers):
    def changing(n):
        ROW["tags"][:] = [n]
        return ROW

    batches = collect(Source(range(3000)) | Map(changing, workers=2) | Batch(10), inline=True)
    assert made_by_workers and batches == plain([{"tags": [n]} for n in range(3000)], 10)


@pytest.mark.parametrize(
    ("steps", "error", "where"),
    [
        (
            Map(lambda n: large(1 // (n - 2005)), name="bad") | Map(same),
            ZeroDivisionError,
            "'bad'.* item 2005",
        ),
        (
            Map(same) | Map(lambda n: large(1 // (n - 2005)), name="bad"),
            ZeroDivisionError,
            "'bad'.* item 2005",
        ),
        (Map(lambda n: large(n, size=5000 + (n == 2005))), ValueError, "'Batch'.* item 2000 to 2009"),
    ],
)
def test_an_error_comes_after_the_whole_batches_before_it(steps, error, where, made_by_workers):
    seen = []
    flow = Source(range(3000)) | steps | Batch(10, collate=True)
    with Carrier(flow, inline=True) as carrier, pytest.raises(error, match=where):
        seen.extend(map(len, carrier))
    assert made_by_workers and seen == [10] * 200


def test_a_drop_that_the_planner_could_not_see_is_refused(made_by_workers):
    def drops(n):
        return getattr(__import__("headrace.engine").engine, "SK" + "IP") if n == 2005 else n

    with pytest.raises(HeadraceError, match="chain=False"):
        collect(Source(range(3000)) | Map(drops) | Batch(10), inline=True)


def test_a_source_that_waits_for_each_items_work_is_not_kept_waiting(tmp_path):
    def one_by_one():
        for n in range(300):
            yield n
            while n >= 295 and not (tmp_path / str(n)).exists():
                time.sleep(0.001)

    flow = Source(one_by_one) | Map(lambda n: (n >= 295 and (tmp_path / str(n)).touch()) or n) | Batch(10)
    assert collect(flow) == plain(range(300), 10)


def test_batches_are_right_when_workers_are_killed_in_the_middle_of_them(tmp_path):
    def dying(n):
        if n % 500 == 255 and first_time(tmp_path / str(n)):
            os.kill(os.getpid(), signal.SIGKILL)
        return large(n)

    with Carrier(
        Source(range(4003)) | Map(dying, workers=2) | Map(same, workers=2) | Batch(10, True)
    ) as carrier:
        assert [batch[:, -1].tolist() for batch in carrier] == plain(range(4003), 10)
        assert carrier.stats()["Map(dying)"].restarts == 8


@pytest.mark.parametrize("collates", [False, True])
def test_workers_share_a_batch_that_holds_one_of_them_up_and_do_no_item_twice(collates, tmp_path):
    def meeting(n):
        """An item in the middle of a batch waits for the last one of the same batch."""
        if 3000 <= n < 3020:
            assert first_time(tmp_path / str(n))
            wait_until(lambda: n != 3005 or (tmp_path / "3019").exists())
        return large(n)

    batches = collect(Source(range(6000)) | Map(meeting, workers=2) | Batch(20, collates))
    assert [[int(row[0]) for row in batch] for batch in batches] == plain(range(6000), 20)


def test_an_item_that_kills_its_worker_is_found_inside_a_batch():
    flow = Source(range(3000)) | Map(lambda n: os._exit(3) if n == 2005 else n, workers=2) | Batch(10)
    with pytest.raises(WorkerDied, match="on item 2005"):
        collect(flow)


def test_the_readers_of_a_batch_get_their_keys_and_encoded_rows(tmp_path, made_by_workers):
    batches = Source(range(3000)) | Map(same, workers=2) | Batch(3)
    counted = batches | Scan(lambda n, batch: (n + 1, {"n": n}), 0, key=lambda b: sum(b) % 2, workers=2)
    SimulatedCarrier(counted | WriteJsonl(tmp_path), draw=random.Random(1), crashes=10).run()
    assert made_by_workers and collect(ReadJsonl(tmp_path), inline=True) == [
        {"n": n // 2} for n in range(1000)
    ]
