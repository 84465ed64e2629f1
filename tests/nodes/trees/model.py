"""A naive model of a tree, a naive writer of its file, and random ragged trees."""

import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from headrace.nodes import TreeIndex

DATA = Path(__file__).parent / "data"


def fixture(name):
    return TreeIndex(name, DATA / f"{name}.pb")


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def record(key, value):
    pair = b"\x0a" + varint(len(key)) + key + b"\x12" + varint(len(value)) + value
    return struct.pack("<i", len(pair)) + pair


def node(code, id, is_leaf, probability=1.0, name=None, extra=b""):
    value = b"\x08" + varint(id) + bytes([0x10, is_leaf, 0x1D]) + struct.pack("<f", probability)
    return record(str(code).encode(), value + (b"\x22" + varint(len(name)) + name if name else b"") + extra)


def meta(height, branch):
    return record(b".tree_meta", b"\x08" + varint(height) + b"\x10" + varint(branch))


def load(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tree.pb").write_bytes(data)
        return TreeIndex("tree", Path(folder, "tree.pb"))


def two_levels(ids, probabilities):
    leaves = [node(n, id, True, p) for n, (id, p) in enumerate(zip(ids, probabilities, strict=True), 1)]
    return load(node(0, 0, False) + b"".join(leaves) + meta(2, max(2, len(ids))))


def fields(nodes):
    return [[each.id(), each.is_leaf(), each.probability()] for each in nodes]


def scrambled(users, node_ids):
    return (node_ids % 1009 * 31 + np.asarray(users)[:, None] * 17) % 23


@dataclass
class Model:
    branch: int
    height: int
    ids: dict
    """By code, in the order of the file."""

    def path(self, code):
        return [code, *self.path((code - 1) // self.branch)] if code else [0]

    def layer(self, level):
        return sorted(code for code in self.ids if len(self.path(code)) == level + 1)

    @property
    def leaves(self):
        """Codes by id."""
        return {self.ids[code]: code for code in self.layer(self.height - 1)}

    def ancestor(self, id, level):
        return self.path(self.leaves[id])[::-1][level]

    def descendants(self, code, level):
        return [each for each in self.layer(level) if code in self.path(each)[1:]]

    def index(self):
        leaves = set(self.leaves.values())
        nodes = [node(code, id, code in leaves, code % 8 / 8) for code, id in self.ids.items()]
        return load(b"".join(nodes) + meta(self.height, self.branch))


@st.composite
def models(draw):
    branch = draw(st.sampled_from([2, 3, 4, 7, 1000]))
    height = draw(st.integers(2, 7) if branch > 2 else st.sampled_from([2, 3, 4, 6, 42]))
    first = (branch ** (height - 1) - 1) // (branch - 1)
    model = Model(branch, height, {})
    leaves = draw(st.sets(st.integers(first, first * branch), min_size=1, max_size=6 if height > 7 else 15))
    codes = sorted({code for leaf in leaves for code in model.path(leaf)})
    rng, stride = draw(st.randoms(use_true_random=True)), draw(st.sampled_from([1, 3, 2**53 + 1]))
    rng.shuffle(codes)
    ids = [n * stride for n in rng.sample(range(len(codes) + 2), len(codes))]
    model.ids = dict(zip(codes, ids, strict=True))
    return model
