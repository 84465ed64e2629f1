"""`headrace run`, and the examples that the README starts with."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, SHARED, finished, python, script, under_kills

COMMAND = Path(sys.executable).with_name("headrace")
HEAD = "from headrace.nodes import Map, Source, WriteJsonl\n"


def run(folder, text, *arguments):
    return finished(python(COMMAND, "run", script(folder, HEAD + text), *arguments, cwd=folder))


def written(folder):
    return "".join(part.read_text() for part in sorted(folder.iterdir()))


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
    under_kills(flow, at=(10, 15_000, 39_000), checkpoint=tmp_path / "state", checkpoint_every=0.05)
    assert written(tmp_path / "out") == (tmp_path / "plain").read_text()


def test_the_purchases_example_on_the_public_data(tmp_path):
    data = SHARED / "data/interactions/purchases.csv.gz"
    if not data.exists():
        pytest.skip("the public purchases are not here")
    plain = python(ROOT / "examples/purchases_plain.py", data, tmp_path / "plain")
    assert finished(python(COMMAND, "run", ROOT / "examples/purchases.py", data, tmp_path / "out"))[0] == 0
    assert finished(plain)[0] == 0
    assert hash(written(tmp_path / "out")) == hash((tmp_path / "plain").read_text())
