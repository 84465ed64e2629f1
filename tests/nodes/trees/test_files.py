import contextlib
import gzip
import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.nodes import TreeIndex, build_tree
from headrace.nodes.trees import TreeError
from tests.nodes.trees.model import DATA, fields, fixture, load, meta, models, node, record

ROOT, LEFT, RIGHT, META = node(0, 0, False), node(1, 1, True), node(2, 2, True), meta(2, 2)


def contents(tree):
    codes = [code for level in range(tree.height()) for code in tree.get_layer_codes(level)]
    return tree.branch(), codes, fields(tree.get_nodes(codes)), tree.item_ids().tolist()


def saved(tree, folder):
    tree.save(folder / "tree.pb")
    return (folder / "tree.pb").read_bytes()


@pytest.mark.parametrize("name", ["mini_tree", "ragged_branch3", "sparse_1000"])
@pytest.mark.parametrize("suffix", [".pb", ".pb.gz"])
def test_saving_keeps_everything(tmp_path, name, suffix):
    fixture(name).save(path := tmp_path / f"tree{suffix}")
    assert contents(TreeIndex("copy", path)) == contents(fixture(name))
    assert list(tmp_path.iterdir()) == [path]


@given(models())
def test_nodes_are_written_as_the_naive_writer_does(tmp_path, model):
    data, leaves = saved(model.index(), tmp_path), model.leaves.values()
    nodes = [node(code, id, code in leaves, code % 8 / 8) for code, id in sorted(model.ids.items())]
    assert data.startswith(b"".join(nodes))
    assert contents(load(data)) == contents(model.index())


@pytest.mark.parametrize(
    "items", [[-5, 0, 2**63 - 1], ["1", "2", "3"], ["007", "é" * 100, "a b"], [7], list(range(40_000))]
)
def test_item_ids_survive_the_file(tmp_path, items):
    tree = build_tree(items, [0] * len(items))
    again = load(saved(tree, tmp_path))
    assert again.item_ids(tree.leaf_ids(items)).tolist() == items
    assert again.leaf_ids(items).tolist() == tree.leaf_ids(items).tolist()


def test_a_file_of_the_first_release_opens():
    tree = fixture("built_branch3")
    assert tree.item_ids().tolist() == ["5", "4", "3", "2", "1"]


def test_foreign_names_and_unknown_fields():
    named = node(1, 1, True, name=b"12", extra=b"\x28\x01\x32\x01x") + node(2, 2, True, name=b"13")
    assert load(ROOT + named + META).leaf_ids([13, 12]).tolist() == [2, 1]
    twins = load(ROOT + node(1, 1, True, name=b"x") + node(2, 2, True, name=b"x") + META)
    assert twins.item_ids().tolist() == ["x", "x"]
    with pytest.raises(TreeError, match="several leaves"):
        twins.leaf_ids(["x"])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "no nodes"),
        (ROOT + LEFT + RIGHT, "metadata.* is missing"),
        (ROOT + LEFT + META + b"\x05\x00", "past the end"),
        (ROOT + b"\xff\xff\xff\xff" + LEFT + META, "byte 18 runs past the end"),
        (ROOT + LEFT + META + bytes(4) + RIGHT, "length 0"),
        (ROOT + record(b"1", b"\x08") + META, "cannot be decoded"),
        (ROOT + record(b"1", b"\x08\x01") + META, "cannot be decoded"),
        (ROOT + node("x", 1, True) + META, "has a key"),
        (ROOT + node(2**64 + 1, 1, True) + META, "has a key"),
        (ROOT + node(1, 2**63, True) + META, "id of 2"),
        (ROOT + LEFT + META + META, "repeats the metadata"),
        (ROOT + LEFT + LEFT + META, "two nodes have the code 1"),
        (ROOT + LEFT + node(2, 1, True) + META, "two leaves have the id 1"),
        (LEFT + RIGHT + META, "root"),
        (ROOT + node(3, 3, True) + meta(3, 2), "code 3 has no parent"),
        (ROOT + node(1, 1, False) + RIGHT + node(3, 3, True) + meta(3, 2), "code 2 has no children"),
        (ROOT + LEFT + node(2, 2, False) + node(5, 3, True) + meta(3, 2), "code 1 has no children"),
        (ROOT + LEFT + meta(3, 2), "height 3"),
        (ROOT + LEFT + meta(2, 0), "branching factor is 0"),
        (ROOT + node(1, 1, False) + META, "marked as leaves"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(data, words):
    with pytest.raises(TreeError, match=f"tree.pb is damaged.*{words}"):
        load(data)


def test_missing_and_cut_files(tmp_path):
    with pytest.raises(RuntimeError, match="no tree file"):
        TreeIndex("tree", tmp_path / "absent.pb")
    (tmp_path / "cut.gz").write_bytes(gzip.compress(ROOT + LEFT + META)[:-9])
    with pytest.raises(TreeError, match="damaged"):
        TreeIndex("tree", tmp_path / "cut.gz")


def test_no_cut_and_no_flipped_bit_changes_a_tree_that_we_wrote(tmp_path):
    tree = build_tree(["a", "b", "c"], [0, 0, 1])
    data = saved(tree, tmp_path)
    for place in range(len(data)):
        with pytest.raises(TreeError):
            load(data[:place])
        for bit in range(8):
            with contextlib.suppress(TreeError):
                flipped = load(data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :])
                assert contents(flipped) == contents(tree)


@given(st.integers(0, 762), st.integers(0, 20), st.binary(max_size=12))
def test_any_other_file_loads_whole_or_is_refused(place, dropped, noise):
    data = (DATA / "ragged_branch3.pb").read_bytes()
    with contextlib.suppress(TreeError):
        tree = load(data[:place] + noise + data[place + dropped :])
        assert set(tree.travel_codes(tree.leaf_ids()).flat) == set(contents(tree)[1])


_IN_PADDLE = """
import json, sys
from paddle.distributed.fleet.dataset import TreeIndex
tree = TreeIndex("tree", sys.argv[1])
nodes = [[n.id(), n.is_leaf(), n.probability()] for n in tree.get_nodes(json.loads(sys.argv[2]))]
print(json.dumps([tree.height(), tree.branch(), tree.total_node_nums(), tree.emb_size(), nodes]))
"""


@pytest.mark.skipif(
    "PADDLE_PYTHON" not in os.environ, reason="PADDLE_PYTHON names no interpreter with Paddle"
)
@pytest.mark.parametrize(("branch", "name"), [(2, "tree.pb"), (3, "tree.pb.gz")])
def test_paddle_loads_what_we_write(tmp_path, branch, name):
    tree = build_tree(range(1000, 1300), [n % 7 for n in range(300)], branch=branch, weights=range(300))
    tree.save(tmp_path / name)
    _, codes, nodes, _ = contents(tree)
    command = [os.environ["PADDLE_PYTHON"], "-c", _IN_PADDLE, tmp_path / name, json.dumps(codes)]
    theirs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert theirs == [tree.height(), branch, len(codes), tree.emb_size(), nodes]
