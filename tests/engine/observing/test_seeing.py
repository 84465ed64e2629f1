"""Seeing what a job does: statistics, the bottleneck, steps' output, dumps, traces, reports and drawings."""

import asyncio
import concurrent.futures
import contextlib
import html.parser
import io
import itertools
import json
import logging
import os
import pickle
import signal
import sys
import threading
import time
from xml.etree import ElementTree

import psutil
import pytest
from support import collect, finished, first_time, forever, python, script, wait_until

from headrace.engine import Carrier, Job, NodeStats, StatusError, draw, read_checkpoint
from headrace.engine.observing.bottleneck import explain
from headrace.engine.observing.stats import Sample
from headrace.engine.observing.view import make_view
from headrace.engine.planning.planner import make_plan
from headrace.nodes import Map, Merge, Scan, Source, WriteJsonl, Zip
from headrace.storage import CheckpointStore

NASTY = '<script>alert("&")</script>'


@contextlib.contextmanager
def in_background(carrier):
    """Runs an epoch that never ends."""
    with concurrent.futures.ThreadPoolExecutor() as threads, carrier:
        threads.submit(lambda: sum(1 for _ in carrier))
        yield carrier


def sticks_at(position):
    def stuck(n):
        if n == position:
            forever()
        return n

    return stuck


def test_a_stuck_node_is_busy_between_a_blocked_and_a_starved_one():
    flow = Source(range(10**6)) | Map(sticks_at(10), name="slow", buffer=20) | Map(str, name="after")
    with in_background(Carrier(flow)) as carrier:
        wait_until(lambda: "The bottleneck is 'slow'" in carrier.bottleneck())
        wait_until(lambda: carrier.stats()["Source"].blocked > 0.6 and carrier.stats()["after"].starved > 0.6)
        slow = carrier.stats()["slow"]
        assert slow.busy > 0.6 and slow.fill == 1 and slow.private_bytes > 2**20
        assert slow.done == pytest.approx(10 / 10**6)


def test_a_slow_loop_is_the_bottleneck():
    with Carrier(Source(range(10**6)) | Map(str)) as carrier:
        next(items := iter(carrier))
        wait_until(lambda: "The bottleneck is your loop" in carrier.bottleneck())
        assert next(items) == "1"


@pytest.mark.one_machine
def test_a_graph_that_waits_does_not_wake_its_supervisor():
    with in_background(Carrier(Source(range(5)) | Map(sticks_at(1)))) as carrier:
        wait_until(lambda: carrier.stats()["Map(stuck)"].items_out)
        (supervisor,) = psutil.Process().children()
        before, began = supervisor.num_ctx_switches().voluntary, time.monotonic()
        time.sleep(1)
        assert supervisor.num_ctx_switches().voluntary - before < 15 * (time.monotonic() - began)


def sample(seconds, busy, done=None, cpu_s=0.0):
    """`busy` has the share of each worker of the node called "n"."""
    times = {
        "Source": [(0, 0, seconds, 0, 0)],
        "n": [(b * seconds, (1 - b) * seconds, 0, 0, 0) for b in busy],
    }
    node = NodeStats(len(busy), False, items_in=100 * seconds, done=done, private_bytes=1, cpu_s=cpu_s)
    return Sample({"Source": NodeStats(1, True), "n": node}, times, seconds)


def plan_of(node):
    return make_plan([Source(range(9)) | node], Job("", checkpointed=False), None, None)[0]


@pytest.mark.parametrize(
    ("node", "busy", "cpu_s", "words"),
    [
        (Map(str, name="n"), [1], 0, "It mostly waits"),
        (Map(str, name="n"), [1], 10**4, "The CPUs are all in use"),
        (Map(str, name="n", rate=5), [1], 0, "rate=5"),
        (Scan(max, 0, name="n"), [1], 1, "keeps state"),
        (Map(str, name="n", key=abs, workers=3), [0.1, 1, 0.1], 1, "keys are spread unevenly"),
        (Map(str, name="n"), [0.3], 1, "No one node"),
    ],
)
def test_the_advice_fits_the_node(node, busy, cpu_s, words):
    assert words in explain(plan_of(node), sample(10, busy, cpu_s=cpu_s)).words


def test_rate_and_time_left_are_those_of_the_recent_past():
    view = make_view(plan_of(Map(str, name="n")), sample(20, [0.75], done=0.25), sample(10, [1], done=0.2))
    row = dict(zip(view.headings, view.rows["n"], strict=True))
    assert [row[key] for key in ("items", "per s", "done", "left", "busy")] == [
        "2,000",
        "100",
        "25%",
        "2:30",
        "50%",
    ]


