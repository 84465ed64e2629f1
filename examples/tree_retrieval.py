"""Train a small model on the output of tree_samples.py, and measure its recall on the last four weeks.

    python examples/tree_retrieval.py SAMPLES ITEMS.csv.gz

A node's score is its bias, plus its vector times the mean vector of the user's last ten items. Training makes
one pass over the samples from before those weeks. Each user is then asked for once, as they stood at that time.
"""

import sys

import numpy as np
from tree_samples import item_tree

from headrace.nodes import BeamSearch, Columns, ReadParquet

HELD_OUT_S = 28 * 24 * 3600
K, DIMENSIONS, RATE = 50, 8, 0.2


class Table:
    """Vectors that learn by Adagrad."""

    def __init__(self, values):
        self.values, self.squares = values.astype(np.float32), np.full(len(values), 0.1, np.float32)

    def step(self, ids, gradients):
        touched, places = np.unique(ids, return_inverse=True)
        total = np.stack([np.bincount(places, column) for column in gradients.T], axis=1)
        self.squares[touched] += (total**2).mean(axis=1)
        self.values[touched] -= RATE * total / np.sqrt(self.squares[touched, None])


class Model:
    def __init__(self, size):
        rng = np.random.default_rng(0)
        self.items, self.nodes = (Table(rng.normal(0, 0.05, (size, DIMENSIONS))) for _ in range(2))
        self.biases = Table(np.zeros((size, 1)))

    def query(self, history):
        return self.items.values.take(history.T, axis=0).mean(axis=0)

    def score(self, queries, node_ids):
        return np.einsum("ud,und->un", queries, self.nodes.values[node_ids]) + self.biases.values[node_ids, 0]

    def learn(self, history, node_ids, labels):
        queries, vectors = self.query(history), self.nodes.values[node_ids]
        errors = (1 + np.tanh(self.score(queries, node_ids[:, None]) / 2)) / 2 - labels[:, None]
        self.biases.step(node_ids, errors)
        self.nodes.step(node_ids, errors * queries)
        # Each sample moves one item of its history, by turns, which costs a tenth of moving all ten.
        rows = np.arange(len(history))
        self.items.step(history[rows, rows % history.shape[1]], errors * vectors)


def main(samples, items):
    tree = item_tree(items)
    first_leaf = tree.leaf_ids().min()
    times = ReadParquet(samples, columns=["timestamp"], batch_size=1 << 20)
    cutoff = max(batch["timestamp"].max() for batch in times) - HELD_OUT_S

    model, sales, later = Model(tree.emb_size()), np.zeros(tree.emb_size(), int), []
    for batch in ReadParquet(samples, batch_size=16384):
        is_purchase, is_past = (
            (batch["target"] >= first_leaf) & (batch["label"] == 1),
            batch["timestamp"] < cutoff,
        )
        later.append(batch.take(is_purchase & ~is_past))
        np.add.at(sales, batch["target"][is_purchase & is_past], 1)
        if is_past.any():
            model.learn(*(batch[name][is_past] for name in ("history", "target", "label")))

    later = Columns.concatenate(later)
    later = later.take(np.lexsort((later["timestamp"], later["user_id"])))
    firsts = np.unique(later["user_id"], return_index=True)[1]
    bought = [set(leaves.tolist()) for leaves in np.split(later["target"], firsts[1:])]
    found = BeamSearch(tree, model.score, K)(model.query(later["history"][firsts]))["leaf_ids"]
    popular = np.tile(np.argsort(-sales, kind="stable")[:K], (len(bought), 1))

    print(f"{len(bought)} users made {later.num_rows} held-out purchases")
    for name, offers in (("beam search", found), ("most popular", popular)):
        shares = [
            len(truth.intersection(row)) / len(truth)
            for truth, row in zip(bought, offers.tolist(), strict=True)
        ]
        print(f"recall@{K}, {name}: {np.mean(shares):.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
