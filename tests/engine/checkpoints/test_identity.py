"""A job knows itself: its inputs, its output folders, and the values that its steps were given."""

import argparse
import collections
import functools
import math
import operator
import os
import shutil
import sys

import numpy as np
import pytest
from support import collect, finished, python, script

from headrace.engine import Carrier, GraphError, StatusError, Transform
from headrace.nodes import (
    Filter,
    Fuse,
    Map,
    ReadCsv,
    ReadDeadLetters,
    ReadJsonl,
    Scan,
    Setup,
    Source,
    WriteJsonl,
)


class Times:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, n):
        return n * self.factor

    def method(self, n):
        return n * self.factor


class Kind(Transform):
    stateless = True

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def apply(self, item):
        return item * self.factor


def closure(factor):
    return lambda n: n * factor


def in_turn(steps):
    return lambda n: functools.reduce(lambda value, step: step(value), steps, n)


def scaled(args):
    return lambda n: n * args.scale


def state_of(flow):
    with Carrier(flow, inline=True) as carrier:
        next(iter(carrier))
        return carrier.state_dict()


def load(state, flow, **options):
    with Carrier(flow, inline=True, **options) as carrier:
        carrier.load_state_dict(state)
        return list(carrier)


@pytest.mark.parametrize(
    ("step", "difference"),
    [
        (lambda k: Map(Setup(Times, k)), "argument 1 of node .* was 2 and is now 3"),
        (lambda k: Map(Setup(Times, factor=np.full(3, k))), "the argument 'factor' of node .* has changed"),
        (lambda k: Map(functools.partial(operator.mul, k)), "argument 1 of node .* was 2 and is now 3"),
        (lambda k: Map(closure(k)), "the variable 'factor' of node 'Map' was 2 and is now 3"),
        (lambda k: Map(closure("secret" * k)), "the variable 'factor' of node 'Map' has changed,"),
        (lambda k: Map(lambda n, k=k: n * k), "the default of 'k'"),
        (lambda k: Map(functools.cache(closure(k))), "the variable 'factor'"),
        (lambda k: Map(Times(k)), "the attribute 'factor'"),
        (lambda k: Map(Times(k).method), "the attribute 'factor'"),
        (
            lambda k: Map(functools.partial(operator.call, (str, repr)[k - 2])),
            "argument 1 of node .* has changed",
        ),
        (lambda k: Map(in_turn([closure(k)])), "the variable 'steps'"),
        (
            lambda k: Map(scaled(argparse.Namespace(scale=k, workers=1))),
            "the field 'scale' of the variable 'args'",
        ),
        (lambda k: Map(functools.partial(operator.call, (np.mean, np.median)[k - 2])), "argument 1"),
        (lambda k: Kind(k), "the attribute 'factor' of node 'Kind'"),
        (lambda k: Fuse(Map(int) | Filter(closure(k))), "the variable 'factor' of node 'Fuse'"),
        (lambda k: Scan(lambda total, n: (total + n, total), k), "the initial state of node 'Scan' was 2"),
        (lambda k: Scan(lambda total, n: (total + n, total), 0, key=closure(k)), "the variable 'factor'"),
    ],
)
def test_another_value_is_refused_and_named_first(step, difference, caplog):
    state = state_of(Source(range(1, 6)) | step(2))
    assert "secret" not in str(state)
    assert len(load(state, Source(range(1, 6)) | step(2))) == 4 and not caplog.records
    with pytest.raises(StatusError, match=f"^FAILED_PRECONDITION: {difference}.* allow_changes=True"):
        load(state, Source(range(1, 6)) | step(3))
    assert len(load(state, Source(range(1, 6)) | step(3), allow_changes=True)) == 4
    assert "resuming from the state as allowed" in caplog.text


@pytest.mark.parametrize("make", [Times, lambda n: {"a": {"b": {"c": [{"d": n}]}}}])
def test_a_list_in_another_order_is_refused(make):
    state = state_of(Source([make(n) for n in range(5)]))
    assert len(load(state, Source([make(n) for n in range(5)]))) == 4
    with pytest.raises(StatusError, match=r": the content of node 'Source' has changed"):
        load(state, Source([make(n) for n in (0, 1, 2, 4, 3)]))


