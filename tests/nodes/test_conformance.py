"""The registry of kinds, and the check that a kind survives crashes."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from headrace import nodes
from headrace.engine import Code, Graph, Node, StatusError
from headrace.engine.testing import check_kind
from headrace.nodes import Columns, Source, find_kind, kind_names, register_kind, registry

numbers = Source(range(9))
tables = Source([Columns(n=np.arange(start, start + 4)) for start in range(0, 16, 4)])


def loop():
    graph = Graph()
    cond = graph.add(nodes.Cond(lambda n: n % 3))
    graph.connect(Source(range(4)), cond)
    graph.connect(graph.flow(cond) | nodes.Map(lambda n: n + 1), cond)
    return graph.flow(cond, "done")


class Echo(nodes.MessageNode):
    stateless = True

    def handle(self, message):
        if message.payload is not None:
            self.send(message.payload)


BUILT_IN = {
    "Source": lambda: Source(lambda: (np.random.random() for _ in range(9))),
    "Map": lambda: numbers | nodes.Map(lambda _, rng: rng.random(), rng=True, workers=2),
    "Filter": lambda: numbers | nodes.Filter(lambda n: n % 2),
    "FlatMap": lambda: numbers | nodes.FlatMap(range),
    "Scan": lambda: numbers | nodes.Scan(lambda s, n: (s + n, s), 0, key=lambda n: n % 2, workers=2),
    "Reduce": lambda: numbers | nodes.Reduce(lambda s, n: s + n, 0),
    "Batch and Unbatch": lambda: numbers | nodes.Batch(4, collate=True) | nodes.Unbatch(),
    "Shuffle": lambda: numbers | nodes.Shuffle(4),
    "Take": lambda: numbers | nodes.Take(4),
    "Dedup": lambda: numbers | nodes.Dedup(lambda n: n % 3, 3),
    "Rebatch": lambda: tables | nodes.Rebatch(5),
    "ShuffleRows": lambda: tables | nodes.ShuffleRows(8),
    "Fuse": lambda: numbers | nodes.Fuse(nodes.Batch(2) | nodes.Take(3)),
    "Zip": lambda: nodes.Zip(numbers, numbers),
    "Mix": lambda: nodes.Mix(numbers, Source("ab")),
    "Merge": lambda: nodes.Merge(numbers, numbers) | nodes.Reduce(lambda s, n: s + n, 0),
    "Compute and Start": lambda: numbers | nodes.Start() | nodes.Compute(abs, buffer=3),
    "Amplifier": lambda: numbers | nodes.Amplifier(str, 2, 1, reply_up_per_steps=3, send_down_per_steps=2),
    "Cond": loop,
    "MessageNode": lambda: Source(range(4)) | Echo(),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_built_in_kinds_conform(name):
    assert check_kind(BUILT_IN[name], schedules=1) > 10


@pytest.mark.parametrize(("write", "read"), [("WriteJsonl", "ReadJsonl"), ("WriteCsv", "ReadCsv")])
def test_sinks_and_readers_conform(write, read, tmp_path):
    folders = []

    def build():
        folders.append(tmp_path / str(len(folders)))
        return Source([{"n": n} for n in range(7)]) | find_kind(write)(folders[-1], rows_per_file=3)

    assert (
        check_kind(
            build, lambda: [part.read_text() for part in sorted(folders[-1].glob("[!.]*"))], schedules=1
        )
        > 10
    )
    assert check_kind(lambda: find_kind(read)(folders[0]), schedules=1) > 10


def test_the_counting_sink_conforms():
    assert check_kind(lambda: numbers | nodes.Sink(expect=9), lambda: None) > 10


class Numbering(Node):
    count = 0

    def process(self, item):
        self.count += 1
        yield self.count


class ClaimsToBeStateless(Numbering):
    stateless = True


class SavesTooLittle(Numbering):
    def snapshot(self):
        return None

    def restore(self, state):
        pass


@pytest.mark.parametrize("kind", [ClaimsToBeStateless, SavesTooLittle])
def test_a_kind_that_loses_state_fails(kind):
    with pytest.raises(AssertionError, match=r"after a crash at step \d+ .* does snapshot\(\) cover"):
        check_kind(lambda: numbers | kind())


def test_the_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register_kind("Numbering", Numbering)
    assert (find_kind("Numbering"), find_kind("Map")) == (Numbering, nodes.Map)
    assert {"Numbering", "Zip", "ReadCsv", "TreeSample"} <= set(
        kind_names()
    ) and "Columns" not in kind_names()
    for call, code in [
        (lambda: find_kind("Nothing"), Code.NOT_FOUND),
        (lambda: register_kind("Map", Numbering), Code.ALREADY_EXISTS),
        (lambda: register_kind("Numbering", Numbering), Code.ALREADY_EXISTS),
        (lambda: register_kind("Count", itertools.count), Code.INVALID_ARGUMENT),
    ]:
        with pytest.raises(StatusError) as caught:
            call()
        assert caught.value.code is code


def test_another_package_adds_a_kind(tmp_path):
    (tmp_path / "plug.py").write_text(
        'from headrace.engine import Node\nclass Blur(Node):\n    """Blurs images."""'
    )
    (info := tmp_path / "plug-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[headrace.kinds]\nBlur = plug:Blur\nBroken = missing:Kind\n")
    command = [Path(sys.executable).with_name("headrace"), "kinds"]
    listing = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(tmp_path)}, text=True)
    rows = dict(line.split(maxsplit=1) for line in listing.splitlines())
    assert rows["Blur"] == "Blurs images." and "cannot be loaded" in rows["Broken"] and "Compute" in rows
