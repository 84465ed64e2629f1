import json

import numpy as np
import pytest
from click.testing import CliRunner

from headrace.nodes import TreeIndex
from headrace.scripts.cli import main
from tests.nodes.trees.model import DATA


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "items.csv").write_text("item_id,category_id,sku,sold\n5,10,07,1\n6,9,7,1\n7,,a,0\n8,9,b,2\n")
    return lambda words: CliRunner().invoke(main, ["tree", *words.split()])


def test_build_by_category_and_info(tree):
    built = tree("build items.csv tree.pb --weight sold")
    assert built.exit_code == 0 and built.output == tree("info tree.pb").output
    index = TreeIndex("tree", "tree.pb")
    assert index.item_ids().tolist() == [7, 5, 8, 6]
    assert index.probabilities(index.layer_codes(2)).tolist() == [0, 0.25, 0.5, 0.25]
    facts = json.loads(tree(f"info {DATA}/ragged_branch3.pb --json").output)
    assert facts == {
        "height": 5,
        "branch": 3,
        "nodes": 38,
        "leaves": 17,
        "emb_size": 238,
        "levels": [1, 3, 7, 10, 17],
    }


def test_ids_as_spreadsheets_save_them(tree, tmp_path):
    (tmp_path / "points.csv").write_text("item_id;category_id\n5.0;1\n6.0;1\n")
    assert tree("build points.csv tree.pb").exit_code == 0
    assert TreeIndex("tree", "tree.pb").item_ids().tolist() == [6, 5]
    (tmp_path / "total.csv").write_text("item_id,category_id\n5,1\nTotal,1\n")
    assert "if it is a total" in tree("build total.csv tree.pb").output
    assert tree("build total.csv tree.pb --text-ids").exit_code == 0
    assert TreeIndex("tree", "tree.pb").item_ids().tolist() == ["Total", "5"]


def test_build_by_embeddings(tree):
    np.save("vectors.npy", [[0], [9], [1], [8]])
    assert tree("build items.csv tree.pb.gz --id sku --embeddings vectors.npy").exit_code == 0
    items = TreeIndex("tree", "tree.pb.gz").item_ids().tolist()
    assert sorted([sorted(items[:2]), sorted(items[2:])]) == [["07", "a"], ["7", "b"]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("info items.csv", "is damaged or is no tree file"),
        ("build items.csv items.csv", "overwrite"),
        ("build items.csv absent/tree.pb", "cannot write"),
        ("build items.csv tree.pb --category kind", "no column 'kind'"),
        ("build items.csv tree.pb --id category_id", "item 2, counting from 0, has an empty id"),
        ("build items.csv tree.pb --embeddings items.csv", "no .npy file"),
    ],
)
def test_errors_are_plain_messages(tree, words, message):
    result = tree(words)
    assert result.exit_code and message in result.output


@pytest.mark.parametrize(("largest", "kind"), [(2**63 - 1, int), (2**63, str)])
def test_ids_are_numbers_as_long_as_they_fit(tree, tmp_path, largest, kind):
    (tmp_path / "hashed.csv").write_text(f"item_id,category_id\n5,1\n{largest},1\n")
    assert tree("build hashed.csv tree.pb").exit_code == 0
    assert TreeIndex("tree", "tree.pb").item_ids().tolist() == [kind(largest), kind(5)]
