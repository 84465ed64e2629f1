"""The caller's record of mishaps: restarts in the log, and skipped items also in memory and on disk."""

import logging
from pathlib import Path
from typing import Any

from ..graph.node import Job
from ..pickling import Classes
from ..protocol.messages import Message, Restarted, Skipped
from .letters import DeadLetter, remove_letters, write_letter

_LOGGED_LETTERS = 10
log = logging.getLogger("headrace")


class DeadLetterLog:
    """Owns the caller's list of dead letters, and writes them to their folder."""

    def __init__(self, folder: Path | None, job: Job, classes: Classes) -> None:
        self.letters: list[DeadLetter] = []
        self._folder = folder
        self._job = job
        self._classes = classes
        self._written = 0

    def notice(self, message: Message) -> None:
        if type(message) is Skipped:
            self._add(message.fields)
        elif type(message) is Restarted:
            log.warning("%s", message.text)

    def recall(self, saved: list[dict[str, Any]], write: bool) -> None:
        """Go back to the letters of a checkpoint."""
        self.letters = [DeadLetter(**fields, classes=self._classes) for fields in saved]
        if write:
            self.write(saved)

    def discard(self, job: str) -> None:
        """Remove the letters of a job that has been given up."""
        assert self._folder is not None
        remove_letters(self._folder, job)

    def _add(self, fields: dict[str, Any]) -> None:
        letter = DeadLetter(**fields, classes=self._classes)
        self.letters.append(letter)
        count = len(self.letters)
        if count <= _LOGGED_LETTERS:
            error = letter.error.partition("\n")[0]
            log.warning("node %r skipped item %d: %s", letter.node, letter.position, error)
        elif count % 10 ** (len(str(count)) - 1) == 0:
            log.warning("%d items have been skipped so far", count)
        if self._folder is not None and not self._job.checkpointed:
            write_letter(self._folder, self._job.id, count, letter)

    def write(self, saved: list[dict[str, Any]]) -> None:
        """With a checkpoint, letters reach the disk only once it holds them: a resume may redo the others."""
        assert self._folder is not None
        for fields in saved[self._written :]:
            write_letter(
                self._folder, self._job.id, self._written + 1, DeadLetter(**fields, classes=self._classes)
            )
            self._written += 1
