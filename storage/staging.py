"""Changes that wait for a commit, and then reach a store exactly once.

A snapshot closes the changes so far into a numbered block. A commit writes each block in one edit together with
the writer's mark, which counts its blocks, so a repeated commit sees what is done.

A writer holds the journal's lock for as long as it lives, so no other starts beside it. One of a resumed job also
leaves the number of its attempt in the store, so that one of an earlier attempt cannot start after it.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson

from .attribute import invalid
from .changes import Add, Change, Request, check, classes_of, plain_host
from .disk import DISK, Disk
from .errors import Code, StatusError
from .table_file import TableFile


class StagedWriter:
    """Writes to the store in `folder` under the name `writer`. Someone must hold the lock of `claim_store`."""

    def __init__(self, folder: Path, writer: str, disk: Disk = DISK, job: str = "", attempt: int = 0) -> None:
        self._folder, self._writer = folder, writer
        self._file = TableFile(folder, disk)
        try:
            self._begin(f"attempt of {job}", attempt)
            self.restore({"first": 0, "blocks": []})
        except BaseException:
            self._file.close()
            raise

    def restore(self, state: dict[str, Any]) -> None:
        self._first: int = state["first"]
        self._blocks: list[bytes] = list(state["blocks"])
        self._decoded: dict[int, list[Change]] = {}
        self._open: list[Change] = []
        self._classes: dict[str, type] = {}
        """While the last open change is an add: the class of a value that it has for each key."""
        self._forget_written()
        self._types: dict[str, str] = self._types_after([])
        """Right for every key that has a holder by now. It may also list keys that have lost their last."""

    def refuse_outdated(self, state: dict[str, Any]) -> None:
        """For a job of one epoch, which never goes back before a commit unless its checkpoint was swapped."""
        if self._written(0) > state["first"] + len(state["blocks"]):
            raise StatusError(
                Code.FAILED_PRECONDITION,
                f"the checkpoint is older than this job's changes in {self._folder}, and would repeat them; "
                "resume from the latest checkpoint, or put back the store as it was then",
            )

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
                for host, row in change.rows.items():
                    self._open[-1].rows.setdefault(host, row).update(row)
            else:
                self._open.append(change)
                self._classes = {}
            if change.verb == "add":
                self._classes |= classes_of(next(iter(change.rows.values()), {}))

    def stage_add(self, request: Add) -> None:
        """`stage` for one `Add`, quicker when it has plain values for keys that the last ones had."""
        mapping: Any = request.mapping
        if self._classes and type(mapping) is dict and len(mapping) == 1:
            (given,) = mapping
            if host := plain_host(given, attributes := mapping[given], self._classes):
                if (row := self._open[-1].rows.setdefault(host, copy := attributes.copy())) is not copy:
                    row |= copy
                return
        self.stage([request])

    def snapshot(self) -> dict[str, Any]:
        if self._open:
            self._decoded[self._first + len(self._blocks)] = self._open
            self._blocks.append(orjson.dumps(self._open))
            self._open, self._classes = [], {}
        return {"first": self._first, "blocks": list(self._blocks)}

    def commit(self, state: dict[str, Any]) -> None:
        first = state["first"]
        for number in range(self._written(first), first + len(state["blocks"])):
            block = state["blocks"][number - first]
            changes = self._decoded.pop(number, None) or _decode(block)
            self._file.write(changes, {self._writer: number + 1}, block)
        self._forget_written()

    def close(self) -> None:
        self._file.close()

    def _begin(self, mark: str, attempt: int) -> None:
        latest = self._file.start_writing().marks.get(mark, 0)
        if attempt < latest:
            raise StatusError(
                Code.ABORTED,
                f"a later run of this job has opened the store in {self._folder}, so this one may not change it; "
                "if it resumes from an older copy of the checkpoint, use the latest",
            )
        if attempt > latest:
            self._file.write([], {mark: attempt})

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
