import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.nodes import TreeIndex, build_tree


def halve(items, code=0):
    """PaddleRec's rule, without the sinking."""
    if len(items) == 1:
        return {items[0]: code}
    half = (len(items) + 1) // 2
    return halve(items[:half], 2 * code + 2) | halve(items[half:], 2 * code + 1)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 5)), min_size=2, unique_by=lambda x: x[0]))
def test_binary_trees_by_category_are_paddlerecs(pairs):
    tree = build_tree(*zip(*pairs, strict=True))
    for item, code in halve([item for item, _ in sorted(pairs, key=lambda pair: pair[::-1])]).items():
        while code < 2 ** (tree.height() - 1) - 1:
            code = 2 * code + 1
        assert tree.get_travel_codes(tree.leaf_ids(item))[0] == code


@given(st.integers(1, 90), st.integers(2, 9), st.sampled_from(["categories", "embeddings", "all alike"]))
def test_trees_are_balanced_shallow_and_dense(count, branch, by):
    rng = np.random.default_rng(count)
    items = rng.choice(10**12, count, replace=False)
    given = rng.integers(4, size=count) if by == "categories" else rng.normal(size=(count, 3))
    tree = build_tree(
        items, branch=branch, **({"embeddings": given * 0} if by == "all alike" else {by: given})
    )
    leaves = tree.leaf_ids(items)
    assert tree.item_ids(leaves).tolist() == items.tolist()
    assert sorted(set(tree.travel_ids(leaves).flat)) == list(range(tree.emb_size()))
    assert branch ** (tree.height() - 2) < max(2, count) <= branch ** (tree.height() - 1)
    for level in range(tree.height()):
        assert np.ptp(np.unique(tree.ancestor_ids(leaves, level), return_counts=True)[1]) <= 1


@pytest.mark.parametrize("branch", [2, 3, 5])
def test_kmeans_finds_nested_clusters(branch):
    rng = np.random.default_rng(branch)
    fine = rng.permutation(np.arange(branch**2).repeat(11))
    coarse = fine // branch
    points = (
        100 * np.eye(16)[coarse] + 10 * np.eye(16)[8 + fine % branch] + rng.normal(0, 0.3, (len(fine), 16))
    )
    items = np.arange(len(fine))
    tree = build_tree(items, embeddings=points, branch=branch)
    for level, groups in ((1, coarse), (2, fine)):
        assert (
            len(set(zip(tree.ancestor_ids(tree.leaf_ids(items), level), groups, strict=True)))
            == branch**level
        )
    assert build_tree(items, embeddings=points, branch=branch).item_ids().tolist() == tree.item_ids().tolist()


def test_weights_add_up_along_the_tree():
    tree = build_tree(["a", "b", "c"], [1, 1, 2], weights=[1, 3, 4])
    paths = tree.probabilities(tree.travel_codes(tree.leaf_ids(["a", "b", "c"])))
    assert paths.tolist() == [[1 / 8, 1 / 2, 1], [3 / 8, 1 / 2, 1], [1 / 2, 1 / 2, 1]]


def test_a_repeated_items_first_entry_counts_and_categories_may_be_missing():
    tree = build_tree([1, 2, 3, 4, 1], ["x", None, "x", None, None])
    assert tree.item_ids().tolist() == [4, 2, 3, 1]


@pytest.mark.parametrize(
    ("items", "more", "words"),
    [
        ([], {"categories": []}, "at least one item"),
        ([1, 2], {}, "either"),
        ([1, 2], {"categories": [1]}, "one value for each of 2 items"),
        ([1, 2], {"categories": [1, 1], "branch": 1}, "at least 2"),
        ([1, 2], {"embeddings": [[0], [np.nan]]}, "item 1.*finite"),
        ([1, 2], {"categories": [1, 1], "weights": [1, -1]}, "negative"),
        ([1.5, 2], {"categories": [1, 1]}, "whole numbers"),
        ([1, 2**63], {"categories": [1, 1]}, "as strings"),
        (["a", ""], {"categories": [1, 1]}, "empty id"),
        (["a", np.nan], {"categories": [1, 1]}, "item 1.*nan"),
        ([1, "1"], {"categories": [1, 1]}, "item 0.*no string"),
        (np.ma.array(["a", "b"], mask=[False, True]), {"categories": [1, 1]}, "missing"),
        ([b"\xff", b"\xfe"], {"categories": [1, 1]}, "utf-8"),
        ([1, 2, 3], {"categories": [1, "a", None]}, "categories must be"),
    ],
)
def test_bad_input(items, more, words):
    with pytest.raises((ValueError, TypeError), match=words):
        build_tree(items, **more)


def test_string_columns_of_numpy_and_pandas():
    pandas = pytest.importorskip("pandas")
    items = np.array(["a", "é", "c"], np.dtypes.StringDType())
    tree = build_tree(items, pandas.Series(["x", None, "x"], dtype="string"))
    assert tree.item_ids().tolist() == ["é", "c", "a"]
    assert tree.item_ids(tree.leaf_ids(items)).tolist() == items.tolist()


def test_an_item_is_not_taken_for_another():
    with pytest.raises(ValueError, match=f"no item {2**64 - 1}"):
        build_tree([-1, 2], [1, 1]).leaf_ids([2**64 - 1])
    with pytest.raises(TypeError, match="missing"):
        build_tree(["a", "b"], [1, 1]).leaf_ids(np.ma.array(["a"], mask=[True]))


def test_unsigned_levels():
    tree = build_tree([1, 2], [1, 1])
    assert tree.children_codes([0], np.uint64(1)).codes.tolist() == [1, 2]
    assert tree.get_travel_codes(1, np.uint8(9)) == []


def test_saving_through_a_link_replaces_its_target(tmp_path):
    (tmp_path / "link.pb").symlink_to("tree.pb")
    build_tree([1, 2], [1, 1]).save(tmp_path / "link.pb")
    assert TreeIndex("tree", tmp_path / "tree.pb").item_ids().tolist() == [2, 1]
