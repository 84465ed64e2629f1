"""The carrier's decisions: which replica works on what, what is kept, and when an epoch is over.

The router forwards descriptors and never touches a payload. It has no clock and does no I/O: a driver feeds it
messages and exits, calls `settle`, and delivers the mail.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

from ..errors import TooManyErrors
from ..planning.plan import CALLER, Plan, Spec
from ..protocol.messages import (
    COMMIT,
    DONE,
    SNAPSHOT,
    WORK,
    Assignment,
    Began,
    Begin,
    Blocked,
    Broken,
    CaughtUp,
    Commit,
    Consumed,
    Doomed,
    Drained,
    Ended,
    EpochStart,
    GaveBack,
    Message,
    Pause,
    Published,
    Repeated,
    Skipped,
)
from ..transport.arena import Arena
from . import cuts
from .balance import Balance
from .chains import Chains
from .cycles import Cycle, find_cycles
from .edge import Edge, Error
from .inputs import Inputs
from .ranges import ItemRange, Region, replace_held
from .replica import Replica
from .sizing import TaskSizer
from .stage import CANCELLED, ENDED, Counts, Stage
from .stalls import cause_of_stall, stands_still

_CALLER_DEPTH = 2


class Router:
    """Owns the replicas for the life of a carrier, and the stages and edges of the epoch under way."""

    def __init__(self, plan: Plan, arena: Arena, epoch: int, seed: int) -> None:
        self.plan = plan
        self.checkpointed = plan.job.checkpointed
        self.paused = False
        self._arena = arena
        self._dirty: dict[int, None] = {}
        self.wake: Callable[[int], None] = self._dirty.setdefault
        self.mailed: dict[Replica, None] = {}
        """The replicas with mail to deliver."""

        self.on_unused: Callable[[int], None] = lambda region: None
        """Told of each region that is given up."""
        self._unused_regions: list[int] = []
        self._new_regions = itertools.count(1)
        heartbeats = itertools.count()
        self._specs = (*plan.specs, Spec(CALLER, is_end=True, depth=_CALLER_DEPTH * plan.stride))
        self.replicas = [
            [
                Replica(stage, n, next(heartbeats), plan.window_bytes, self.wake)
                for n in range(spec.options.replicas)
            ]
            for stage, spec in enumerate(self._specs)
        ]
        self.chains = Chains(plan, self.replicas, self.post, self.wake)
        self.unborn = self.chains.unborn
        self.alarms: list[tuple[float, Callable[[], object]]] = []
        """What the driver is to call after so many seconds."""
        self.caller = self.replicas[-1][0]
        self.caller.region, self.caller.dormant = self._region(), False
        self._sizers = [TaskSizer(plan.window_bytes, plan.stride) for _ in self._specs]
        self.counts = [Counts() for _ in self._specs]
        self.restarts = 0
        self._balance = Balance(plan, self.chains, self.replicas, self.counts, self._sizers)

        self.stages: list[Stage] = []
        self._ends: list[Stage] = []
        self._cycles: dict[int, Cycle] = {}
        self._begin = Begin(0, plan.job.id, epoch, seed, False, None)
        self._letters: list[dict[str, Any]] = []
        self._uncommitted: list[list[ItemRange]] = []
        self._lent: dict[int, list[ItemRange]] = {}
        """What holds the frames in which the caller owns arrays. It detaches those before it leaves the epoch."""
        self.broken: Error | None = None
        self.running = False
        self._drained = self._cut_is_final = self._committed = False

    def interceptors(self) -> list[Replica]:
        return [replica for replicas in self.replicas[:-1] for replica in replicas]

    def workers_of(self, stage: int) -> list[Replica]:
        """The replicas that run this node now. They are those of the head of its chain."""
        return [replica for replica in self.replicas[self.chains.head_of(stage)] if not replica.dormant]

    def twins_of(self, replica: Replica) -> list[Replica]:
        """The replica itself, and the dormant one of each follower whose work it does."""
        chain = self.chains.members[replica.stage]
        return (
            [self.replicas[number][replica.index] for number in chain]
            if chain[0] == replica.stage
            else [replica]
        )

    def started(self, replica: Replica) -> Assignment:
        """A new interceptor takes the replica's place."""
        replica.region = self._region()
        replica.region.host = replica.host
        if self.running:
            self.stages[replica.stage].brief(replica)
            self.wake(replica.stage)
        epoch, seed = self._begin.epoch, self._begin.seed
        life, replica.lives = replica.lives, replica.lives + 1
        return Assignment(
            replica.stage, replica.index, replica.heartbeat, replica.region.number, epoch, seed, life
        )

    def exited(self, replica: Replica) -> None:
        """The replica's interceptor is gone for certain, and all that it said has been received."""
        replica.vacate()

    def condemn(self, replica: Replica, position: int, step: int, error: Exception) -> None:
        """Before `exited`: have the next interceptor fail the item in hand without running this step on it."""
        if step:
            replica.commands[0].doomed = Doomed(position, step, error)
        else:
            replica.commands[0].condemn(position, error)

    def item_in_hand(self, replica: Replica, position: int) -> bool:
        subtask = replica.commands[0] if replica.commands else None
        if subtask is None or subtask.kind != WORK or subtask.stale or position in (subtask.condemned or ()):
            return False
        return subtask.covers(position)

    def receive(self, replica: Replica, message: Message) -> None:
        if type(message) is Published:
            self._published(replica, message)
        elif type(message) is Blocked:
            if message.credits == replica.credits and not replica.commands[0].stale:
                self.stages[replica.stage].block(replica, message)
                self.wake(replica.stage)
        elif type(message) is GaveBack:
            replica.give_backs += 1
            replica.held_up = True
            if not replica.commands[0].stale:
                self.stages[replica.stage].stealing.take_back(replica, *message)
                self._balance.grow(replica.stage, message.busy_s)
                self.wake(replica.stage)
        elif type(message) is Repeated:
            replica.commands[0].is_repeated = True
        elif type(message) is Broken:
            self.break_down(message.failure)
        elif type(message) is Begin:
            self._begin_epoch(message)
        elif type(message) is Consumed:
            if message.kept is not None:
                self._lent[message.kept] = replace_held((), replica.commands[0].columns)
            for number in message.returned:
                replace_held(self._lent.pop(number), ())
            self._published(replica, Published(DONE, message.done))
        elif type(message) is Pause:
            self.paused = True
        elif type(message) is Commit:
            self._commit()

    def abandon(self) -> None:
        """Drop the epoch under way."""
        self.running = False
        for stage in self.stages:
            stage.cancel()
        self.caller.drop_commands()
        while self._lent:
            replace_held(self._lent.popitem()[1], ())

    def break_down(self, error: Error) -> None:
        """No epoch can run any more."""
        self.broken = self.broken or error
        if self.running:
            self._end(error)

    def settle(self) -> None:
        """Do all that the messages so far make possible."""
        dirty = self._dirty
        while True:
            while dirty:
                stage, _ = dirty.popitem()
                if stage in self.chains.links:  # its head does its work
                    self.wake(self.chains.head_of(stage))
                if stage < len(self.stages):
                    if self._specs[stage].lends_batching:
                        self.wake(self._specs[stage].inlets[0].stage)
                    self.stages[stage].advance()
                    if (number := self.stages[stage].spec.cycle) is not None:
                        self._cycles[number].review(self.stages)
            if self.running:
                self.chains.review(self.stages)
            if self.running and not dirty:
                self._review()
            if not dirty:
                return

    def post(self, replica: Replica, message: Message) -> None:
        replica.mail.append(message)
        self.mailed[replica] = None

    def letter(self, fields: dict[str, Any]) -> Error | None:
        self._letters.append(fields)
        self.post(self.caller, Skipped(fields))
        most = self.plan.max_errors
        if most is None or len(self._letters) <= most:
            return None
        error = TooManyErrors(
            f"more than max_errors={most} items were skipped; the last was item {fields['position']} of "
            f"node {fields['node']!r}, with {fields['error']}"
        )
        error.add_note(fields["traceback"])
        return error

    def request_snapshots(self) -> None:
        """Make the next cut small and recent."""
        if self.running:
            for stage in self.stages:
                stage.request_snapshot()

    def commit_soon(self) -> None:
        """Without checkpoints it is a snapshot that commits, and a trickle of items would not cause one."""
        if self.running and not self.checkpointed:
            for stage in self.stages:
                if stage.spec.commits:
                    stage.request_snapshot()

    @property
    def snapshots_pending(self) -> bool:
        return self.running and any(
            stage.snapshotting and stage.error is None and not any(r.blocked for r in stage.replicas)
            for stage in self.stages
        )

    @property
    def snapshots_under_way(self) -> bool:
        """Whether some interceptor is writing one, as against finishing the work before it."""
        return any(each.commands and each.commands[0].kind == SNAPSHOT for each in self.interceptors())

    def cut(self, consumed: int | None) -> tuple[dict[str, Any], list[ItemRange]]:
        """The state of the epoch at this instant, and the ranges to hold while the caller copies them."""
        held: list[ItemRange] = []
        nodes = {
            stage.spec.name: cuts.save(stage, held, None) for stage in self.stages[: len(self.plan.specs)]
        }
        caller = cuts.save(self.stages[-1], held, consumed) if self._begin.iterated else None
        self._prepare_commit([stage.base for stage in self.stages])
        return {"nodes": nodes, "caller": caller, "letters": list(self._letters)}, held

    def _region(self) -> Region:
        return Region(
            self._unused_regions.pop() if self._unused_regions else next(self._new_regions), self._give_up
        )

    def _give_up(self, region: int) -> None:
        self._arena.discard(region)
        self.on_unused(region)
        self._unused_regions.append(region)

    def _published(self, replica: Replica, message: Published) -> None:
        subtask = replica.commands[0]
        item_range = replica.accept(message, leased=subtask.kind != SNAPSHOT)
        if message.outcome:
            replica.finish_command()
        if not subtask.stale:
            self.stages[replica.stage].receive(replica, subtask, message, item_range)
            if message.outcome and self._specs[replica.stage].grows:
                self._balance.grow(replica.stage, 0.0)
            if message.costs and subtask.kind == WORK:
                self._balance.note(replica.stage, message.costs)
        if item_range is not None:  # whatever has stored it holds it now
            item_range.release(leased=True)
        self.wake(replica.stage)

    def _begin_epoch(self, begin: Begin) -> None:
        self.abandon()
        self._begin = begin._replace(saved=None)
        self.running, self.paused, self._drained, self._committed = True, False, False, False
        self._prepare_commit([])
        self._letters = list(begin.saved["letters"]) if begin.saved else []
        self.post(self.caller, Began(begin.serial))
        if self.broken is not None:
            self._end(self.broken)
            return
        self.stages = self._make_stages(begin)
        self._ends = [stage for stage in self.stages if stage.spec.is_end]
        self._cycles = find_cycles(self.stages, self.wake)
        if begin.saved:
            region = self._region()
            for stage in self.stages:
                is_caller = stage.replicas[0] is self.caller
                saved = begin.saved["caller"] if is_caller else begin.saved["nodes"][stage.spec.name]
                cuts.load(stage, saved, region, self._arena)
            region.close()
        self.chains.begin(self.stages)
        for number, stage in enumerate(self.stages):
            for replica in stage.replicas:
                stage.brief(replica)
            self.wake(number)

    def _make_stages(self, begin: Begin) -> list[Stage]:
        specs = list(self.plan.specs)
        if begin.iterated:
            specs.append(dataclasses.replace(self._specs[-1], inlets=self.plan.open_ends))
        else:
            for end in self.plan.open_ends:
                specs[end.stage] = dataclasses.replace(specs[end.stage], is_end=True)
        edges = [
            [
                Edge(i, n, f"{specs[i.stage].name!r} -> {spec.name!r}", len(self.replicas[n]))
                for i in spec.inlets
            ]
            for n, spec in enumerate(specs)
        ]
        stages = []
        for n, spec in enumerate(specs):
            outlets = [edge for inputs in edges for edge in inputs if edge.writer == n]
            alarm = functools.partial(self._set_alarm, n)
            inputs = Inputs(spec, edges[n], outlets, (begin.seed, begin.epoch), alarm)
            resumed_at = begin.saved["nodes"].get(spec.name, {}).get("position", 0) if begin.saved else 0
            start = EpochStart(
                begin.job, begin.epoch, begin.seed, frozenset(edge.port for edge in outlets), None, resumed_at
            )
            stages.append(Stage(self.replicas[n], inputs, self._sizers[n], self.counts[n], start, self))
        return stages

    def _set_alarm(self, stage: int, delay_s: float, ring: Callable[[], object]) -> None:
        self.alarms.append((delay_s, lambda: (ring(), self.wake(stage))))

    def _prepare_commit(self, snapshots: list[list[ItemRange]]) -> None:
        """Keep each stage's snapshots until the next `Commit`."""
        replace_held(itertools.chain(*self._uncommitted), itertools.chain(*snapshots))
        self._uncommitted, self._cut_is_final = snapshots, self._drained

    def _commit(self) -> None:
        if self.running:
            for stage, snapshot in zip(self.stages, self._uncommitted, strict=False):
                stage.commit(snapshot)
            self._committed = self._cut_is_final

    def _review(self) -> None:
        if (awaited := self._begin.awaited) and not any(self.stages[n].is_catching_up for n in awaited):
            self._begin = self._begin._replace(awaited=())
            self.post(self.caller, CaughtUp())
        for stage in self._ends:
            if stage.error is not None:
                self._end(stage.error)
                return
        if all(stage.phase == ENDED for stage in self._ends):
            self._wind_up()
        elif (
            not self.paused
            and stands_still(self.replicas, self.stages)
            and not self.chains.give_up(self.stages)
        ):
            self._end(cause_of_stall(self.stages))

    def _wind_up(self) -> None:
        """All items are through. Have the sinks commit, after a last checkpoint if the job takes them."""
        if not self._drained:
            self._drained = True
            if self.checkpointed:
                self.post(self.caller, Drained())
            else:
                self._prepare_commit([stage.base for stage in self.stages])
                self._commit()
        committing = [stage for stage in self.stages if stage.spec.commits and stage.phase != CANCELLED]
        if error := next((stage.error for stage in committing if stage.error), None):
            self._end(error)
        elif self._committed and all(
            replica.region
            and not replica.closing
            and not any(subtask.kind == COMMIT for subtask in replica.commands)
            for stage in committing
            for replica in stage.replicas
        ):
            self._end(None)

    def _end(self, error: Error | None) -> None:
        self.running, self.paused = False, True
        self.post(self.caller, Ended(error))