def test_an_unchanged_set_of_strings_resumes_in_another_process(tmp_path):
    text = """
        import itertools, pickle, sys
        from headrace.engine import Carrier
        from headrace.nodes import Source

        words = set(map(str, range(50_000)))
        with Carrier(Source(words)) as carrier:
            if sys.argv[1:]:
                head, state = pickle.load(open("saved", "rb"))
                carrier.load_state_dict(state)
                print(sorted([*head, *carrier]) == sorted(words))
            else:
                head = list(itertools.islice(carrier, 700))
                print(head == list(words)[:700])
                pickle.dump((head, carrier.state_dict()), open("saved", "wb"))
    """
    job, environment = script(tmp_path, text), {k: v for k, v in os.environ.items() if k != "PYTHONHASHSEED"}
    for more in (), ("again",):
        assert finished(python(job, *more, cwd=tmp_path, env=environment)) == (0, "True\n", "")


JOB = """
    import os, helpers
    from headrace.nodes import Map, Scan, Source, WriteJsonl

    OFFSET = 0

    def add(total, n):
        if n == 50 and os.path.exists("stop"):
            os.kill(int(os.environ["CALLER"]), 15)
            helpers.wait()
        return total + 1, helpers.scaled(n) + OFFSET

    def flow(out, factor=1):
        os.environ["CALLER"] = str(os.getpid())
        return Source(range(100)) | Scan(add, 0) | Map(lambda n: n * factor) | WriteJsonl(out)
"""
HELPERS = """
    import threading
    SCALE = 1
    def wait(): threading.Event().wait()
    def scaled(n): return n * SCALE
"""


@pytest.fixture
def run(tmp_path):
    script(tmp_path, JOB), script(tmp_path, HELPERS, "helpers.py")
    command = (
        "-B",
        "-c",
        "from headrace.scripts.cli import main; main()",
        "run",
        "job.py",
        "--checkpoint",
        "state",
    )
    return lambda *more: finished(python(*command, "--quiet", *more, cwd=tmp_path))[::2]


def stopped(run, folder):
    (folder / "stop").touch()
    assert run("out")[0] == 143
    (folder / "stop").unlink()


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("helpers.py", "n * SCALE", "-n", "scaled"),
        ("helpers.py", "SCALE = 1", "SCALE = -1", "helpers.SCALE"),
        ("job.py", "OFFSET = 0", "OFFSET = -198", "OFFSET"),
    ],
)
def test_a_changed_helper_or_constant_resumes_and_says_so(file, old, new, named, run, tmp_path):
    stopped(run, tmp_path)
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    status, err = run("out")
    assert status == 0 and "the code of node 'Scan(add)' has changed" in err and named in err
    assert "node 'Map'" not in err
    rows = collect(ReadJsonl(tmp_path / "out"))
    assert (len(rows), rows[1], rows[-1]) == (100, 1, -99)


def test_a_finished_job_is_not_taken_for_another(run, tmp_path):
    assert run("out") == (0, "")
    status, err = run("out")
    assert status == 0 and "already finished" in err
    status, err = run("out", "--factor", "2")
    assert status and "Error: FAILED_PRECONDITION: the variable 'factor' of node 'Map' was 1" in err
    status, err = run("elsewhere")
    assert status and err.startswith("Error: FAILED_PRECONDITION: folder of node 'WriteJsonl' was")
    assert run("out", "--factor", "2", "--allow-changes")[0] == 0
    assert collect(ReadJsonl(tmp_path / "out")) == list(range(100))

    assert run("out", "--factor", "2", "--restart") == (0, "")
    assert collect(ReadJsonl(tmp_path / "out")) == list(range(0, 200, 2))
    shutil.rmtree(tmp_path / "out")
    status, err = run("out", "--factor", "2")
    assert status and "output is gone" in err and "already finished" not in err


def test_a_restart_discards_an_unfinished_or_damaged_job(run, tmp_path):
    stopped(run, tmp_path)
    assert run("out", "--factor", "3", "--restart") == (0, "")
    assert collect(ReadJsonl(tmp_path / "out")) == list(range(0, 300, 3))
    (tmp_path / "state/checkpoint.journal").write_bytes(bytes(100))
    assert run("other")[0] and run("other", "--restart") == (0, "")