def test_prints_arrive_whole_at_the_callers_streams_before_the_loop_ends():
    def chatter(n):
        print(n, "é" * (n % 4 * 40_000), "end")
        print(n, file=sys.stderr)

    with (
        Carrier(Source(range(60)) | Map(chatter, workers=2, concurrency=3)) as carrier,
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        list(carrier)
        assert sorted(out.getvalue().splitlines()) == sorted(
            f"{n} {'é' * (n % 4 * 40_000)} end" for n in range(60)
        )
        assert sorted(map(int, err.getvalue().split())) == list(range(60))


def test_an_unfinished_line_arrives_and_a_clean_run_prints_nothing_else(capfd):
    collect(Source(range(3)) | Map(lambda n: print(n, end=";")))
    assert capfd.readouterr() == ("0;1;2;", "")


@pytest.mark.one_machine
def test_a_stream_that_is_not_read_holds_the_steps_back():
    class Slow(io.StringIO):
        def write(self, text):
            released.wait()
            return super().write(text)

    released = threading.Event()
    flow = Source(range(3000)) | Map(lambda n: print("x" * 1000), name="talker")
    with contextlib.redirect_stdout(Slow()) as out, concurrent.futures.ThreadPoolExecutor() as threads:
        carrier = Carrier(flow)
        run = threads.submit(carrier.run)
        try:
            wait_until(lambda: "The bottleneck is 'talker'" in carrier.bottleneck())
            assert carrier.stats()["talker"].items_out < 3000
        finally:
            released.set()
        run.result()
    assert len(out.getvalue()) == 3000 * 1001


def test_a_print_that_cannot_be_written_is_an_error():
    with (
        contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")),
        pytest.raises(UnicodeEncodeError),
    ):
        collect(Source(["é"]) | Map(print))


def test_log_records_go_through_the_callers_configuration(caplog):
    def work(n):
        logging.getLogger("app.loud").debug("item %d: 100%%", n, extra={"user": 7, "lock": threading.Lock()})
        logging.getLogger("app.quiet").info("unheard")
        try:
            raise KeyError(n)
        except KeyError:
            logging.getLogger("app.quiet").exception("failed")

    caplog.set_level(logging.DEBUG, "app.loud")
    collect(Source([5]) | Map(work))
    first, second = caplog.records
    assert (first.name, first.getMessage(), first.user) == ("app.loud", "item 5: 100%", 7)
    assert (first.funcName, first.processName) == ("work", "Map(work)")
    assert second.levelname == "ERROR" and "KeyError: 5" in caplog.text


def test_a_modules_own_handler_shows_a_record_once(tmp_path):
    module = """
        import logging
        log = logging.getLogger("library")
        log.addHandler(logging.StreamHandler())
        def work(n): log.warning("careful")
    """
    script(tmp_path, module, "library.py")
    job = "import library\nfrom headrace.nodes import Map, Source\nlist(Source([1]) | Map(library.work))"
    assert finished(python(script(tmp_path, job))) == (0, "", "careful\n")


def holds_the_gil(item):
    return sum(itertools.repeat(1))


async def awaits(item):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("step", "line"),
    [
        (Map(holds_the_gil), "sum(itertools.repeat(1))"),
        (Map(holds_the_gil, key=len, workers=2), "sum(itertools.repeat(1))"),
        (Map(holds_the_gil, concurrency=2), "sum(itertools.repeat(1))"),
        (Map(awaits, concurrency=2), "await asyncio.Event().wait()"),
        (Map(lambda item: forever(), concurrency=2), "in forever"),
    ],
)
def test_a_dump_shows_the_item_and_the_stack(step, line):
    with in_background(Carrier(Source([{"user": "ann"}]) | step)) as carrier:
        text = wait_until(lambda: line in (text := carrier.dump()) and text)
        assert "is on item 0: {'user': 'ann'}" in text and "interceptor.py" not in text
        assert not any(node.restarts for node in carrier.stats().values())
    assert carrier.dump() == "The carrier is not running."


def test_dumps_do_not_harm_threads_at_work():
    def deep(n):
        return n if n < 2 else sum(deep(k) for k in (n - 1, n - 2))

    with in_background(Carrier(Source(range(10**9)) | Map(lambda _: deep(22), concurrency=4))) as carrier:
        for _ in range(10):
            wait_until(lambda: "in deep" in carrier.dump())
        assert not any(node.restarts for node in carrier.stats().values())


def test_a_dump_shows_nodes_that_run_in_the_caller():
    def numbers():
        yield wait_until(lambda: "in numbers" in (text := carrier.dump()) and text)

    for inline in (False, True):
        with Carrier(Source(numbers()), inline=inline) as carrier:
            assert "node 'Source' (in the caller) is on item 0" in list(carrier)[0]  # noqa: RUF015


@pytest.mark.one_machine
def test_a_signal_to_the_carriers_process_prints_a_dump():
    flow = Source(range(5)) | Map(sticks_at(2))
    with contextlib.redirect_stderr(io.StringIO()) as err, in_background(Carrier(flow)) as carrier:
        wait_until(lambda: "is on item 2" in carrier.dump())
        psutil.Process().children()[0].send_signal(signal.SIGUSR1)
        wait_until(lambda: "is on item 2: 2" in err.getvalue())


