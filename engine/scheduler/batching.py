"""Tasks whose workers also make the batches of the node that comes next, so that it need not touch every item.

That node keeps its process, and gets the items of all other tasks: those before the pace is known, those that are
left over at the end, and all of them while input is scarce. A task that makes batches begins where a batch does, and
only while the node is at rest, so its state is that of a node which has made those batches itself.
"""

from typing import TYPE_CHECKING

from .inputs import Inputs
from .sizing import TaskSizer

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
        self.size = batcher.spec.state_period
        self.is_on = False
        """The last task makes batches."""

    def task_size(self, most: int) -> int:
        """How many inputs to take now, which may be none. If `is_on`, they are whole batches."""
        inputs, size, batcher = self._inputs, self.size, self.batcher
        [edge], was_on = inputs.edges, self.is_on
        pays = self._pays(_SLACK if was_on else 1)
        edge.least = 2 * size if pays else 0
        if pays and not inputs.position % size:
            if edge.queued < size:
                if was_on and inputs.open and not edge.ended:  # the end of a task will bring us back here
                    return 0
            elif not was_on and (inputs.open or not batcher.is_at_rest):
                return 0
            elif was_on or batcher.inputs.position == inputs.position:
                if not was_on:
                    batcher.request_snapshot()  # so that it lets go of its last inputs
                self.is_on = True
                return max(size, min(most, edge.queued) // size * size)
        self.is_on &= not edge.queued
        return min(most, -inputs.position % size or most) if pays else most

    def _pays(self, slack: float) -> bool:
        sizer = self._sizer
        return (
            sizer.item_s is not None
            and sizer.item_s * self.size < _LONGEST_BATCH_S * slack
            and sizer.output_bytes * self.size < self._most_bytes * slack
        )
