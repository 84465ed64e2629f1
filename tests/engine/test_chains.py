"""Steps that share a process: when they do, and that nothing else shows it."""

import collections
import dataclasses
import decimal
import enum
import functools
import itertools
import json
import logging
import operator
import os
import pickle
import random
import re
import signal
import time
import traceback
import typing

import numpy as np
import pytest
from support import collect, first_time, forever, wait_until

from headrace.engine import SKIP, Carrier, HeadraceError, Many, WorkerDied, item_id
from headrace.nodes import Batch, Filter, Map, ReadJsonl, Setup, Source, Take, Unbatch, WriteJsonl, Zip

pytestmark = pytest.mark.one_machine

WORD = re.compile(r"\w+")
TABLE = {"rows": [{"n": 0, "tags": ["a"]}]}
COUNT = 0
RATES, KEYS, MEANS = {"a": 1.5}, ["a", "b"], np.ones((3, 1, 1))
LATE = None


def same(x):
    return x


def double(x):
    return 2 * x


def is_odd(x):
    return x % 2


def steps(*nodes, items=range(100)):
    return functools.reduce(operator.or_, nodes, Source(items))


def chain_at_start(flow, name):
    with Carrier(flow) as carrier:
        return wait_until(lambda: carrier.pids()[name]) and carrier.stats()[name].chain


def test_cheap_steps_share_their_processes_and_keep_a_row_each():
    flow = steps(Map(same, workers=2), Filter(is_odd, workers=2), Map(double, workers=2))
    names = ("Map(same)", "Filter(is_odd)", "Map(double)")
    with Carrier(flow) as carrier:
        assert list(carrier) == [2 * x for x in range(100) if x % 2]
        stats, pids = carrier.stats(), carrier.pids()
    assert [(stats[name].items_in, stats[name].items_out) for name in names] == [
        (100, 100),
        (100, 50),
        (50, 50),
    ]
    assert {(stats[name].chain, stats[name].workers) for name in names} == {(names, 2)}
    assert len(pids[names[0]]) == 2 and pids[names[0]] == pids[names[1]] == pids[names[2]]
    assert stats["Source"].chain == ()


def test_chain_false_gives_each_node_its_own_processes():
    with Carrier(steps(Map(same), Map(double)), chain=False) as carrier:
        assert sum(carrier) == 9900
        assert len({pid for pids in carrier.pids().values() for pid in pids}) == 3


def counting(x):
    global COUNT
    COUNT += 1
    return x


@functools.cache
def cached(x):
    return x


def remembering(seen):
    return lambda x: x not in seen and not seen.add(x)


def tally(x):
    RATES[x] += 1


class Numbered:
    count = 0

    def __init__(self, x):
        Numbered.count += 1
        self.number = Numbered.count


class Counter:
    def __init__(self):
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        return x


class Scale:
    def __init__(self, by):
        self.by = by

    def __call__(self, x):
        return x * self.by


