"""How the words of `headrace run` become the arguments of `flow`."""

import sys
from pathlib import Path

import pytest

from headrace.scripts.jobfile import load_flows


@pytest.mark.parametrize("future", ["", "from __future__ import annotations"])
@pytest.mark.parametrize(
    ("parameter", "words", "expected"),
    [
        ("x=Path('in')", ["--x", "out"], Path("out")),
        ("x: pathlib.Path", ["out"], Path("out")),
        ("x: Optional[int] = None", ["3"], 3),
        ("x: float | None = None", ["3"], 3.0),
        ("x: int | str", ["3"], "3"),
        ("x: bool = True", ["--x=no"], False),
        ("x=False", ["--x"], True),
        ("*x: bool", ["false", "true"], (False, True)),
        ("x=None", ["3"], "3"),
    ],
)
def test_a_word_takes_the_type_of_its_parameter(future, parameter, words, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", [])
    (tmp_path / "job.py").write_text(f"""{future}
import pathlib
from pathlib import Path
from typing import Optional
from headrace.nodes import Source

def flow({parameter}):
    return Source([0], name=repr(x))
""")
    [flow] = load_flows(tmp_path / "job.py", words)
    assert flow.node_options.name == repr(expected)
