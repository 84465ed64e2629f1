"""One node during one epoch, as the router runs it. No clock and no I/O: messages in, mail out.

What makes recovery right: a task stays here, with the frames of its input, until its effect is safe. For a
stateless node that is when its outputs are published; for a stateful one, at the next snapshot. Outputs and the
`Progress` that says how far they have come arrive in one message, so a new interceptor is told exactly what to skip.
"""

import collections
import itertools
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..errors import GraphError
from ..protocol.failure import ON_SOME_ITEM, Failure
from ..protocol.messages import (
    BEGIN,
    COMMIT,
    DONE,
    FINISH,
    RUNNING,
    SNAPSHOT,
    STOPPED,
    WORK,
    Blocked,
    Cancel,
    Close,
    EpochStart,
    Message,
    Progress,
    Published,
)
from ..transport.keys import KEY_GROUPS
from .batching import Batching
from .dispatch import Dispatcher
from .edge import Error
from .inputs import Inputs
from .ranges import ItemRange, replace_held
from .replica import Replica
from .sizing import TaskSizer
from .stealing import WorkStealing
from .tasks import SKIPPED, Claims, Output, Subtask, Task

READING, FINISHING, ENDED, CANCELLED = range(4)
"""The phases of a stage."""


@dataclass
class Counts:
    """Totals over all epochs."""

    items_in: int = 0
    items_out: int = 0
    busy_s: float = 0.0
    restarts: int = 0
    recycles: int = 0
    dead_letters: int = 0
    remote_bytes: int = 0


class Surroundings(Protocol):
    wake: Callable[[int], None]
    checkpointed: bool
    paused: bool

    def post(self, replica: Replica, message: Message) -> None: ...
    def letter(self, fields: dict[str, Any]) -> Error | None: ...


