"""From raw purchases to shuffled training samples for a tree-based recommender, as Parquet.

    headrace run examples/tree_samples.py PURCHASES.csv.gz ITEMS.csv.gz OUT [--workers N]

ITEMS has the columns item_id and category_id; purchases.py describes PURCHASES. Each purchase gives two rows on
each level of the tree: its item's ancestor with label 1, and another node of that level with label 0.
"""

from functools import partial
from operator import itemgetter

import numpy as np
from purchases import COLUMNS, HISTORY, histories

from headrace.engine import Carrier
from headrace.nodes import Batch, Columns, Dedup, ReadCsv, ShuffleRows, TreeSample, WriteParquet, build_tree


def item_tree(items):
    types = {"item_id": int, "category_id": int}
    with Carrier(ReadCsv(items, types=types, columns=types, batch_size=65536), inline=True) as batches:
        table = Columns.concatenate(list(batches))
    return build_tree(table["item_id"], table["category_id"])


def to_columns(tree, rows):
    """Item ids become leaf ids. A short history is padded with 0, which is the root's id."""
    filled = np.arange(HISTORY) < np.array([len(row["history"]) for row in rows])[:, None]
    history = np.zeros(filled.shape, np.int32)
    history[filled] = tree.leaf_ids([item for row in rows for item in row["history"]])
    user_id, timestamp, item_id = np.array(list(map(itemgetter("user_id", "timestamp", "item_id"), rows))).T
    return Columns(user_id=user_id, timestamp=timestamp, history=history, target=tree.leaf_ids(item_id))


def flow(purchases, items, out, workers=2):
    tree = item_tree(items)
    return (
        ReadCsv(purchases, types=COLUMNS)
        | Dedup(by=itemgetter("user_id", "item_id", "timestamp"), window=100_000)
        | histories(workers)
        | Batch(1024, collate=partial(to_columns, tree))
        | TreeSample(tree, layer_counts=1, workers=workers)
        | ShuffleRows(1_000_000)
        | WriteParquet(out)
    )
