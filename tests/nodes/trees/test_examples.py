import importlib

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import ROOT, under_kills

from headrace.engine import Carrier

USERS, DAYS, ITEMS, LEVELS = 60, 120, 512, 9


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.fixture
def inputs(tmp_path):
    """Each user buys from one category of 32 items. `noisy.csv` repeats some events."""
    rng = np.random.default_rng(0)
    events = [
        (u, 1000 + u % 16 + 16 * rng.integers(32), day * 86400) for day in range(DAYS) for u in range(USERS)
    ]
    noisy = [each for n, event in enumerate(events) for each in (event, events[n // 2])[: 1 + (n % 7 == 0)]]
    for name, rows in (("clean", events), ("noisy", noisy)):
        np.savetxt(tmp_path / f"{name}.csv", rows, "%d", ",", header="user_id,item_id,timestamp", comments="")
    items = [(1000 + n, n % 16) for n in range(ITEMS)]
    np.savetxt(tmp_path / "items.csv", items, "%d", ",", header="item_id,category_id", comments="")
    return events


def test_the_whole_job_gives_the_same_with_duplicates_and_under_kills(tmp_path, example, inputs):
    job, items = example("tree_samples"), tmp_path / "items.csv"
    Carrier(job.flow(tmp_path / "clean.csv", items, tmp_path / "calm", 1), seed=3, inline=True).run()
    rows = dict.fromkeys(["Dedup", "history", "Batch"], (10, len(inputs) // 3, len(inputs) * 2 // 3))
    under_kills(
        job.flow(tmp_path / "noisy.csv", items, tmp_path / "killed"), at=(0, 1, 2), at_for=rows, seed=3
    )
    table = pq.read_table(tmp_path / "killed")
    assert table.equals(pq.read_table(tmp_path / "calm"))
    assert table.num_rows == len(inputs) * LEVELS * 2 == 2 * sum(table["label"].to_pylist())

    tree, expected = job.item_tree(items), []
    leaves = tree.leaf_ids([item for _, item, _ in inputs]).reshape(DAYS, USERS).T.tolist()
    for day, path in enumerate(tree.travel_ids(leaves[5], 1).tolist()):
        history = leaves[5][max(0, day - 10) : day]
        expected += [(day * 86400, history + [0] * (10 - len(history)), node) for node in path]
    mine = table.filter((np.array(table["user_id"]) == 5) & (np.array(table["label"]) == 1)).to_pylist()
    found = [(row["timestamp"], row["history"], row["target"]) for row in mine]
    assert sorted(found) == sorted(expected)
    assert sorted(found, key=lambda row: row[0]) != found


def test_retrieval_learns_plain_tastes(tmp_path, example, inputs, capsys):
    items, out = tmp_path / "items.csv", tmp_path / "samples"
    Carrier(example("tree_samples").flow(tmp_path / "clean.csv", items, out), seed=3, inline=True).run()
    example("tree_retrieval").main(out, items)
    counts, beam, popular = capsys.readouterr().out.splitlines()
    assert counts == f"{USERS} users made {USERS * 29} held-out purchases"
    assert float(beam.split()[-1]) > 2 * float(popular.split()[-1]) > 0
