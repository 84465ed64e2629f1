import numpy as np
import psutil
import pytest
from support import collect, under_kills

from headrace.engine import Carrier
from headrace.nodes import Batch, Columns, Map, Source, TreeSample, build_tree
from tests.nodes.trees.model import fixture, load, meta, node, two_levels

MINI = fixture("mini_tree")
LEAVES = MINI.leaf_ids()


def run(items, *args, **options):
    return collect(Source(items) | TreeSample(*args, **options), inline=True, seed=1)


def rows(batch, *args, **options):
    return Columns.concatenate(run([batch], *args, **options))


def test_a_record_is_copied_with_a_node_and_a_label():
    samples = run([{"tags": ["a"], "target": 15, "history": [17, 0]}], MINI, [1, 0, 2], 2)
    assert [sample["label"] for sample in samples] == [1, 0, 0, 1, 1, 0]
    assert [sample["target"] for sample in samples if sample["label"]] == [15, 7, 3]
    assert samples[3] == {"tags": ["a"], "target": 7, "history": [17, 0], "label": 1}
    assert len({id(sample["tags"]) for sample in samples}) == 6


def test_a_label_of_the_input_stays_on_positives_and_further_targets_are_kept():
    samples = run([([15, 99], [0.5], "x")], MINI, [1], 4, id_slot=0, label_slot=1)
    assert samples[0] == ([15, 99], [0.5], "x")
    assert (samples[1][0][1:], *samples[1][1:]) == ([99], [0.0], "x")
    assert run([[7, 15]], MINI, 0, 3, id_slot=1) == [[7, 15, 1], [7, 7, 1]]


@pytest.mark.parametrize("history_slots", [None, ["history"]])
def test_columns_records_and_the_call_agree(history_slots):
    batch = Columns(history=np.array([[17, 0], [29, 16]], np.int32), price=[0.5, 2.0], target=[15, 24])
    options = {"with_hierarchy": True, "history_slots": history_slots}
    samples = rows(batch, MINI, [0, 2], **options)
    tree = fixture("mini_tree")
    tree.init_layerwise_sampler([0, 2])
    called = tree.layerwise_sample(batch["history"], batch["target"], True)
    assert samples["history"].tolist() == called[:, :2].tolist()
    assert (samples["target"] * samples["label"]).tolist() == (called[:, 2] * called[:, 3]).tolist()
    assert samples["price"].tolist() == [0.5] * 8 + [2.0] * 8
    assert Columns({k: [r[k] for r in run(batch.rows()[:1], MINI, [0, 2], **options)] for k in samples}) == (
        samples.take(slice(8))
    )


def test_a_collated_batch_is_taken_as_rows():
    flow = Source([{"name": str(n), "target": n} for n in (15, 16, 17)]) | Batch(2, collate=True)
    samples = Columns.concatenate(collect(flow | TreeSample(MINI, 0, 4), inline=True))
    assert samples == {"name": ["15", "16", "17"], "target": [15, 16, 17], "label": [1, 1, 1]}


def test_skipping_drops_only_the_rows_with_unknown_ids():
    good = rows(Columns(n=range(4), target=[15, 16, 17, 19]), MINI, 2)
    skipped = rows(Columns(n=range(4), target=[15, 18, 17, 3]), MINI, 2, on_error="skip")
    assert skipped == good.take(good["n"] % 2 == 0)


