"""Equal keys meet wherever they are computed, and state is found wherever a function carries it."""

import dataclasses
import datetime
import functools
import itertools
import zoneinfo

import numpy as np
import pytest
from support import collect

from headrace.engine import Carrier, GraphError, Node, StatusError
from headrace.engine.testing import check_kind
from headrace.nodes import Batch, Dedup, Fuse, Map, Reduce, Setup, Source


def count(**options):
    return Reduce(lambda total, _: total + 1, 0, **options)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_key_that_uses_hash_after_a_source_in_the_caller(workers):
    counts = collect(Source(map(str, range(2000))) | count(key=lambda word: hash(word) % 10, workers=workers))
    assert sorted(key for key, _ in counts) == list(range(10)) and sum(n for _, n in counts) == 2000


@dataclasses.dataclass(frozen=True)
class Place:
    x: float


@pytest.mark.parametrize(
    "key",
    [float, np.float32, lambda x: ("a", x + 0), Place, lambda x: np.datetime64("NaT", "s") if x != x else x],
)
def test_nan_is_one_key(key):
    def build():
        return Source([float("nan"), 1.0] * 3) | count(key=key, workers=2)

    assert [n for _, n in collect(build())] == [3, 3]
    assert {type(found) for found, _ in collect(build(), inline=True)} == {
        type(key(x)) for x in (np.nan, 1.0)
    }


def test_nan_is_still_one_key_after_a_crash():
    check_kind(lambda: Source([float("nan"), 1.0] * 2) | count(key=Place) | Map(repr), schedules=1)


@pytest.mark.parametrize("workers", [1, 3])
def test_times_that_differ_only_in_fold_are_one_key(workers):
    oslo = zoneinfo.ZoneInfo("Europe/Oslo")
    times = [
        datetime.datetime(2026, 10, 25, 2, m, tzinfo=oslo, fold=fold) for fold in (0, 1) for m in range(20)
    ]
    by_two_processes = Source(times) | Map(lambda time: time, max_items=20)
    assert [n for _, n in collect(by_two_processes | count(key=lambda time: time, workers=workers))] == [
        2
    ] * 20


class Counter:
    total = 0

    def __call__(self, n):
        self.total += n
        return self.total

    add = __call__

    def snapshot(self):
        return self.total

    def restore(self, state):
        self.total = state


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, n):
        return self.inner(n)


CARRIERS = {
    "method": lambda counter: counter.add,
    "partial": functools.partial,
    "argument": lambda counter: functools.partial(Counter.add, counter),
    "closure": lambda counter: lambda n: counter(n),
    "default": lambda counter: lambda n, counter=counter: counter(n),
    "table": lambda counter: (lambda table: lambda n: table["counter"](n))({"counter": counter}),
    "attribute": lambda counter: Wrapper(counter),
    "two": lambda counter, other=Counter: (lambda second: lambda n: counter(n) + 0 * second(1))(other()),
}


@pytest.mark.parametrize("carry", CARRIERS.values(), ids=CARRIERS)
def test_state_that_a_function_carries_survives(carry):
    def build(**options):
        return Source(range(6)) | Map(carry(Counter()), **options)

    assert collect(build(max_items=2)) == list(itertools.accumulate(range(6)))
    with pytest.raises(GraphError, match="is stateful, so it needs key="):
        Carrier(build(workers=2))


def test_state_in_a_global_survives():
    namespace = {"__name__": "__main__", "counter": Counter()}
    step = eval("lambda n: counter(n)", namespace)
    assert collect(Source(range(6)) | Map(step, max_items=2)) == list(itertools.accumulate(range(6)))


def test_each_group_of_keys_has_its_own_copy_or_the_function_is_refused():
    def keyed(fn):
        return Source([1, 2] * 3) | Map(fn, key=int, workers=2, max_items=2)

    assert collect(keyed(Counter().add)) == collect(keyed(Counter())) == [1, 2, 2, 4, 3, 6]
    with pytest.raises(GraphError, match="needs a Counter for each group of keys"):
        Carrier(keyed(CARRIERS["closure"](Counter())))


class Half:
    def __call__(self, n):
        return n

    def snapshot(self):
        return 0


@pytest.mark.parametrize("fn", [Half(), Half().__call__, functools.partial(Half()), Setup(Half)])
def test_snapshot_without_restore_is_refused(fn):
    with pytest.raises(GraphError, match=r"Half has snapshot\(\) but no restore"):
        Map(fn)


@pytest.mark.parametrize(
    "step", [lambda fn: Batch(2, collate=fn), lambda fn: Dedup(fn, 5), lambda fn: Map(int, key=fn)]
)
def test_state_that_a_kind_would_not_save_is_refused(step):
    with pytest.raises(GraphError, match="cannot save the state of the Counter"):
        Carrier(Source([1]) | step(Counter().add))


@pytest.mark.parametrize("inline", [False, True])
def test_a_list_is_taken_when_the_carrier_is_made(inline):
    items = [1, 2]
    source = Source(items)
    items[:] = 3, 2, 1
    with Carrier(source, inline=inline) as carrier:
        items.insert(0, 4)
        assert list(carrier) == [3, 2, 1]


@pytest.mark.parametrize("result", [{"a": 1}, "text", b"bytes"])
@pytest.mark.parametrize("method", ["process", "process_frame", "finish"])
@pytest.mark.parametrize("wrap", [lambda node: node, Fuse])
def test_a_dict_or_a_string_is_not_taken_for_its_parts(result, method, wrap):
    methods = {
        "process": lambda self, item: result if method != "finish" else None,
        method: lambda *_: result,
    }
    kind = type("Returns", (Node,), {"stateless": True, **methods})
    with pytest.raises(TypeError, match="yield it instead"):
        collect(Source([1]) | wrap(kind()), inline=True)


def test_a_mapped_file_that_is_replaced(tmp_path):
    def replace(value):
        np.save(tmp_path / "new.npy", np.full(3, value))
        return (tmp_path / "new.npy").replace(tmp_path / "data.npy")

    mapped = np.load(replace(1), mmap_mode="r")
    early = Carrier(Source(mapped))
    replace(2)
    assert collect(Source(mapped)) == [1, 1, 1]
    with pytest.raises(StatusError, match="was replaced while the job had it mapped"), early:
        list(early)
