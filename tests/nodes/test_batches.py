"""Batches, and taking them apart."""

import dataclasses

import numpy as np
import pytest
from support import collect

from headrace.nodes import Batch, Columns, Rebatch, Source, Unbatch


@dataclasses.dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    "make",
    [
        lambda n: (n, {}),
        lambda n: (n, Point(n)),
        lambda n: {"n": n, "info": {}, "shape": ()},
        lambda n: {"n": n, "info": {"more": {}}},
        lambda n: {"pair": (n, {})},
    ],
)
def test_unbatch_undoes_collating(make):
    items = list(map(make, range(3)))
    assert collect(Source(items) | Batch(3, collate=True) | Unbatch(), inline=True) == items


@pytest.mark.parametrize("batch", [({}, {}), (Point(1), Point(2)), ({"n": 1}, {})])
def test_a_tuple_without_columns_holds_items(batch):
    assert collect(Source([batch]) | Unbatch(), inline=True) == list(batch)


def test_a_missing_value_equals_only_a_missing_one():
    gap = Columns(n=np.ma.array([0, 1], mask=[True, False]))
    assert gap != Columns(n=[0, 1]) and Columns(n=[0, 1]) != gap
    assert gap == Columns(n=np.ma.array([7, 1], mask=[True, False]))
    assert gap.take(slice(1, 2)) == {"n": [1]}


def test_rebatch_joins_large_columns_in_edge_memory():
    rows = np.arange(200_000).reshape(-1, 2)
    parts = [Columns(a=part) for part in np.split(rows, [7, 30_000, 30_001, 95_000])]
    batches = [batch["a"] for batch in collect(Source(parts) | Rebatch(12_000))]
    assert list(map(len, batches)) == [12_000] * 8 + [4000] and np.array_equal(np.concatenate(batches), rows)