class Stage:
    """Owns a node's tasks until their effect is safe, and its last snapshots. It passes outputs on in order."""

    def __init__(
        self,
        replicas: list[Replica],
        inputs: Inputs,
        sizer: TaskSizer,
        counts: Counts,
        start: EpochStart,
        router: Surroundings,
    ) -> None:
        self.spec = inputs.spec
        self.replicas = replicas
        self.inputs = inputs
        self.outlets = inputs.outlets
        self.sizer = sizer
        self.counts = counts
        self._start = start
        self._router = router
        self._dispatcher = Dispatcher(replicas, inputs, sizer, router.post)

        self.phase = READING
        self.error: Error | None = None
        """A failed stage stands still, whole, so that a cut taken afterwards tries the failed item again."""
        self.base: list[ItemRange] = []
        """The last snapshot of each replica."""
        self.base_digest: int | None = 0
        """Of the outputs up to `base`, unless keys share them out."""
        self.kept: list[Task] = []
        """Passed on since `base`."""
        self.open = inputs.open
        self.stealing = WorkStealing(replicas, self.open, sizer)
        self.backlog: collections.deque[Task] = collections.deque()
        """From a checkpoint, and not yet given out."""
        self.snapshotting = False
        self._snapshots = itertools.count()
        self._durable: list[ItemRange] = []
        self.followers: list[Stage] = []
        """The stages that its tasks include."""
        self.is_draining = False
        """It takes no new input, so that its segment empties."""
        self._batching: Batching | None = None

    def lead(self, followers: list[Stage], batcher: Stage | None) -> None:
        """Only while no task is open. Its tasks may make the batches of `batcher`."""
        self.followers = followers
        for edge in self.inputs.edges:
            edge.least = 0
        self._dispatcher.lead_to(self.tail.inputs, len(followers))
        window_bytes = self.replicas[0].window_bytes
        self._batching = None if batcher is None else Batching(self.inputs, self.sizer, batcher, window_bytes)

    @property
    def tail(self) -> Stage:
        """The stage whose outlets its tasks fill."""
        return self.followers[-1] if self.followers else self

    @property
    def is_empty(self) -> bool:
        return not (self.open or self.backlog or any(edge.ranges for edge in self.inputs.edges))

    @property
    def is_at_rest(self) -> bool:
        """Whether it has passed on the outputs of all that it was sent, and can take more."""
        is_waiting = (
            self.backlog or self.inputs.has_open_work or any(edge.ranges for edge in self.inputs.edges)
        )
        return self.phase == READING and self.error is None and not is_waiting

    def brief(self, replica: Replica) -> None:
        """Give a new interceptor, or one that enters this epoch, all that it has to do."""
        if self.phase == CANCELLED or self.error or (self.phase == ENDED and not self.spec.commits):
            return
        start = self._start._replace(digest=self.base_digest)
        self._dispatcher.give(Subtask(BEGIN, replica.index, self.base, begin=start))
        for task in (*self.kept, *self.open):
            for subtask in task.subtasks:
                replays = self.spec.stateful and subtask.kind in (WORK, FINISH)
                if subtask.replica == replica.index and (replays or subtask.outcome == RUNNING):
                    subtask.given_before = True
                    self._dispatcher.give(subtask)
        if self._durable:
            self._dispatcher.give(Subtask(COMMIT, replica.index, self._durable))

    def receive(
        self, replica: Replica, subtask: Subtask, message: Published, item_range: ItemRange | None
    ) -> None:
        if subtask.kind in (BEGIN, COMMIT) or subtask.outcome != RUNNING:
            if message.failure is not None:
                self.fail(message.failure)
            return
        if subtask.kind == SNAPSHOT:
            subtask.snapshot = replace_held((), [] if item_range is None else [item_range])
            subtask.progress = Progress(digest=message.digest)
            self.sizer.snapshot_taken(message.state_bytes, message.busy_s, self._router.checkpointed)
        elif item_range is not None or message.done > subtask.progress.done or message.dropped:
            if subtask.kind == WORK and (
                subtask.columns or not (subtask.event or message.outcome == STOPPED)
            ):
                self.counts.items_in += message.done - subtask.progress.done
            subtask.note(message, item_range)
            replica.advances += 1
            if message.skipped is not None and self.spec.stateful:
                subtask.condemn(message.skipped, SKIPPED)
        if message.outcome != RUNNING:
            self._settle(replica, subtask, message)

    def block(self, replica: Replica, message: Blocked) -> None:
        replica.blocked = message
        if self.spec.policy.is_conversing:
            self._acknowledge(replica.commands[0])

    def advance(self) -> None:
        if self.phase < ENDED and self.outlets and self.outlets[0].cancelled and self._unwanted():
            self.cancel()
        if self.error is not None or self.phase == CANCELLED:
            return
        dispatcher = self._dispatcher
        if self.open and not self.inputs.policy.withholds():
            self._pass_on()
        if self.error is None and self.phase != ENDED:
            self._dispatch()
        dispatcher.attend()
        if dispatcher.recycles:
            for replica in self.replicas:
                if replica.retiring and not replica.closing:
                    self._recycle(replica)

    @property
    def is_catching_up(self) -> bool:
        """Whether the node has yet to repeat some of what it had done before a resume."""
        if self.phase >= ENDED or self.error is not None:
            return False
        waiting = any(task.progress.done or task.progress.extra for task in self.backlog)
        commands = [
            subtask for replica in self.replicas if replica.blocked is None for subtask in replica.commands
        ]
        is_starting = any(replica.region is None and not replica.dormant for replica in self.replicas)
        return (
            is_starting
            or (waiting and bool(commands))
            or any(
                subtask.kind == BEGIN or (subtask.given_before and not subtask.is_repeated)
                for subtask in commands
            )
        )

    def request_snapshot(self) -> None:
        able = self.spec.stateful and self.phase == READING and self.error is None and not self.snapshotting
        if able and (self.kept or self.open):
            self._snapshot()

    def commit(self, snapshot: list[ItemRange]) -> None:
        if self.spec.commits and snapshot and self.phase != CANCELLED and self.error is None:
            self._durable = replace_held(self._durable, snapshot)
            self._dispatcher.give(Subtask(COMMIT, 0, snapshot))

    def cancel(self) -> None:
        self.phase = CANCELLED
        self._drop_tasks(0)
        self._let_go(self.kept)
        self.base, self._durable = replace_held([*self.base, *self._durable], []), []
        for replica in self.replicas:
            if replica.commands:
                for subtask in replica.commands:
                    subtask.stale = True
                self._router.post(replica, Cancel())
                replica.blocked = None
        self._close_inputs()

    def fail(self, error: Error) -> None:
        if self.error is None:
            for follower in self.followers:
                if isinstance(error, Failure) and error.node == follower.spec.name:
                    error.where = error.where.replace(ON_SOME_ITEM, f"on item {follower.inputs.position}", 1)
            self.error = error
            self.end_outlets(error)

    def end_outlets(self, error: Error | None = None) -> None:
        for edge in self.outlets:
            edge.ended, edge.error = True, error
            self._router.wake(edge.reader)

    def _unwanted(self) -> bool:
        is_owed_stops = self.spec.policy.is_conversing and self.inputs.in_cycle
        return all(edge.cancelled for edge in self.outlets) and not (self.spec.is_end or is_owed_stops)

    def _close_inputs(self) -> None:
        self._let_go(self.backlog)
        for edge in self.inputs.edges:
            edge.cancel()
            self._router.wake(edge.writer)

    def _drop_tasks(self, keep: int) -> None:
        while len(self.open) > keep:
            task = self.open.pop()
            task.release()
            for subtask in task.subtasks:
                subtask.stale = True
        self.stealing.tasks.clear()
        self.snapshotting = False

    def _settle(self, replica: Replica, subtask: Subtask, message: Published) -> None:
        """A subtask has come to its outcome for the first time."""
        subtask.outcome, subtask.error = message.outcome, message.failure
        self.sizer.weigh(message.costs)
        for stage, share in zip((self, *self.followers), self.sizer.shares, strict=False):
            stage.counts.busy_s += message.busy_s * share
        if subtask.kind != WORK:
            return
        if message.outcome == DONE and subtask.size:
            self.sizer.worked(subtask, message.busy_s)
        for column in subtask.columns:
            column.end_lease()
            self.sizer.kept(column.frames if self.spec.stateful else ())
        self._acknowledge(subtask)
        if self._dispatcher.recycles:
            replica.recycling.finished(subtask.size, message.private_bytes)
            self._retire_if_worn(replica)

    def _acknowledge(self, subtask: Subtask) -> None:
        """Give back the credit for the subtask's inputs."""
        for edge, count in subtask.claims:
            edge.load -= count
            edge.finished += count
            edge.demand = 2 * len(self.replicas) * self.sizer.size
            if edge.is_watched or not edge.load:
                self._router.wake(edge.writer)
        subtask.claims = ()

    def _pass_on(self) -> None:
        while self.open and self.error is None:
            task = self.open[0]
            ending = self._drain(task)
            if ending is None:
                break
            if ending.error is not None:
                self.fail(ending.error)
                return
            if ending.outcome == STOPPED and self.phase == READING:
                self._drop_tasks(1)
                self._close_inputs()
                self.inputs.position, self.inputs.closed = task.start + task.size, True
            self._complete(self.open.popleft())
        if not (self.spec.options.ordered or self.spec.stateful or self.spec.keyed):
            for task in [task for task in self.open if task.has_news and task is not self.open[0]]:
                if self.error is not None:
                    return
                ending = self._drain(task)
                if ending is not None and ending.error is not None:
                    self.fail(ending.error)
                elif ending is not None and ending.outcome == DONE:
                    self.open.remove(task)
                    self._complete(task)

    def _drain(self, task: Task) -> Subtask | None:
        if task.batch_size and self._batching is not None and not self._batching.batcher.is_at_rest:
            return None  # it is making the batches of earlier tasks, which were handed back
        if task.kind != SNAPSHOT:
            for output in task.drain():
                self._emit(output, task.batch_size_of(output))
                if self.error is not None:
                    return None
        return task.ending()

    def _emit(self, output: Output, batch_size: int) -> None:
        dropped = output.dropped or [0] * (len(self.followers) + 1)
        count = len(output.item_range) - len(output.letters) + sum(dropped)
        count *= batch_size or 1
        self.counts.items_out += count
        for number, follower in enumerate(self.followers, 1):
            follower.inputs.position += count
            follower.counts.items_in += count
            count -= dropped[number]
            follower.counts.items_out += count
        writer = self.tail
        if batch_size and self._batching is not None:
            writer = self._batching.batcher
            writer.inputs.position += count
            writer.counts.items_in += count
            writer.counts.items_out += count // batch_size
        for edge in writer.outlets:
            if (item_range := output.on_port(edge.port)) is None:
                continue
            if edge.ended:
                self.fail(GraphError(f"an item was sent on {edge.label} after its cycle had ended"))
            else:
                edge.put(item_range)
                self._router.wake(edge.reader)
        output.item_range.release(leased=True)
        for letter in output.letters:
            self.counts.dead_letters += 1
            if (error := self._router.letter(letter)) is not None:
                self.fail(error)

    def _complete(self, task: Task) -> None:
        self._dispatcher.open_bytes -= task.input_bytes
        if task.kind == SNAPSHOT:
            self.base = replace_held(
                self.base, [each for subtask in task.subtasks for each in subtask.snapshot]
            )
            self.base_digest, self.snapshotting = task.subtasks[0].progress.digest, False
            self._let_go(self.kept)
            if not self._router.checkpointed and self.phase == READING:
                self.commit(self.base)
        if self.spec.stateful and task.kind != SNAPSHOT:
            self.kept.append(task)
        else:
            task.release()

    @staticmethod
    def _let_go(tasks: MutableSequence[Task]) -> None:
        while tasks:
            tasks.pop().release()

    def _dispatch(self) -> None:
        if self.stealing.tasks:
            for task in self.stealing.reassign():
                self._give(task)
            if self.stealing.tasks:
                return
        while self.backlog:
            if (replica := self._dispatcher.free_replica()) is None:
                return
            self._assign(self.backlog.popleft(), replica, [])
        if self.phase == READING:
            self._dispatch_work()
        if self.phase == FINISHING and not self.open:
            if self.spec.commits and self.kept:
                self._snapshot()
                return
            self.phase = ENDED
            self._let_go(self.kept)
            self.base = self.base if self.spec.commits else replace_held(self.base, [])
            self.end_outlets()

    def _dispatch_work(self) -> None:
        spec, inputs = self.spec, self.inputs
        while True:
            if (end := inputs.end()) is not None:
                self._end_input(end.error)
                return
            until_snapshot = None
            if spec.stateful and not self.snapshotting:
                until_snapshot = self.sizer.until_snapshot(-self.inputs.position % spec.state_period)
                if until_snapshot == 0:
                    self._snapshot()
            if (
                self._router.paused
                or self.is_draining
                or not self._dispatcher.wants_more()
                or (replica := self._dispatcher.free_replica()) is None
            ):
                return
            most = self._dispatcher.task_size(replica, self.inputs.position)
            if most <= 0 or (taken := self._take(min(most, until_snapshot or most))) is None:
                return
            task, claims = taken
            self._assign(task, replica, claims)
            for edge, _ in claims:
                if edge.hungry:
                    self._router.wake(edge.writer)

    def _take(self, most: int) -> tuple[Task, Claims] | None:
        if (batching := self._batching) is None:
            return self.inputs.take(most)
        taken = batching.take(most)
        self._dispatcher.serve((batching.batcher if batching.is_on else self.tail).inputs)
        return taken

    def _end_input(self, error: Error | None) -> None:
        if error is None and not self.inputs.closed:
            self.inputs.closed = True
            self._close_inputs()
        if self.open:
            return
        if error is not None:
            self.fail(error)
            return
        if self.spec.finishes or self.spec.commits:
            if (replica := self._dispatcher.free_replica()) is None:
                return
            groups = np.arange(KEY_GROUPS, dtype=np.uint8) if self.spec.keyed and self.spec.stateful else None
            self._assign(Task(FINISH, 0, 1 if groups is None else KEY_GROUPS, groups=groups), replica, [])
        self.phase = FINISHING

    def _assign(self, task: Task, replica: Replica, claims: Claims) -> None:
        self._dispatcher.assign(task, replica, claims)
        self._give(task)

    def _give(self, task: Task) -> None:
        for subtask in task.subtasks:
            self._dispatcher.give(subtask)
            if self._dispatcher.recycles and task.kind == WORK:
                self.replicas[subtask.replica].recycling.given += subtask.size
                self._retire_if_worn(self.replicas[subtask.replica])

    def _snapshot(self) -> None:
        self.snapshotting = True
        self.sizer.forget_work()
        number = next(self._snapshots)
        self.open.append(
            Task(SNAPSHOT, subtasks=[Subtask(SNAPSHOT, each.index, [], number) for each in self.replicas])
        )
        self._give(self.open[-1])

    def _retire_if_worn(self, replica: Replica) -> None:
        if self.phase == READING and not self.backlog and replica.region is not None:
            replica.retiring |= replica.recycling.exceeds(self.spec.options)

    def _recycle(self, replica: Replica) -> None:
        if self.phase == READING and self.spec.stateful and (self.kept or self.open):
            self.request_snapshot()
        elif not replica.commands and not (self.spec.stateful and self.phase == FINISHING):
            replica.closing = True
            self._router.post(replica, Close())
