"""Hand-wired graphs. Each scenario runs in real processes, calmly and with every node killed three times."""

import collections
import itertools
import os
import random
import signal

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import ROOT, collect, edge_memory_bytes, first_time, under_kills

from headrace.engine import Carrier, Graph, GraphError, MessageType, StuckError
from headrace.engine.testing import SimulatedCarrier
from headrace.nodes import (
    Amplifier,
    Batch,
    Compute,
    Cond,
    Filter,
    Map,
    MessageNode,
    Sink,
    Source,
    Start,
    Take,
    Unbatch,
)

READY, USELESS, STOP = MessageType.DATA_IS_READY, MessageType.DATA_IS_USELESS, MessageType.STOP


class Stage:
    """A log of events across processes. With `kills`, a node dies the first three times that it logs."""

    def __init__(self, folder, kills):
        self.folder, self.kills = folder, kills

    def log(self, node, what):
        if self.kills and any(first_time(self.folder / f"{node} {n}") for n in range(3)):
            os.kill(os.getpid(), signal.SIGKILL)
        with open(self.folder / "log", "a") as log:
            log.write(f"{node} {what}\n")

    def work(self, node):
        def work(*inputs):
            self.log(node, inputs[0])
            return inputs[0]

        return work

    def events(self, *nodes):
        lines = (self.folder / "log").read_text().splitlines()
        return [line for line in lines if line.split()[0] in nodes]

    def run(self, graph, logging):
        """Returns each node's items in and out."""
        report = Carrier(graph).run()
        assert {name: node.restarts for name, node in report.nodes.items() if node.restarts} == dict.fromkeys(
            logging if self.kills else (), 3
        )
        return {name: (node.items_in, node.items_out) for name, node in report.nodes.items()}


@pytest.fixture(params=["calm", "dying"])
def stage(request, tmp_path):
    return Stage(tmp_path, request.param == "dying")


def chain(*pieces):
    """Nodes, with the buffer of each edge between them."""
    graph = Graph()
    nodes = [graph.add(node) for node in pieces[::2]]
    for writer, reader, buffer in zip(nodes, nodes[1:], pieces[1::2], strict=False):
        graph.connect(writer, reader, buffer=buffer)
    return graph


class Counting(MessageNode):
    """Counts its messages, and reports the counts when it ends."""

    def __init__(self, name, stage):
        super().__init__(name=name)
        self.stage, self.counts = stage, collections.Counter()

    def handle(self, message):
        self.stage.log("." + self.ctx.name, message.type.name)
        self.counts[message.type] += 1

    def finish(self):
        self.stage.log(self.ctx.name, [self.counts[kind] for kind in (READY, USELESS, STOP)])

    def snapshot(self):
        return self.counts

    def restore(self, state):
        self.counts = state


def counts_of(stage, graph, *names):
    """Like `Stage.run`, for nodes that die three times in their handlers, and three more as they end."""
    report = Carrier(graph).run()
    assert all(report.nodes[name].restarts == 6 * stage.kills for name in names)
    return report.nodes


def test_compute(stage):
    class Sender(Counting):
        def start(self):
            for number in range(3):
                self.send(number)

    graph = chain(
        Sender("a", stage), 3, Compute(stage.work("b"), name="b"), 1, Compute(stage.work("c"), name="c")
    )
    nodes = counts_of(stage, graph, "a")
    assert stage.events("b", "c") == ["b 0", "c 0", "b 1", "c 1", "b 2", "c 2"]
    assert stage.events("a") == ["a [0, 3, 1]"]
    assert [(nodes[name].items_in, nodes[name].restarts) for name in "bc"] == [(3, 3 * stage.kills)] * 2


def test_run_operators(stage):
    def fill():
        stage.log("a", "")
        ones = np.ones((2, 3))
        return ones + ones

    check = Compute(lambda tensor: stage.log("b", tensor.tolist()), name="b")
    assert stage.run(chain(Compute(fill, times=2, name="a"), 1, check), "ab") == {"a": (2, 2), "b": (2, 0)}
    assert stage.events("b") == ["b [[2.0, 2.0, 2.0], [2.0, 2.0, 2.0]]"] * 2


