"""A job's checkpoint folder, as the caller uses it."""

import os
import pickle
import time
from pathlib import Path
from typing import Any

from headrace.storage import CheckpointStore

from .node import Job
from .saved import Identity

_WORK_PER_CHECKPOINT = 4
"""The interval stretches so that at most a fifth of the time goes into checkpoints."""


class Checkpoint:
    """Locks the folder, and makes `job` the one that it holds, if it holds any."""

    def __init__(
        self, folder: str | os.PathLike[str], every_s: float, identity: Identity, job: Job, seed: int | None
    ) -> None:
        self.folder = Path(folder)
        self._every_s = every_s
        self._job = job
        self._store = CheckpointStore(self.folder)
        self.state: dict[str, Any] | None = None
        self.due = time.monotonic() + every_s
        try:
            if (data := self._store.load()) is not None:
                self.state = state = pickle.loads(data)
                identity.check(state, seed, f"the checkpoint in {self.folder}")
                job.id, job.finished, job.resumed = state["job"], state["finished"], True
                job.pinned = state["pinned"]
        except BaseException:
            self.close()
            raise

    @property
    def fence(self) -> int:
        return self._store.fence

    def save(self, state: dict[str, Any], began: float) -> None:
        self.state = {**state, "finished": self._job.finished}
        self._store.save(pickle.dumps(self.state, 5))
        now = time.monotonic()
        self.due = now + max(self._every_s, _WORK_PER_CHECKPOINT * (now - began))

    def close(self) -> None:
        self._store.close()
