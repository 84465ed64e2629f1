import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.engine import HeadraceError
from headrace.nodes import TreeIndex
from tests.nodes.trees.model import DATA, fields, fixture, models, two_levels

NAMES = ["mini_tree", "ragged_branch3", "sparse_1000"]
QUERIES = ["nodes", "layer_codes", "travel_codes", "ancestor_codes", "pi_relation", "travel_path"]


def answers(name):
    return json.loads((DATA / f"{name}.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_queries_give_paddles_answers_where_those_are_right(name):
    tree, recorded = fixture(name), answers(name)
    for method in ("height", "branch", "total_node_nums", "emb_size"):
        assert getattr(tree, method)() == recorded[method]
    assert sorted(fields(tree.get_all_leafs())) == recorded["get_all_leafs"]
    for method in (f"get_{query}" for query in (*QUERIES, "children_codes")):
        for case in recorded[method]:
            if (expected := case.get("correct", case.get("paddle"))) is None:
                assert case["raises"] == "ValueError"
                with pytest.raises(ValueError):
                    getattr(tree, method)(*case["args"])
                continue
            result = getattr(tree, method)(*case["args"])
            result = fields(result) if method == "get_nodes" else result
            assert result == (dict(expected) if method == "get_pi_relation" else expected), (method, case)


@pytest.mark.parametrize("name", NAMES)
def test_samples_equal_paddles_but_for_the_negatives_ids(name):
    for case in answers(name)["layerwise_sample"]:
        tree = fixture(name)
        tree.init_layerwise_sampler(*case["init"])
        if "raises" in case:
            with pytest.raises(ValueError, match="no leaf"):
                tree.layerwise_sample(*case["args"])
            continue
        ours, theirs = tree.layerwise_sample(*case["args"]), np.array(case["paddle"])
        assert ours.dtype == np.int64
        for rows in (ours, theirs):
            rows[rows[:, -1] == 0, -2] = -1
        assert ours.tolist() == theirs.tolist()


@given(models())
def test_queries_agree_with_the_model(model):
    tree, codes, leaves = model.index(), list(model.ids), list(model.leaves)
    stranger, beyond = max(model.ids.values()) + 1, max(codes) + 1
    assert (tree.height(), tree.total_node_nums(), tree.emb_size()) == (model.height, len(codes), stranger)
    assert tree.leaf_ids().tolist() == tree.item_ids().tolist() == leaves
    assert tree.node_ids(codes).tolist() == list(model.ids.values())
    assert tree.probabilities(codes).tolist() == [code % 8 / 8 for code in codes]
    assert fields(tree.get_nodes([beyond, 2**64 - 1, 0])) == [[0, False, 0]] * 2 + [[model.ids[0], False, 0]]
    for level in {0, 1, model.height // 2, model.height - 1}:
        assert tree.get_layer_codes(level) == model.layer(level)
        ancestors = [model.ancestor(id, level) for id in leaves]
        assert tree.get_ancestor_codes([*leaves, stranger], level) == [*ancestors, beyond]
        assert tree.ancestor_codes([leaves], level).tolist() == [ancestors]
        assert tree.ancestor_ids(leaves, level).tolist() == [model.ids[code] for code in ancestors]
        paths = [model.path(code)[: model.height - level] for code in model.leaves.values()]
        assert [tree.get_travel_codes(id, level) for id in leaves] == paths
        assert tree.travel_codes(leaves, level).tolist() == paths
        assert tree.travel_ids(leaves, level).tolist() == [[model.ids[c] for c in path] for path in paths]
        expected = [model.descendants(code, level) for code in codes[:8]]
        assert [tree.get_children_codes(code, level) for code in (*codes[:8], beyond)] == [*expected, []]
        found, offsets = tree.children_codes(codes[:8], level)
        assert [part.tolist() for part in np.split(found, offsets[1:-1])] == expected


@given(models(), st.data(), st.booleans())
def test_samples_agree_with_the_model(model, data, with_hierarchy):
    tree, leaves = model.index(), model.leaves
    start = data.draw(st.integers(1, model.height - 1))
    layers = {level: [model.ids[code] for code in model.layer(level)] for level in range(start, model.height)}
    counts = {level: data.draw(st.integers(0, 3 * (len(ids) > 1))) for level, ids in layers.items()}
    targets = data.draw(st.lists(st.sampled_from(list(leaves)), max_size=3))
    users = [[data.draw(st.sampled_from(list(model.ids.values()))) for _ in range(2)] for _ in targets]
    tree.init_layerwise_sampler(list(counts.values()), start, 5)
    rows = iter(tree.layerwise_sample(users, targets, with_hierarchy).tolist())
    for user, target in zip(users, targets, strict=True):
        for level in reversed(layers):
            values, positive = user, model.ids[model.ancestor(target, level)]
            if with_hierarchy and level < model.height - 1:
                values = [model.ids[model.ancestor(id, level)] if id in leaves else 0 for id in user]
            assert next(rows) == [*values, positive, 1]
            for _ in range(counts[level]):
                *seen, negative, label = next(rows)
                assert (seen, label) == (values, 0)
                assert negative != positive and negative in layers[level]
    assert next(rows, None) is None


def sampled(seed, *calls):
    tree = fixture("sparse_1000")
    tree.init_layerwise_sampler([], 1, seed)
    return np.concatenate([tree.layerwise_sample([[1]] * n, [9504] * n) for n in calls]).tolist()


def test_a_seed_fixes_one_stream_across_calls_and_zero_is_fresh():
    assert sampled(7, 4) == sampled(7, 1, 3) != sampled(8, 4)
    assert sampled(7, 2) != sampled(7, 1) * 2
    assert sampled(0, 4) != sampled(0, 4)


def test_a_name_does_not_stand_for_a_tree():
    assert [TreeIndex("same", DATA / f"{name}.pb").branch() for name in NAMES] == [2, 3, 2]


def test_a_level_of_one_node_allows_only_a_count_of_zero():
    tree = two_levels([5], [1])
    with pytest.raises(HeadraceError, match="level 1, which has fewer than two distinct ids"):
        tree.init_layerwise_sampler([1])
    tree.init_layerwise_sampler([0])
    assert tree.layerwise_sample([[]], [5]).tolist() == [[5, 1]]
    assert tree.layerwise_sample(np.empty((0, 3), int), []).shape == (0, 5)


@pytest.mark.parametrize(
    ("method", "args", "error", "words"),
    [
        ("get_nodes", [[-1]], TypeError, "negative"),
        ("get_nodes", [[1.5]], TypeError, "whole numbers"),
        ("get_ancestor_codes", [[-1], 1], TypeError, "negative"),
        ("get_travel_codes", [15, -1], ValueError, "no level -1"),
        ("get_travel_path", [3, -1], TypeError, "negative"),
        ("init_layerwise_sampler", [[65536]], TypeError, "65535"),
        ("init_layerwise_sampler", [[1], 1, -1], TypeError, "seed"),
        ("init_layerwise_sampler", [[1], 0], ValueError, "from 1 to 4"),
        ("init_layerwise_sampler", [[1], 5], ValueError, "from 1 to 4"),
        ("layerwise_sample", [[[1]], [15]], ValueError, "init_layerwise_sampler"),
        ("ancestor_ids", [[15, 18], 1], ValueError, "no leaf with the id 18"),
        ("ancestor_codes", [[15], 5], ValueError, "no level 5"),
        ("node_ids", [[18]], ValueError, "no node with the code 18"),
        ("children_codes", [[18], 4], ValueError, "no node with the code 18"),
        ("leaf_ids", [[3]], ValueError, "no item 3"),
        ("item_ids", [[3]], ValueError, "no leaf"),
    ],
)
def test_bad_arguments(method, args, error, words):
    with pytest.raises(error, match=words):
        getattr(fixture("mini_tree"), method)(*args)


def test_a_sampler_is_set_up_once_and_refuses_uneven_batches():
    tree = fixture("mini_tree")
    tree.init_layerwise_sampler([1])
    with pytest.raises(AssertionError):
        tree.init_layerwise_sampler([1])
    with pytest.raises(ValueError, match="differ in length"):
        tree.layerwise_sample([[1], [1, 2]], [15, 16])
    with pytest.raises(ValueError, match="one row of user values"):
        tree.layerwise_sample([[1]], [15, 16])
