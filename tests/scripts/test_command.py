"""`headrace run`, `graph` and `checkpoint`, and the examples that the README starts with."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, SHARED, finished, python, script, under_kills, wait_until

COMMAND = Path(sys.executable).with_name("headrace")
HEAD = "from headrace.nodes import Map, Source, WriteJsonl\n"


def run(folder, text, *arguments):
    return finished(python(COMMAND, "run", script(folder, HEAD + text), *arguments, cwd=folder))


def written(folder):
    return "".join(part.read_text() for part in sorted(folder.glob("[!.]*")))


def test_a_flow_and_its_summary(tmp_path):
    text = "flow = Source(range(3)) | Map(str, name='[red]text') | WriteJsonl('out')\n"
    status, out, err = run(tmp_path, text + "if __name__ == '__main__': print('guarded')")
    assert (status, out, written(tmp_path / "out")) == (0, "", '"0"\n"1"\n"2"\n')
    assert "[red]text" in err and "Finished in" in err and "\x1b" not in err


def test_several_flows_from_a_function_of_the_arguments(tmp_path):
    text = """
def flow(name, count: int, factor=1.0, loud=False):
    numbers = Source(range(count))
    return numbers | WriteJsonl(name), numbers | Map(lambda n: [n * factor, loud]) | WriteJsonl(name + "2")
"""
    assert run(tmp_path, text, "a", "2", "--factor", "0.5", "--loud", "--quiet") == (0, "", "")
    assert (written(tmp_path / "a"), written(tmp_path / "a2")) == ("0\n1\n", "[0.0,true]\n[0.5,true]\n")


@pytest.mark.parametrize(
    ("text", "arguments", "status", "message"),
    [
        ("x = 1", (), 2, "defines no `flow`"),
        ("flow = Map(str)", (), 2, "must give flows"),
        ("def flow(path): ...", (), 2, "missing a required argument: 'path'"),
        ("def flow(n: int): ...", ("many",), 2, "invalid literal"),
        ("flow = Source([1])", ("--chekpoint", "x"), 2, "--chekpoint"),
        ("flow = Source([1]) | Map(str, workers=0)", (), 2, "workers must be"),
        (
            "flow = Source([0]) | Map(lambda n: 1 / n)",
            (),
            1,
            "ZeroDivisionError: division by zero\nin node 'Map'",
        ),
        ("flow = undefined", (), 1, "NameError"),
    ],
)
def test_failures(text, arguments, status, message, tmp_path):
    got, _, err = run(tmp_path, text, *arguments)
    assert got == status and message in err
    assert "engine" not in err  # the traceback holds the user's frames only


def test_progress_on_a_terminal(tmp_path):
    text = (
        HEAD
        + "import os\nflow = Source(lambda: iter(lambda: os.path.exists('seen'), True)) | Map(str, name='watched')"
    )
    ours, theirs = pty.openpty()
    command = [COMMAND, "run", script(tmp_path, text)]
    with subprocess.Popen(
        command, stderr=theirs, cwd=tmp_path, env={**os.environ, "TERM": "xterm"}
    ) as process:
        shown = b""
        while b"watched" not in shown:
            shown += os.read(ours, 4096)
        (tmp_path / "seen").touch()
        while b"Finished" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert process.returncode == 0 and shown.count(b"watched") >= 2


def test_graph_draws_without_running(tmp_path):
    job = script(tmp_path, HEAD + "print('loading')\ndef flow(out): return Source([1]) | WriteJsonl(out)")
    status, out, _ = finished(python(COMMAND, "graph", job, "out", cwd=tmp_path))
    assert (status, out) == (0, "●  Source\n│\n●  WriteJsonl  stateful\n")
    assert not (tmp_path / "out").exists()


def test_looking_at_a_job_that_hangs(tmp_path):
    text = """
import dataclasses, time
@dataclasses.dataclass
class Row:
    n: int
def check(row):
    if row.n == 3:
        raise ValueError("bad\\x1b[2J")
    if row.n == 50:
        time.sleep(1000)
    return row.n
flow = Source(range(100)) | Map(Row) | Map(check, on_error="skip") | WriteJsonl("out")
"""

    def show(*options):
        return finished(python(COMMAND, "checkpoint", "state", *options, cwd=tmp_path))[1]

    options = ["--checkpoint=state", "--checkpoint-every=0.05", "--trace=trace", "--report=report", "--quiet"]
    process = python(COMMAND, "run", script(tmp_path, HEAD + text), *options, cwd=tmp_path)
    try:
        assert "is running" in wait_until(lambda: " 50   50%" in (out := show()) and out)
        process.send_signal(signal.SIGUSR1)
        assert "is on item 50: Row(n=50)" in next(
            line for line in process.stderr if "(pid" in line and "check" in line
        )
    finally:
        process.terminate()
        finished(process)
    out = show("--items", "--letters")
    assert "can be resumed" in out and "item 3: ValueError: bad\\x1b[2J\n  item: Row(n=3)\n  Traceback" in out
    assert all("Map(check)" in (tmp_path / name).read_text() for name in ("trace", "report"))


def test_a_folder_without_a_checkpoint(tmp_path):
    status, _, err = finished(python(COMMAND, "checkpoint", tmp_path))
    assert status == 1 and "holds no checkpoint" in err and not os.listdir(tmp_path)


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def test_the_purchases_example_under_kills_equals_the_plain_script(examples, tmp_path):
    import demo
    import purchases
    import purchases_plain

    demo.generate(tmp_path / "in.csv.gz", rows=40_000, users=50)
    purchases_plain.convert(tmp_path / "in.csv.gz", tmp_path / "plain")
    flow = purchases.flow(tmp_path / "in.csv.gz", tmp_path / "out")
    blocks = dict.fromkeys(["ReadCsv-split", "ReadCsv"], (0, 1, 2))
    under_kills(
        flow, at=(10, 15_000, 25_000), at_for=blocks, checkpoint=tmp_path / "state", checkpoint_every=0.05
    )
    assert written(tmp_path / "out") == (tmp_path / "plain").read_text()


@pytest.mark.public
def test_the_purchases_example_on_the_public_data(tmp_path):
    data = SHARED / "data/interactions/purchases.csv.gz"
    if not data.exists():
        pytest.skip("the public purchases are not here")
    plain = python(ROOT / "examples/purchases_plain.py", data, tmp_path / "plain")
    assert finished(python(COMMAND, "run", ROOT / "examples/purchases.py", data, tmp_path / "out"))[0] == 0
    assert finished(plain)[0] == 0
    assert hash(written(tmp_path / "out")) == hash((tmp_path / "plain").read_text())
