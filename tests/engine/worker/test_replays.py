"""A replay is checked by content: what differs is an error before any wrong item leaves, and what is equal is none."""

import itertools
import os
import pickle
import random
import signal
import threading
import uuid

import numpy as np
import pytest
from support import collect, finished, first_time, python, script

from headrace.engine import Carrier, Many, Node, ReplayError
from headrace.engine.testing import SimulatedCarrier
from headrace.nodes import ExternalDataset, FlatMap, Map, ReadSlots, Scan, Source, register_provider


def die_once(folder):
    if first_time(folder / "killed"):
        os.kill(os.getpid(), signal.SIGKILL)


def until_replay_error(flow):
    seen = []
    with pytest.raises(ReplayError), Carrier(flow) as carrier:
        seen.extend(carrier)
    return seen


def saved_after(count, flow, **options):
    """The first items, and the state after them as another process would get it."""
    with Carrier(flow, **options) as carrier:
        head = list(itertools.islice(carrier, count))
        return head, pickle.loads(pickle.dumps(carrier.state_dict()))


def resumed(state, flow, **options):
    with Carrier(flow, **options) as carrier:
        carrier.load_state_dict(state)
        return list(carrier)


def test_a_source_that_shuffles_with_its_own_generator(tmp_path):
    def rows():
        for count, row in enumerate(np.random.default_rng().permutation(1500).tolist()):
            if count == 1000:
                die_once(tmp_path)
            yield row

    seen = until_replay_error(Source(rows))
    assert 0 < len(seen) == len(set(seen)) <= 1000


@pytest.mark.parametrize("options", [{}, {"key": lambda n: n % 7, "workers": 2}])
def test_a_stateful_step_that_gives_other_values(options, tmp_path):
    def step(count, n):
        if n == 500:
            die_once(tmp_path)
        return count + 1, (n, uuid.uuid4())

    seen = until_replay_error(Source(range(1000)) | Scan(step, 0, **options))
    assert [n for n, _ in seen] == list(range(len(seen)))


def test_a_state_that_is_a_set_and_is_popped(tmp_path):
    def take_one(free, row):
        if row == 2899:
            die_once(tmp_path)
        return free, free.pop()

    flow = Source(range(3000)) | Scan(take_one, set(map(str, range(3000)))) | Map(str, buffer=64)
    seen = []
    try:
        with Carrier(flow) as carrier:
            for item in carrier:
                seen.append(item)
                if len(seen) == 2000:
                    carrier.state_dict()  # for a snapshot, from which the set comes back with a smaller table
    except ReplayError:
        assert len(seen) == len(set(seen)) <= 2899
    else:
        assert len(set(seen)) == 3000


@pytest.mark.parametrize("retries", [0, 1])
def test_a_generator_that_goes_on_otherwise_after_a_kill_or_a_retry(retries, tmp_path):
    def parts(_):
        for count, part in enumerate(random.SystemRandom().sample(range(99), 99)):
            if count == 50 and retries and first_time(tmp_path / "failed"):
                raise OSError
            if count == 50 and not retries:
                die_once(tmp_path)
            yield part

    seen = until_replay_error(Source([0]) | FlatMap(parts, retries=retries) | Map(int, buffer=1))
    assert len(seen) == len(set(seen)) == 50