@pytest.mark.parametrize(("may_stop", "received"), [("01", (19, 20)), ("0", (20, 20))])
def test_ping_pong(stage, may_stop, received):
    class Player(Counting):
        def start(self):
            if self.ctx.name == "0":
                self.send(1)

        def handle(self, message):
            super().handle(message)
            if message.type is READY and self.counts[READY] == 20 and self.ctx.name in may_stop:
                self.stop()
            elif message.type is READY:
                self.send(message.payload + 1, to=message.sender)

    graph = Graph()
    players = [graph.add(Player(name, stage)) for name in "01"]
    graph.connect(*players, buffer=1)
    graph.connect(*reversed(players), buffer=1)
    nodes = counts_of(stage, graph, "0", "1")
    assert (nodes["0"].items_in, nodes["1"].items_in) == received
    [last] = stage.events("1" if may_stop == "0" else "0")
    assert last.endswith(", 1]")  # the other one's STOP


def test_short_path(stage):
    first = Amplifier(lambda: stage.log("a", "work"), run_per_steps=6, times=6, name="a")
    last = Amplifier(stage.work("d"), run_per_steps=6, run_at_offset=5, name="d")
    graph = chain(
        first, 2, Compute(stage.work("b"), name="b"), 1, Compute(stage.work("c"), name="c"), 2, last
    )
    assert [fired for fired, _ in stage.run(graph, "abcd").values()] == [6] * 4
    assert "".join(event[0] for event in stage.events(*"abcd")) == "a" + "bc" * 6 + "d"


def test_long_path(stage):
    kinds = {"b": {"reply_up_per_steps": 3}, "e": {"send_down_per_steps": 3}}
    nodes = [Amplifier(stage.work(name), name=name, **kinds.get(name, {})) for name in "bcdef"]
    graph = chain(Compute(lambda: stage.log("a", ""), times=1, name="a"), *(x for n in nodes for x in (1, n)))
    assert [sent for _, sent in stage.run(graph, "abcdef").values()] == [1, 3, 3, 3, 1, 0]
    fired = [len(stage.events(name)) for name in "abcdef"]
    assert fired == [1, 3, 3, 3, 3, 1]


def test_source_and_sink(stage):
    source = Source(lambda: map(stage.work("s"), range(3)), name="s")
    graph = chain(source, 1, Compute(stage.work("relay"), name="relay"), 1, Sink(expect=3))
    assert stage.run(graph, ["s", "relay"])["Sink"] == (3, 0)
    assert stage.events("relay") == ["relay 0", "relay 1", "relay 2"]


def test_a_source_feeds_a_node_that_acknowledges(stage):
    nodes = counts_of(stage, chain(Source(range(3)), 1, Counting("a", stage)), "a")
    assert (nodes["a"].items_in, stage.events("a")) == (3, ["a [3, 0, 1]"])


def test_start_admits_in_waves(stage):
    graph = chain(
        Source(range(7)), 8, Start(stage.work("in"), name="in"), 2, Compute(stage.work("out"), name="out")
    )
    stage.run(graph, ["in", "out"])
    waves = [
        [f"{node} {n}" for node in ("in", "out") for n in wave] for wave in ((0, 1), (2, 3), (4, 5), (6,))
    ]
    assert stage.events("in", "out") == [event for wave in waves for event in wave]


