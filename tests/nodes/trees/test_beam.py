import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import collect

from headrace.nodes import Batch, BeamSearch, Columns, Setup, Source, build_tree
from tests.nodes.trees.model import fixture, models, scrambled


@given(models(), st.integers(1, 6))
def test_the_search_agrees_with_one_user_at_a_time(model, k):
    users = np.arange(4)
    found = BeamSearch(model.index(), scrambled, k)(users)
    for user in users:
        levels = [level for level in range(model.height) if len(model.layer(level)) > k]
        start = min(levels, default=model.height - 1)
        codes = model.layer(start)
        for level in range(start, model.height):
            best = sorted(
                codes, key=lambda code, user=user: -scrambled([user], np.array(model.ids[code]))[0, 0]
            )
            codes = [child for code in best[:k] for child in model.descendants(code, level + 1)]
        assert found["leaf_ids"][user].tolist() == [model.ids[code] for code in best[:k]]
    assert found["scores"].tolist() == scrambled(users, found["leaf_ids"]).tolist()


@pytest.mark.parametrize("branch", [2, 5])
def test_it_is_exact_when_a_node_scores_as_its_best_leaf(branch):
    items = np.array([f"item {n}" for n in range(300)])
    tree, liking = (
        build_tree(items, np.arange(300) % 9, branch=branch),
        np.random.default_rng(0).random((6, 300)),
    )
    table = np.zeros((6, tree.emb_size()))
    for user in range(6):
        np.maximum.at(table[user], tree.travel_ids(tree.leaf_ids(items)), liking[user][:, None])
    found = BeamSearch(tree, lambda users, ids: table[users[:, None], ids], 7, width=9)(np.arange(6))
    assert found["item_ids"].tolist() == items[np.argsort(-liking)[:, :7]].tolist()


def test_padding_never_beats_a_real_candidate():
    def hopeless_leaves(users, ids):
        return np.where(ids < 200, -np.inf, scrambled(users, ids))

    found = BeamSearch(fixture("ragged_branch3"), hopeless_leaves, 4)(range(20))
    assert all(len(set(row)) == 4 for row in found["leaf_ids"].tolist())


def test_as_a_node_it_adds_the_results_to_each_batch():
    tree = fixture("sparse_1000")
    score = Setup(lambda: lambda batch, ids: scrambled(batch["user"], ids))
    users = Source([{"user": n} for n in range(10)]) | Batch(4, collate=True)
    found = Columns.concatenate(collect(users | BeamSearch(tree, score, 3, workers=2)))
    assert found == {"user": np.arange(10), **BeamSearch(tree, scrambled, 3)(np.arange(10))}


def test_bad_scores_and_batches():
    tree = fixture("mini_tree")
    assert BeamSearch(tree, scrambled, 3)([])["leaf_ids"].shape == (0, 3)
    with pytest.raises(ValueError, match=r"shape \(1, 4\), but returned \(4,\)"):
        BeamSearch(tree, lambda users, ids: ids[0], 3)([1])
    with pytest.raises(ValueError, match="NaN"):
        BeamSearch(tree, lambda users, ids: ids * np.nan, 3)([1])
    with pytest.raises(TypeError, match="put Batch before it"):
        BeamSearch(tree, scrambled, 3)({"user": 1})


def test_collated_tuples_are_columns_and_not_users():
    search = BeamSearch(fixture("mini_tree"), lambda batch, ids: scrambled(batch[0], ids), 2)
    (found,) = collect(Source([(1, "a"), (2, "b"), (3, "c")]) | Batch(3, collate=True) | search, inline=True)
    assert found["users"].tolist() == [(1, "a"), (2, "b"), (3, "c")]
    assert found["scores"].tolist() == scrambled([1, 2, 3], found["leaf_ids"]).tolist()
