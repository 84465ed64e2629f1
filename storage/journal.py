"""A durable journal: a mirror of some state, followed in the same file by a log of edits to it.

Compaction writes a new file and renames it over the old, so a reader always finds a mirror with its own log
and needs no lock. What reading can find:

    no file                      nothing was stored
    a torn last edit             never acknowledged, so dropped
    a leftover NAME.writing      a compaction that was cut short, so removed
    any other bad byte           DATA_LOSS, and nothing is changed
    a newer format               FAILED_PRECONDITION, and nothing is changed
"""

import contextlib
from pathlib import Path

from . import records
from .disk import DISK, Disk, Lock, explained, status_of
from .records import SEAL_BYTES, Contents, Damaged, Mirror

_RESERVE = bytes(64 << 10)
"""Zeros kept ahead of the log: syncing a write that does not grow the file spares a metadata commit."""


def read_journal(path: Path, disk: Disk = DISK) -> Contents[memoryview] | None:
    """What the journal holds now, all read and checked. Needs no lock."""
    if (found := follow_journal(path, disk, None)) is None or found.mirror is None:
        return None
    return Contents(found.mirror[:], found.edits, found.seal, found.end, found.landmark)


def follow_journal(path: Path, disk: Disk, known: Contents[Mirror] | None) -> Contents[Mirror] | None:
    """What the journal has gained since `known` or else all that it holds, with the mirror left on disk."""
    with explained(f"read {path}"):
        suspicion = None
        while (file := disk.reading(path)) is not None:
            try:
                if known is not None:
                    offset, prefix = known.landmark
                    if file.read(offset, offset + len(prefix)) == prefix:
                        return records.parse_more(file, path, known)
                return records.parse(file, path)
            except Damaged as damage:
                # A writer can overtake one read, which then shows a gap before a seal. Real damage stays put.
                if damage.message == suspicion:
                    raise
                suspicion, known = damage.message, None
    return None


def locked(folder: Path) -> str:
    return f"{folder} is locked: another job, node or program is writing to it, or a process of an earlier run lives on"


class Journal:
    """The one writer of a journal. Call `recover` first; `append` needs a mirror, which `rewrite` makes."""

    def __init__(self, path: Path, *, mode: int = 0o666, wait_s: float = 0, disk: Disk = DISK) -> None:
        self.path = path
        self._draft = path.with_suffix(".writing")
        self._mode, self._disk = mode, disk
        self._fd = -1
        self._seal = b""
        self._end = self._size = 0
        self._unsettled = False
        with explained(f"open {path.parent}"):
            disk.make_folder(path.parent)
            self._lock: Lock | None = Lock(path.with_suffix(".lock"), locked(path.parent), mode, wait_s, disk)

    def recover(self) -> Contents[memoryview] | None:
        """Read the journal, and make durable all that it shows: the last writer may have died before a sync."""
        contents = read_journal(self.path, self._disk)
        with explained(f"open {self.path}"):
            self._disk.remove(self._draft)
            if contents is not None:
                self._adopt(self._disk.open(self.path), contents.seal, contents.end)
                self._settle(seal_last=bool(contents.edits))
        return contents

    def append(self, edit: bytes) -> None:
        """Add an edit, durably. After an error the journal is as it was, and can be used further."""
        disk, fd = self._disk, self._fd
        record = records.prefix(edit, self._seal) + edit
        end = self._end + len(record) + SEAL_BYTES
        try:
            if self._unsettled:
                self._settle()
            self._unsettled = True
            if end > self._size:
                record += _RESERVE[: SEAL_BYTES if len(edit) > len(_RESERVE) // 4 else None]
                self._size = self._end + len(record)
            disk.write(fd, record, self._end)
            disk.sync(fd)
            disk.write(fd, self._seal, end - SEAL_BYTES)
        except OSError as error:
            with contextlib.suppress(OSError):
                self._settle()
            raise status_of(error, f"write to {self.path}") from error
        self._end, self._unsettled = end, False

    def rewrite(self, mirror: bytes) -> None:
        """Replace mirror and log with a new mirror, durably. A crash or an error leaves the old or the new."""
        disk, seal = self._disk, self._disk.random(SEAL_BYTES)
        head = records.head(mirror, seal)
        with explained(f"write to {self.path}"):
            with contextlib.ExitStack() as failure:
                fd = disk.create(self._draft, self._mode, like=self.path)
                failure.callback(disk.remove, self._draft)
                failure.callback(disk.close, fd)
                disk.write(fd, head, 0)
                disk.write(fd, mirror, len(head))
                disk.write(fd, seal, len(head) + len(mirror))
                disk.sync(fd)
                disk.rename(self._draft, self.path)
                failure.pop_all()
            self._adopt(fd, seal, len(head) + len(mirror) + SEAL_BYTES)
            disk.sync_folder(self.path.parent)
        self._unsettled = False

    def close(self) -> None:
        if self._lock is None:
            return
        lock, self._lock = self._lock, None
        if lock.is_ours and self._size > self._end:
            with contextlib.suppress(OSError):
                self._disk.truncate(self._fd, self._end)
        lock.close()
        self._adopt(-1, b"", 0)

    def _adopt(self, fd: int, seal: bytes, end: int) -> None:
        old, self._fd, self._seal, self._end, self._size, self._unsettled = self._fd, fd, seal, end, end, True
        if old >= 0:
            self._disk.close(old)

    def _settle(self, seal_last: bool = False) -> None:
        """Make the file on disk end with the last whole record."""
        self._disk.truncate(self._fd, self._end)
        self._size = self._end
        self._disk.sync(self._fd)
        self._disk.sync_folder(self.path.parent)
        if seal_last:
            self._disk.write(self._fd, self._seal, self._end - SEAL_BYTES)
        self._unsettled = False
