"""Random graphs on the production router and interceptors, with a crash, a save or a resume at any step."""

import concurrent.futures
import contextlib
import itertools
import os
import pickle
import random
import tempfile
from pathlib import Path

import pytest
from graphs import Planted, Spread, build, deadly, is_kept, outcome
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from recipes import CHAINS, FAILING, FAULTY, SOUND, Recipe, Step, Tuning, recipes, tunings

from headrace.engine import HeadraceError, WorkerDied
from headrace.engine.protocol.messages import Begin, Progress
from headrace.engine.runtimes.simulation import JobKilled
from headrace.engine.scheduler import cuts, stage, tasks
from headrace.engine.testing import SimulatedCarrier
from headrace.engine.worker import replay, tally
from headrace.nodes import Filter, Map, Source, WriteJsonl
from headrace.nodes.sinks import publisher

seeds = st.integers(0, 2**32)
memories = st.sampled_from([None, None, 400_000])
ALL = SOUND + FAILING + FAULTY


@given(recipe=recipes(ALL), tuning=tunings, schedule=seeds, crashes=st.integers(0, 40), memory=memories)
# A worker that has failed is given earlier work, which another has handed back.
@example(recipe=Recipe(50, [Step("fail")]), tuning=[Tuning(workers=3)], schedule=4, crashes=0, memory=None)
def test_a_random_graph_equals_its_plain_loop_in_every_epoch(recipe, tuning, schedule, crashes, memory):
    graph = build(recipe, tuning)
    options = {"draw": random.Random(schedule), "crashes": crashes, "memory": memory, "max_errors": None}
    with SimulatedCarrier(graph.flow, **options, seed=1) as carrier:
        for _ in range(2):
            assert outcome(carrier) == outcome(graph.plain())


def positions(carrier):
    return [stage.inputs.position for stage in carrier.simulation.router.stages if stage.spec.inlets]


@given(
    recipe=recipes((*CHAINS, "map", "filter", "arrays", "keyed_scan"), most_steps=3),
    tuning=tunings,
    schedule=seeds,
    legs=st.lists(st.tuples(st.booleans(), st.integers(0, 30), st.integers(0, 20)), max_size=3),
)
def test_chained_and_unchained_runs_resume_each_other_and_equal_the_plain_loop(
    recipe, tuning, schedule, legs
):
    """Each leg chains or not, takes so many items, and has so many crashes. The last one runs to the end."""
    graph, draw, seen, state = build(recipe, tuning), random.Random(schedule), [], None
    expected, options = list(graph.plain()), {"draw": draw, "max_errors": None, "seed": 1}
    for chain, count, crashes in [*legs, (True, None, 20)]:
        with SimulatedCarrier(graph.flow, chain=chain, crashes=crashes, **options) as carrier:
            if state is not None:
                carrier.load_state_dict(state)
            seen += itertools.islice(
                carrier, None if count is None else min(count, len(expected) - len(seen))
            )
            state = pickle.loads(pickle.dumps(carrier.state_dict()))
    assert seen == expected
    with SimulatedCarrier(graph.flow, chain=False, **options) as apart:
        assert list(apart) == expected
        assert positions(carrier) == positions(apart)


def test_a_follower_that_drops_items_at_random_loses_and_repeats_none_in_a_replay():
    flow = Source(range(60)) | Spread(on_error="skip", workers=2)
    every = list(SimulatedCarrier(flow, draw=random.Random(0)))
    flow = flow | Filter(lambda _: random.random() < 0.5, workers=2)
    for schedule in range(30):
        with SimulatedCarrier(flow, draw=random.Random(schedule), crashes=20) as carrier:
            carrier.pids()
            carrier.simulation.router.chains.want([2], [2])
            kept, rest, counts = list(carrier), iter(every), carrier.stats()["Filter"]
        assert all(x in rest for x in kept)
        assert (counts.items_in, counts.items_out) == (len(every), len(kept))


