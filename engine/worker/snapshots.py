"""The states of a node's instances as pickles, of which the large ones lie in a file.

A job with a checkpoint streams those into its folder, so that no process holds a second copy of the state. The
snapshot that the router keeps then has only their places.
"""

import contextlib
import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from isal.isal_zlib import crc32

from headrace.storage import Code, StatusError
from headrace.storage.disk import explained
from headrace.storage.state_files import StateFiles

from ..pickling import Classes, Pickler

_MOST_HELD_BYTES = 8 << 20
_READ_BYTES = 1 << 20

Stored = bytes | tuple[str, int, int, int]
"""A pickle, or its file's name with its offset, size and CRC-32."""


class StateWriter(contextlib.ExitStack):
    """Pickles the states of one snapshot. Without `files` they all stay in memory."""

    def __init__(self, classes: Classes, files: StateFiles | None, writer: str, number: int) -> None:
        super().__init__()
        self._classes, self._files, self._writer, self._number = classes, files, writer, number
        self._file: BinaryIO | None = None
        self._name = ""
        self._held: list[Any] = []
        self._start = self._checksum = 0
        self.size = 0
        """Of all the pickles so far."""

    def store(self, state: object) -> Stored:
        self._held, self._checksum, before = [], 0, self.size
        self._start = 0 if self._file is None else self._file.tell()
        pickle.Pickler.dump(Pickler(self._classes, self), state)
        if self._file is None:
            return b"".join(self._held)
        return self._name, self._start, self.size - before, self._checksum

    def write(self, data: Any) -> None:
        """For the pickler."""
        self._held.append(data := data.raw() if type(data) is pickle.PickleBuffer else data)
        self.size += len(data)
        if self._files is not None and self.size > _MOST_HELD_BYTES:
            with explained(f"save a node's state in {self._files.folder}"):
                if self._file is None:
                    self._name, file = self._files.create(self._writer, self._number)
                    self._file = self.enter_context(file)
                for each in self._held:
                    self._file.write(each)
                    self._checksum = crc32(each, self._checksum)
            self._held.clear()


def load_state(stored: Stored, classes: Classes, files: StateFiles | None) -> Any:
    if isinstance(stored, bytes):
        return classes.load_saved(io.BytesIO(stored))
    assert files is not None
    name, offset, size, expected = stored
    with files.open(name) as file:
        file.seek(offset)
        found = 0
        for start in range(0, size, _READ_BYTES):
            found = crc32(file.read(min(_READ_BYTES, size - start)), found)
        if found != expected:
            raise StatusError(Code.DATA_LOSS, f"the saved state in {file.name} is damaged")
        file.seek(offset)
        return classes.load_saved(file)


def files_named(states: Mapping[int, Stored]) -> Iterator[str]:
    return (stored[0] for stored in states.values() if not isinstance(stored, bytes))
