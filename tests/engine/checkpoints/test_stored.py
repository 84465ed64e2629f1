"""What earlier releases have stored still opens, and gives the whole right result. `stored/make.py` made it."""

import collections
import csv
import json
import pickle
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import ROOT, finished, python

from headrace import engine

STORED = ROOT / "tests/stored"
ARCHIVES = ["0.2.0-python3.11", "0.2.0-python3.14"]


@pytest.fixture(params=ARCHIVES)
def folder(request, tmp_path):
    with tarfile.open(STORED / f"{request.param}.tar.xz") as tar:
        tar.extractall(tmp_path)
    return tmp_path


def output_of(*arguments, cwd):
    """Each use has a process of its own, so that bytecode of another Python can crash only that."""
    status, out, err = finished(python(*arguments, cwd=cwd))
    assert status == 0, err
    return out


def run_script(*arguments, cwd):
    return json.loads(output_of(STORED / "job.py", *arguments, cwd=cwd))


def plain_loop(folder):
    """The rows that the job makes, and the node and the item of each dead letter."""
    parts, letters, totals = [], [], collections.Counter()
    with open(folder / "sales.csv") as file:
        for row in csv.DictReader(file):
            sale = {"id": int(row["id"]), "user": row["user"], "price": row["price"]}
            if sale["price"] == "free":
                letters.append(("Map(parse)", sale))
                continue
            totals[sale["user"]] += int(sale["price"])
            sale |= {"price": int(sale["price"]), "total": totals[sale["user"]], "part": 0}
            if sale["id"] % 100 == 42:
                letters.append(("Map(audit)", sale))
            else:
                parts += [sale | {"part": part} for part in range(3)]
    return parts, letters


def shown(item):
    """As the script's `repr` gives it."""
    return f"Sale({', '.join(f'{k}={v!r}' for k, v in item.items())})" if "total" in item else repr(item)


def rows_by_file(folder):
    read = {
        ".jsonl": lambda path: list(map(json.loads, path.read_text().splitlines())),
        ".parquet": lambda path: pq.read_table(path).to_pylist(),
        ".csv": lambda path: [list(map(int, row.split(","))) for row in path.read_text().split()[1:]],
        ".npy": lambda path: np.load(path).tolist(),
    }
    return {path.name: read[path.suffix](path) for path in sorted(folder.glob("out/*/part-*"))}


def check_job(folder, report):
    parts, letters = plain_loop(folder)
    rows = collections.defaultdict(list)
    for name, each in rows_by_file(folder).items():
        rows[Path(name).suffix] += each
    assert rows[".parquet"] == rows[".jsonl"] != parts
    assert sorted(rows[".jsonl"], key=lambda row: (row["id"], row["part"])) == parts
    assert rows[".npy"] == [[row["id"], row["part"], row["total"]] for row in parts]
    batches = [parts[start : start + 7] for start in range(0, len(parts), 7)]
    assert rows[".csv"] == [[some[0]["id"], len(some), sum(row["total"] for row in some)] for some in batches]
    assert sorted(report["letters"]) == sorted([node, shown(item)] for node, item in letters)
    assert sorted(run_script("letters", cwd=folder)) == sorted(shown(item) for _, item in letters)
    assert not list(folder.glob("out/*/.headrace-*"))


def published(folder):
    return {path: path.read_bytes() for path in folder.glob("out/*/part-*")}


def test_a_stopped_job_resumes_with_other_workers(folder):
    before = published(folder / "stopped")
    report = run_script("job", 3, cwd=folder / "stopped")
    assert report["resumed"] and not report["already_finished"]
    check_job(folder / "stopped", report)
    assert rows_by_file(folder / "stopped") == rows_by_file(folder / "finished")
    assert len(before) == 4 and before.items() <= published(folder / "stopped").items()


def test_a_finished_job_stays_finished(folder):
    before = published(folder / "finished")
    report = run_script("job", 2, cwd=folder / "finished")
    assert report["already_finished"]
    check_job(folder / "finished", report)
    assert published(folder / "finished") == before


def check_loop(folder, name):
    second, third = json.loads((folder / f"loops/{name}.json").read_text())
    assert len(second) > 9
    assert run_script("resume", name, cwd=folder / "loops") == [second[9:], third]


@pytest.mark.parametrize("name", ["sales_loop", "plain_loader"])
def test_a_loop_resumes(folder, name):
    check_loop(folder, name)


def test_a_loop_whose_state_holds_a_lambda_resumes(folder):
    check_loop(folder, "counting_loop")


@pytest.mark.torch
@pytest.mark.parametrize("folder", ["0.2.0-python3.14"], indirect=True)
def test_a_loader_with_a_sampler_of_torch_resumes(folder):
    check_loop(folder, "torch_loader")


def test_the_command_shows_a_checkpoint_and_the_items_of_its_letters(folder):
    out = output_of(
        Path(sys.executable).with_name("headrace"), "checkpoint", "--items", "state", cwd=folder / "finished"
    )
    assert "has finished" in out
    for _, item in plain_loop(folder / "finished")[1]:
        assert f"item: {shown(item) if 'total' in item else dict(sorted(item.items()))}" in out


def test_a_program_without_the_class_reads_the_letters(folder):
    program = """if True:
        from headrace.nodes import Map, ReadDeadLetters
        for sale in ReadDeadLetters("state", "Map(audit)") | Map(lambda sale: sale):
            print(sale)
    """
    lines = output_of("-c", program, cwd=folder / "finished").splitlines()
    assert lines == [shown(item) for node, item in plain_loop(folder / "finished")[1] if node == "Map(audit)"]


@pytest.mark.parametrize(
    "name", ["flow.Flow", "letters.DeadLetter", "node.Node", "node.To", "options.Options", "stats.Report"]
)
def test_a_class_is_found_by_the_module_that_it_had_in_0_2_0(name):
    module, _, cls = name.partition(".")
    assert pickle.loads(f"cheadrace.engine.{module}\n{cls}\n.".encode()) is getattr(engine, cls)
