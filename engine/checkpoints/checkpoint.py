"""A job's checkpoint folder, as the caller uses it."""

import contextlib
import os
import pickle
import time
from pathlib import Path
from typing import Any

from headrace.storage import CheckpointStore
from headrace.storage.state_files import StateFiles

from ..planning.plan import Plan, fractions
from ..protocol.messages import WORK
from ..scheduler.stage import ENDED

_WORK_PER_CHECKPOINT = 4
"""The interval stretches so that at most a fifth of the time goes into checkpoints."""


class Checkpoint:
    """Locks the folder, and keeps the job's last state in it."""

    def __init__(self, folder: str | os.PathLike[str], every_s: float, plan: Plan, restart: bool) -> None:
        self.folder = Path(folder)
        self._every_s = every_s
        self._specs = plan.specs
        self._job = plan.job
        self._store = CheckpointStore(self.folder, may_be_damaged=restart)
        self.files = StateFiles(self.folder)
        self.state: dict[str, Any] | None = None
        self.due = time.monotonic() + every_s

    def load(self) -> dict[str, Any] | None:
        data = self._store.load()
        return None if data is None else pickle.loads(data)

    def resume(self, state: dict[str, Any]) -> None:
        """Make the plan's job the one that the state is of."""
        self.state, job = state, self._job
        job.id, job.finished, job.resumed = state["job"], state["finished"], True
        job.pinned, job.attempt = state["pinned"], state.get("attempt", 0) + 1

    @property
    def fence(self) -> int:
        return self._store.fence

    def save(self, state: dict[str, Any], began: float) -> None:
        progress = self._progress(state["cut"])
        self.state = {
            **state,
            "finished": self._job.finished,
            "attempt": self._job.attempt,
            "progress": progress,
        }
        self._store.save(pickle.dumps(self.state, 5))
        self.files.remove_all_but((state["cut"] or {}).get("files", ()))
        now = time.monotonic()
        self.due = now + max(self._every_s, _WORK_PER_CHECKPOINT * (now - began))

    def close(self) -> None:
        with contextlib.closing(self._store):
            self.files.remove_drafts()

    def _progress(self, cut: dict[str, Any] | None) -> dict[str, tuple[int, float | None]]:
        """For people: each node's finished inputs, and the share of its work that they are."""
        if cut is None or "nodes" not in cut:
            return (self.state or {}).get("progress", {})  # type: ignore[no-any-return]
        inputs = []
        for node in (cut["nodes"][spec.name] for spec in self._specs):
            unfinished = sum(task["size"] - task["mark"][0] for task in node["tasks"] if task["kind"] == WORK)
            queued = sum(count for edge in node["edges"] for (count, _), _ in edge)
            inputs.append((node["position"] - unfinished, node["position"] + queued, node["phase"] >= ENDED))
        each = zip(self._specs, inputs, fractions(self._specs, inputs), strict=True)
        return {spec.name: (done, fraction) for spec, (done, _, _), fraction in each}
