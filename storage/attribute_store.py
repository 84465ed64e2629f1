"""`AttributeStore`: durable attributes of hosts, or of anything else that has a name."""

import contextlib
import os
import threading
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Self

from .attribute import (
    CENTRAL,
    REPORTED,
    Attribute,
    Row,
    Value,
    attributes_of,
    check_host,
    check_key,
    check_prefix,
    prefix_of,
)
from .changes import Add, Change, Hosts, Remove, Replace, check
from .constraints import parse_constraint
from .disk import DISK, Disk, Lock, explained
from .errors import Code, StatusError
from .table import Table
from .table_file import TableFile, claim_store

Names = Iterable[str | int] | str | int
"""A filter. An empty one lets all through."""


class AttributeStore:
    """The attributes kept in `directory`. Threads may share it.

    Any number of stores can be open on one directory, and each query sees the latest change. The first change
    that a store makes locks the directory against other writers until `close`. A change is checked first,
    applies whole or not at all, and is on disk when it returns. Attributes under the prefix "reported" stay in
    this object's memory.
    """

    _claim: Lock | None = None

    def __init__(self, directory: str | os.PathLike[str], *, create: bool = True, disk: Disk = DISK) -> None:
        self.directory = Path(directory).expanduser().absolute()
        if create:
            with explained(f"create {self.directory}"):
                disk.make_folder(self.directory)
        else:
            require_store(self.directory)
        self._disk = disk
        self._file = TableFile(self.directory, disk)
        self._reported = Table()
        self._mutex = threading.RLock()
        self._closed = False
        self._file.current()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._claim is not None:
            self.close()

    def close(self) -> None:
        with self._mutex, contextlib.ExitStack() as stack:
            if self._claim is not None:
                stack.callback(self._claim.close)
            self._closed, self._claim = True, None
            self._file.close()

    def add(self, mapping: Hosts) -> None:
        """Set attributes, keeping each host's others."""
        self._change(check(Add(mapping)))

    def remove(self, mapping: Hosts) -> None:
        """Drop attributes by key, whatever their values. One that is absent is no error."""
        self._change(check(Remove(mapping)))

    def replace(self, mapping: Hosts, prefix: str | None = CENTRAL) -> None:
        """Make these each named host's only attributes under `prefix` or, if that is None, under any."""
        self._change(check(Replace(mapping, prefix)))

    def values(self, host: str | int) -> dict[str, Value]:
        """A host's values by key, which is the name, or `prefix/name` unless the prefix is "central"."""
        with self._mutex:
            return dict(self._row(self._stored(), check_host(host)) or ())

    def attributes(self, host: str | int) -> set[Attribute]:
        """Empty for an unknown host."""
        return attributes_of(self.values(host))

    def hosts(self, matching: str | None = None) -> set[str]:
        """All hosts, or those that meet a constraint such as `AND(GPU=nvidia:cores>=16)`."""
        with self._mutex:
            stored = self._stored()
            if matching is None:
                return {host for host, _ in self._rows(stored)}
            test = parse_constraint(matching, stored.types | self._reported.types)
            return {host for host, row in self._rows(stored) if test(row)}

    def cluster_attributes(self, prefixes: Names = ()) -> dict[str, str]:
        """The type of each key that some host has."""
        wanted = set(map(check_prefix, _several(prefixes)))
        with self._mutex:
            types = self._stored().types | self._reported.types
        return {key: name for key, name in types.items() if not wanted or prefix_of(key) in wanted}

    def attributes_to_hosts(self, keys: Names = ()) -> dict[str, dict[str, Value]]:
        """For each key, its value on each host. Unknown keys are left out."""
        wanted = set(map(check_key, _several(keys)))
        found: dict[str, dict[str, Value]] = {}
        with self._mutex:
            for host, row in self._rows(self._stored()):
                for key, value in row.items():
                    if not wanted or key in wanted:
                        found.setdefault(key, {})[host] = value
        return found

    def hosts_to_values(self, hosts: Names = ()) -> dict[str, dict[str, Value]]:
        """Unknown hosts are left out. One that was emptied is not."""
        names = list(map(check_host, _several(hosts)))
        with self._mutex:
            stored = self._stored()
            rows = ((host, self._row(stored, host)) for host in names) if names else self._rows(stored)
            return {host: row.copy() for host, row in rows if row is not None}

    def hosts_to_attributes(self, hosts: Names = (), prefixes: Names = ()) -> dict[str, set[Attribute]]:
        """Like `hosts_to_values`. A host with nothing under `prefixes` has an empty set."""
        wanted = set(map(check_prefix, _several(prefixes)))
        return {
            host: {each for each in attributes_of(row) if not wanted or each.prefix in wanted}
            for host, row in self.hosts_to_values(hosts).items()
        }

    def _change(self, change: Change) -> None:
        stored, reported = _split(change)
        with self._mutex:
            self._require_open()
            self._reported.check(reported)
            if stored.rows:
                if self._claim is None:
                    self._claim = claim_store(self.directory, self._disk)
                if not self._claim.is_ours:
                    raise StatusError(
                        Code.FAILED_PRECONDITION, "a forked process cannot write to its parent's store"
                    )
                self._file.start_writing().check(stored)
                self._file.write([stored], {})
            if reported.rows:
                self._reported.apply(reported)

    def _stored(self) -> Table:
        self._require_open()
        return self._file.current()

    def _require_open(self) -> None:
        if self._closed:
            raise StatusError(Code.FAILED_PRECONDITION, f"the store in {self.directory} is closed")

    def _row(self, stored: Table, host: str) -> Row | None:
        row, reported = stored.row(host), self._reported.row(host)
        return row if reported is None else (row or {}) | reported

    def _rows(self, stored: Table) -> Iterable[tuple[str, Row]]:
        if not self._reported.hosts_changed:
            return stored.rows()
        rows = dict(stored.rows())
        return (rows | {host: rows.get(host, {}) | row for host, row in self._reported.rows()}).items()


def require_store(directory: Path) -> None:
    """A store that nothing was written to is an empty folder. One full of other things is a mistake."""
    if not directory.is_dir() or (any(directory.iterdir()) and not any(directory.glob("attributes.*"))):
        raise StatusError(Code.NOT_FOUND, f"there is no attribute store in {directory}")


def _several(names: Names | None) -> Iterable[object]:
    if names is None:
        return ()
    return names if isinstance(names, Iterable) and not isinstance(names, str) else (names,)


def _split(change: Change) -> tuple[Change, Change]:
    """The part of a change that is stored, and the part that hosts reported."""
    if not change.touches_reported() and (change.verb != "replace" or change.prefix is not None):
        return change, _NOTHING

    def part(reported: bool) -> Change:
        def belongs(key: str) -> bool:
            return (prefix_of(key) == REPORTED) == reported

        rows = {host: {key: row[key] for key in filter(belongs, row)} for host, row in change.rows.items()}
        clears = change.verb == "replace" and (change.prefix is None or reported)
        return replace(
            change,
            rows={host: row for host, row in rows.items() if row or clears},
            types={key: change.types[key] for key in filter(belongs, change.types)},
        )

    return part(reported=False), part(reported=True)


_NOTHING = Change("add", {}, {})
