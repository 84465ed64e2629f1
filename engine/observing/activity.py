"""Where each replica's time goes, found by sampling the router's state: nothing is counted for an item or a frame."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..planning.plan import CALLER, fractions
from ..protocol.messages import BEGIN, WORK
from ..scheduler.edge import Edge
from ..scheduler.replica import Replica
from ..scheduler.router import Router
from ..scheduler.stage import ENDED, Stage
from .stats import BLOCKED, BUSY, FINISHED, STARTING, STARVED, NodeStats, Sample, Vitals, shares

_PERIOD_S = 0.02


def activities(router: Router) -> Iterator[tuple[Replica, int]]:
    """What each replica is doing, the caller's loop included. Nothing between epochs."""
    if router.running and not router.paused:
        for stage in router.stages:
            for replica in stage.replicas:
                if not replica.dormant:
                    yield replica, _activity(stage, replica)


def _activity(stage: Stage, replica: Replica) -> int:
    if replica.blocked is not None:
        return BLOCKED
    if replica.commands:
        return STARTING if replica.commands[0].kind == BEGIN else BUSY
    if stage.phase >= ENDED or stage.inputs.position == stage.spec.limit:
        return FINISHED
    if replica.region is None:
        return STARTING
    wanted = stage.tail.spec.is_end or any(edge.hungry for edge in stage.tail.outlets)
    lacks_input = not all(edge.queued for edge in stage.inputs.edges)
    return STARVED if lacks_input and wanted and replica.has_room() else BLOCKED


def counts(router: Router) -> dict[str, NodeStats]:
    """The statistics that need no sampling."""
    stats = {}
    for number, spec in enumerate(router.plan.specs):
        replicas, chain = router.workers_of(number), router.chains.members[number]
        unread = sum(replica.unread_bytes for replica in router.replicas[number])
        live = sum(replica.region.live_bytes for replica in router.replicas[number] if replica.region)
        stats[spec.name] = NodeStats(
            workers=len(replicas),
            is_source=not spec.inlets,
            hosts=tuple(replica.host for replica in replicas if replica.host),
            total=None if spec.inlets else spec.limit,
            queued=sum(edge.queued for edge in router.stages[number].inputs.edges) if router.stages else 0,
            chain=tuple(router.plan.specs[member].name for member in chain if len(chain) > 1),
            apart=spec.apart,
            unread_bytes=unread,
            kept_bytes=max(0, live - unread),
            **dataclasses.asdict(router.counts[number]),
        )
    return stats


def _input_of(stage: Stage) -> tuple[int, int, bool]:
    tasks = [task for task in (*stage.open, *stage.backlog) if task.kind == WORK]
    unfinished = sum(
        task.size - max(task.progress.done, sum(subtask.progress.done for subtask in task.subtasks))
        for task in tasks
    )
    queued = sum(edge.queued for edge in stage.inputs.edges)
    return stage.inputs.position - unfinished, stage.inputs.position + queued, stage.phase >= ENDED


def _fill(edge: Edge) -> float:
    if edge.buffer is not None:
        return min(1.0, edge.load / edge.buffer)
    return min(1.0, edge.queued / max(1, edge.demand)) if edge.hungry else float(edge.queued > 0)


class Meter:
    """Adds up the time that each replica spends in each activity."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._times = {replica: [0.0] * (FINISHED + 1) for each in router.replicas for replica in each}
        self._cpu_s = [0.0] * len(router.replicas)
        self._cpu_seen: dict[Replica, tuple[int, float]] = {}
        self._running_s = 0.0
        self._since = time.monotonic()

    def credit(self, doing: Sequence[tuple[Replica, int]]) -> None:
        """Count the time since the last call as spent in this way."""
        now = time.monotonic()
        elapsed_s, self._since = now - self._since, now
        self._running_s += elapsed_s if doing else 0.0
        for replica, activity in doing:
            for twin in self._router.twins_of(replica):
                self._times[twin][activity] += elapsed_s

    def sample(self, seen: Mapping[Replica, Vitals]) -> Sample:
        router, specs = self._router, self._router.plan.specs
        names = [*(spec.name for spec in specs), CALLER]
        times = {
            name: [tuple(self._times[replica]) for replica in replicas[: len(router.workers_of(number))]]
            for number, (name, replicas) in enumerate(zip(names, router.replicas, strict=True))
        }
        stages = router.stages[: len(specs)]
        done = fractions(specs, [_input_of(stage) for stage in stages]) if stages else [None] * len(specs)
        nodes = counts(router)
        for replica, vitals in seen.items():
            self._note_cpu(replica, vitals)
        for number, spec in enumerate(specs):
            replicas, share = router.replicas[number], shares(times[spec.name])
            nodes[spec.name] = dataclasses.replace(
                nodes[spec.name],
                done=done[number],
                busy=share[BUSY],
                starved=share[STARVED],
                blocked=share[BLOCKED],
                fill=max(map(_fill, stages[number].inputs.edges), default=0.0) if stages else 0.0,
                private_bytes=sum(seen[each].private_bytes for each in replicas if each in seen),
                cpu_s=self._cpu_s[number],
            )
        return Sample(nodes, times, self._running_s, router.restarts)

    def _note_cpu(self, replica: Replica, vitals: Vitals) -> None:
        seen_pid, seen_s = self._cpu_seen.get(replica, (vitals.pid, 0.0))
        gained_s = max(0.0, vitals.cpu_s - (seen_s if seen_pid == vitals.pid else 0.0))
        chain = [twin.stage for twin in self._router.twins_of(replica)]
        busy_s = [self._router.counts[number].busy_s or 1e-9 for number in chain]
        for number, its_busy_s in zip(chain, busy_s, strict=True):
            self._cpu_s[number] += gained_s * its_busy_s / sum(busy_s)
        self._cpu_seen[replica] = vitals.pid, vitals.cpu_s


class Sampler(Meter):
    """Samples on a timer while the router has anything to do. Its state cannot change otherwise, so then it sleeps."""

    def __init__(self, router: Router, later: Callable[[float, Callable[[], object]], None]) -> None:
        super().__init__(router)
        self._later = later
        self._turns = 0
        self._asleep_on: list[tuple[Replica, int]] | None = []

    def turned(self) -> None:
        """After each turn of the event loop."""
        self._turns += 1
        if self._asleep_on is not None and self._turns > 0:
            self.credit(self._asleep_on)
            self._asleep_on = None
            self._set_timer()

    def sample(self, seen: Mapping[Replica, Vitals]) -> Sample:
        if self._asleep_on is not None:
            self.credit(self._asleep_on)
        return super().sample(seen)

    def _set_timer(self) -> None:
        jitter = time.perf_counter_ns() % 997 / 997  # so as not to fall into step with the job
        self._later(_PERIOD_S * (0.5 + jitter), self._ring)

    def _ring(self) -> None:
        self._router.settle()
        self.credit(doing := list(activities(self._router)))
        if self._turns > 0:
            self._set_timer()
        else:
            self._asleep_on = doing
        self._turns = -1  # this turn does not count
