"""Real kills, faults and bad records."""

import ctypes
import itertools
import os
import random
import signal
import time

import chaos
import numpy as np
import pytest
from support import collect, first_time, forever, kill_and_await_restarts, under_kills, wait_until

from headrace.engine import Carrier, ItemTimeout, Node, Reject, ReplayError, TooManyErrors, WorkerDied
from headrace.engine.scheduler.restarts import CrashHistory, Death
from headrace.nodes import Batch, Dedup, Filter, FlatMap, Map, ReadDeadLetters, Scan, Shuffle, Source


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)


def test_a_chain_of_all_sorts_under_kills(caplog):
    flow = (
        Source(lambda: (random.randrange(10**6) for _ in range(30_000)))
        | Map(lambda x: x * 2, workers=2)
        | Filter(lambda x: x % 3, workers=2)
        | FlatMap(lambda x: (x, -x))
        | Scan(lambda total, x: (total + abs(x), total), 0, key=lambda x: x % 7, workers=2)
        | Dedup(lambda x: x % 1000, 50)
        | Scan(lambda _, x: (0, x + np.random.randint(9)), 0)
        | Shuffle(50)
        | Batch(10)
    )
    assert under_kills(flow, at=(50, 5000, 20_000), seed=1) == collect(flow, seed=1)
    assert (
        len(caplog.records) == 3 * 12 + 2 * 2
    )  # the two nodes whose workers share their work die twice more
    assert all("killed by SIGKILL" in line and "\n" not in line for line in caplog.messages)


