"""A table kept in a journal: followed by any number of readers, and changed by one writer."""

import contextlib
import os
from pathlib import Path

from .changes import Change
from .disk import DISK, Disk, Lock, explained
from .errors import StatusError
from .journal import Journal, follow_journal, locked
from .records import Contents, Mirror
from .table import PAGES, Table, encode_edit

MIN_LOG_BYTES = 256 << 10
"""A log is compacted once it is larger than both this and twice its mirror."""
_DYING_WRITER_S = 10.0


def claim_store(folder: Path, disk: Disk = DISK) -> Lock:
    """The right to write to a store.

    It is apart from the journal's lock because a job keeps it while the process that writes is replaced.
    """
    with explained(f"write to {folder}"):
        disk.make_folder(folder)
        return Lock(folder / "attributes.claim", locked(folder), disk=disk)


class TableFile:
    """It only reads until `start_writing`, for which someone must hold the lock of `claim_store`."""

    def __init__(self, folder: Path, disk: Disk = DISK) -> None:
        self._path, self._disk = folder / "attributes.journal", disk
        self._table = Table()
        self._known: Contents[Mirror] | None = None
        self._journal: Journal | None = None
        self._writer_pid: int | None = None
        """The process whose table is known to equal the journal. Any failed write clears it."""
        self._mirror_bytes = self._log_bytes = 0

    def current(self) -> Table:
        if self._writer_pid != os.getpid():
            known, self._known = self._known, None
            contents = follow_journal(self._path, self._disk, known)
            self._table = self._table.updated(contents)
            self._known = contents
        return self._table

    def start_writing(self) -> Table:
        if self._journal is None:
            self._journal = Journal(self._path, wait_s=_DYING_WRITER_S, disk=self._disk)
        if self._writer_pid is None:
            self._known = None
            contents = self._journal.recover()
            self._table = self._table.updated(contents)
            self._mirror_bytes = len(contents.mirror or b"") if contents else 0
            self._log_bytes = sum(map(len, contents.edits)) if contents else 0
            self._writer_pid = os.getpid()
        return self._table

    def write(self, changes: list[Change], marks: dict[str, int], encoded: bytes | None = None) -> None:
        """Apply all of `changes` durably, or none. `encoded` is their JSON, if that is at hand."""
        table = self.start_writing()
        assert self._journal is not None
        edit = encode_edit(encoded or changes, marks)
        writer_pid, self._writer_pid = self._writer_pid, None
        if not self._mirror_bytes or self._log_bytes > max(2 * self._mirror_bytes, MIN_LOG_BYTES):
            self._compact(self._journal)
        for change in changes:
            table.apply(change)
        table.marks.update(marks)
        self._journal.append(edit)
        self._log_bytes += len(edit)
        self._writer_pid = writer_pid

    def close(self) -> None:
        if self._journal is not None:
            with contextlib.closing(self._journal), contextlib.suppress(StatusError):  # the log has it all
                # Replaying a change decodes its page, so even a short log would slow the next opening.
                slow = self._table.hosts_changed > PAGES // 16
                # A copy that is cut within a log passes for a torn tail. Cut within a mirror, it is refused.
                cheap = self._log_bytes > 0 and self._mirror_bytes < MIN_LOG_BYTES
                if self._writer_pid == os.getpid() and (slow or cheap):
                    self._compact(self._journal)
        self._journal, self._writer_pid, self._known, self._table = None, None, None, Table()

    def _compact(self, journal: Journal) -> None:
        mirror = self._table.mirror()
        journal.rewrite(mirror)
        self._mirror_bytes, self._log_bytes, self._table.hosts_changed = len(mirror), 0, 0
