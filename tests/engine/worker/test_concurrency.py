"""Async steps, threads, options for web APIs, live streams and `workers="auto"`."""

import asyncio
import ctypes
import itertools
import os
import sys
import threading
import time

import pytest
from support import collect, first_time, forever, under_kills, wait_until

from headrace.engine import Carrier, GraphError, HeadraceError, ItemTimeout, NodeError, Options, item_id
from headrace.engine.graph import options
from headrace.engine.scheduler.sizing import TaskSizer
from headrace.engine.worker.concurrency import Pacer
from headrace.engine.worker.retries import retry
from headrace.nodes import Batch, Filter, FlatMap, Fuse, Map, Merge, Scan, Setup, Source

both_ways = pytest.mark.parametrize("inline", [False, True])


class AsyncMeeting:
    """Returns only once eight calls are under way, and tells the most that ever were."""

    def __init__(self):
        self.barrier, self.running, self.most = asyncio.Barrier(8), 0, 0
        self.loop = asyncio.get_running_loop()

    async def __call__(self, n):
        self.running += 1
        self.most = max(self.most, self.running)
        await self.barrier.wait()
        self.running -= 1
        return n, self.most


@both_ways
def test_coroutines_run_together_and_keep_their_order(inline):
    got = collect(Source(range(400)) | Map(Setup(AsyncMeeting), concurrency=8), inline=inline)
    assert got == [(n, 8) for n in range(400)]


@both_ways
def test_threads_run_together_and_keep_their_order(inline):
    def meeting():
        barrier = threading.Barrier(8)
        return lambda n: (barrier.wait(), n)[1]

    assert collect(Source(range(400)) | Map(Setup(meeting), concurrency=8), inline=inline) == list(range(400))


def awaiting(fn):
    async def call(*arguments):
        await asyncio.sleep(0)
        return fn(*arguments)

    return call


either = pytest.mark.parametrize("form", [awaiting, lambda fn: fn], ids=["async", "threads"])