@pytest.mark.parametrize(("size", "count"), [(1, 40_000), (10 << 20, 200)])
def test_200_kills_at_random_moments(size, count):
    def check(item):
        return item[0] if item[1].min() == item[1].max() == item[0] % 256 else "torn"

    make = Map(lambda n: (n, np.full(size, n % 256, np.uint8)), workers=2, name="make")
    draw = random.Random(0)
    flow = Source(range(count)) | make | Map(check, workers=2)
    with Carrier(flow, memory=200 << 20, chain=False) as carrier:  # so that the arrays cross an edge
        for position, item in enumerate(carrier):
            assert item == position
            if position % (count // 200) == 0:
                pids = wait_until(lambda: [pid for pids in carrier.pids().values() for pid in pids])
                chaos.kill_and_wait(draw.choice(pids))
        wait_until(lambda: sum(node.restarts for node in carrier.stats().values()) == 200)
        assert position == count - 1
        assert sum(node.unread_bytes + node.kept_bytes for node in carrier.stats().values()) == 0


def test_a_short_chaos_run():
    assert chaos.run(kills=150, seed=0, items=200).kills >= 150


def test_the_others_keep_running():
    with Carrier(Source(itertools.count) | Map(str, workers=2, name="a") | Map(int, name="b")) as carrier:
        items = iter(carrier)
        assert next(items) == 0
        before = carrier.pids()
        kill_and_await_restarts(carrier, ["a"])
        assert list(itertools.islice(items, 100_000)) == list(range(1, 100_001))
        assert {name for name, pids in carrier.pids().items() if pids != before[name]} == {"a"}


def test_a_random_filter_and_map_count_once(tmp_path):
    def coin(n):
        if n % 1000 == 999 and first_time(tmp_path / str(n)):
            time.sleep(0.1)  # long enough for what came before to be published
            die()
        return os.urandom(1)[0] < 128

    kept = collect(Source(range(5000)) | Filter(coin))
    assert kept == sorted(set(kept))


def cut_short(tmp_path, outputs):
    """A generator that is killed once its first three outputs have arrived."""

    def generate(_):
        for number, output in enumerate(outputs()):
            if number == 3 and first_time(tmp_path / "killed"):
                wait_until((tmp_path / "arrived").exists)
                die()
            yield output

    for number, output in enumerate(Source([0]) | FlatMap(generate)):
        if number == 2:
            (tmp_path / "arrived").touch()
        yield output


def test_a_generator_is_killed_after_three_of_five_outputs(tmp_path):
    got = list(cut_short(tmp_path, lambda: random.sample(range(5), 5)))
    assert sorted(got) == [0, 1, 2, 3, 4]


def test_a_generator_that_does_not_repeat_itself_is_an_error(tmp_path):
    with pytest.raises(ReplayError, match="fewer outputs"):
        list(cut_short(tmp_path, lambda: range(2 if (tmp_path / "killed").exists() else 5)))


def test_a_stateful_node_that_does_not_repeat_itself_is_an_error(tmp_path):
    class Fickle(Node):
        def process(self, item):
            if item == 3 and first_time(tmp_path / "killed"):
                die()
            yield from [item] * (2 if (tmp_path / "killed").exists() else 1)

        def snapshot(self):
            return None

        def restore(self, state):
            pass

    with pytest.raises(ReplayError, match="'Fickle' gave more outputs"):
        collect(Source(range(9)) | Fickle())


def crash_on_17(n):
    if n == 17:
        segfault()
    return n


def test_an_item_that_always_segfaults_is_named():
    seen = []
    with (
        pytest.raises(WorkerDied) as caught,
        Carrier(Source(range(64)) | Map(crash_on_17, name="decode")) as carrier,
    ):
        seen.extend(carrier)
    assert seen == list(range(17))
    assert "node 'decode' was killed by SIGSEGV on item 17" in str(caught.value)
    assert "in crash_on_17" in str(caught.value)
    assert caught.value.__notes__ == ["in node 'decode', on item 17: 17"]
    assert carrier.stats()["decode"].restarts <= 3


@pytest.mark.parametrize("options", [{}, {"workers": 2, "key": int}])
def test_an_item_that_always_segfaults_is_skipped(options):
    with Carrier(Source(range(64)) | Map(crash_on_17, on_error="skip", **options)) as carrier:
        assert list(carrier) == [n for n in range(64) if n != 17]
        [letter] = carrier.dead_letters
    assert letter.item == 17 and "SIGSEGV" in letter.error


def test_a_crash_loop_ends():
    class Doomed(Node):
        stateless = True

        def open(self, ctx):
            os._exit(3)

        def process(self, item):
            yield item

    with pytest.raises(WorkerDied, match="'Doomed' exited with status 3, and has died 5 times"):
        collect(Source([1]) | Doomed())


def test_kills_with_progress_between_never_use_up_the_budget():
    record = CrashHistory(retries=0)
    verdicts = [record.judge(Death(-9, 4, False, False, progress, 0.1)) for progress in range(1000)]
    assert {(verdict.delay_s, verdict.condemn) for verdict in verdicts} == {(0, False)}
    delays = [record.judge(Death(-9, None, False, False, 0, 0.1)) for _ in range(25)]
    assert delays[0].delay_s < delays[5].delay_s < delays[20].delay_s
    assert delays[-1] is None


def spin_on_5(n):
    return sum(range(10**15)) if n == 5 else n


def test_a_timeout_stops_native_code():
    with pytest.raises(ItemTimeout, match=r"timeout=0\.5 on item 5"):
        collect(Source(range(9)) | Map(spin_on_5, timeout=0.5))
    with Carrier(
        Source(range(9)) | Map(spin_on_5, timeout=0.5, on_error="skip", retries=1, name="spin")
    ) as carrier:
        assert list(carrier) == [0, 1, 2, 3, 4, 6, 7, 8]
        assert [letter.item for letter in carrier.dead_letters] == [5]
        assert carrier.stats()["spin"].restarts >= 2


def test_waiting_on_back_pressure_never_counts_against_the_timeout():
    flow = Source([0]) | FlatMap(lambda _: [np.zeros(1 << 20)] * 30, timeout=0.7, name="held")
    with Carrier(flow) as carrier:
        items = iter(carrier)
        next(items)
        time.sleep(1.6)  # the pause under test
        assert len(list(items)) == 29
        assert carrier.stats()["held"].restarts == 0


def test_a_stopped_worker_is_replaced_after_its_timeout(tmp_path):
    def work(n):
        if n == 3 and first_time(tmp_path / "stopped"):
            os.kill(os.getpid(), signal.SIGSTOP)
            (tmp_path / "went on").touch()
        return n

    assert collect(Source(range(9)) | Map(work, timeout=0.5, retries=1)) == list(range(9))
    assert not (tmp_path / "went on").exists()


def test_a_retry_gets_a_fresh_item_and_repeats_no_output(tmp_path):
    def flaky(item):
        item.append("touched")
        yield len(item)
        if first_time(tmp_path / f"{item[0]}a") or first_time(tmp_path / f"{item[0]}b"):
            raise OSError("try again")
        yield item[0]

    assert collect(Source([[7], [8]]) | FlatMap(flaky, retries=2)) == [2, 7, 2, 8]
    with pytest.raises(OSError, match="try again"):
        collect(Source([[9]]) | FlatMap(flaky, retries=1))


def test_dead_letters_can_be_fed_in_again(tmp_path):
    def strict(row):
        return 1 // (row.pop("n") % 400)

    flow = Source([{"n": n} for n in range(1000)]) | Map(strict, on_error="skip", workers=2, name="strict")
    assert len(under_kills(flow, at=(1, 399, 800), dead_letters=tmp_path)) == 997
    assert collect(ReadDeadLetters(tmp_path), inline=True) == [{"n": 0}, {"n": 400}, {"n": 800}]
    report = Carrier(flow, inline=True).run()
    assert [(letter.node, letter.position) for letter in report.dead_letters] == [
        ("strict", n) for n in (0, 400, 800)
    ]
    assert "in strict" in report.dead_letters[0].traceback


def test_the_error_budget():
    with pytest.raises(TooManyErrors, match="max_errors=100"):
        collect(Source(range(1000)) | Map(lambda n: 1 / 0, on_error="skip"))


def test_a_rejected_part_follows_on_error():
    def parse(block):
        return [int(word) if word.isdigit() else Reject(word, ValueError(word)) for word in block.split()]

    with Carrier(Source(["1 x 2", "3"]) | FlatMap(parse, on_error="skip"), inline=True) as carrier:
        assert list(carrier) == [1, 2, 3]
        assert [letter.item for letter in carrier.dead_letters] == ["x"]
    with pytest.raises(ValueError, match="x"):
        collect(Source(["1 x 2"]) | FlatMap(parse), inline=True)


class Leaking(Node):
    def __init__(self, folder, **options):
        super().__init__(**options)
        self.folder, self.leaked, self.count = folder, [], 0

    def process(self, item):
        self.leaked.append(np.ones(10 << 20, np.uint8))
        self.count += 1
        yield self.count, len(self.leaked)

    def snapshot(self):
        return self.count

    def restore(self, state):
        self.count = state

    def close(self):
        (self.folder / str(os.getpid())).touch()


@pytest.mark.parametrize(("limit", "most"), [({"max_memory": 200 << 20}, 21), ({"max_items": 7}, 7)])
def test_a_leaking_worker_is_recycled(limit, most, tmp_path):
    with Carrier(Source(range(60)) | Leaking(tmp_path, **limit)) as carrier:
        counts, leaked = zip(*carrier, strict=True)
    assert counts == tuple(range(1, 61))
    assert max(leaked) <= most
    assert carrier.stats()["Leaking"].restarts == 0
    assert len(os.listdir(tmp_path)) >= 60 / most


def test_a_killed_workers_children_go_with_it(tmp_path):
    def work(n):
        if first_time(tmp_path / "started"):
            if (pid := os.fork()) == 0:
                forever()
            (tmp_path / "child").write_text(str(pid))
            die()
        return n

    with Carrier(Source([1]) | Map(work)) as carrier:
        assert list(carrier) == [1]
        wait_until(lambda: not os.path.exists(f"/proc/{(tmp_path / 'child').read_text()}"))


def test_an_item_that_fails_to_decode_once_loses_nothing(tmp_path):
    def rebuild(n):
        if n == 500 and first_time(tmp_path / "failed"):
            raise OSError("try again")
        return n

    class Fragile(int):
        def __reduce__(self):
            return rebuild, (int(self),)

    assert collect(Source(range(1000)) | Map(Fragile) | Map(int, retries=1)) == list(range(1000))


def test_a_stateful_node_skips_in_a_replay_what_it_skipped_before(tmp_path):
    def count(total, n):
        if n == 5 and first_time(tmp_path / "failed"):
            raise OSError("for a moment")
        if n == 7 and first_time(tmp_path / "killed"):
            die()
        return total + 1, total + 1

    count.survives_errors = True
    assert collect(Source(range(10)) | Scan(count, 0, on_error="skip")) == list(range(1, 10))


def test_a_generator_need_not_repeat_the_inputs_that_it_has_finished(tmp_path):
    def some(n):
        if n % 1000 == 999 and first_time(tmp_path / str(n)):
            time.sleep(0.1)  # long enough for what came before to be published
            die()
        return [(n, copy) for copy in range(1 + os.urandom(1)[0] % 3)]

    got = collect(Source(range(3000)) | FlatMap(some))
    assert got == sorted(set(got)) and len({n for n, _ in got}) == 3000


def test_a_keyed_node_is_recycled_while_a_worker_waits_to_restart(tmp_path):
    def work(n):
        if n == 20 and any(first_time(tmp_path / str(death)) for death in range(7)):
            die()
        return n

    assert collect(Source(range(60)) | Map(work, key=int, workers=2, max_items=1)) == list(range(60))
