"""The input side of a stage: its edges, its position, and the tasks that it makes of what its policy picks."""

import collections
import copy
import sys
from collections.abc import Callable

from ..graph.inputs import End, Pick
from ..planning.plan import Spec
from ..protocol.messages import WORK
from .edge import Edge
from .ranges import ItemRange
from .tasks import Claims, Task


class Inputs:
    """Owns where a node stands in its input during one epoch. It is the `NodeState` that the node's policy sees."""

    def __init__(
        self,
        spec: Spec,
        edges: list[Edge],
        outlets: list[Edge],
        seed: tuple[int, int],
        alarm: Callable[[float, Callable[[], object]], None],
    ) -> None:
        self.spec, self.name, self.in_cycle = spec, spec.name, spec.cycle is not None
        self.edges, self.outlets, self._alarm = edges, outlets, alarm
        self.seed = seed
        """The job's seed, and the number of the epoch."""
        self.position = 0
        """How many inputs have been taken."""
        self.closed = False
        """The node takes no more input."""
        self.open: collections.deque[Task] = collections.deque()
        """The tasks that were taken, and are not yet wholly passed on."""
        self.admits: Callable[[], int] = lambda: sys.maxsize
        """Says how many more items may enter the cycle that the node is part of."""
        self.in_loop = False
        """Its cycle holds no more items than it has admitted."""
        self.policy = copy.copy(spec.policy)
        self.policy.begin(self)

    @property
    def is_idle(self) -> bool:
        return not self.open

    @property
    def has_open_work(self) -> bool:
        """Whether the outputs of some input have yet to be passed on."""
        return any(task.kind == WORK for task in self.open)

    @property
    def is_running(self) -> bool:
        """Whether some open task has not come to its end."""
        return any(task.ending() is None for task in self.open)

    def set_alarm(self, delay_s: float, ring: Callable[[], object]) -> None:
        """Have `ring` called after so many seconds. The policy is then asked to pick again."""
        self._alarm(delay_s, ring)

    def end(self) -> End | None:
        """Whether no input will ever come. Every call of `take` comes after one of this."""
        return End() if self.closed or self.position == self.spec.limit else self.policy.end()

    def take(self, most: int, batch_size: int = 0) -> tuple[Task, Claims] | None:
        """With a `batch_size`, the task makes batches, and takes exactly `most` items."""
        if (pick := Pick(most, [(0, most)]) if batch_size else self.policy.pick(most)) is None:
            return None
        claims = [(self.edges[number], count) for number, count in pick.shares]
        columns = [edge.take(count) for edge, count in claims]
        if pick.turns is not None:
            columns = [ItemRange.interleave(columns, pick.turns)]
        task = Task(WORK, self.position, pick.size, columns, event=pick.event, batch_size=batch_size)
        if self.spec.keyed:
            assert self.edges[0].key_slot is not None
            task.groups = columns[0].groups(self.edges[0].key_slot)
        self.position += pick.size
        return task, claims