def test_a_restart_discards_the_dead_letters(tmp_path):
    for items, restart in ([0, 0, 1], False), ([0, 2], True):
        job = Source(items) | Map(lambda n: 1 / n, on_error="skip") | WriteJsonl(tmp_path / "out")
        Carrier(job, checkpoint=tmp_path / "state", restart=restart, inline=True).run()
    assert collect(ReadDeadLetters(tmp_path / "state"), inline=True) == [0]
    with pytest.raises(GraphError, match="needs checkpoint="):
        Carrier(job, restart=True)


def test_another_python_and_other_workers_never_refuse(caplog):
    def flow(workers):
        return Source(lambda: map(Times, range(5))) | Map(lambda each: each.factor, workers=workers)

    state = state_of(flow(1))
    state["scheme"] = state["scheme"].replace(f"3.{sys.version_info.minor}", "3.13")
    state["cut"]["nodes"]["Source"]["digest"] = 1
    state["values"]["Map"]["a list"] = "checksum 0"
    assert load(state, flow(3)) == [1, 2, 3, 4]
    assert "another version of Python" in caplog.text


def test_what_a_step_changes_as_it_runs_is_no_difference():
    def flow():
        cache, draws = {}, np.random.default_rng()
        return Source(range(5)) | Map(lambda n: cache.setdefault(n, n + 0 * draws.random()))

    assert load(state_of(flow()), flow()) == [1, 2, 3, 4]


@pytest.mark.parametrize("make", [collections.deque, lambda items: dict(enumerate(items)).values()])
def test_a_finished_job_is_refused_for_other_items_in_any_collection(make, tmp_path):
    def run(items):
        return Carrier(
            Source(make(items)) | WriteJsonl(tmp_path / "out"), checkpoint=tmp_path / "state", inline=True
        ).run()

    assert not run([1, 2]).already_finished and run([1, 2]).already_finished
    with pytest.raises(StatusError, match="the content of node 'Source' has changed"):
        run([1, 3])


@pytest.mark.parametrize("scale", ["args.scale", "SCALE"])
def test_globals_from_the_command_line_count_but_the_workers_do_not(scale, tmp_path):
    text = f"""
        import argparse
        from headrace.engine import Carrier
        from headrace.nodes import Map, Source, WriteJsonl

        parser = argparse.ArgumentParser()
        parser.add_argument("scale", type=float), parser.add_argument("workers", type=int)
        args = parser.parse_args()
        SCALE = args.scale
        job = Source([1]) | Map(lambda n: n * {scale}, workers=args.workers) | WriteJsonl("out")
        Carrier(job, checkpoint="state").run()
    """
    runs = [finished(python(script(tmp_path, text), *words, cwd=tmp_path)) for words in ("51", "52", "61")]
    assert [status for status, _, _ in runs] == [0, 0, 1]
    assert "changed" not in runs[1][2] and "was 5.0 and is now 6.0" in runs[2][2]


def test_the_values_in_a_readers_types_count(tmp_path):
    (tmp_path / "rows.csv").write_text("n\n1\n2\n")
    state = state_of(ReadCsv(tmp_path / "rows.csv", types={"n": closure(2)}))
    with pytest.raises(StatusError, match="the variable 'factor'"):
        load(state, ReadCsv(tmp_path / "rows.csv", types={"n": closure(3)}))


def test_edits_to_a_property_a_late_import_and_the_choice_of_a_library_function(
    tmp_path, monkeypatch, caplog
):
    def flow(rounding, factor):
        script(tmp_path, f"FACTOR = {factor}", "imported_late.py")
        sys.modules.pop("imported_late", None)
        text = f"class Step:\n @property\n def k(_): return {factor}\n def __call__(self, n): import imported_late"
        exec(text, namespace := {"__name__": "__main__"})
        return Source(range(3)) | Map(rounding, name="round") | Map(namespace["Step"]())

    monkeypatch.syspath_prepend(tmp_path)
    load(state_of(flow(math.floor, 1)), flow(math.ceil, 2))
    assert "(the library functions that it holds)" in caplog.text and "(Step.k, imported_late)" in caplog.text
