"""Dropping, at the sender, the outputs that were published before a restart or a retry."""

from ..errors import ReplayError
from ..messages import Mark


class Replay:
    """Counts the outputs of an order that is run again, until they pass its `Mark`."""

    def __init__(self, node: str, mark: Mark, spans_inputs: bool) -> None:
        self._node = node
        self._done, self._extra, self._total, _ = mark
        self._spans_inputs = spans_inputs
        """The mark may come from `process_frame`, whose outputs are not tied to single inputs."""
        self._dropped = 0

    def is_behind(self, done: int) -> bool:
        return done < self._done or self._extra > 0

    def drops(self, done: int) -> bool:
        """Whether the next output, which comes after `done` inputs, is an old one."""
        if not self.is_behind(done):
            self.check(done)
            return False
        if done >= self._done:
            if done > self._done and not self._spans_inputs:
                raise self._mismatch("fewer")
            self._extra -= 1
        self._dropped += 1
        return True

    def check(self, done: int) -> None:
        """Raise unless the old outputs have all come again."""
        if self.is_behind(done) or (self._total is not None and self._dropped < self._total):
            raise self._mismatch("fewer")
        if self._total is not None and self._dropped > self._total:
            raise self._mismatch("more")

    def take_back(self, done: int, count: int) -> None:
        """The input in hand starts over, after `count` of its outputs were dropped."""
        self._dropped -= count
        if done >= self._done:
            self._extra += count

    def give_up(self, done: int) -> None:
        """The input in hand has failed for good, so no more of its outputs will come."""
        if done >= self._done:
            self._extra, self._total = 0, None

    def _mismatch(self, how: str) -> ReplayError:
        return ReplayError(
            f"node {self._node!r} gave {how} outputs when it was run again; sources, stateful nodes and "
            "generators must repeat their outputs, given the same inputs and state"
        )
