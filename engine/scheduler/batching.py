"""Tasks whose workers also make the batches of the node that comes next, so that it need not touch every item.

That node keeps its process, and gets the items of all other tasks: those before the pace is known, those that are
left over at the end or handed back, and all while input is scarce. A task that makes batches begins where a batch does,
and is passed on only while the node is at rest, so its state is that of a node which has made those batches itself.
"""

from typing import TYPE_CHECKING

from .inputs import Inputs
from .sizing import TaskSizer
from .tasks import Claims, Task

if TYPE_CHECKING:
    from .stage import Stage

_LONGEST_BATCH_S = 0.25
"""Workers cannot share a batch, so longer ones would leave them idle at the start and at the end."""
_MOST_WINDOWS = 2
"""Each worker holds a batch or two, so much larger ones than its share of the memory are made in one place."""
_SLACK = 1.5


class Batching:
    """Owns the choice, for each task of a chain, of whether it makes batches."""

    def __init__(self, inputs: Inputs, sizer: TaskSizer, batcher: Stage, window_bytes: int) -> None:
        self._inputs, self._sizer, self._most_bytes = inputs, sizer, window_bytes * _MOST_WINDOWS
        self.batcher = batcher
        self._size = batcher.spec.state_period
        self.is_on = False
        """The last task makes batches."""

    def take(self, most: int) -> tuple[Task, Claims] | None:
        """Make a task of about so many inputs, unless it is better to wait. The end of some task ends every wait."""
        inputs, size, batcher = self._inputs, self._size, self.batcher
        [edge], pays = inputs.edges, self._pays(_SLACK if self.is_on else 1)
        edge.least = 2 * size if pays else 0
        is_aligned = pays and not inputs.position % size
        if is_aligned and edge.queued >= size:
            if not self.is_on:
                if inputs.open or not batcher.is_at_rest:
                    return None
                self.is_on = batcher.inputs.position == inputs.position
                batcher.request_snapshot()  # so that it lets go of its last inputs
            if self.is_on:
                return inputs.take(max(size, min(most, edge.queued) // size * size), size)
        elif not edge.queued or (is_aligned and self.is_on and inputs.open and not edge.ended):
            return None
        self.is_on = False
        return inputs.take(min(most, -inputs.position % size or most) if pays else most)

    def _pays(self, slack: float) -> bool:
        sizer = self._sizer
        return (
            sizer.item_s is not None
            and sizer.item_s * self._size < _LONGEST_BATCH_S * slack
            and sizer.output_bytes * self._size < self._most_bytes * slack
        )
