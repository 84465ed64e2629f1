"""Dropping, at the sender, the outputs that were published before a restart or a retry, and checking them.

Each output has a checksum of its content, and a `Digest` sums those up. The router keeps the digest with the progress,
so a command that is run again must come to the same one there, before it may publish anything new.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from isal.isal_zlib import crc32

from ..errors import ReplayError
from ..graph.node import Reject, items_of
from ..pickling import Classes
from ..pickling.content import checksum, checksum_as_sent, checksums
from ..protocol.messages import DEAD_LETTER, Progress, digest_after
from ..protocol.selections import Indices

_AT_ONCE = 4096
_ADVICE = (
    "sources, stateful nodes and generators must repeat their outputs, given the same inputs and state. Draw "
    "random numbers through rng=True or the global generators, take times and fresh ids in a Map, and sort what "
    "comes from a set. A keyed node that draws from the global generators needs the same number of workers"
)


class Digest:
    """A running checksum of a node's outputs: all since it was last set, or only those of the input in hand."""

    def __init__(self, cumulative: bool, value: int = 0) -> None:
        self.cumulative = cumulative
        self.reset(value)

    def reset(self, value: int) -> None:
        self.value = self._before_input = value
        self._input = -1

    def add(self, done: int, checksums: Sequence[int] | Indices, in_hand: int) -> None:
        """The last `in_hand` of these outputs are of the input that comes after `done` others."""
        split = len(checksums) - in_hand
        if done != self._input:
            self.value = digest_after(checksums[:split], self.value) if self.cumulative else 0
            self._before_input, self._input = self.value, done
        self.value = digest_after(checksums[split:], self.value)

    def rewind(self, done: int) -> None:
        """Forget the outputs of the input after `done` others."""
        if done == self._input:
            self.value = self._before_input


class Replay:
    """Counts the outputs of a command that is run again, until they pass its `Progress`."""

    def __init__(self, node: str, progress: Progress, spans_inputs: bool, digest: Digest) -> None:
        """`digest` is the node's own, as it was before the outputs that are to come again."""
        self._node = node
        self._done, self._extra, self._total, _, self._expected = progress
        self._spans_inputs = spans_inputs
        """The progress may come from `process_frame`, whose outputs are not tied to single inputs."""
        self._dropped = 0
        self._covers_all = digest.cumulative
        self._seen = Digest(cumulative=True, value=digest.value if digest.cumulative else 0)
        self._progress_has_extra = progress.extra > 0

    def is_behind(self, done: int) -> bool:
        return done < self._done or self._extra > 0

    def drop(self, done: int, checksum: int) -> None:
        """Count an old output, which comes after `done` inputs."""
        if done >= self._done:
            if done > self._done and not self._spans_inputs:
                raise self._mismatch("fewer")
            self._extra -= 1
        if self._covers_all or done >= self._done:
            self._seen.add(done, [checksum], 1)
        self._dropped += 1

    def check(self, done: int) -> None:
        """Raise unless the old outputs have all come again."""
        if self.is_behind(done) or (self._total is not None and self._dropped < self._total):
            raise self._mismatch("fewer")
        if self._total is not None and self._dropped > self._total:
            raise self._mismatch("more")
        if self._expected not in (None, self._seen.value):
            raise self._mismatch("other")

    def take_back(self, done: int, count: int) -> None:
        """The input in hand starts over, after `count` of its outputs were dropped."""
        self._dropped -= count
        self._seen.rewind(done)
        if done >= self._done:
            self._extra += count

    def give_up(self, done: int) -> None:
        """The input in hand has failed for good, so no more of its outputs will come, and they do not count."""
        self._seen.rewind(done)
        if self._progress_has_extra and (done == self._done or self._spans_inputs):
            self._expected = None  # it covers outputs of this input
        if done >= self._done:
            self._extra, self._total = 0, None

    @property
    def has_dropped_all(self) -> bool:
        return self._dropped == self._total

    def _mismatch(self, how: str) -> ReplayError:
        return ReplayError(f"node {self._node!r} gave {how} outputs when it was run again; {_ADVICE}")


def checksum_of_output(output: object, classes: Classes) -> int:
    """What `checksums_of_frame` finds for this output on the first port, or 0 if it cannot be sent."""
    try:
        return checksum_as_sent(output, classes.copy)
    except Exception:
        return 0


def checksums_of_frame(
    items: Callable[[range], Iterable[object]], index: range, ports: bytes | None
) -> Indices:
    """For the items at `index` of a frame that has just been written. A dead letter has 0."""
    numbers = (
        np.zeros(len(index), np.uint8) if ports is None else np.frombuffer(ports, np.uint8)[index.start :]
    )
    found = np.zeros(len(index), np.uint32)
    try:
        found[:] = checksums(lambda: items(index))
    except Exception:  # a dead letter, or an item that its reader will fail to load
        for place, at in enumerate(index):
            with contextlib.suppress(Exception):
                found[place] = checksum(*items(range(at, at + 1)))
    return np.where(numbers == DEAD_LETTER, 0, found ^ numbers)


def checksums_of_rows(rows: list[bytes]) -> Indices:
    """What `checksum` gives for each of these as an `EncodedRow`."""
    return np.fromiter(map(crc32, rows), np.uint32, len(rows))


def read_past(
    node: str, outputs: Iterable[object], count: int, expected: int | None, classes: Classes
) -> int:
    """Take a source's first `count` outputs again, and return their digest, which must be the `expected` one."""
    digest, taken, found = 0, 0, list[int]()
    for taken, output in enumerate(itertools.islice(outputs, count), 1):  # noqa: B007
        found += [
            checksum_of_output(item, classes) for item in items_of([output]) if type(item) is not Reject
        ]
        if len(found) >= _AT_ONCE:
            digest, found = digest_after(found, digest), []
    digest = digest_after(found, digest)
    if taken < count:
        raise ReplayError(f"source {node!r} ended before item {count}, which it had reached before")
    if expected not in (None, digest):
        raise ReplayError(
            f"source {node!r} gave other items among its first {count} when it was read again. It must repeat "
            "them, so seed what shuffles them; to resume on input that has changed, pass allow_changes=True"
        )
    return digest
