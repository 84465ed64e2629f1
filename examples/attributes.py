"""Sample a tree for each purchase of an external dataset, and remember each user's last purchase for the next run.

    python examples/attributes.py STORE OUT [DAY]

Run it for day 1 and then for day 2, with the same STORE: the second day's samples carry the first day's last items.
"""

import random
import sys
from functools import partial

from headrace.engine import Carrier
from headrace.nodes import (
    Add,
    ExternalDataset,
    LookupAttributes,
    Map,
    SetAttributes,
    TreeSample,
    WriteJsonl,
    build_tree,
    register_provider,
)

ITEMS = range(1, 65)


def purchases(selector):
    """Stands for the embedding program's data. The selector names a day."""
    day = int(selector)
    rng = random.Random(day)
    for _ in range(2000):
        yield {"day": day, "user": rng.randrange(300), "item": rng.choice(ITEMS)}


def remember(purchase):
    """The lookup saw the store as it was before this job, so this counts days, however many purchases each has."""
    days = purchase["attributes"].get("days", 0) + 1
    return Add({purchase["user"]: {"last_item": purchase["item"], "days": days}})


def features(leaves, purchase):
    previous = purchase["attributes"].get("last_item", 0)
    return {"user": purchase["user"], "previous": previous, "target": leaves[purchase["item"]]}


def flow(token, store, out, day=1, workers=2):
    tree = build_tree(ITEMS, [item % 8 for item in ITEMS])
    leaves = dict(zip(ITEMS, tree.leaf_ids(ITEMS).tolist(), strict=True))
    return (
        ExternalDataset(token, str(day).encode())
        | LookupAttributes(store, "user", workers=workers)
        | SetAttributes(store, remember)
        | Map(partial(features, leaves))
        | TreeSample(tree, 1, seed=day, workers=workers)
        | WriteJsonl(out)
    )


if __name__ == "__main__":
    with register_provider(purchases) as provider:
        report = Carrier(flow(provider.token, *sys.argv[1:3], *map(int, sys.argv[3:]))).run()
    print(f"wrote {report.nodes['WriteJsonl'].items_in:,} samples")
