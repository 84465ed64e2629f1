"""Turn purchases into training examples: each purchase, with the user's last ten items from earlier times.

    headrace run examples/purchases.py PURCHASES.csv.gz OUT [--workers N]

The file has the columns user_id, item_id and timestamp. Users may be interleaved, but each one's rows must be in
order of time. Items bought at the same time do not count as each other's history.
"""

from operator import itemgetter

from headrace.nodes import ReadCsv, Scan, WriteJsonl

HISTORY = 10
COLUMNS = {"user_id": int, "item_id": int, "timestamp": int}


def add_history(state, row):
    """The state is the user's latest time, their history before that time, and their history including it."""
    time, earlier, latest = state
    if row["timestamp"] != time:
        if time is not None and row["timestamp"] < time:
            raise ValueError(f"the rows of user {row['user_id']} are not in order of time")
        time, earlier = row["timestamp"], latest
    row["history"] = earlier
    return (time, earlier, (*latest[1 - HISTORY :], row["item_id"])), row


def histories(workers=2):
    return Scan(add_history, (None, (), ()), key=itemgetter("user_id"), workers=workers, name="history")


def flow(purchases, out, workers=2):
    return ReadCsv(purchases, types=COLUMNS) | histories(workers) | WriteJsonl(out)