def collatz_steps(n):
    steps = 0
    while n != 1:
        n, steps = (3 * n + 1 if n % 2 else n // 2), steps + 1
    return steps


def collatz(count, buffer=None, workers=1):
    graph = Graph()
    cond = graph.add(Cond(lambda state: state[0] != 1))
    body = graph.add(Map(lambda s: (3 * s[0] + 1 if s[0] % 2 else s[0] // 2, s[1] + 1), workers=workers))
    graph.connect(body, cond, buffer=buffer)
    graph.connect(Source(range(1, count + 1)) | Map(lambda n: (n, 0)), cond)
    graph.connect(cond, body, buffer=buffer, port="loop")
    return graph.flow(cond, "done") | Map(lambda state: state[1])


@pytest.mark.parametrize(("count", "buffer"), [(12, 1), (60, 5), (3000, None)])
def test_cond_is_a_while_loop_for_each_item(count, buffer):
    expected = [collatz_steps(n) for n in range(1, count + 1)]
    assert collect(collatz(count, buffer, workers=2)) == expected
    workers = 1 if buffer == 1 else 2  # with one item in the loop, a second worker would have nothing to lose
    assert (
        under_kills(collatz(count, buffer, workers), at=(count // 6, count // 2, count * 3 // 4)) == expected
    )


def test_loops_nest():
    graph = Graph()
    outer = graph.add(Cond(lambda n: n < 100))
    inner = graph.add(Cond(lambda n: n % 10))
    graph.connect(Source(range(0, 120, 7)), outer)
    graph.connect(graph.flow(outer, "loop") | Map(lambda n: n + 13), inner, buffer=3)
    graph.connect(graph.flow(inner, "loop") | Map(lambda n: n + 1), inner, buffer=2)
    graph.connect(inner, outer, port="done")

    def plain(n):
        while n < 100:
            n = -((n + 13) // -10) * 10
        return n

    assert collect(graph.flow(outer, "done")) == [plain(n) for n in range(0, 120, 7)]


def test_a_body_that_loses_items_is_an_error():
    graph = Graph()
    cond = graph.add(Cond(bool))
    graph.connect(Source([1, 0]), cond)
    graph.connect(graph.flow(cond, "loop") | Filter(lambda _: False), cond)
    with pytest.raises(GraphError, match="1 items did not come back"):
        collect(graph.flow(cond, "done"), inline=True)


class Relay(Counting):
    def start(self):
        if self.ctx.name == "0":
            self.send(30)

    def handle(self, message):
        if message.type is READY and message.payload:
            self.send(message.payload - 1)

    def finish(self):
        pass


def ring():
    graph = Graph()
    nodes = [graph.add(Relay(name, None)) for name in "012"]
    for writer, reader in zip(nodes, nodes[1:] + nodes[:1], strict=True):
        graph.connect(writer, reader)
    return graph


def test_a_cycle_ends_when_no_item_is_left_and_runs_again(tmp_path):
    with Carrier(ring()) as carrier:
        assert [sum(node.items_in for node in carrier.run().nodes.values()) for _ in range(3)] == [31, 62, 93]
    with pytest.raises(GraphError, match="takes messages"):
        Carrier(ring(), checkpoint=tmp_path)


def test_a_cycle_without_a_first_item_is_stuck():
    graph = Graph()
    add = graph.add(Compute(max, name="add"))
    graph.connect(Source([1], name="data"), add)
    graph.connect(add, add)
    with pytest.raises(
        StuckError, match="'data' -> 'add' holds 1 items, while nothing comes on 'add' -> 'add'"
    ):
        Carrier(graph).run()


def test_wrong_wiring():
    graph = Graph()
    source, node = graph.add(Source([1])), graph.add(Start())
    with pytest.raises(GraphError, match="'Start' has no input"):
        Carrier(graph)
    graph.connect(source, node)
    for wire, message in [
        (lambda: graph.connect(source, node), "declared twice"),
        (lambda: graph.connect(node, Sink()), "has not been added"),
        (lambda: graph.connect(node, source), "is a source"),
        (lambda: graph.connect(node, node, buffer=0), "buffer must be"),
        (lambda: graph.connect(node, node, port="x"), "no output 'x'"),
        (lambda: graph.add(node), "already"),
        (lambda: Carrier(graph), "needs one output edge, with a buffer"),
        (lambda: Amplifier(run_per_steps=2, run_at_offset=2), "must be below"),
    ]:
        with pytest.raises(GraphError, match=message):
            wire()


@given(st.data(), st.integers(0, 2**32), st.integers(0, 10))
def test_no_edge_exceeds_its_credit_and_a_graph_ends_or_is_reported(data, schedule, crashes):
    graph, counts = Graph(), st.integers(1, 3)
    nodes = [graph.add(Source(range(12)))]
    sent, balanced, may_jam = [12], True, False
    for _ in range(data.draw(st.integers(1, 5))):
        writers = data.draw(st.lists(st.sampled_from(range(len(nodes))), min_size=1, max_size=3, unique=True))
        up, down = data.draw(st.just((1, 1)) | st.tuples(counts, counts))
        nodes.append(graph.add(Amplifier(max if len(writers) > 1 else abs, 1, 0, up, down)))
        for writer in writers:
            graph.connect(nodes[writer], nodes[-1], buffer=data.draw(counts))
        balanced &= len({sent[writer] for writer in writers}) == 1
        sent.append(min(sent[writer] for writer in writers) * up // down)
        may_jam = may_jam or (up, down) != (1, 1)

    class Watched(SimulatedCarrier):
        def _open_session(self, fences):
            session = super()._open_session(fences)
            settle = session.router.settle

            def checked():
                settle()
                assert all(e.load <= e.buffer for stage in session.router.stages for e in stage.inputs.edges)

            session.router.settle = checked
            return session

    try:
        report = Watched(graph, draw=random.Random(schedule), crashes=crashes).run()
    except StuckError:
        assert may_jam
    except GraphError as error:
        assert "leftovers" in str(error) and not balanced
    else:
        assert balanced
        assert all(
            node.items_out in (0, count) for node, count in zip(report.nodes.values(), sent, strict=True)
        )


@given(st.integers(0, 2**32), st.integers(0, 20), st.sampled_from([None, 1, 2, 4]), st.integers(0, 7))
@example(5, 1, 1, 2)  # the only item that the loop has room for is in a saved task
def test_a_loop_survives_crashes_and_a_resume(schedule, crashes, buffer, position):
    options = {"draw": random.Random(schedule), "crashes": crashes}
    with SimulatedCarrier(collatz(7, buffer, 2), **options) as first:
        got = list(itertools.islice(first, position))
        state = first.state_dict()
    with SimulatedCarrier(collatz(7, buffer), **options) as second:
        second.load_state_dict(state)
        assert got + list(second) == [collatz_steps(n) for n in range(1, 8)]


def test_the_pipeline_example_keeps_its_bound_and_reaches_the_same_weights(stage, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import pipeline_training as example

    log = stage.log

    def watch(name, fn):
        def watched(before, *rest):
            # Each micro-batch is known by its target, so that a pass that is run again counts once.
            log(name.replace(" ", ""), before[1][0, 0])
            return fn(before, *rest)

        return watched

    with Carrier(example.pipeline(steps=12, watch=watch)) as carrier:
        trained = dict(iter(carrier))
    assert all(np.array_equal(trained[n], weights) for n, weights in enumerate(example.in_one_process(12)))
    for number in range(example.STAGES):
        assert carrier.stats()[f"forward {number}"].restarts == 3 * stage.kills
        seen, most = {"f": set(), "b": set()}, 0
        for event in stage.events(f"forward{number}", f"backward{number}"):
            seen[event[0]].add(event.split()[1])
            most = max(most, len(seen["f"]) - len(seen["b"]))
        assert len(seen["b"]) == 48 and 1 <= most <= example.STAGES - number


def test_the_pipeline_example_with_every_node_killed(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import pipeline_training as example

    flow = example.pipeline(steps=5)
    with SimulatedCarrier(flow, draw=random.Random(0), crashes=200) as carrier:
        trained = dict(iter(carrier))
    assert min(node.restarts for node in carrier.stats().values()) >= 3
    assert all(np.array_equal(trained[n], weights) for n, weights in enumerate(example.in_one_process(5)))


def loop_around(body, source, condition):
    graph = Graph()
    cond = graph.add(Cond(condition))
    graph.connect(source, cond)
    graph.connect(graph.flow(cond, "loop") | body, cond)
    return graph


def test_a_body_that_makes_items_larger_neither_jams_nor_fills_the_memory():
    graph = loop_around(Map(lambda n: np.full(20_000, n)), Source(range(2000)), np.isscalar)
    with Carrier(graph, memory=30 << 20) as carrier:  # its one unread port is iterated
        assert [array[0] for array in carrier] == list(range(2000))
        assert edge_memory_bytes() < 160 << 20  # half of all the items; kept input is part of this


@pytest.mark.parametrize("options", [{"ordered": False}, {"on_error": "skip"}])
def test_a_body_must_keep_its_items_and_their_order(options):
    with pytest.raises(GraphError, match="cannot reorder or skip"):
        Carrier(loop_around(Map(int, **options), Source([1]), bool))


def test_a_batch_that_waits_keeps_its_loop_open():
    body = Batch(10, max_wait=0.01) | Unbatch() | Map(lambda n: n - 1)
    assert collect(loop_around(body, Source([3, 1]), bool)) == [0, 0]


def test_a_wave_may_be_larger_than_the_memory():
    flow = Source(range(16)) | Start(lambda n: np.full(100_000, n)) | Map(np.max, buffer=8)
    assert collect(flow, memory=3 << 20) == list(range(16))


class Echo(MessageNode):
    stateless = True

    def open(self, ctx):
        pass

    def start(self):
        if not self.ctx.name.startswith("Echo"):
            self.send(9)

    def handle(self, message):
        if message.type is READY and message.payload:
            self.send(message.payload - 1)


def test_take_stops_a_message_node():
    assert collect(Source(itertools.count) | Echo() | Take(3)) == [0, 1, 2]


@pytest.mark.parametrize("names", ["a", "ab"])
def test_message_nodes_exchange_over_buffers_of_one(names):
    graph = Graph()
    nodes = [graph.add(Echo(name=name)) for name in names]
    for writer, reader in zip(nodes, reversed(nodes), strict=True):
        graph.connect(writer, reader, buffer=1)
    assert [node.items_in for node in Carrier(graph).run().nodes.values()] == [10] * len(names)