@pytest.mark.parametrize(
    ("item", "options", "words"),
    [
        ({"target": 18}, {}, "no leaf with the id 18"),
        (Columns(target=[15, 18]), {}, "no leaf with the id 18"),
        ({"user": 3, "target": 15}, {"with_hierarchy": True}, "id 3, found in the slot 'user'"),
        ({"item": 15}, {}, r"slot 'target', but the item has only \['item'\]"),
        ({"target": []}, {}, "holds no target"),
        ({"target": 15.5}, {}, "whole numbers"),
        (Columns(target=np.ma.array([15], mask=[True])), {}, "missing"),
        ({"target": 15, "label": "yes"}, {}, "slot 'label' must hold numbers"),
        ({"target": 15}, {"layer_counts": [-1]}, "at least 0"),
        ({"target": 15}, {"layer_counts": 10**9}, "65535"),
        ({"target": 15}, {"start_layer": 5}, "from 1 to 4"),
    ],
)
def test_bad_input(item, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        run([item], MINI, **{"layer_counts": 1, **options})


def assert_drawn_in_proportion(drawn, weights):
    """Pearson's statistic, against a bound that chance passes about once in a million times."""
    expected = {id: weight * len(drawn) / sum(weights.values()) for id, weight in weights.items() if weight}
    seen = dict(zip(*np.unique(drawn, return_counts=True), strict=True))
    assert seen.keys() == expected.keys()
    freedom = len(expected) - 1
    statistic = sum((seen[id] - count) ** 2 / count for id, count in expected.items())
    assert statistic < freedom + 5 * (2 * freedom) ** 0.5 + 17


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("target", [6, 17, 23])
def test_negatives_follow_their_distribution_on_every_level(weighted, target):
    tree = fixture("ragged_branch3")
    drawn = rows(Columns(target=[target] * 20_000), tree, 2, weighted=weighted)["target"].reshape(-1, 4, 3)
    for level in range(1, 5):
        chances = tree.probabilities(tree.layer_codes(level)).tolist()
        weights = {id: p if weighted else 1 for id, p in zip(tree.layer_ids(level), chances, strict=True)}
        weights[tree.ancestor_ids(target, level)] = 0
        assert_drawn_in_proportion(drawn[:, 4 - level, 1:].ravel(), weights)


def test_draws_are_independent_across_levels_rows_and_positions():
    drawn = np.stack([part["target"] for part in run([Columns(target=[15, 15])] * 2500, MINI, [0, 1, 1], 1)])
    on_level_2, on_level_3, next_row = drawn[:, 5], drawn[:, 3], drawn[:, 12]
    for other, ids in (
        (on_level_3, range(8, 15)),
        (next_row, (4, 5, 6)),
        (np.roll(on_level_2, 1), (4, 5, 6)),
    ):
        assert_drawn_in_proportion(on_level_2 * 100 + other, {a * 100 + b: 1 for a in (4, 5, 6) for b in ids})


def test_a_positive_with_nearly_all_the_weight_does_not_stall():
    tree = two_levels([1, 2, 3, 4], [1, 1e-30, 0, 3e-30])
    drawn = rows(Columns(target=[1]), tree, 20_000, weighted=True)["target"]
    assert_drawn_in_proportion(drawn[1:], {2: 1, 4: 3})


def test_levels_without_a_possible_negative_are_refused():
    for probabilities, words in (([1, 0], "above 0"), ([1, -1], "negative or not finite")):
        with pytest.raises(ValueError, match=words):
            TreeSample(two_levels([1, 2], probabilities), 1, weighted=True)
    inner, leaves = node(1, 9, False) + node(2, 9, False), node(3, 1, True) + node(5, 2, True)
    with pytest.raises(ValueError, match="level 1, which has fewer than two distinct ids"):
        TreeSample(load(node(0, 0, False) + inner + leaves + meta(3, 2)), 1)


def test_the_seed_and_the_epoch_fix_the_draws():
    def epochs(own, carriers):
        flow = Source([Columns(target=LEAVES)]) | TreeSample(MINI, 3, seed=own)
        with Carrier(flow, inline=True, seed=carriers) as carrier:
            return [list(carrier), list(carrier)]

    assert epochs(None, 1) == epochs(None, 1) != epochs(None, 2)
    assert epochs(0, 1) == epochs(0, 2) != epochs(4, 1)
    assert all(first != second for first, second in (epochs(None, 1), epochs(0, 1)))


def test_seeded_draws_are_those_of_the_first_release():
    tree = build_tree(np.arange(100), np.arange(100) % 7, branch=3, weights=np.arange(100) + 1)
    drawn = run([{"target": 140}], tree, 1, 3, seed=5, weighted=True) + run([{"target": 15}], MINI, 1, 3)
    tree.init_layerwise_sampler([1, 1], 4, seed=9)
    assert [[row["target"] for row in drawn], tree.layerwise_sample([[]], [140])[:, 0].tolist()] == [
        [140, 163, 56, 84, 18, 27, 15, 16, 7, 8],
        [140, 213, 56, 96],
    ]


def test_samples_that_cross_an_edge_belong_to_their_reader():
    record = {"array": np.arange(3), "nested": {"tags": []}, "target": np.array([15, 99])}
    first, *others = collect(Source([record]) | TreeSample(MINI, 2000, 4))
    first["array"][0], first["target"][1] = 7, 7
    first["nested"]["tags"].append(7)
    assert {(row["array"][0], row["target"][1], *row["nested"]["tags"]) for row in others} == {(0, 99)}


def test_workers_and_kills_change_nothing():
    items = [{"target": int(LEAVES[n % 10])} if n % 2 else Columns(target=LEAVES) for n in range(600)]
    killed = under_kills(Source(items) | TreeSample(MINI, 2, workers=2), at=(5, 200, 500), seed=1)
    assert killed == run(items, MINI, 2)


def test_workers_hold_no_copy_of_the_tree():
    tree = build_tree(np.arange(400_000), np.zeros(400_000))

    def mapping_of_the_ids(_):
        address = tree.layout.ids.ctypes.data
        for region in psutil.Process().memory_maps(grouped=False):
            start, end = (int(bound, 16) for bound in region.addr.split("-"))
            if start <= address < end:
                return region.perms[-1], region.path, int(tree.leaf_ids(7))
        return None

    assert set(Source(range(50)) | Map(mapping_of_the_ids, workers=2)) == {mapping_of_the_ids(0)}
    assert mapping_of_the_ids(0)[0] == "s"


@pytest.mark.parametrize("wrap", [list, np.array])
def test_every_row_of_a_collated_batch_of_lists_is_sampled(wrap):
    flow = Source([{"user": wrap([n]), "target": wrap([n, 99])} for n in (15, 16)]) | Batch(2, collate=True)
    samples = collect(flow | TreeSample(MINI, 0, 4), inline=True)
    assert samples == [{"user": [[15], [16]], "target": [[15, 99], [16, 99]], "label": [1, 1]}]


def test_collated_tuples_stay_tuples():
    flow = Source([("a", 15), ("b", 17)]) | Batch(2, collate=True) | TreeSample(MINI, 0, 3, id_slot=1)
    (samples,) = collect(flow, inline=True)
    assert type(samples) is tuple
    assert [column.tolist() for column in samples] == [["a", "a", "b", "b"], [15, 7, 17, 8], [1, 1, 1, 1]]


@pytest.mark.parametrize("others", [([1], [1, 2]), ({"age": 1}, {"age": 2})])
def test_a_batch_that_makes_no_columns_is_refused(others):
    flow = Source([{"other": other, "target": 15} for other in others]) | Batch(2, collate=True)
    with pytest.raises(ValueError, match=r"slot 'other'.*before Batch"):
        collect(flow | TreeSample(MINI, 1), inline=True)


def test_skipping_drops_only_the_rows_with_missing_ids():
    batch = Columns(target=np.ma.array([15, 16, 17], mask=[False, True, False]))
    assert rows(batch, MINI, 0, 4, on_error="skip")["target"].tolist() == [15, 17]


def test_histories_held_as_objects_are_never_passed_over():
    batch = Columns(history=np.array([17], object), name=np.array(["x"], object), target=[15])
    assert rows(batch, MINI, 0, 3, True)["history"].tolist() == [17, 8]
    with pytest.raises(TypeError, match="slot 'history'"):
        rows(Columns(history=np.array([[], [17, 16]], object), target=[15, 15]), MINI, 0, 3, True)


def test_a_resume_can_tell_trees_that_differ_only_in_their_items(tmp_path):
    one, other = (build_tree(np.array([b"a", b"b", b"c"], "S9"), kinds) for kinds in ([1, 2, 3], [3, 2, 1]))
    one.save(tmp_path / "tree.pb")
    loaded = load((tmp_path / "tree.pb").read_bytes())
    assert (
        TreeSample(loaded, 1).settings() == TreeSample(one, 1).settings() != TreeSample(other, 1).settings()
    )