@pytest.mark.parametrize(
    ("step", "workers", "follows"),
    [
        (lambda **o: Map(str, **o), 1, True),
        (lambda **o: Map(lambda x: WORD.findall(json.dumps(x)), **o), 1, True),
        (lambda **o: Map(functools.partial(operator.add, 1), **o), 1, True),
        (lambda **o: Map(Scale(3), **o), 1, True),
        (lambda **o: Map(lambda x: Frozen(Pair(x, Record([]))), **o), 1, True),
        (lambda **o: Map(lambda x, rng: x, rng=True, **o), 1, True),
        (
            lambda **o: Map(lambda x: [RATES.get(k, 0) + RATES[str(x)] for k in KEYS if k in RATES], **o),
            1,
            True,
        ),
        (lambda **o: Map(lambda x: (x - MEANS) * MEANS, **o), 1, True),
        (lambda **o: Map(lambda x: RATES.setdefault(x, len(KEYS)), **o), 1, False),
        (lambda **o: Map(tally, **o), 1, False),
        (lambda **o: Map(lambda x: TABLE["rows"].append(x), **o), 1, False),
        (lambda **o: Map(lambda x: operator.iadd(MEANS, x), **o), 1, False),
        (lambda **o: Map(Numbered, **o), 1, False),
        (lambda **o: Map(lambda x: setattr(SCALE, "by", x), **o), 1, False),
        (lambda **o: Map(lambda x: np.random.seed(x), **o), 2, False),
        (lambda **o: Map(time.sleep, **o), 2, False),
        (lambda **o: Filter(remembering(set()), **o), 1, False),
        (lambda **o: Filter(remembering(set()), **o), 2, True),
        (lambda **o: Map(Counter(), **o), 1, False),
        (lambda **o: Map(lambda x, numbers=iter(range(9)): next(numbers), **o), 1, False),  # noqa: B008
        (lambda **o: Map(lambda x: random.random(), **o), 1, False),
        (lambda **o: Map(counting, **o), 2, False),
        (lambda **o: Map(cached, **o), 2, False),
        (lambda **o: Map(Setup(Scale, 3), **o), 2, False),
        (lambda **o: Map(same, on_error="skip", **o), 2, False),
        (lambda **o: Map(same, retries=1, **o), 2, False),
        (lambda **o: Map(same, timeout=60, **o), 2, False),
        (lambda **o: Map(same, concurrency=2, **o), 2, False),
        (lambda **o: Map(same, key=same, **o), 2, False),
        (lambda **o: Map(same, buffer=4, **o), 2, False),
        (lambda **o: Map(same, ordered=False, **o), 2, False),
        (lambda **o: Map(same, **o | {"workers": 3}), 2, False),
    ],
)
def test_a_step_follows_only_if_a_move_would_lose_nothing(step, workers, follows):
    carrier = Carrier(steps(Map(double, workers=workers), step(name="step", workers=workers)))
    assert carrier._plan.specs[-1].follows == follows != bool(carrier._plan.specs[-1].apart)


@pytest.mark.parametrize(
    ("first", "second", "workers", "reason"),
    [
        (Filter(remembering(set())), Map(double), 1, "which a crash here would lose"),
        (Map(counting), Map(lambda x: COUNT), 2, "shares a variable"),
        (*[Filter(remembering(set()))] * 2, 2, "shares a variable"),
        (Map(lambda x: decimal.getcontext()), Map(double), 2, "changes a setting"),
    ],
)
def test_steps_that_could_disturb_each_other_stay_apart_and_say_why(first, second, workers, reason):
    flow = steps(first.with_options(workers=workers), second.with_options(workers=workers, name="second"))
    with Carrier(flow) as carrier:
        assert carrier.pids() and reason in carrier.stats()["second"].apart


def initializer():
    global LATE
    LATE = [{"n": 0}]


def late_row(_):
    return LATE[0]


def test_a_table_that_the_initializer_sets_is_not_taken_for_a_constant():
    def bump(row):
        row["n"] += 1
        return row["n"]

    flow = steps(*(Map(each, workers=2) for each in (same, late_row, bump)), items=range(50_000))
    assert set(collect(flow, initializer=initializer)) == {1}
    assert Carrier(steps(Map(same), Map(late_row)), initializer=initializer)._plan.specs[-1].apart


def test_what_a_follower_has_made_is_finalised(tmp_path):
    class Buffer(list):
        def __del__(self):
            with open(self.path, "a") as file:
                file.write("x" * len(self))

    def note(x, buffers=[]):  # noqa: B006
        if not buffers:
            buffers.append(Buffer())
            buffers[0].path = f"{tmp_path}/written"
        buffers[0].append(x)

    report = Carrier(steps(Map(same, workers=2), Map(note, workers=2))).run()
    assert report.nodes["Map(note)"].chain and (tmp_path / "written").read_text() == "x" * 100


