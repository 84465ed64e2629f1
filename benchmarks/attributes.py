"""Durable attribute changes, lookups and reopening, against SQLite in WAL mode with `synchronous=FULL`.

A change sets attributes on one host. SQLite holds a row for each attribute, in a clustered table with a large
cache, and checks nothing.
"""

import contextlib
import itertools
import sqlite3
import tempfile
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from headrace.engine import Carrier
from headrace.nodes import Add, LookupAttributes, SetAttributes, Source
from headrace.storage import AttributeStore

from .timing import Measurement, alternate, show

UPSERT = "INSERT INTO attributes VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value"


def host(number: int) -> str:
    return f"user{number * 7919 % 1_000_003}"


def one(number: int) -> dict:
    return {host(number): {"visits": number}}


def three(number: int) -> dict:
    return {host(number): {"visits": number, "spent": number / 4, "tier": "gold"}}


def connect(folder: str) -> sqlite3.Connection:
    db = sqlite3.connect(Path(folder, "attributes.db"))
    db.executescript(
        "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA cache_size=-500000;"
        "CREATE TABLE IF NOT EXISTS attributes (host, name, value, PRIMARY KEY (host, name)) WITHOUT ROWID"
    )
    return db


def sqlite_values(db: sqlite3.Connection, name: str) -> dict:
    return dict(db.execute("SELECT name, value FROM attributes WHERE host = ?", (name,)))


def digest(values: Callable[[str], dict], count: int) -> int:
    return zlib.crc32(repr([sorted(values(host(n)).items()) for n in range(0, count, 97)]).encode())


def sqlite_write(folder: str, change: Callable, count: int, batch: int) -> Measurement:
    with contextlib.closing(connect(folder)) as db:
        began = time.perf_counter()
        for start in range(0, count, batch):
            changes = map(change, range(start, min(count, start + batch)))
            with db:
                db.executemany(
                    UPSERT, [(h, k, v) for c in changes for h, row in c.items() for k, v in row.items()]
                )
        return count / (time.perf_counter() - began), digest(partial(sqlite_values, db), count)


def store_write(folder: str, change: Callable, count: int, batch: int) -> Measurement:
    with AttributeStore(folder) as store:
        began = time.perf_counter()
        for start in range(0, count, batch):
            changes = map(change, range(start, min(count, start + batch)))
            store.add(dict(itertools.chain.from_iterable(map(dict.items, changes))))
        return count / (time.perf_counter() - began), digest(store.values, count)


def graph_write(folder: str, change: Callable, count: int) -> Measurement:
    began = 0.0
    with Carrier(Source(range(count)) | SetAttributes(folder, lambda n: Add(change(n)))) as carrier:
        for _ in carrier:  # it ends after the last commit
            began = began or time.perf_counter()
        rate = count / (time.perf_counter() - began)
    with AttributeStore(folder) as store:
        return rate, digest(store.values, count)


def in_new_folder(write: Callable[..., Measurement], *arguments: object) -> Callable[[], Measurement]:
    def measure() -> Measurement:
        with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be memory, where a sync is free
            return write(folder, *arguments)

    return measure


def singly(repeats: int) -> None:
    contenders = {"AttributeStore.add": store_write, "SQLite": sqlite_write}
    medians = alternate(
        {name: in_new_folder(write, one, 3000, 1) for name, write in contenders.items()}, repeats
    )
    show("attributes, each change durable by itself", "changes/s", medians)


def grouped(repeats: int, change: Callable, count: int = 400_000) -> None:
    contenders = {
        "SetAttributes": in_new_folder(graph_write, change, count),
        "AttributeStore.add, 10,000 a call": in_new_folder(store_write, change, count, 10_000),
        "SQLite, 1,000 a transaction": in_new_folder(sqlite_write, change, count, 1000),
        "SQLite, 100,000 a transaction": in_new_folder(sqlite_write, change, count, 100_000),
    }
    show(f"attributes, grouped, {change.__name__} a change", "changes/s", alternate(contenders, repeats))


def reading(repeats: int, count: int = 1_000_000) -> None:
    def reopen(ask: Callable[[], object]) -> Measurement:
        began = time.perf_counter()
        answer = ask()
        return (time.perf_counter() - began) * 1000, answer

    def ours(query: Callable) -> object:
        with AttributeStore(folder) as store:
            return query(store)

    def theirs(query: Callable) -> object:
        with contextlib.closing(connect(folder)) as db:
            return query(db)

    def graph_lookups() -> Measurement:
        flow = Source(range(count)) | LookupAttributes(folder, host, workers=2)
        began, total = 0.0, 0
        for _, values in flow:
            began, total = began or time.perf_counter(), total + values["visits"]
        return count / (time.perf_counter() - began), total

    def sqlite_lookups(db: sqlite3.Connection) -> Measurement:
        began = time.perf_counter()
        db.execute("BEGIN")
        total = sum(sqlite_values(db, host(n))["visits"] for n in range(count))
        return count / (time.perf_counter() - began), total

    with tempfile.TemporaryDirectory(dir=".") as folder:
        store_write(folder, one, count, count)
        sqlite_write(folder, one, count, count)
        scan = "SELECT host FROM attributes WHERE name = 'visits' AND value >= 999000"
        for row, our_query, their_query in (
            ("one host", lambda s: s.values(host(5)), lambda db: sqlite_values(db, host(5))),
            (
                "a constraint",
                lambda s: s.hosts("visits>=999000"),
                lambda db: {h for (h,) in db.execute(scan)},
            ),
        ):
            rounds = repeats * (15 if row == "one host" else 1)
            asks = {"AttributeStore": partial(ours, our_query), "SQLite": partial(theirs, their_query)}
            medians = alternate({name: partial(reopen, ask) for name, ask in asks.items()}, rounds)
            show(f"attributes, reopening 1M and asking for {row}", "ms", medians, lower_is_better=True)
        contenders = {"LookupAttributes": graph_lookups, "SQLite in a loop": partial(theirs, sqlite_lookups)}
        show("attributes, lookups among 1M", "items/s", alternate(contenders, repeats))


def main(repeats: int) -> None:
    singly(repeats)
    grouped(repeats, one)
    grouped(repeats, three)
    reading(repeats)


if __name__ == "__main__":
    main(3)
