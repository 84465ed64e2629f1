"""Changes that wait for a commit, and then reach a store exactly once.

A snapshot closes the changes so far into a numbered block. A commit writes each block in one edit together with
the writer's mark, which counts its blocks, so a repeated commit sees what is done.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson

from .attribute import MAX_INT, MAX_TEXT, MIN_INT, Row, invalid
from .changes import Add, Change, Remove, Replace, check
from .disk import DISK, Disk
from .errors import Code, StatusError
from .table_file import TableFile

Request = Add | Remove | Replace


class StagedWriter:
    """Writes to the store in `folder` under the name `writer`. Someone must hold the folder's `Claim`."""

    def __init__(self, folder: Path, writer: str, disk: Disk = DISK) -> None:
        self._folder, self._writer = folder, writer
        self._file = TableFile(folder, disk)
        try:
            self.restore({"first": 0, "blocks": []})
        except BaseException:
            self._file.close()
            raise

    def stage(self, requests: Iterable[Request]) -> None:
        """Take all of `requests`, or refuse them all if the store would refuse one when its turn comes."""
        changes = [check(request) for request in requests]
        if any(change.touches_reported() for change in changes):
            raise invalid("attributes under the prefix 'reported' are never stored, so they would be lost")
        types: dict[str, str] = {}
        if all(
            types.setdefault(key, self._types.get(key, name)) == name
            for change in changes
            for key, name in change.types.items()
        ):
            self._types |= types
        else:
            self._types = self._types_after(changes)
        for change in changes:
            if change.verb == "add" and self._classes:
                self._open[-1].types |= change.types
                self._merge(change.rows)
            else:
                self._open.append(change)
                self._classes = {}
            if change.verb == "add":
                self._classes |= {
                    key: type(value) for row in change.rows.values() for key, value in row.items()
                }

    def stage_add(self, request: Add) -> None:
        """`stage` for one `Add`, quicker when it has plain values for keys that the last ones had."""
        mapping: Any = request.mapping
        if type(mapping) is not dict or len(mapping) != 1:
            return self.stage([request])
        ((host, given),) = mapping.items()
        if type(host) is int:
            host = str(host)
        elif type(host) is not str or not (host.isascii() and 0 < len(host := host.strip()) <= MAX_TEXT):
            return self.stage([request])
        classes = self._classes
        if type(given) is not dict or not classes:
            return self.stage([request])
        for key, value in given.items():
            if (
                (kind := type(value)) is not classes.get(key)
                or type(key) is not str
                or not (
                    MIN_INT <= value <= MAX_INT
                    if kind is int
                    else value.isascii() and len(value) <= MAX_TEXT
                    if kind is str
                    else value - value == 0
                )
            ):
                return self.stage([request])
        if (row := self._open[-1].rows.get(host)) is None:
            self._open[-1].rows[host] = given.copy()
        else:
            row |= given
        return None

    def snapshot(self) -> dict[str, Any]:
        if self._open:
            self._blocks.append(orjson.dumps(self._open))
            self._open, self._classes = [], {}
        return {"first": self._first, "blocks": list(self._blocks)}

    def restore(self, state: dict[str, Any]) -> None:
        self._first: int = state["first"]
        self._blocks: list[bytes] = list(state["blocks"])
        self._open: list[Change] = []
        self._classes: dict[str, type] = {}
        """While the last open change is an add: the class of a value that it has for each key."""
        self._forget_written()
        self._types = self._types_after([])
        """Right for every key that has a holder by now. It may also list keys that have lost their last."""

    def commit(self, state: dict[str, Any]) -> None:
        first = state["first"]
        for number in range(self._written(first), first + len(state["blocks"])):
            block = state["blocks"][number - first]
            self._file.write(_decode(block), {self._writer: number + 1}, block)
        self._forget_written()

    def close(self) -> None:
        self._file.close()

    def _merge(self, rows: dict[str, Row]) -> None:
        merged = self._open[-1].rows
        for host, row in rows.items():
            merged.setdefault(host, row).update(row)

    def _written(self, at_least: int) -> int:
        """How many of this writer's blocks the store has."""
        if (count := self._file.start_writing().marks.get(self._writer, 0)) < at_least:
            raise StatusError(
                Code.DATA_LOSS,
                f"the store in {self._folder} lacks changes that this job has made; "
                "put the store back, or start the job afresh with a new checkpoint folder",
            )
        return count

    def _forget_written(self) -> None:
        written = self._written(self._first)
        del self._blocks[: written - self._first]
        self._first = written

    def _types_after(self, more: list[Change]) -> dict[str, str]:
        """Try out all that waits, and `more`, on a copy."""
        waiting = [*self._blocks, orjson.dumps([*self._open, *more])]
        changes = [change for block in waiting for change in _decode(block)]
        trial = self._file.start_writing().excerpt({host for change in changes for host in change.rows})
        for change in changes:
            trial.apply(change)
        return trial.types


def _decode(block: bytes) -> list[Change]:
    return [Change(**fields) for fields in orjson.loads(block)]