def test_a_filter_with_one_worker_may_keep_a_set():
    assert collect(steps(Map(lambda x: x % 10), Filter(remembering(set())), Map(double))) == list(
        range(0, 20, 2)
    )


def test_a_node_with_two_readers_leads_neither():
    first = steps(Map(same))
    with Carrier(Zip(first | Map(double), first | Map(str))) as carrier:
        assert list(carrier) == [(2 * x, str(x)) for x in range(100)]
        assert not any(node.chain for node in carrier.stats().values())


def with_pid(pids):
    return [*pids, os.getpid()]


def test_a_step_never_runs_in_more_processes_than_its_workers():
    widths = (2, 2, 1, 1, 3)
    rows = collect(steps(*(Map(with_pid, workers=n) for n in widths), items=[[]] * 20_000))
    assert all(len(set(pids)) <= n for pids, n in zip(zip(*rows, strict=True), widths, strict=True))


def nap(seconds, pids):
    getattr(time, "sl" + "eep")(seconds)  # so that only a measurement shows it
    return with_pid(pids)


def test_steps_that_turn_out_to_wait_get_processes_of_their_own():
    flow = steps(*(Map(functools.partial(nap, 0.02), name=name) for name in "abc"), items=[[]] * 100_000)
    assert chain_at_start(flow, "c") == ("a", "b", "c")
    with Carrier(flow) as carrier:
        assert any(len(set(pids)) == 3 for pids in itertools.islice(carrier, 1000))


@dataclasses.dataclass
class Record:
    tags: list


@dataclasses.dataclass(frozen=True)
class Frozen:
    part: typing.Any


Pair = collections.namedtuple("Pair", "number tags")
ARRAY = np.zeros((4, 4))


@pytest.mark.parametrize(
    ("give", "change"),
    [
        (lambda: TABLE["rows"][0], lambda row: row.update(n=1)),
        (lambda: TABLE["rows"][0], lambda row: row["tags"].append("b")),
        (lambda: dict(TABLE["rows"][0]), lambda row: row["tags"].append("b")),
        (lambda: TABLE["rows"][0]["tags"], lambda tags: tags.append("b")),
        (lambda: [(1, [TABLE["rows"][0]])], lambda rows: rows[0][1][0].clear()),
        (lambda: Record(TABLE["rows"][0]["tags"]), lambda record: record.tags.append("b")),
        (lambda: Pair(1, TABLE["rows"][0]["tags"]), lambda pair: pair.tags.append("b")),
        (lambda: collections.OrderedDict(TABLE), lambda table: table["rows"].clear()),
        (lambda: ARRAY, lambda array: array.fill(1)),
        (lambda: ARRAY[:], lambda array: array.fill(1)),
        (lambda: {"x": ARRAY[1:]}, lambda row: row["x"].fill(1)),
        (lambda: np.frombuffer(b"12345678"), lambda array: array.fill(1)),
        (lambda: np.array([TABLE], object), lambda array: array[0].clear()),
    ],
)
@pytest.mark.parametrize("before", [[], [Map(same, workers=2)]])
def test_a_step_may_change_its_input_and_the_table_that_it_came_from_stays_as_it_was(give, change, before):
    def look_up(_):
        assert TABLE == {"rows": [{"n": 0, "tags": ["a"]}]} and not ARRAY.any()
        return give()

    flow = steps(*before, Map(look_up, workers=2), Map(change, workers=2, name="change"), items=range(20))
    with Carrier(flow) as carrier:
        assert len(list(carrier)) == 20
        assert carrier.stats()["change"].chain


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"a": 1},
        lambda: {"a": [[1], (2, {})]},
        lambda: Record([1]),
        lambda: {"x": np.ones(9).reshape(3, 3)},
    ],
)
def test_an_item_that_nothing_else_refers_to_is_not_copied(make):
    def signed(_):
        item = [make()]
        item.append(id(item[0]))
        return item

    assert all(
        collect(steps(Map(signed), Map(same), Map(lambda item: id(item[0]) == item[1]), items=range(5)))
    )