@either
def test_an_error_comes_at_its_place(form):
    seen = []
    with pytest.raises(ZeroDivisionError, match="on item 7"):
        seen.extend(Source(itertools.count) | Map(form(lambda n: n + 0 // (n - 7)), concurrency=5, workers=2))
    assert seen == list(range(7))


@either
def test_filter_skip_and_rng(form):
    flow = Source(range(100)) | Filter(form(lambda n: 1 // (n % 10)), concurrency=4, on_error="skip")
    draw = lambda _, rng: rng.random()  # noqa: E731
    with Carrier(flow | Map(form(draw), rng=True, concurrency=4, name="draw"), seed=1) as carrier:
        assert list(carrier) == collect(
            Source(range(10)) | Map(draw, rng=True, name="draw"), seed=1, inline=True
        )
        assert [letter.item for letter in carrier.dead_letters] == list(range(0, 100, 10))


@either
def test_ids_are_stable_under_kills_and_retries(form, tmp_path):
    def call(n):
        with open(tmp_path / "log", "a") as log:
            log.write(f"{n} {item_id()}\n")
        if n % 50 == 0 and first_time(tmp_path / str(n)):
            raise ConnectionError
        return item_id()

    step = Map(form(call), concurrency=6, workers=2, retries=1, retry_on=ConnectionError, backoff=0.001)
    ids = under_kills(Source(range(600)) | step, at=(10, 200, 400))
    assert len(set(ids)) == 600
    assert set((tmp_path / "log").read_text().splitlines()) == {f"{n} {each}" for n, each in enumerate(ids)}


def test_ids_survive_a_resume_and_differ_between_jobs_and_epochs():
    flow = Source(range(50_000)) | Map(lambda _: item_id())
    with Carrier(flow, seed=0, inline=True) as first, Carrier(flow, seed=0, inline=True) as second:
        items = iter(first)
        own, state = next(items), first.state_dict()
        assert len({own, next(iter(second)), next(iter(second))}) == 3
        second.load_state_dict(state)
        assert list(itertools.islice(second, 500)) == list(itertools.islice(items, 500))
    with pytest.raises(HeadraceError, match="inside a step"):
        item_id()


def test_an_async_timeout_cancels_only_its_own_call():
    async def call(n):
        await (asyncio.Event().wait() if n == 3 else asyncio.sleep(0))
        return n

    with Carrier(
        Source(range(9)) | Map(call, concurrency=4, timeout=0.5, on_error="skip", name="call")
    ) as carrier:
        assert list(carrier) == [0, 1, 2, 4, 5, 6, 7, 8]
        assert [letter.error.split(":")[0] for letter in carrier.dead_letters] == ["ItemTimeout"]
        assert carrier.stats()["call"].restarts == 0


def test_a_thread_that_overruns_costs_its_worker():
    with pytest.raises(ItemTimeout, match="on item 3"):
        collect(Source(range(9)) | Map(lambda n: forever() if n == 3 else n, concurrency=4, timeout=0.5))


@either
def test_the_call_that_segfaults_is_found_among_the_others(form):
    step = Map(form(lambda n: ctypes.string_at(0) if n == 13 else n), concurrency=8, on_error="skip")
    with Carrier(Source(range(40)) | step) as carrier:
        assert list(carrier) == [n for n in range(40) if n != 13]


@pytest.mark.parametrize("concurrency", [1, 3])
def test_only_what_retry_on_names_is_tried_again(concurrency, tmp_path):
    def call(n):
        if first_time(tmp_path / str(n)):
            raise OSError(n)
        return n

    seen = []
    with pytest.raises(OSError, match="3"):
        step = Map(call, retries=5, retry_on=lambda error: error.args[0] < 3, concurrency=concurrency)
        seen.extend(Source(range(9)) | step)
    assert seen == [0, 1, 2]


def test_backoff_doubles_up_to_a_minute():
    delays = []

    async def wait(delay_s):
        delays.append(delay_s)

    async def again(_):
        return OSError()

    assert isinstance(asyncio.run(retry(OSError(), Options(retries=12, backoff=0.5), wait, again)), OSError)
    assert all(least <= delay <= least * 1.25 for least, delay in zip((0.5, 1, 2, 4), delays, strict=False))
    assert 60 <= delays[11] <= 75 and len(delays) == 12


def test_workers_share_the_rate_and_never_burst(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    pacers = [Pacer(Options(workers=2, rate=10), replica) for replica in (0, 1)]
    assert sorted(pacer.reserve() for pacer in pacers * 2) == pytest.approx([0.1, 0.2, 0.3, 0.4])
    clock[0] = 100.0
    assert [pacers[0].reserve() for _ in range(3)] == pytest.approx([0, 0.2, 0.4])


@pytest.mark.parametrize("concurrency", [1, 4])
def test_every_try_takes_a_turn_of_the_rate(concurrency, monkeypatch, tmp_path):
    turns = []
    monkeypatch.setattr(Pacer, "reserve", lambda _: turns.append(1) or 0)
    step = Map(lambda n: 1 / (not first_time(tmp_path / str(n))), rate=5, retries=1, concurrency=concurrency)
    assert collect(Source(range(5)) | step, inline=True) == [1] * 5
    assert len(turns) == 10


@pytest.mark.parametrize(
    "step",
    [
        FlatMap(range, concurrency=2),
        Scan(awaiting(divmod), 0),
        Map(int, concurrency=2, key=int),
        Map(int, backoff=1),
        Map(int, workers="auto", rate=1),
    ],
)
def test_what_cannot_be_honoured_is_refused(step):
    with pytest.raises(GraphError):
        Carrier(Source([1]) | step)


def test_a_batch_goes_out_short_on_a_live_stream():
    more = threading.Semaphore(0)

    def live():
        yield from range(2)
        more.acquire()
        yield from range(2, 5)
        more.acquire()

    batches = iter(Source(live()) | Batch(100, max_wait=0.05))
    for expected in ([0, 1], [2, 3, 4]):
        got = []
        while len(got) < len(expected):
            got += next(batches)
        assert got == expected
        more.release()
    assert list(batches) == []


def test_short_batches_survive_kills():
    def trickle():
        for n in range(300):
            time.sleep(0.01 * (n % 20 == 0))  # the stream under test
            yield n

    batches = under_kills(Source(trickle) | Batch(7, max_wait=0.003), at=(10, 70, 210))
    assert [n for batch in batches for n in batch] == list(range(300))
    assert all(1 <= len(batch) <= 7 for batch in batches)


def test_async_for_leaves_the_loop_free(tmp_path):
    def slow(n):
        wait_until((tmp_path / "ran").exists)
        return n

    async def main():
        asyncio.get_running_loop().call_later(0.05, (tmp_path / "ran").touch)
        return [item async for item in Source(range(5000)) | Map(slow)]

    assert asyncio.run(main()) == list(range(5000))


def test_a_cancelled_async_loop_leaves_the_carrier_usable(tmp_path):
    async def main():
        async with Carrier(
            Source([1]) | Map(lambda n: forever() if first_time(tmp_path / "in") else n)
        ) as carrier:
            task = asyncio.ensure_future(anext(aiter(carrier)))
            await asyncio.to_thread(wait_until, (tmp_path / "in").exists)
            task.cancel()
            await asyncio.wait([task])
            return [item async for item in carrier]

    assert asyncio.run(main()) == [1]


def test_auto_gives_the_cpus_to_the_bottleneck(monkeypatch):
    monkeypatch.setattr(options, "usable_cpus", lambda: 4)

    def heavy(n):
        time.sleep(0.02)  # the cost that is measured
        return n, os.getpid()

    flow = (
        Source(range(200)) | Map(int, workers="auto", name="light") | Map(heavy, workers="auto", name="heavy")
    )
    with Carrier(flow) as carrier:
        numbers, pids = zip(*carrier, strict=True)
        assert numbers == tuple(range(200)) and len(set(pids)) == 4
        assert {name: len(each) for name, each in carrier.pids().items()} == {
            "Source": 1,
            "light": 1,
            "heavy": 4,
        }


@either
def test_a_result_is_taken_when_its_call_returns(form):
    def reusing():
        local = threading.local()
        return lambda n: (vars(local).setdefault("box", [0]).__setitem__(0, n), local.box)[1]

    class Reusing:
        def __init__(self):
            self.fill = reusing()

        __call__ = form(lambda self, n: self.fill(n))

    assert collect(Source(range(200)) | Map(Setup(Reusing), concurrency=4)) == [[n] for n in range(200)]


@pytest.mark.parametrize(
    "flow",
    [
        Merge(Source([1]), Source([2])) | Map(lambda _: item_id()),
        Source([1]) | Map(int, workers=2, ordered=False) | Map(int) | Map(lambda _: item_id()),
        Source([1]) | Fuse(Map(int) | Map(lambda _: item_id())),
    ],
)
def test_an_id_that_could_stand_for_two_items_is_refused(flow):
    with pytest.raises(HeadraceError, match="cannot tell the items"):
        collect(flow, inline=True)


def test_break_does_not_wait_for_a_backoff(tmp_path):
    def call(n):
        if n == 1 and first_time(tmp_path / "failed"):
            raise OSError
        return n

    with Carrier(Source(range(3)) | Map(call, retries=1, backoff=10**6, name="call")) as carrier:
        for _ in carrier:
            wait_until((tmp_path / "failed").exists)
            break
        pids = carrier.pids()
        assert list(carrier) == [0, 1, 2] and carrier.pids() == pids


def test_exit_in_a_subtask_is_an_error():
    async def call(_):
        await asyncio.ensure_future(awaiting(sys.exit)(0))

    with pytest.raises(NodeError, match="SystemExit"):
        collect(Source([1]) | Map(call))


def test_calls_stay_busy_when_tasks_are_smaller_than_the_pace_asks_for(monkeypatch):
    def worked(pace, part, busy_s):
        pace.size = 1000

    monkeypatch.setattr(TaskSizer, "worked", worked)
    monkeypatch.setattr(TaskSizer, "limit", lambda *_: 3)
    got = collect(Source(range(80)) | Map(Setup(AsyncMeeting), concurrency=8), inline=True)
    assert got == [(n, 8) for n in range(80)]
