"""Order, parallelism, epochs and bounds, through real processes."""

import itertools
import os
import random
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from graphs import build, outcome
from hypothesis import given, settings
from recipes import FAILING, SOUND, recipes, tunings
from support import collect, edge_memory_bytes, forever, wait_until

from headrace.engine import Carrier, HeadraceError, Node, To, system
from headrace.nodes import Batch, FlatMap, Map, Merge, Scan, Setup, Shuffle, Source, Take


@settings(max_examples=settings().max_examples // 6)
@given(recipe=recipes(SOUND + FAILING, items=(0, 300)), tuning=tunings)
def test_a_random_graph_equals_its_plain_loop(recipe, tuning):
    graph = build(recipe, tuning)
    with Carrier(graph.flow, max_errors=None) as carrier:
        assert outcome(carrier) == outcome(graph.plain())


def test_a_finished_item_does_not_wait_for_the_next():
    def stall():
        yield from range(100)  # by now a frame takes many items
        forever()

    assert list(itertools.islice(Source(stall) | Map(str), 100)) == [str(n) for n in range(100)]


def test_an_endless_generator_stays_within_its_memory():
    flow = Source([0]) | FlatMap(lambda _: (np.full(6 << 20, n % 256, np.uint8) for n in itertools.count()))
    with Carrier(flow, memory=64 << 20) as carrier:
        for n, frame in enumerate(itertools.islice(carrier, 100)):
            assert frame[-1] == n
            assert sum(node.unread_bytes for node in carrier.stats().values()) <= 64 << 20
        assert edge_memory_bytes() <= 70 << 20


def test_one_input_keeps_four_workers_busy(tmp_path):
    def work(n):
        Path(tmp_path, str(os.getpid())).touch()
        wait_until(lambda: len(os.listdir(tmp_path)) == 4)  # only four at once get past this
        return n

    assert collect(Source([1000]) | FlatMap(range) | Map(work, workers=4)) == list(range(1000))


def test_later_items_go_on_while_an_earlier_one_is_slow(tmp_path):
    def work(n):
        Path(tmp_path, str(n)).touch()
        if n == 0:
            wait_until((tmp_path / "200").exists)
        return n

    assert collect(Source(range(300)) | Map(work, workers=2)) == list(range(300))


def test_unordered_items_overtake(tmp_path):
    def work(n):
        if n == 0:
            wait_until((tmp_path / "go").exists)
        return n

    items = iter(Source(range(20)) | Map(work, workers=2, ordered=False))
    early = list(itertools.islice(items, 19))
    (tmp_path / "go").touch()
    assert (sorted(early), list(items)) == (list(range(1, 20)), [0])


@pytest.mark.parametrize("workers", [1, 3, 8])
def test_batches_do_not_depend_on_workers_and_the_generator_runs_once(workers):
    runs = []

    def numbers():
        runs.append(1)
        yield from range(103)

    batches = collect(Source(numbers()) | Map(int, workers=workers) | Batch(10))
    assert batches == [list(range(start, min(103, start + 10))) for start in range(0, 103, 10)]
    assert runs == [1]


class Count(Node):
    stateless = True
    outputs = ()

    def process(self, item):
        pass


def test_take_on_one_branch_lets_the_other_finish():
    numbers = Source(range(50_000))
    with Carrier(numbers | Take(5), numbers | Count()) as carrier:
        assert list(carrier) == [0, 1, 2, 3, 4]
        assert carrier.stats()["Count"].items_in == 50_000


def test_named_outputs():
    class Sort(Node):
        stateless = True
        outputs = ("visits", "alerts")

        def process(self, item):
            yield item if item % 10 else To("alerts", -item)

    sort = Source(range(100)) | Sort(workers=2)
    with Carrier(sort["alerts"], sort["visits"] | Count()) as carrier:
        assert list(carrier) == list(range(0, -100, -10))
        assert carrier.stats()["Count"].items_in == 90


def test_merge_keeps_each_flow_in_order_and_does_not_wait_for_a_silent_one():
    def silent():
        yield -1
        forever()

    got = list(itertools.islice(Merge(Source(silent), Source(range(500))), 501))
    assert [x for x in got if x >= 0] == list(range(500))


def test_equal_keys_reach_one_process():
    got = collect(Source(range(400)) | Map(lambda n: (n % 20, os.getpid()), key=lambda n: n % 20, workers=3))
    assert [key for key, _ in got] == [n % 20 for n in range(400)]
    assert len(set(got)) == 20
    assert len({pid for _, pid in got}) == 3


def test_buffer_bounds_how_far_the_writer_runs_ahead():
    made = []

    def numbers():
        for n in range(200):
            made.append(n)
            yield n

    with Carrier(Source(numbers()) | Map(lambda n: len(made) - n, buffer=3), inline=True) as carrier:
        assert max(carrier) <= 3


def test_epochs_keep_their_processes_and_start_afresh():
    flow = Source(range(30)) | Scan(lambda total, x: (total + x, total), 0, name="sum") | Shuffle(30)
    with Carrier(flow, seed=3) as carrier:
        first, pids, second = list(carrier), carrier.pids(), list(carrier)
        assert sorted(first) == sorted(second) == [n * (n - 1) // 2 for n in range(30)]
        assert first != second
        carrier.set_epoch(0)
        assert list(carrier) == first
        assert carrier.pids() == pids
        assert carrier.stats()["sum"].items_out == 90
    assert collect(flow, seed=3, inline=True) == first


def test_break_leaves_no_stale_item():
    with Carrier(
        Source(itertools.count) | FlatMap(itertools.count, workers=2) | Map(int, workers=2)
    ) as carrier:
        for _ in range(50):
            assert list(itertools.islice(carrier, 3)) == [0, 1, 2]


def test_a_new_epoch_does_not_wait_for_a_call_of_the_last(tmp_path):
    def work(n):
        if n == 1 and not (tmp_path / "stuck").exists():
            (tmp_path / "stuck").touch()
            forever()
        return n

    with Carrier(Source(range(3)) | Map(work)) as carrier:
        items = iter(carrier)
        assert next(items) == 0
        wait_until((tmp_path / "stuck").exists)
        assert list(carrier) == [0, 1, 2]
        with pytest.raises(HeadraceError, match="this pass has ended"):
            next(items)


@pytest.mark.one_machine
def test_taking_one_item_of_a_flow_again_and_again():
    flow = Source(itertools.count) | Map(str, workers=2)
    assert [next(iter(flow)) for _ in range(50)] == ["0"] * 50


def test_a_spent_iterator_is_an_error():
    flow = Source(iter([1, 2]))
    assert list(flow) == [1, 2]
    with pytest.raises(HeadraceError, match="an earlier pass has used"):
        list(flow)


def test_global_generators_differ_between_workers_and_epochs():
    flow = Source(range(40)) | Map(lambda _: (random.random(), np.random.random()), key=int, workers=4)
    with Carrier(flow) as carrier:
        draws = np.array([list(carrier), list(carrier)])
    assert len(set(draws.ravel())) == draws.size


def test_rng_depends_on_position_and_not_on_workers():
    def draws(workers, **options):
        return collect(
            Source(range(200)) | Map(lambda _, rng: rng.random(), rng=True, workers=workers), **options
        )

    assert draws(1, seed=5) == draws(3, seed=5) != draws(1, seed=6, inline=True)
    assert len(set(draws(2, inline=True))) == 200


def test_setup_builds_once_in_each_interceptor(tmp_path):
    class Model:
        def __init__(self, factor):
            self.factor = factor
            Path(tmp_path, str(os.getpid())).open("x").close()

        def __call__(self, state, x):
            return state, x * self.factor

    with Carrier(Source(range(300)) | Scan(Setup(Model, 2), 0, key=int, workers=2, name="model")) as carrier:
        assert list(carrier) == list(carrier) == list(range(0, 600, 2))
        assert sorted(map(int, os.listdir(tmp_path))) == sorted(carrier.pids()["model"])


@pytest.mark.one_machine
def test_each_replica_has_its_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,9")

    def seen(item):
        return (*item, os.environ["CUDA_VISIBLE_DEVICES"])

    flow = Source([(n,) for n in range(50)]) | Map(seen, gpus=2, workers=2, key=tuple)
    got = collect(flow | Map(seen, gpus=0.5, workers=2, max_items=10))
    assert {item[1:] for item in got} == {("4,5", "9"), ("6,7", "9")}


@pytest.mark.one_machine
def test_threads_fit_the_quota_and_the_users_settings_win(monkeypatch):
    def threads(workers):
        read = Map(
            lambda _: (os.environ["OPENBLAS_NUM_THREADS"], os.environ["MKL_NUM_THREADS"]), workers=workers
        )
        return collect(Source([0]) | read)[0]

    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(system, "usable_cpus", lambda: 6)
    assert threads(3) == ("2", "2")
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    monkeypatch.setenv("MKL_NUM_THREADS", "4")
    assert threads(3) == ("5", "4")


def test_an_idle_graph_sleeps_and_is_private():
    with Carrier(Source(itertools.count) | Map(int, workers=2)) as carrier:
        items = iter(carrier)
        next(items)
        workers = [psutil.Process(pid) for pids in carrier.pids().values() for pid in pids]

        def wake_ups():
            return [
                Path(task, "schedstat").read_text()
                for w in workers
                for task in Path(f"/proc/{w.pid}/task").iterdir()
            ]

        def is_still():
            before = wake_ups()
            time.sleep(0.2)  # the stretch that is observed
            return wake_ups() == before

        wait_until(is_still, "the interceptors to sleep")
        for process in (*workers, workers[0].parent()):
            assert {(c.family.name, c.laddr) for c in process.net_connections("all")} == {("AF_UNIX", "")}
            for fd in Path(f"/proc/{process.pid}/fd").iterdir():
                assert "memfd" not in os.readlink(fd) or fd.stat().st_mode & 0o077 == 0


def test_items_that_turn_slow_are_spread_over_all_workers(tmp_path):
    def work(n):
        if n >= 20_000:
            Path(tmp_path, str(os.getpid())).touch()
            wait_until(lambda: len(os.listdir(tmp_path)) == 4)
        return n

    assert collect(Source(range(20_004)) | Map(work, workers=4)) == list(range(20_004))


def test_a_slow_item_does_not_let_kept_input_pile_up():
    def first_hangs(array):
        return forever() if array[0] == 0 else 0

    flow = (
        Source(range(10**9)) | Map(lambda n: np.full(100_000, n), name="make") | Map(first_hangs, workers=2)
    )
    with Carrier(flow, memory=40 << 20) as carrier:
        items = iter(carrier)

        def has_stopped():
            before = carrier.stats()["make"].items_out
            time.sleep(0.3)  # the stretch that is observed
            return carrier.stats()["make"].items_out == before > 0

        wait_until(has_stopped)
        assert edge_memory_bytes() < 60 << 20
        del items


def test_a_pass_that_never_began_is_ended_by_the_next():
    with Carrier(Source(range(9))) as carrier:
        first, second = iter(carrier), iter(carrier)
        with pytest.raises(HeadraceError, match="this pass has ended"):
            next(first)
        assert list(second) == list(range(9))