class Defaulted(typing.NamedTuple):
    tags: list = []  # noqa: RUF012


class Kind(enum.Enum):
    A = []  # noqa: RUF012


@dataclasses.dataclass
class Tabled:
    number: int
    shared: typing.ClassVar[list] = []

    @property
    def late(self):
        return self.number > 3000

    @property
    def table(self):
        return [], self.shared


SCALE = Scale(1)


@pytest.mark.parametrize(
    ("first", "give", "change"),
    [
        (same, lambda _: [Defaulted()], lambda rows: rows[0].tags.append(1) or len(rows[0].tags)),
        (same, lambda _, tags=[]: [tags], lambda rows: rows[0].append(1) or len(rows[0])),
        (same, lambda _: [Kind.A.value], lambda rows: rows[0].append(1) or len(rows[0])),
        (
            lambda x: Tabled(x),
            lambda row: [row.table[row.late]],
            lambda rows: rows[0].append(1) or len(rows[0]),
        ),
        (same, lambda _: [SCALE], lambda rows: (rows[0].by, setattr(rows[0], "by", 0))[0]),
        (lambda _: np.ones(2), lambda x: [x, x[:1]], lambda pair: pair[0].fill(0) or pair[1][0]),
    ],
)
def test_a_step_that_reads_no_table_is_still_checked_if_it_could_share_something(first, give, change):
    flow = steps(*(Map(each, workers=2) for each in (first, give, change)), items=range(5000))
    assert collect(flow) == [1] * 5000


def test_a_step_may_keep_its_input_while_the_step_before_uses_the_object_again():
    buffer, kept = [0], []

    def fill(x):
        buffer[0] = x
        return buffer

    def keep(item):
        kept.append((item, item[0]))
        return all(each == [x] for each, x in kept)

    assert all(collect(steps(Map(fill, workers=2), Map(keep, workers=2))))


def refuse(x):
    if x == 14:
        raise ValueError("no")
    return x