@pytest.mark.parametrize("inline", [False, True])
def test_a_trace_has_every_item_in_slices_that_do_not_overlap(inline, tmp_path):
    collect(Source(range(500)) | Map(str, workers=2, name=NASTY), trace=tmp_path / "trace", inline=inline)
    events = json.loads((tmp_path / "trace").read_text())
    (pid,) = [e["pid"] for e in events if e["name"] == "process_name" and e["args"]["name"] == NASTY]
    slices = sorted(
        (e for e in events if e["ph"] == "X" and e["pid"] == pid), key=lambda e: (e["tid"], e["ts"], e["dur"])
    )
    work = [e["args"] for e in slices if e["name"] == "work"]
    assert {n for w in work for n in range(w["from"], w["from"] + w["items"])} == set(range(500))
    assert all(a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))


def test_a_trace_marks_a_death(tmp_path):
    def dies_once(n):
        if first_time(tmp_path / "died"):
            os.kill(os.getpid(), signal.SIGKILL)

    collect(Source([1]) | Map(dies_once), trace=tmp_path / "trace")
    (mark,) = [event for event in json.loads((tmp_path / "trace").read_text()) if event["ph"] == "i"]
    assert "SIGKILL" in mark["name"]


def test_a_report_keeps_text_as_text_and_is_written_after_a_failure(tmp_path):
    with pytest.raises(ZeroDivisionError):
        collect(Source([1, 0]) | Map(lambda n: 1 / n, name=NASTY), report=tmp_path / "report")
    parser, tags, texts = html.parser.HTMLParser(), {}, []
    parser.handle_starttag = lambda tag, attributes: tags.setdefault(tag, {}).update(attributes)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "report").read_text())
    assert texts.count(NASTY) == 3 and any("did not come to its end" in text for text in texts)
    assert "polygon" in tags and "script" not in tags
    assert not any({"src", "href"} & set(attributes) for attributes in tags.values())


@pytest.mark.parametrize("option", ["trace", "report"])
def test_a_file_that_cannot_be_written_is_refused_before_the_job(option, tmp_path):
    with pytest.raises(StatusError, match="missing"):
        collect(
            Source([1]) | Map(lambda n: (tmp_path / "ran").touch()), **{option: tmp_path / "missing/file"}
        )
    assert not (tmp_path / "ran").exists()


def test_a_drawing():
    rows = Source(range(3), name="rows")
    pairs = Zip(rows | Map(str, workers=2), rows | Map(abs, name=NASTY))
    drawing = draw(Merge(pairs, Source([1], name="more")))
    assert str(drawing).splitlines() == [
        "●    rows",
        "├─╮",
        "● │  Map(str)  2 workers",
        "│ │",
        f"│ ●  {NASTY}",
        "├─╯",
        "●    Zip",
        "│ ●  more",
        "├─╯",
        "●    Merge",
        "│",
        "●    (results)",
    ]
    assert NASTY in ElementTree.fromstring(drawing.svg()).itertext()
    assert drawing.dot().count("->") == 7


def test_reading_a_checkpoint_runs_no_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    Carrier(Source(range(7)) | WriteJsonl(tmp_path / "out"), checkpoint=tmp_path / "state", inline=True).run()
    with contextlib.closing(CheckpointStore(tmp_path / "state")) as store:
        store.save(pickle.dumps({**pickle.loads(store.load()), "pinned": Touches()}))
        assert read_checkpoint(tmp_path / "state").running
    job = read_checkpoint(tmp_path / "state")
    assert job.finished and not job.running and job.nodes["WriteJsonl"] == (7, 1.0)
    assert not (tmp_path / "ran").exists()


def test_a_notebook_shows_the_table_and_each_cells_prints(tmp_path):
    pytest.importorskip("ipykernel")
    cells = [
        "from headrace.engine import Carrier\nfrom headrace.nodes import Map, Source\n"
        "carrier = Carrier(Source([7]) | Map(print, name='<b>'), progress=True)\n_ = list(carrier)",
        "_ = list(carrier)\ncarrier.close()",
    ]
    driver = f"""
        import json
        from jupyter_client.manager import KernelManager
        manager = KernelManager(transport="ipc", ip="kernel")
        manager.start_kernel()
        client = manager.client()
        client.start_channels()
        client.wait_for_ready()
        for cell in {cells!r}:
            outputs = []
            client.execute_interactive(cell, output_hook=lambda message: outputs.append(message["content"]))
            print(json.dumps([each for each in outputs if "text" in each or "data" in each]))
        manager.shutdown_kernel(now=True)
    """
    status, out, err = finished(python(script(tmp_path, driver), cwd=tmp_path))
    assert status == 0, err
    first, second = map(json.loads, out.splitlines())
    assert ["".join(each.get("text", "") for each in cell) for cell in (first, second)] == ["7\n", "7\n"]
    assert second[-1]["transient"] == first[0]["transient"]
    assert "&lt;b&gt;" in second[-1]["data"]["text/html"]
