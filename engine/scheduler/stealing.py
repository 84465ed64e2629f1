"""Work that a replica hands back because a slow item holds it up. It goes to the others, ahead of all new work."""

import collections
from collections.abc import Iterator

from .replica import Replica
from .sizing import TaskSizer
from .tasks import NOBODY, Subtask, Task


class WorkStealing:
    """Owns the tasks of a stage that have been handed back, until a replica is free for them."""

    def __init__(
        self, replicas: list[Replica], open_tasks: collections.deque[Task], sizer: TaskSizer
    ) -> None:
        self._replicas, self._open, self._sizer = replicas, open_tasks, sizer
        self.tasks: list[Task] = []
        """The open tasks that no replica has, in order."""

    def take_back(self, replica: Replica, keep: int, busy_s: float) -> None:
        """Leave the replica only the first `keep` inputs of its oldest command."""
        tasks = {task.subtasks[0]: task for task in self._open}
        current, *queued = replica.commands
        self._sizer.slowed(busy_s / max(1, keep))
        if keep < current.size:
            self.tasks.append(self._divide(tasks[current], keep))
        for place, subtask in enumerate(queued, 1):
            if not subtask.stale:
                replica.commands[place] = Subtask(subtask.kind, replica.index, subtask.columns, stale=True)
                subtask.replica = NOBODY
                if not subtask.given_before:  # workers can share plain items
                    subtask.batch_size = tasks[subtask].batch_size = 0
                self.tasks.append(tasks[subtask])
        self.tasks.sort(key=lambda task: task.start)

    def reassign(self) -> Iterator[Task]:
        """Oldest first, in pieces of the size that is right now. None may queue behind a later task."""
        for replica in self._replicas:
            if self.tasks and not replica.commands and replica.is_available:
                task = self.tasks[0]
                size = self._sizer.limit(1, task.size, len(self._replicas))
                if size < task.size and not task.subtasks[0].given_before:
                    self.tasks[0] = self._divide(task, size)
                else:
                    del self.tasks[0]
                task.subtasks[0].replica = replica.index
                yield task

    def _divide(self, task: Task, size: int) -> Task:
        rest = task.divide(size)
        self._open.insert(self._open.index(task) + 1, rest)
        return rest
