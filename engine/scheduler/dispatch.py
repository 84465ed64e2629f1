"""Flow control for one stage: which replica gets the next task, how large it is, and what credit goes with it.

Two things hold a writer back. It gets work and credit only while some reader is hungry, which keeps queues short.
And its unread frames never exceed its window, which bounds memory when one reader is slower than another.
The exceptions, where waiting would jam the graph, are `overdraws` and `_holds_up_all`.
"""

import sys
from collections.abc import Callable

from ..protocol.messages import BEGIN, DEAD_LETTER, WORK, Followers, Message
from .inputs import Inputs
from .replica import Replica
from .sizing import TaskSizer
from .tasks import Claims, Subtask, Task

_MOST_OPEN_TASKS = 4096
_LOOKAHEAD = 4


class Dispatcher:
    """Sizes a stage's tasks, chooses their replicas, and sends the commands and the credit."""

    def __init__(
        self,
        replicas: list[Replica],
        inputs: Inputs,
        sizer: TaskSizer,
        post: Callable[[Replica, Message], None],
    ) -> None:
        self._spec = inputs.spec
        self._replicas = replicas
        self._inputs = inputs
        self._inlets, self._outlets, self.open = inputs.edges, inputs.outlets, inputs.open
        self._followers: Followers | None = None
        self._is_end = self._spec.is_end
        self._bounded = [edge for edge in self._outlets if edge.buffer is not None]
        self._sizer = sizer
        self._post = post
        self._policy = inputs.policy
        self.recycles = bool(self._spec.options.max_items or self._spec.options.max_memory)
        self.open_bytes = 0
        """The size of the open tasks' inputs, which are kept while a slow task holds up the later ones."""

    def lead_to(self, tail: Inputs, depth: int) -> None:
        """From now on tasks include so many followers, and the last one's readers decide how many are wanted."""
        self.serve(tail)
        self._followers = Followers(depth, is_read=bool(tail.outlets)) if depth else None

    def serve(self, writer: Inputs) -> None:
        """From now on the readers of this node decide how many tasks are wanted."""
        self._outlets, self._is_end = writer.outlets, writer.spec.is_end

    @property
    def overdraws(self) -> bool:
        """In a wave or a loop the number of items is bounded, and waiting for memory would jam it."""
        return self._policy.paces_itself or self._inputs.in_loop

    def wants_more(self) -> bool:
        workers = len(self._replicas) * self._spec.options.concurrency
        too_far_ahead = self.open_bytes > self._replicas[0].window_bytes * len(self._replicas)
        if len(self.open) > 2 * workers and (too_far_ahead or len(self.open) > _MOST_OPEN_TASKS):
            return False
        return self._hungry()

    def free_replica(self) -> Replica | None:
        depth = 1 if self._spec.options.max_memory else self._spec.depth or self._sizer.depth
        if self._spec.concurrent:
            return self._least_loaded()
        if self._spec.keyed:  # the keys decide; a deeper queue evens out their shares
            if any(replica.retiring or len(replica.commands) > depth for replica in self._replicas):
                return None
            return self._replicas[0]
        best, replicas = None, self._replicas
        if replicas[0].host and self._inlets and self._inlets[0].ranges:  # of equals, one beside the frame
            host = self._inlets[0].ranges[0].frames[0].region.host
            replicas = sorted(replicas, key=lambda replica: replica.host != host)
        for replica in replicas:
            if len(replica.commands) < depth and self._can_work(replica):
                best, depth = replica, len(replica.commands)
        return best

    def task_size(self, replica: Replica, position: int) -> int:
        spec, sizer, workers = self._spec, self._sizer, len(self._replicas)
        left = None if spec.limit is None else spec.limit - position
        sharers = workers if spec.keyed else 1  # each gets a part of the task, and the pace is that of parts
        size = sharers * sizer.size if left is None else min(left, sizer.limit(1, left, workers))
        for edge in self._inlets:
            if edge.ranges:
                size = min(
                    size, sharers * sizer.limit(edge.ranges[0].item_bytes, edge.queued, workers // sharers)
                )
                if edge.buffer is not None:
                    size = min(size, edge.room + edge.queued)
        if self._bounded and not (self._policy.paces_itself or self._policy.is_conversing):
            size = min(size, self._room_in_buffers())
        if self.recycles:
            for each in self._replicas if spec.keyed else (replica,):
                size = min(size, each.recycling.most_items(spec.options))
        return size

    def assign(self, task: Task, replica: Replica, claims: Claims) -> None:
        task.share_out(replica.index, len(self._replicas), claims)
        self.open.append(task)
        self.open_bytes += task.input_bytes

    def give(self, subtask: Subtask) -> None:
        """Send the command, unless the replica has no interceptor now: the next one is given it when it starts."""
        replica = self._replicas[subtask.replica]
        if replica.region is not None and not replica.closing:
            if self._spec.ports and subtask.kind != BEGIN:
                self._post(replica, replica.credit(self._item_room(replica)))
            if subtask.given_before and not self._spec.stateful and not subtask.progress.extra:
                subtask.progress = subtask.progress._replace(first=subtask.progress.done)
            replica.add_command(subtask)
            self._post(replica, subtask.command(replica.suspect, replica.give_backs, self._followers))

    def attend(self) -> None:
        """Give credit to the replicas that wait for it, or that should give back memory."""
        for replica in self._replicas:
            if (blocked := replica.blocked) is not None:
                rooms = self._item_room(replica)
                fits = replica.has_room(blocked.size) or self.overdraws or self._holds_up_all(replica)
                if fits and self._hungry() and (not rooms or rooms.get(blocked.port, 1)):
                    self._post(replica, replica.credit(rooms, size=blocked.size))
            elif replica.region is not None and replica.region.freed_bytes > replica.window_bytes:
                self._post(replica, replica.credit(self._item_room(replica)))

    def _room_in_buffers(self) -> int:
        """The inputs whose outputs would fit, if each had one. Every call but one may wait with an item in hand."""
        workers = len(self._replicas)
        in_hand = sum(task.size for task in self.open if task.kind == WORK)
        spare = workers * self._spec.options.concurrency - 1 - in_hand
        rooms = [edge.room for edge in self._bounded if not edge.cancelled]
        return min(min(rooms) + spare, max(1, min(rooms) // workers)) if rooms else sys.maxsize

    def _can_work(self, replica: Replica) -> bool:
        return replica.is_available and (replica.has_room() or self.overdraws)

    def _least_loaded(self) -> Replica | None:
        """Concurrent calls need enough items behind the oldest command to stay busy while that holds up the results."""
        most = _LOOKAHEAD * self._spec.options.concurrency
        wanting = [
            replica
            for replica in self._replicas
            if self._can_work(replica) and sum(subtask.size for subtask in list(replica.commands)[1:]) < most
        ]
        return min(wanting, key=lambda replica: len(replica.commands), default=None)

    def _hungry(self) -> bool:
        for edge in self._outlets:
            if edge.hungry:
                return True
        return self._is_end

    def _leads(self, replica: Replica) -> bool:
        return bool(self.open and replica.commands) and replica.commands[0] in self.open[0].subtasks

    def _holds_up_all(self, replica: Replica) -> bool:
        """It took over the oldest task, and its window is full of outputs that must wait for that one."""
        return self._leads(replica) and not any(edge.load for edge in self._outlets if not edge.cancelled)

    def _item_room(self, replica: Replica) -> dict[int, int] | None:
        """For each port with a `buffer`, how many more items the replica may publish."""
        if not self._bounded or self._policy.paces_itself:
            return None
        waiting = any(
            subtask.outputs
            for task in self.open
            for subtask in task.subtasks
            if subtask.replica == replica.index
        )
        if waiting and not self._spec.keyed and self._leads(replica):
            waiting = False
        rooms = {DEAD_LETTER: 1}  # never empty, so that the interceptor keeps counting
        for edge in self._bounded:
            if not edge.cancelled:
                room = 0 if waiting else max(0, -(edge.room // -len(self._replicas)))
                rooms[edge.port] = min(room, rooms.get(edge.port, room))
        return rooms
