"""A step's error reaches the caller as itself, at its place in the stream. A wrong graph never starts."""

import itertools
import sys
import threading
import time

import pytest
from support import collect

from headrace.engine import Carrier, Code, GraphError, Node, NodeError, StatusError, StuckError, To
from headrace.nodes import Batch, Filter, FlatMap, Fuse, Map, Mix, Scan, Source, Take, Zip

both_ways = pytest.mark.parametrize("inline", [False, True])


def fail_on(bad, error=ValueError):
    def step(x):
        if x == bad:
            raise error(x)
        return x

    return step


def until_error(flow, kind, **options):
    seen = []
    with pytest.raises(kind) as caught, Carrier(flow, **options) as carrier:
        seen.extend(carrier)
    return seen, caught.value


@both_ways
def test_a_step_raises_on_an_endless_source(inline):
    flow = Source(itertools.count) | Map(fail_on(10), workers=3, name="check") | Map(int, workers=2)
    seen, error = until_error(flow, ValueError, inline=inline)
    assert seen == list(range(10))
    assert error.args == (10,)
    assert error.__notes__ == ["in node 'check', on item 10: 10"]
    assert inline or "raise error(x)" in str(error.__cause__)


@pytest.mark.parametrize("live", [False, True])
def test_the_source_raises(live):
    def items():
        yield from range(10)
        raise KeyError("gone")

    seen, _ = until_error(Source(items() if live else items) | Map(int, workers=2), KeyError)
    assert seen == list(range(10))


def test_the_first_error_is_that_of_the_plain_loop():
    flow = Source(range(1000)) | Map(fail_on(7, KeyError), workers=2) | Map(fail_on(5, OSError), workers=2)
    assert until_error(flow, OSError)[0] == [0, 1, 2, 3, 4]


def test_exceptions_that_pickle_badly_keep_their_type():
    class Picky(Exception):
        def __init__(self, *, status):
            super().__init__(f"status {status}")
            self.status = status

    class Holding(Exception):
        def __init__(self, text):
            super().__init__(text)
            self.lock = threading.Lock()

    _, error = until_error(Source([1]) | Map(fail_on(1, lambda _: Picky(status=404))), Picky)
    assert (error.status, str(error)) == (404, "status 404")
    assert str(until_error(Source([1]) | Map(fail_on(1, Holding)), Holding)[1]) == "1"


def test_a_status_keeps_its_code():
    step = fail_on(1, lambda _: StatusError(Code.NOT_FOUND, "no such row"))
    assert until_error(Source([1]) | Map(step), StatusError)[1].code is Code.NOT_FOUND


@pytest.mark.parametrize("kind", [Map, Filter, FlatMap])
@pytest.mark.parametrize("error", [StopIteration, lambda _: sys.exit(0)])
def test_stop_iteration_and_exit_are_errors(kind, error):
    step = fail_on(3, error)
    seen, caught = until_error(Source(range(1, 9)) | kind(lambda x: [step(x)], name="quitter"), NodeError)
    assert len(seen) == 2
    assert "'quitter'" in str(caught)


class Opening(Node):
    stateless = True

    def __init__(self, set_up, **options):
        super().__init__(**options)
        self.set_up = set_up

    def open(self, ctx):
        self.set_up()

    def process(self, item):
        yield item


def test_open_raises_in_all_workers(capfd, caplog):
    carrier = Carrier(Source(range(5)) | Opening(lambda: 1 / 0, workers=8))
    with pytest.raises(ZeroDivisionError, match=r"in node 'Opening', in open\(\)"), carrier:
        list(carrier)
    assert carrier.stats()["Opening"].restarts == 0
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_a_long_open_does_not_count_against_the_timeout():
    assert collect(Source(range(3)) | Opening(lambda: time.sleep(1.5), timeout=0.5)) == [0, 1, 2]


def test_close_raises():
    class Closing(Opening):
        def close(self):
            raise OSError("cannot flush")

    seen, error = until_error(Source(range(3)) | Closing(int), OSError)
    assert seen == [0, 1, 2]
    assert "in close()" in error.__notes__[0]


def test_an_output_that_cannot_be_pickled():
    flow = Source(range(5)) | Map(lambda x: {"lock": threading.Lock()} if x == 3 else x, name="maker")
    seen, error = until_error(flow, TypeError)
    assert seen == [0, 1, 2]
    assert "'maker', on item 3" in error.__notes__[-1]


