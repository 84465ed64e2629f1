"""Random graphs on the production router and interceptors, with a crash, a save or a resume at any step."""

import pickle
import random

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from benchmarks.graphs import Maker, Planted, outcome
from headrace.engine.caller.simulation import SimulatedCarrier
from headrace.engine.messages import Mark
from headrace.engine.routing import cuts, stage, tasks
from headrace.engine.running import replay

seeds = st.integers(0, 2**32)
memories = st.sampled_from([None, None, 400_000])


def make(shape, tuning, steps):
    return Maker(random.Random(shape), random.Random(tuning), items=80, failing=True).graph(steps)


@settings(max_examples=settings().max_examples * 2)
@given(
    shape=seeds,
    tuning=seeds,
    steps=st.integers(0, 5),
    schedule=seeds,
    crashes=st.integers(0, 40),
    memory=memories,
)
# A worker that has failed is given earlier work, which another has handed back.
@example(shape=3237661, tuning=1, steps=2, schedule=3941, crashes=3, memory=None)
def test_a_random_graph_equals_its_plain_loop_in_every_epoch(shape, tuning, steps, schedule, crashes, memory):
    graph = make(shape, tuning, steps)
    options = {"draw": random.Random(schedule), "crashes": crashes, "memory": memory, "max_errors": None}
    with SimulatedCarrier(graph.flow, **options) as carrier:
        for _ in range(2):
            assert outcome(carrier) == outcome(graph.plain())


class EdgesReplayAndCuts(RuleBasedStateMachine):
    carrier = None

    @initialize(shape=seeds, tuning=seeds, steps=st.integers(1, 4), schedule=seeds, memory=memories)
    def build(self, shape, tuning, steps, schedule, memory):
        self.shape, self.steps, self.memory, self.draw = shape, steps, memory, random.Random(schedule)
        self.expected = outcome(make(shape, tuning, steps).plain())
        self.seen = []
        self.saved = None
        self.start(tuning)

    def start(self, tuning, state=None):
        flow = make(self.shape, tuning, self.steps).flow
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
        replicas = list(self.simulation.live)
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

    @rule(tuning=seeds)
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
            assert 0 <= replica.unread_bytes <= router.plan.window_bytes + 30_000  # one oversize item

    def teardown(self):
        if self.carrier is not None:
            with self.carrier:
                self.consume(10**6)
                assert self.seen == self.expected


def test_edges_replay_and_cuts():
    run_state_machine_as_test(EdgesReplayAndCuts, settings=settings(stateful_step_count=25))


def replay_drops_nothing(patch):
    patch.setattr(replay.Replay, "drops", lambda self, done: False)
    patch.setattr(replay.Replay, "check", lambda self, done: None)


def input_is_let_go_before_the_snapshot(patch):
    complete = stage.Stage._complete
    patch.setattr(stage.Stage, "_complete", lambda self, task: (complete(self, task), self.kept.clear()))


def a_cut_forgets_the_marks(patch):
    patch.setattr(cuts, "Mark", lambda *_: Mark())


def keyed_outputs_pass_the_slowest_worker(patch):
    frontier = tasks.Task._frontier
    patch.setattr(tasks.Task, "_frontier", lambda self, part: min(self.size, frontier(self, part) + 3))


@pytest.mark.parametrize(
    "plant",
    [
        replay_drops_nothing,
        input_is_let_go_before_the_snapshot,
        a_cut_forgets_the_marks,
        keyed_outputs_pass_the_slowest_worker,
    ],
)
def test_the_machine_finds_a_planted_bug(plant, monkeypatch):
    plant(monkeypatch)
    searching = settings(
        max_examples=1000, stateful_step_count=25, phases=[Phase.generate], report_multiple_bugs=False
    )
    with pytest.raises(AssertionError):
        run_state_machine_as_test(EdgesReplayAndCuts, settings=searching)