def test_an_item_that_kills_a_follower_is_found_among_the_outputs_of_one_input():
    flow = Source(range(20, 60)) | Spread(on_error="skip") | Filter(is_kept) | Map(lambda x: deadly(x + 1))
    for schedule in range(10):
        seen = []
        with SimulatedCarrier(flow, draw=random.Random(schedule)) as carrier:
            carrier.pids()
            carrier.simulation.router.chains.want([2, 3], [2, 3])
            with pytest.raises(WorkerDied, match="node 'Map' was killed by SIGSEGV"):
                seen.extend(carrier)
        every = (x + 1 for x in SimulatedCarrier(flow.origin().inputs[0], draw=random.Random(0)))
        assert seen == list(itertools.takewhile(lambda x: x != 36, every))


def test_a_transform_that_crashes_inside_a_frame_repeats_no_output():
    graph = build(Recipe(200, [Step("frames")]), [Tuning()])
    for schedule in range(20):
        with SimulatedCarrier(graph.flow, draw=random.Random(schedule), crashes=20) as carrier:
            assert list(carrier) == list(graph.plain())


class Immediate(concurrent.futures.Executor):
    def __init__(self, *_):
        pass

    def submit(self, function, *arguments):
        future = concurrent.futures.Future()
        future.set_result(function(*arguments))
        return future


