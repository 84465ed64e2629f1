"""Which input each of a command's outputs came from, and from that how far the command has come.

The node's thread appends to `ends` and `drops` without a lock, as it does to the frame builder. A *count* is a number
of the builder's items, and everything here reads only the prefix that belongs to it.
"""

import bisect
from typing import NamedTuple

import numpy as np

from ..protocol.messages import Followers
from ..protocol.selections import Indices


class Reached(NamedTuple):
    """How far a command has come with some of the builder's items."""

    done: int
    extra: int
    dropped: list[int] | None


class Tally:
    """Owns the progress of the command in hand."""

    def __init__(self) -> None:
        self.ends: list[int] = []
        """For each finished input, the length of the builder's items after it."""
        self.drops: list[tuple[int, int, int]] = []
        """For each output that a follower has dropped: the lengths of those items and of `ends`, and its number."""
        self.start(0, False, Followers())

    def start(self, first: int, single: bool, followers: Followers) -> None:
        """Begin a command at its input `first`. `single` says that no input has more than one output."""
        self.single, self._followers = single, followers
        self.inputs_per_output = followers.batch_size
        """If the command makes batches, progress goes by its outputs, each of which stands for so many inputs."""
        self._done_before = self._batched = first
        self._carried = (0, 0)
        """An input, and how many of its outputs are not in the frame builder, being published or dropped."""

    @property
    def done(self) -> int:
        """The number of the command's inputs that are finished."""
        return self._done_before + len(self.ends)

    def end_inputs(self, inputs: int, count: int) -> None:
        self.ends.append(count)
        self._done_before += inputs - 1

    def carry(self, done: int, outputs: int) -> None:
        """Count outputs that will be in no frame, of the input after `done` others."""
        self._carried = done, outputs + self._carried_for(done)

    def take_carried(self) -> tuple[int, int]:
        carried, self._carried = self._carried, (0, 0)
        return carried

    def reach(self, count: int) -> Reached:
        """Account for all that came before the next item after `count`."""
        ended = bisect.bisect_right(self.ends, count)
        dropped = self._take_drops(count, ended) if self.drops else None
        return Reached(*self._progress(count, ended), dropped)

    def settled(self, done: int, extra: int, outputs: int) -> tuple[int, int]:
        """The progress after so many more outputs. An input counts once its one output, or its batch, is out."""
        if self.inputs_per_output:
            self._batched += outputs * self.inputs_per_output
            return self._batched, 0
        return (done + 1, 0) if extra and self.single else (done, extra)

    def origins(self, first: int, count: int) -> Indices:
        """For each of these items, the index of its input in the command."""
        ends = self.ends[:]
        ended_at = np.bincount(np.fromiter(ends, np.intp, len(ends)), minlength=count)
        return self._done_before + ended_at.cumsum()[first:count]

    def clear(self, count: int) -> None:
        """The builder, which holds so many items, is about to be emptied."""
        self._carried = self._progress(count, len(self.ends))
        self._done_before = self._carried[0]
        self.ends.clear()
        self.drops.clear()

    def _carried_for(self, done: int) -> int:
        return self._carried[1] if self._carried[0] == done else 0

    def _progress(self, count: int, ended: int) -> tuple[int, int]:
        """`done` and `extra` after the first `count` items, and the first `ended` of `ends`."""
        done = self._done_before + ended
        return done, (count - self.ends[ended - 1] if ended else count) + self._carried_for(done)

    def _take_drops(self, count: int, ended: int) -> list[int]:
        """Take the drops that came before the next item after `count`, and before the next end after `ended`.

        Both lengths in a drop only rise, so those are a prefix. The ones that came after the last of these ends are
        outputs of the input in hand, which its progress must count.
        """
        drops = self.drops[: bisect.bisect(self.drops, (count, ended + 1))]
        del self.drops[: len(drops)]
        steps = [step for _, _, step in drops]
        if in_hand := len(drops) - bisect.bisect(drops, ended - 1, key=lambda drop: drop[1]):
            self.carry(self._done_before + ended, in_hand)
        return [steps.count(step) for step in range(self._followers.depth + 1)]
