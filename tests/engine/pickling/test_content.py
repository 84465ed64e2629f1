"""Equal items have one checksum, though their pickles may differ."""

import dataclasses
import pickle
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.engine import Many, Node, To, checksum
from headrace.engine.testing import check_kind
from headrace.nodes import Map, Source


@dataclasses.dataclass
class Row:
    tags: set
    score: float
    parent: object = None


class Unsteady(Node):
    """Gives equal items on every run, whose pickles differ."""

    outputs = ("out", "other")

    def process(self, item):
        order = random.SystemRandom().sample([8, 16, 24, "a", ("b", 2**80)], 5)
        text = "".join(["shared"] * 2)
        yield dict.fromkeys(order, 1), text, random.SystemRandom().choice([text, "".join(["shared"] * 2)])
        yield To("other", 1)
        yield _looped(order), np.ma.masked_array([random.SystemRandom().random(), 1], [True, False])
        yield Many([{"n": item, "x": float("nan")}, (item, np.arange(3))])

    def snapshot(self):
        return None

    def restore(self, state):
        pass


def test_equal_items_raise_no_alarm():
    steady = Map(checksum)
    assert check_kind(lambda: Source(range(3)) | Unsteady() | steady, schedules=1) > 10


def _looped(order):
    row = Row(set(order), float("nan"))
    row.parent = [row]
    return row


@pytest.mark.parametrize(
    ("one", "equal", "other"),
    [
        (_looped([8, 16]), _looped([16, 8]), _looped([8, 24])),
        ({(1, 2): 2**70, "\ud800": b""}, {"\ud800": b"", (1, 2): 2**70}, {(1, 2): 2**71, "\ud800": b""}),
        (np.eye(3, 2), np.asfortranarray(np.eye(3, 2)), np.eye(3, 2).reshape(2, 3)),
        (
            np.ma.array([1, 2], mask=[1, 0]),
            np.ma.array([9, 2], mask=[1, 0]),
            np.ma.array([1, 2], mask=[0, 1]),
        ),
        (
            pa.table({"a": ["x", None, "z"]}).slice(1),
            pa.table({"a": pa.chunked_array([[None], ["z"]], pa.string())}),
            pa.table({"a": ["z", None]}),
        ),
        (
            pd.DataFrame({"a": ["x", "y"]}),
            pd.DataFrame({"a": ["x", "y", "z"]})[:2],
            pd.DataFrame({"a": ["x", "z"]}),
        ),
    ],
)
def test_the_checksum_follows_the_content(one, equal, other):
    assert checksum(one) == checksum(equal) != checksum(other)


ATOMS = (
    st.integers()
    | st.text()
    | st.binary()
    | st.floats()
    | st.datetimes()
    | st.decimals(allow_nan=False)
    | st.none()
)
HASHABLE = st.integers() | st.text() | st.tuples(st.booleans(), st.binary())


@given(
    st.recursive(
        ATOMS,
        lambda parts: st.lists(parts) | st.dictionaries(HASHABLE, parts) | st.sets(HASHABLE),
        max_leaves=12,
    )
)
def test_a_copy_has_the_same_checksum(value):
    assert checksum(pickle.loads(pickle.dumps(value))) == checksum(value)


def test_objects_in_a_cycle_through_sets():
    def ring():
        rows = [type("Vertex", (), {})() for _ in range(6)]
        for number, row in enumerate(rows):
            row.number, row.others = number, set(rows) - {row}
        return rows[0]

    assert len({checksum(each) for each in [ring() for _ in range(5)]}) == 1