@pytest.mark.parametrize("workers", [1, 3])
def test_a_keyed_step_is_checked_after_a_resume_on_other_workers(workers):
    def flow(step, workers):
        return Source(range(300)) | Scan(step, 0, key=lambda n: n % 7, workers=workers, name="step")

    def differs(count, n):
        return count + 1, uuid.uuid4()

    def repeats(count, n):
        return count + 1, (n, count)

    with pytest.raises(ReplayError):
        resumed(saved_after(100, flow(differs, 2), inline=True)[1], flow(differs, workers), inline=True)
    head, state = saved_after(100, flow(repeats, 2), inline=True)
    assert head + resumed(state, flow(repeats, workers), inline=True) == [(n, n // 7) for n in range(300)]


def test_a_file_that_was_rewritten_under_a_source(tmp_path):
    path = tmp_path / "lines"
    path.write_text("".join(f"{n}\n" for n in range(100_000)))
    with open(path) as file:
        _, state = saved_after(700, Source(file))
    path.write_text("".join(f"{n}\n" for n in reversed(range(100_000))))
    with open(path) as file, pytest.raises(ReplayError, match="gave other"):
        resumed(state, Source(file))
    with open(path) as file:
        assert len(resumed(state, Source(file), allow_changes=True)) == 100_000 - 700


def test_an_external_dataset_that_is_skipped_through():
    with register_provider(lambda _: random.SystemRandom().sample(range(100_000), 100_000)) as provider:
        _, state = saved_after(50_000, ExternalDataset(provider.token))
        with pytest.raises(ReplayError, match="gave other"):
            resumed(state, ExternalDataset(provider.token))


def test_a_pipe_command_that_shuffles(tmp_path):
    (tmp_path / "slots").write_text("".join(f"1 {n}\n" for n in range(300_000)))
    flow = ReadSlots(tmp_path / "slots", ["n"], "shuf", batch_size=1000)
    with pytest.raises(ReplayError, match="gave other"):
        resumed(saved_after(1, flow)[1], flow)


@pytest.mark.parametrize("inline", [False, True])
def test_a_live_generator_that_uses_the_global_generators_resumes(inline):
    def rows():
        order = list(range(100_000))
        random.shuffle(order)
        yield from order

    head, state = saved_after(700, Source(rows()), seed=1, inline=inline)
    with Carrier(Source(rows()), seed=1, inline=inline) as carrier:
        carrier.load_state_dict(state)
        np.random.seed(5)
        middle = [(row, random.random())[0] for row in itertools.islice(carrier, 700)]
        assert np.random.random() == np.random.RandomState(5).random(), (
            "the source has not drawn from this one"
        )
        state = carrier.state_dict()
    assert sorted(head + middle + resumed(state, Source(rows()), inline=inline)) == list(range(100_000))


@pytest.mark.torch
@pytest.mark.parametrize("source", ["rows", "rows()"])
def test_a_source_that_imports_torch_late(source, tmp_path):
    text = f"""
        import itertools, pickle, sys
        from headrace.engine import Carrier
        from headrace.nodes import Source

        def rows():
            import torch
            yield from torch.randperm(100_000).tolist()

        with Carrier(Source({source}), seed=1) as carrier:
            if sys.argv[1:]:
                head, state = pickle.load(open("saved", "rb"))
                carrier.load_state_dict(state)
                print(sorted([*head, *carrier]) == list(range(100_000)))
            else:
                head = list(itertools.islice(carrier, 700))
                pickle.dump((head, carrier.state_dict()), open("saved", "wb"))
    """
    job = script(tmp_path, text)
    assert [finished(python(job, *more, cwd=tmp_path)) for more in ((), ("again",))] == [
        (0, "", ""),
        (0, "True\n", ""),
    ]


def _drawing(make, draw):
    held = make()
    return lambda _: draw(held)


@pytest.mark.parametrize(
    "step",
    [
        _drawing(np.random.default_rng, lambda held: held.random()),
        _drawing(lambda: np.random.RandomState(0), lambda held: held.random()),
        _drawing(lambda: random.Random(0), lambda held: held.random()),
    ],
)
@pytest.mark.parametrize("options", [{"workers": 4, "buffer": 4}, {"max_items": 100}])
def test_workers_that_hold_copies_of_one_generator_draw_apart(step, options):
    assert len(set(collect(Source(range(400)) | Map(step, **options)))) == 400


def test_one_worker_draws_what_a_plain_loop_does():
    held = np.random.default_rng(0)
    assert (
        collect(Source(range(5)) | Map(lambda _: held.random()))
        == np.random.default_rng(0).random(5).tolist()
    )


def test_a_skipped_input_does_not_end_the_check_of_the_others(tmp_path):
    def parts(n):
        if n == 1499:
            raise OSError
        for count, part in enumerate(random.SystemRandom().sample(range(99), 99) if n == 1500 else ()):
            if count == 50:
                die_once(tmp_path)
            yield part

    seen = until_replay_error(Source(range(1501)) | FlatMap(parts, on_error="skip") | Map(int, buffer=1))
    assert len(seen) == len(set(seen)) == 50


class Faltering(Node):
    """Fails on every third input, after it has yielded."""

    survives_errors = True

    def process(self, item):
        yield item
        yield -item
        if item % 3 == 0:
            raise OSError

    def snapshot(self):
        return None

    def restore(self, state):
        pass


@pytest.mark.parametrize("options", [{}, {"retries": 1}, {"key": lambda n: n % 2, "workers": 2}])
def test_what_a_skipped_input_had_yielded_raises_no_alarm(options, caplog):
    caplog.set_level("ERROR")
    for schedule in range(12):
        flow = Source(range(1, 40)) | Faltering(on_error="skip", **options)
        with SimulatedCarrier(flow, draw=random.Random(schedule), crashes=10) as carrier:
            head, state = list(itertools.islice(carrier, 30)), carrier.state_dict()
        assert head + resumed(state, flow, inline=True) == [part for n in range(1, 40) for part in (n, -n)]


def test_a_generator_that_is_tried_again_draws_the_same_numbers(tmp_path):
    def draws(n):
        yield random.random()
        if first_time(tmp_path / str(n)):
            raise OSError
        yield random.random()

    assert len(set(collect(Source(range(5)) | FlatMap(draws, retries=1)))) == 10


def test_a_source_of_bulks_resumes():
    flow = Source(lambda: (Many([n, -n]) for n in range(100_000)))
    head, state = saved_after(150_000, flow)
    assert head + resumed(state, flow) == [part for n in range(100_000) for part in (n, -n)]


def test_saved_items_are_delivered_while_a_live_source_has_nothing_new():
    def feed():
        yield from range(300)
        more.wait()

    more = threading.Event()
    with Carrier(Source(feed())) as carrier:
        head = [(item, random.random())[0] for item in itertools.islice(carrier, 200)]
        state = carrier.state_dict()
        more.set()
    more.clear()
    with Carrier(Source(feed())) as carrier:
        carrier.load_state_dict(state)
        assert head + list(itertools.islice(carrier, 100)) == list(range(300))
        more.set()


def test_a_resumed_step_does_not_repeat_the_draws_of_its_own_generator():
    flow = Source(range(100_000)) | Map(
        _drawing(lambda: np.random.default_rng(0), lambda held: held.random())
    )
    head, state = saved_after(100, flow)
    assert len({*head, *resumed(state, flow)}) == 100_000
