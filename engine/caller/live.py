"""What a carrier holds while its processes are up, and how it runs an epoch that nobody iterates over."""

import contextlib
import dataclasses
import logging
import time
from typing import Any

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.identity import Identity
from ..checkpoints.letter_log import DeadLetterLog
from ..errors import TooManyErrors
from ..graph.node import Job, defines
from ..planning.plan import Step
from ..protocol.messages import Commit, Drained, Ended, Message
from ..runtimes.session import Session
from .epoch import Epoch

log = logging.getLogger("headrace")


@dataclasses.dataclass
class Live:
    """Owns the session, the checkpoint and the nodes' claims, from the start of the processes to their end."""

    resources: contextlib.ExitStack
    job: Job
    identity: Identity
    letter_log: DeadLetterLog
    lock: contextlib.AbstractContextManager[object]
    inline: bool
    checkpoint: Checkpoint | None = None
    session: Session | None = None
    last_messages: list[Message] = dataclasses.field(default_factory=list)
    release: Any = None
    has_saved: bool = False

    def claim(self, steps: list[Step], seed: int, epoch: int, cut: dict[str, Any] | None) -> None:
        """Take what the nodes need. No process may act under an attempt that is not on disk, so save that too."""
        for step in steps:
            self.resources.enter_context(step.node.claim(self.job))
        if self.checkpoint is not None:
            if self.job.replaces is not None:
                self.letter_log.discard(self.job.replaces)
            self.checkpoint.save(self.identity.state(seed, epoch, cut), time.monotonic())
            self.job.replaces = None

    def check_output(self, steps: list[Step]) -> None:
        """For a job that has finished: have its sinks raise unless what they wrote is still there."""
        assert self.checkpoint is not None
        for step in steps:
            if defines(step.node, "commit"):
                self.resources.enter_context(step.node.claim(self.job))
        log.warning("the job in %s has already finished; nothing to do", self.checkpoint.folder)

    def run(self, epoch: Epoch) -> None:
        checkpoint = self.checkpoint
        try:
            while not epoch.ended:
                messages = epoch.poll(checkpoint.due - time.monotonic() if checkpoint else None)
                for message in messages:
                    if type(message) is Ended:
                        epoch.end(message)
                drained = any(type(message) is Drained for message in messages)
                if (
                    checkpoint
                    and epoch.began
                    and not epoch.ended
                    and (drained or time.monotonic() >= checkpoint.due)
                ):
                    self._save(epoch, commit=True)
        except KeyboardInterrupt, SystemExit, TooManyErrors:
            # After any other error the last checkpoint stays: a new one would keep the item that caused it.
            # Inline, an interrupt may have stopped the router halfway.
            if checkpoint and epoch.began and (not self.inline or epoch.left_clean):
                self._save(epoch)
            raise
        if checkpoint and checkpoint.state:
            self.job.finished = True
            letters = {"letters": checkpoint.state["cut"]["letters"]}
            checkpoint.save(
                self.identity.state(epoch.begin.seed, epoch.begin.epoch, letters), time.monotonic()
            )

    def _save(self, epoch: Epoch, commit: bool = False) -> None:
        assert self.checkpoint is not None and self.session is not None
        began = time.monotonic()
        with self.lock:  # against a `close` from another thread
            epoch.check_current()
            cut = epoch.cut(None)
            while (gone := self.checkpoint.files.keep(cut["files"])) is not None:
                if gone in (cut := epoch.cut(None))["files"]:
                    raise self.checkpoint.files.loss_of(gone)
            self.checkpoint.save(self.identity.state(epoch.begin.seed, epoch.begin.epoch, cut), began)
            self.has_saved = True
            self.letter_log.write(cut["letters"])
            if commit:
                self.session.send(Commit())