@pytest.fixture
def simulated_disk(monkeypatch):
    """A sink's threads would outlive its simulated crash. And no power fails here, so syncing would only take time."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(os, "fdatasync", lambda fd: None)
    monkeypatch.setattr(publisher, "ThreadPoolExecutor", Immediate)


@pytest.mark.usefixtures("simulated_disk")
@settings(max_examples=settings().max_examples * 2 // 3)
@given(
    recipe=recipes(SOUND + FAULTY, most_steps=3),
    tuning=tunings,
    schedule=seeds,
    crashes=st.integers(0, 20),
    rows_per_file=st.lists(st.integers(2, 20), min_size=1, max_size=2),
    killed_runs=st.lists(st.tuples(st.integers(0, 10), tunings), max_size=3),
)
def test_sinks_show_only_whole_files_and_end_with_each_item_once(
    recipe, tuning, schedule, crashes, rows_per_file, killed_runs
):
    """Each killed run gets through so many tenths of the items that no file shows yet.

    A job that is never killed takes no checkpoints, so that its sinks commit on their own snapshots.
    """
    expected, draw = list(build(recipe, tuning).plain()), random.Random(schedule)
    with tempfile.TemporaryDirectory() as folder:
        sinks = {Path(folder, str(number)): rows for number, rows in enumerate(rows_per_file)}
        checkpoint = Path(folder, "state") if killed_runs else None
        seen, report = dict.fromkeys(sinks, 0), None
        for tenths, each in [*killed_runs, (None, tuning)]:
            left = max(0, len(expected) - max(seen[out] * rows for out, rows in sinks.items()))
            kill_after = None if tenths is None else left * tenths // 10
            flow = build(recipe, each).flow
            flows = [flow | WriteJsonl(out, rows_per_file=rows) for out, rows in sinks.items()]
            options = {"draw": draw, "crashes": crashes, "kill_after": kill_after, "checkpoint": checkpoint}
            with contextlib.suppress(JobKilled):
                report = SimulatedCarrier(*flows, **options, max_errors=None, seed=1).run()
            for out, rows in sinks.items():
                files = [list(map(int, part.read_text().split())) for part in sorted(out.glob("part-*"))]
                whole = [expected[start : start + rows] for start in range(0, len(expected), rows)]
                assert files == (whole if report else whole[: max(len(files), seen[out])])
                seen[out] = len(files)
            if report:
                return


class EdgesReplayAndCuts(RuleBasedStateMachine):
    carrier = None

    @initialize(recipe=recipes(ALL, most_steps=4), tuning=tunings, schedule=seeds, memory=memories)
    def build(self, recipe, tuning, schedule, memory):
        self.recipe, self.memory, self.draw = recipe, memory, random.Random(schedule)
        self.expected = outcome(build(recipe, tuning).plain())
        self.seen = []
        self.saved = None
        self.start(tuning)

    def start(self, tuning, state=None):
        flow = build(self.recipe, tuning).flow
        self.carrier = SimulatedCarrier(
            flow, draw=self.draw, crashes=3, memory=self.memory, max_errors=None, seed=1
        )
        if state is not None:
            self.carrier.load_state_dict(pickle.loads(state))
        self.items = iter(self.carrier)
        self.simulation = self.carrier.simulation
        self.ended = False

    @rule(count=st.integers(1, 60))
    def let_the_graph_work(self, count):
        for _ in range(count):
            self.simulation.turn()

    @rule(which=st.integers(0, 50))
    def crash(self, which):
        if replicas := list(self.simulation.live):
            self.simulation.crash(replicas[which % len(replicas)])

    @rule(count=st.integers(1, 12))
    def consume(self, count):
        try:
            for _ in range(0 if self.ended else count):
                self.seen.append(next(self.items))
        except Planted as error:
            self.seen.append(("error", *error.args))
            self.ended = True
        except StopIteration:
            self.ended = True

    @rule()
    def save(self):
        if not self.ended:
            self.saved = pickle.dumps(self.carrier.state_dict()), len(self.seen)

    @rule(tuning=tunings)
    def resume_with_other_workers(self, tuning):
        if self.saved is not None:
            self.carrier.close()
            del self.seen[self.saved[1] :]
            self.start(tuning, self.saved[0])

    @invariant()
    def the_items_are_those_of_the_plain_loop(self):
        assert self.seen == (self.expected if self.ended else self.expected[: len(self.seen)])

    @invariant()
    def no_writer_exceeds_its_window(self):
        router = self.simulation.router
        for replica in router.interceptors():
            assert 0 <= replica.unread_bytes <= router.plan.window_bytes + 90_000  # one oversize batch

    def teardown(self):
        if self.carrier is not None:
            with self.carrier:
                self.consume(10**6)
                assert self.seen == self.expected
                self.nothing_stays_held()

    def nothing_stays_held(self):
        router = self.simulation.router
        router.receive(router.caller, Begin(0, "", 0, 0, False, None))
        router.abandon()
        regions = [replica.region for replica in router.interceptors() if replica.region]
        for replica in router.interceptors():
            replica.drop_commands()
        assert not any(replica.unread_bytes for replica in router.interceptors())
        assert not any(region.live_bytes for region in regions)


def test_edges_replay_and_cuts():
    run_state_machine_as_test(EdgesReplayAndCuts, settings=settings(stateful_step_count=25))


def replay_drops_nothing(patch):
    patch.setattr(replay.Replay, "is_behind", lambda self, done: False)
    patch.setattr(replay.Replay, "check", lambda self, done: None)


def input_is_let_go_before_the_snapshot(patch):
    complete = stage.Stage._complete
    patch.setattr(stage.Stage, "_complete", lambda self, task: (complete(self, task), self.kept.clear()))


def a_cut_forgets_the_marks(patch):
    patch.setattr(cuts, "Progress", lambda *_: Progress())


def a_chain_forgets_what_it_dropped(patch):
    patch.setattr(tally.Tally, "_take_drops", lambda self, count, ended: self.drops.clear())


def keyed_outputs_pass_the_slowest_worker(patch):
    frontier = tasks.Task._frontier
    patch.setattr(tasks.Task, "_frontier", lambda self, part: min(self.size, frontier(self, part) + 3))


@pytest.mark.parametrize(
    "plant",
    [
        replay_drops_nothing,
        input_is_let_go_before_the_snapshot,
        a_cut_forgets_the_marks,
        a_chain_forgets_what_it_dropped,
        keyed_outputs_pass_the_slowest_worker,
    ],
)
def test_the_machine_finds_a_planted_bug(plant, monkeypatch):
    plant(monkeypatch)
    searching = settings(
        max_examples=1000, stateful_step_count=25, phases=[Phase.generate], report_multiple_bugs=False
    )
    with pytest.raises((AssertionError, HeadraceError)):  # a loop notices some wrong items itself
        run_state_machine_as_test(EdgesReplayAndCuts, settings=searching)