@both_ways
@pytest.mark.parametrize("key", [lambda x: 1 // (x - 4), lambda x: [] if x == 4 else x])
def test_a_key_fails_at_its_item(key, inline):
    flow = Source(range(9)) | Scan(lambda s, x: (s, x), 0, key=key, workers=2, name="keyed")
    seen, error = until_error(flow, (ZeroDivisionError, TypeError), inline=inline)
    assert seen == [0, 1, 2, 3]
    assert "'keyed', on item 4" in error.__notes__[0]


def test_take_never_sees_a_later_error():
    assert collect(Source(itertools.count) | Map(fail_on(7), workers=4) | Take(5)) == [0, 1, 2, 3, 4]


def test_zip_after_a_filter_names_the_leftovers():
    numbers = Source(range(100), name="numbers")
    _, error = until_error(Zip(numbers, numbers | Filter(lambda x: x % 2, name="odd")), GraphError)
    assert "'odd' -> 'Zip' has ended" in str(error)
    assert "'numbers' -> 'Zip' has leftovers" in str(error)


@both_ways
def test_a_graph_that_cannot_progress_names_its_edges(inline):
    numbers = Source(itertools.count, name="numbers")
    flow = Zip(numbers, numbers | Filter(lambda x: x % 2, name="odd"))
    _, error = until_error(flow, StuckError, memory=200_000, inline=inline)
    assert "'numbers' -> 'Zip' holds" in str(error)
    assert "'odd' -> 'Zip'" in str(error)


def test_an_unknown_port():
    assert "'nowhere'" in str(until_error(Source([1]) | Map(lambda x: To("nowhere", x)), ValueError)[1])


class Forgetful(Node):
    def process(self, item):
        yield item


class Sink(Forgetful):
    stateless = True
    outputs = ()


def locked():
    lock = threading.Lock()
    return lambda x: lock and x


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: s | Forgetful(), "'Forgetful' must set stateless"),
        (lambda s: s | Map(locked(), name="held"), "'held' cannot be sent"),
        (lambda s: s | Map(int, key=locked(), name="keyed"), "'keyed' cannot be sent"),
        (lambda s: s | Batch(2, workers=2), "'Batch' is stateful, so it needs key="),
        (lambda s: s | Batch(2, on_error="skip"), "'Batch' is stateful"),
        (lambda s: s | Batch(2, borrow=True), "'Batch' keeps its items"),
        (lambda s: s | Take(2, workers=2), "'Take' runs on one worker"),
        (lambda s: s | Map(int, workers=0), "workers must be a whole number"),
        (lambda s: s | Map(int, on_error="ignore"), "on_error must be"),
        (lambda s: s | Map(int, name="a") | Map(int, name="a"), "two nodes are named 'a'"),
        (lambda s: s | Sink() | Map(int), "after 'Sink', a sink"),
        (lambda s: s | Source([2]), "is a source"),
        (lambda s: s["alerts"], "has no output 'alerts'"),
        (lambda s: Map(int), "begin with a source"),
        (lambda s: Zip(s, [1]), "takes flows"),
        (lambda s: Mix(s, s, weights=[1]), "one positive weight for each"),
        (lambda s: s | Fuse(Map(int, workers=2)), "give them to the Fuse"),
        (lambda s: s | Fuse(Map(int) | Scan(divmod, 0), key=int), "needs its own node"),
        (lambda s: Source(iter([]), max_items=1), "fed from the caller"),
        (lambda s: s | Map(int, gpus=1, name="model"), "'model' cannot have its GPUs"),
    ],
)
@pytest.mark.one_machine
def test_a_wrong_graph_is_refused_before_anything_starts(build, message, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(GraphError, match=message):
        Carrier(build(Source([1])))


def test_only_one_end_is_iterated(tmp_path):
    numbers = Source([1])
    with pytest.raises(GraphError, match="only one flow"):
        iter(Carrier(numbers | Map(int), numbers | Map(str)))
    with pytest.raises(GraphError, match=r"call run\(\)"):
        iter(Carrier(numbers | Sink()))
    with pytest.raises(GraphError, match="state_dict"):
        Carrier(numbers, checkpoint=tmp_path)