@pytest.mark.parametrize("chain", [True, False])
def test_an_error_names_its_own_node_and_position_whatever_the_head_does_with_errors(chain):
    head = Map(lambda x: x * x // x, on_error="skip", retries=2)
    seen = []
    with (
        pytest.raises(ValueError, match="no") as caught,
        Carrier(steps(head, Filter(is_odd), Map(double), Map(refuse), Map(same)), chain=chain) as carrier,
    ):
        seen.extend(carrier)
    assert seen == [2, 6, 10]
    assert caught.value.__notes__ == ["in node 'Map(refuse)', on item 3: 14"]
    assert "in refuse" in "".join(traceback.format_exception(caught.value))
    assert [(letter.node, letter.position) for letter in carrier.dead_letters] == [("Map", 0)]


def test_an_error_late_in_a_run_names_the_step_although_it_is_not_announced():
    flow = steps(
        Map(same), Map(double), Map(lambda x: 1 // (x - 100_000), name="late"), Map(same), items=range(10**5)
    )
    with pytest.raises(ZeroDivisionError) as caught:
        collect(flow)
    assert caught.value.__notes__ == ["in node 'late', on item 50000: 100000"]


def test_an_output_that_cannot_be_pickled_is_the_error_of_the_step_that_made_it():
    with pytest.raises(TypeError, match="pickle") as caught:
        collect(steps(Map(same), Map(lambda x: (y for y in [x]), name="maker"), Map(list)))
    assert "in node 'maker', on item 0" in caught.value.__notes__[-1]


def crash(x):
    if x == 41:
        os.abort()
    return x


@pytest.mark.parametrize("head", [Map(same), Batch(30) | Unbatch()])
def test_an_item_that_crashes_a_follower_fails_that_node_after_the_items_before_it(head):
    seen = []
    with pytest.raises(WorkerDied, match=r"node 'Map\(crash\)' was killed by SIGABRT") as caught:
        seen.extend(steps(head, Filter(is_odd), Map(crash), Map(double)))
    assert seen == list(range(2, 82, 4))
    assert "in node 'Map(crash)', on item 20: 41" in caught.value.__notes__[-1]


def test_draws_and_ids_are_those_of_separate_processes():
    flow = steps(
        Map(lambda x, rng: (x, rng.random()), rng=True),
        Map(lambda row, rng: (*row, rng.random()), rng=True, name="draws"),
        Map(lambda row: (*row, item_id()), name="id"),
        Filter(lambda row: row[0] % 3),
        Map(lambda row, rng: (*row, rng.random(), item_id()), rng=True, name="late"),
    )
    with Carrier(flow, seed=5) as chained, Carrier(flow, seed=5, chain=False) as apart:
        apart.load_state_dict(chained.state_dict())
        assert list(chained) == list(apart)
        assert "draws" in chained.stats()["id"].chain and not chained.stats()["late"].chain


OWN = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw", [lambda _: random.random(), lambda _: np.random.random(), lambda _: OWN.random()]
)
def test_the_workers_of_a_follower_draw_different_numbers(draw):
    numbers = collect(steps(Batch(500), Unbatch(workers=2), Map(draw, workers=2), items=range(300_000)))
    assert len(set(numbers)) == len(numbers)


def test_a_step_that_skips_is_not_trusted_with_positions():
    flow = steps(
        Map(lambda x: SKIP if x % 2 else x), Map(lambda x, rng: rng.random(), rng=True, name="draws")
    )
    assert collect(flow, seed=1) == collect(flow, seed=1, chain=False)


def test_a_hidden_signal_is_refused_and_not_taken_for_an_item():
    shipped = pickle.dumps(Many([1, 2]))
    with pytest.raises(TypeError, match="chain=False"):
        collect(steps(Map(same), Map(lambda _: pickle.loads(shipped)), Map(same)))


def test_a_log_record_names_the_step_that_made_it(caplog):
    def noisy(x):
        logging.getLogger("job").warning("seen")
        return x

    collect(steps(Map(same, workers=2), Map(noisy, workers=2), items=[1]))
    assert [record.processName for record in caplog.records] == ["Map(noisy)"]


def test_a_chain_whose_end_nobody_reads_still_runs_and_counts():
    report = Carrier(steps(Map(same), Filter(is_odd), Map(double))).run()
    assert [node.items_in for node in report.nodes.values()] == [100, 100, 100, 50]


def test_a_chain_stops_when_its_reader_has_had_enough():
    assert collect(Source(itertools.count) | Map(same) | Filter(is_odd) | Take(3)) == [1, 3, 5]


def test_a_keyed_reader_gets_the_keys_of_the_last_step():
    flow = steps(
        Map(same),
        Map(lambda x: {"k": x % 7}),
        Map(lambda r: (r["k"], os.getpid()), key=lambda r: r["k"], workers=3),
    )
    assert len(set(collect(flow))) == 7


def test_a_kill_counts_for_each_node_of_the_chain_and_once_for_the_job(tmp_path):
    def dies_once(x):
        if x == 50 and first_time(f"{tmp_path}/died"):
            os.kill(os.getpid(), signal.SIGKILL)
        return {"x": x}

    flow = steps(Map(same, workers=2), Map(dies_once, workers=2), WriteJsonl(tmp_path / "out"))
    report = Carrier(flow).run()
    assert [node.restarts for node in report.nodes.values()] == [0, 1, 1, 0] and report.restarts == 1
    assert collect(ReadJsonl(tmp_path / "out")) == [{"x": x} for x in range(100)]


@pytest.mark.parametrize(("before", "after"), [(True, False), (False, True), (True, True)])
def test_state_resumes_under_other_chaining(before, after):
    flow = steps(Map(same), Filter(is_odd), Map(double), Filter(lambda x: x % 3), items=range(200_000))
    with Carrier(flow, chain=before) as first, Carrier(flow, chain=after) as second:
        head = list(itertools.islice(first, 20_000))
        second.load_state_dict(first.state_dict())
        assert head + list(second) == [2 * x for x in range(1, 200_000, 2) if x % 3]


def test_the_trace_the_summary_and_the_dump_show_who_shares_a_process(tmp_path):
    def stuck(x):
        return forever() if x == 50 and first_time(f"{tmp_path}/stuck") else x

    trace, report = tmp_path / "trace.json", tmp_path / "report.html"
    flow = steps(Map(same, workers=2), Map(hidden(stuck), workers=2, name="stuck"))
    with Carrier(flow, trace=trace, report=report) as carrier:
        assert list(itertools.islice(carrier, 50)) == list(range(50))
        wait_until(lambda: "is in 'stuck', on item 50 of 'Map(same)': 50" in carrier.dump())
    work = [event for event in json.loads(trace.read_text()) if event["name"] == "work" and event["pid"] > 1]
    assert {event["pid"] for event in work if event["args"].get("chain") == ["Map(same)", "stuck"]} == {2, 3}
    assert "runs in" in report.read_text()


def hidden(function):
    """The same function, where the planner cannot see that it waits."""
    import cloudpickle

    shipped = cloudpickle.dumps(function)
    return lambda x: pickle.loads(shipped)(x)


def write_rows(path, count):
    path.write_text("".join(json.dumps({"n": n, "tags": ["a"]}) + "\n" for n in range(count)))
    return path


def tag(row):
    row["tags"].append("b")
    return row


def test_a_parser_takes_the_workers_of_the_step_after_it_and_comes_to_run_that_step(tmp_path):
    rows = ReadJsonl(write_rows(tmp_path / "rows.jsonl", 100_000))
    with Carrier(rows | Map(tag, workers=2) | Filter(lambda row: row["n"] % 2, workers=2)) as carrier:

        def is_chained_after_an_epoch():
            assert list(carrier) == [{"n": n, "tags": ["a", "b"]} for n in range(1, 100_000, 2)]
            return carrier.stats()["ReadJsonl"].chain == ("ReadJsonl", "Map(tag)", "Filter")

        wait_until(is_chained_after_an_epoch)
        assert carrier.stats()["ReadJsonl"].workers == 2


def test_a_parser_keeps_one_worker_for_the_users_converter(tmp_path):
    rows = ReadJsonl(write_rows(tmp_path / "rows.jsonl", 9), types={"n": same})
    assert Carrier(rows | Map(tag, workers=2)).stats()["ReadJsonl"].workers == 1


ROWS = [
    {"a": 1},
    [2],
    {"a": float("nan")},
    {"a": np.arange(2)},
    {"a": 1 << 70},
    {"a": {3}},
    {"a": "x" * 20_000},
    None,
]


def test_rows_that_the_workers_encode_give_the_same_files_and_dead_letters(tmp_path):
    results = []
    for chain in (True, False):
        out = tmp_path / str(chain)
        flow = steps(Map(same, workers=2), WriteJsonl(out, on_error="skip", rows_per_file=4), items=ROWS * 3)
        carrier = Carrier(flow, chain=chain)
        assert (carrier._steps[1].encoder is not None) == chain
        letters = [
            (letter.node, letter.position, letter.error, repr(letter.item))
            for letter in carrier.run().dead_letters
        ]
        results.append(([part.read_bytes() for part in sorted(out.glob("part-*"))], letters))
    assert results[0] == results[1] and len(results[0][1]) == 6


def test_an_id_that_a_chain_cannot_give_is_refused():
    with pytest.raises(HeadraceError, match="chain=False"):
        collect(steps(Filter(is_odd), Map(hidden(lambda _: item_id()))))
