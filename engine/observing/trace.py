"""A timeline in the Trace Event format, which Perfetto opens: a process for each node, a thread for each worker.

It is a JSON array that is written as it grows. The format allows the closing bracket to be missing, so the file of
a job that is running, or was killed, opens too.
"""

import contextlib
import json
import time
from collections.abc import Iterable
from typing import Any

from ..protocol.messages import COMMIT, FINISH, SNAPSHOT, WORK, Restarted
from ..scheduler.replica import Replica
from ..scheduler.router import Router
from .activity import activities
from .stats import BLOCKED, BUSY, STARTING

_ACTIVITIES = {BLOCKED: "blocked", STARTING: "starting"}
"""Waiting for input is a gap."""
_COMMANDS = {WORK: "work", FINISH: "finish", SNAPSHOT: "snapshot", COMMIT: "commit"}
_COUNT_US = 100_000

_Slice = tuple[str, int, int]
"""A name, and for work its first position and its number of items."""


class Trace:
    """Owns the trace file, and the slice that each replica has open."""

    def __init__(self, path: str, router: Router) -> None:
        self._router = router
        self._file = open(path, "wb", buffering=0)  # noqa: SIM115
        self._began_ns = time.monotonic_ns()
        self._open: dict[Replica, tuple[_Slice, int, list[Replica]]] = {}
        self._counted_at, self._counted = 0, [0] * len(router.plan.specs)
        self._pending: list[str] = []
        self._separator = "[\n"
        names = [*(spec.name for spec in router.plan.specs), "your loop"]
        for name, replicas in zip(names, router.replicas, strict=True):
            self._add(replicas[0], "M", "process_name", args={"name": name})
            self._add(replicas[0], "M", "process_sort_index", args={"sort_index": replicas[0].stage})
            for replica in replicas:
                self._add(replica, "M", "thread_name", args={"name": f"worker {replica.index}"})
        self._flush()

    def follow(self, activities: Iterable[tuple[Replica, int]]) -> None:
        """From now on the replicas are doing this."""
        now, doing = self._now(), dict(activities)
        for replica in {**self._open, **doing}:
            self._switch(replica, doing.get(replica), now)
        if now - self._counted_at >= _COUNT_US:
            self._count(now)
            self._flush()

    def follow_router(self) -> None:
        self.follow(activities(self._router))

    def heard(self, replica: Replica) -> None:
        """After each of its messages, since several commands may end in one turn."""
        if replica.commands and replica.blocked is None and self._router.running:
            self._switch(replica, BUSY, self._now())

    def note(self, replica: Replica, text: str) -> None:
        self._add(replica, "i", text, ts=self._now(), s="t")

    def close(self) -> None:
        self.follow(())
        self._count(self._now())
        self._flush("\n]\n")
        self._file.close()

    def _switch(self, replica: Replica, activity: int | None, now: int) -> None:
        new = (_ACTIVITIES[activity], 0, 0) if activity in _ACTIVITIES else None
        if activity == BUSY and replica.commands:
            subtask = replica.commands[0]
            new = _COMMANDS.get(subtask.kind, "starting"), subtask.start, subtask.size
        if replica in self._open and self._open[replica][0] != new:
            (name, start, size), since, twins = self._open.pop(replica)
            details: dict[str, Any] = {"from": start, "items": size} if name == "work" else {}
            if len(twins) > 1:
                details["chain"] = [self._router.plan.specs[twin.stage].name for twin in twins]
            for twin in twins:
                self._add(twin, "X", name, ts=since, dur=now - since, args=details)
        if new is not None and replica not in self._open:
            self._open[replica] = new, now, self._router.twins_of(replica)

    def _now(self) -> int:
        return (time.monotonic_ns() - self._began_ns) // 1000

    def _count(self, now: int) -> None:
        router = self._router
        for number, stage in enumerate(router.stages[: len(self._counted)]):
            count = stage.counts.items_in if stage.spec.inlets else stage.counts.items_out
            if router.running or count != self._counted[number]:
                rate = round((count - self._counted[number]) * 1e6 / max(1, now - self._counted_at), 1)
                self._add(stage.replicas[0], "C", "items", ts=self._counted_at, args={"per second": rate})
                if stage.inputs.edges:
                    queued = sum(edge.queued for edge in stage.inputs.edges)
                    self._add(stage.replicas[0], "C", "items", ts=now, args={"queued": queued})
            self._counted[number] = count
        self._counted_at = now

    def _add(self, replica: Replica, phase: str, name: str, **fields: Any) -> None:
        ids = {"pid": replica.stage + 1, "tid": replica.heartbeat + 1000}
        self._pending.append(self._separator + json.dumps({"ph": phase, "name": name, **ids, **fields}))
        self._separator = ",\n"

    def _flush(self, end: str = "") -> None:
        data, self._pending = ("".join(self._pending) + end).encode(), []
        try:
            while data and not self._file.closed:
                data = data[self._file.write(data) :]
        except OSError as error:  # the job is worth more than its trace
            self._router.post(self._router.caller, Restarted(f"the trace ends here: {error}"))
            with contextlib.suppress(OSError):
                self._file.close()
