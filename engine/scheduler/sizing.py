"""What the router has measured of a node, and the sizes that follow from it."""

from collections.abc import Iterable

from ..protocol.messages import Cost
from ..protocol.selections import FrameRef
from .ranges import Frame
from .tasks import Subtask

_TASK_S = 0.03
"""Long enough that the round trip through the router costs a percent or two, even with cold caches."""
_TASK_BYTES = 15 << 20
"""A task of large items costs the router and its reader about half a millisecond, since it empties their caches."""
_MOST_ITEMS = 8192
_GROWTH = 4
_MEMORY = 0.8

_SNAPSHOT_FLOOR_BYTES = 4 << 20
_SNAPSHOT_CEILING_BYTES = 64 << 20
_REPLAY_S = 0.25
_MOST_KEPT_TASKS = 2048
_WORK_PER_SNAPSHOT = 20


class TaskSizer:
    """Owns a node's measured pace. It says how large a task should be, and when a snapshot is due."""

    def __init__(self, window_bytes: int, stride: int = 1) -> None:
        self._task_s, self._most_items = _TASK_S * stride, _MOST_ITEMS * stride
        self._task_bytes = min(_TASK_BYTES, window_bytes // 4)
        self._snapshot_bytes = 0
        self._snapshot_s = 0.0
        self.start_over()
        self.forget_work()

    def start_over(self) -> None:
        """Forget the pace, because tasks are to include other steps from now on."""
        self.size = 1
        """How many inputs to put into the next task."""
        self.item_s: float | None = None
        self._recent_items = self._recent_bytes = 0.0
        self.shares = [1.0]
        """How the time of a task is divided among the nodes of its chain."""

    def weigh(self, costs: list[Cost] | None) -> None:
        if costs and (total_s := sum(cost.active_s + cost.hand_over_s for cost in costs)):
            self.shares = [(cost.active_s + cost.hand_over_s) / total_s for cost in costs]

    @property
    def depth(self) -> int:
        """How many commands a replica may hold. A second hides the round trip, but may wait behind a slow one."""
        return 2 if self.item_s is not None and self.item_s < 2 * self._task_s else 1

    @property
    def output_bytes(self) -> float:
        """For each input, of late."""
        return (self._recent_bytes + 1) / max(1, self._recent_items)

    def limit(self, input_item_bytes: float, queued: int, workers: int) -> int:
        """The size for a task, given what is waiting: worthwhile work is spread over all workers."""
        size = min(self.size, int(self._task_bytes / input_item_bytes))
        if workers > 1 and self.item_s:
            size = min(size, max(-(queued // -workers), int(self._task_s / 4 / self.item_s)))
        return max(1, size)

    def worked(self, subtask: Subtask, busy_s: float) -> None:
        item_s = max(busy_s, 1e-7) / subtask.size
        # A small task says little, and most of its time is overhead.
        weight = (
            1.0 if self.item_s is None else min(1.0, max(subtask.size / self.size, busy_s / self._task_s)) / 2
        )
        self.item_s = item_s * weight + (self.item_s or 0.0) * (1 - weight)
        # Averaged over many tasks, because a node such as `Batch` emits in bursts.
        self._recent_items = self._recent_items * _MEMORY + subtask.size
        self._recent_bytes = self._recent_bytes * _MEMORY + subtask.output_bytes
        fitting = min(self._task_s / self.item_s, self._task_bytes / self.output_bytes, self._most_items)
        self.size = max(1, min(int(fitting), max(self.size, subtask.size * _GROWTH)))
        self._kept_s += busy_s
        self._kept_tasks += 1
        self._kept_bytes += sum([column.item_bytes for column in subtask.columns]) * subtask.size

    def kept(self, frames: Iterable[Frame]) -> None:
        """A stateful node's input stays until its next snapshot, and with it all else in the same frames."""
        for frame in frames:
            if frame.ref not in self._pinned:
                self._pinned.add(frame.ref)
                self._pinned_bytes += frame.size

    def slowed(self, item_s: float) -> None:
        """Items have become much slower than was measured, by an amount that is not known yet."""
        self.size, self.item_s = 1, max(item_s, self._task_s)

    def snapshot_taken(self, size: int, busy_s: float, checkpointed: bool) -> None:
        """A checkpoint may have to copy the kept input, so then a snapshot is due at half its size."""
        self._snapshot_bytes, self._snapshot_s = size // 2 if checkpointed else size, busy_s

    def forget_work(self) -> None:
        self._kept_s = self._kept_bytes = 0.0
        self._kept_tasks = self._pinned_bytes = 0
        self._pinned: set[FrameRef] = set()

    def until_snapshot(self, until_small: int) -> int | None:
        """After how many more inputs to take a snapshot, if one is due. `until_small` is when the state is smallest.

        One is due when the input kept for a replay, or the time that it would take, outweighs a snapshot.
        """
        pays = self._kept_s > _WORK_PER_SNAPSHOT * self._snapshot_s
        most_waste_bytes = max(self._snapshot_bytes, _SNAPSHOT_CEILING_BYTES)
        if (
            pays and self._kept_tasks > _MOST_KEPT_TASKS
        ) or self._pinned_bytes - self._kept_bytes > most_waste_bytes:
            return 0
        least_bytes = _SNAPSHOT_FLOOR_BYTES if pays else _SNAPSHOT_CEILING_BYTES
        is_due = self._kept_bytes > max(self._snapshot_bytes, least_bytes) or (
            pays and self._kept_s > _REPLAY_S
        )
        return until_small if is_due else None
