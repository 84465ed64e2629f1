"""The job of purchases.py in one process, with the standard library alone.

python examples/purchases_plain.py PURCHASES.csv.gz OUT.jsonl
"""

import collections
import csv
import gzip
import json
import sys


def convert(purchases, out):
    history = collections.defaultdict(lambda: collections.deque(maxlen=10))
    basket = collections.defaultdict(list)
    basket_time = {}
    encode = json.JSONEncoder(separators=(",", ":")).encode
    with gzip.open(purchases, "rt", newline="") as source, open(out, "w") as sink:
        rows = csv.reader(source)
        next(rows)
        for row in rows:
            user, item, time = map(int, row)
            if basket_time.get(user) != time:
                basket_time[user] = time
                history[user].extend(basket.pop(user, ()))
            basket[user].append(item)
            example = {"user_id": user, "item_id": item, "timestamp": time, "history": list(history[user])}
            sink.write(encode(example) + "\n")


if __name__ == "__main__":
    convert(*sys.argv[1:])
