"""Work that the router has given out, and the putting of its outputs back in order.

A task is a stretch of a node's input. It is one subtask for one replica or, at a keyed node, one subtask for each
replica that owns some of its keys.
"""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from headrace.storage import HeadraceError

from ..protocol.messages import (
    DEAD_LETTER,
    DONE,
    RUNNING,
    Command,
    Doomed,
    EpochStart,
    Followers,
    Progress,
    Published,
    digest_after,
)
from ..protocol.selections import Indices
from .edge import Edge, Error
from .ranges import NO_ITEMS, ItemRange

Claims = Sequence[tuple[Edge, int]]
"""How many of a task's items came from each edge."""
NOBODY = -1
_UNBEGUN = Progress()
SKIPPED = HeadraceError("this item was skipped before")
"""A stateful node must not process in a replay what it had skipped, even if it could now."""


class Output(NamedTuple):
    """Items that a subtask has published, on their way to the edges."""

    item_range: ItemRange
    ports: Indices | None
    """The port of each item, unless all go to the first."""
    letters: list[dict[str, Any]]
    """One for each item whose port is DEAD_LETTER."""
    origins: Indices | None = None
    """For each item, the index of its input in the task."""
    progress: Progress = _UNBEGUN
    """The subtask's progress after these items."""
    checksums: Indices | None = None
    dropped: list[int] | None = None
    """For each node of the chain, how many more of the head's outputs ended there."""

    def on_port(self, port: int) -> ItemRange | None:
        if self.ports is None:
            return self.item_range if port == 0 and self.item_range is not NO_ITEMS else None
        return self.item_range[places] if len(places := np.flatnonzero(self.ports == port)) else None


@dataclass(slots=True, eq=False)
class Subtask:
    """One command to one replica, and what has come of it."""

    kind: int
    replica: int
    columns: list[ItemRange]
    start: int = 0
    size: int = 0
    picks: Indices | None = None
    """Which of the task's inputs are this part's, unless all are."""
    groups: bytes | None = None
    claims: Claims = ()
    begin: EpochStart | None = None
    event: tuple[int, int] | None = None
    batch_size: int = 0

    progress: Progress = _UNBEGUN
    given_before: bool = False
    is_repeated: bool = False
    condemned: dict[int, Exception] | None = None
    doomed: Doomed | None = None
    outcome: int = RUNNING
    error: Error | None = None
    outputs: collections.deque[Output] = field(default_factory=collections.deque)
    output_bytes: int = 0
    snapshot: Sequence[ItemRange] = ()
    stale: bool = False
    """Nobody wants its outputs any more."""

    def command(self, careful: bool, give_backs: int, followers: Followers | None) -> Command:
        if self.batch_size:
            followers = (followers or Followers())._replace(batch_size=self.batch_size)
        return Command(
            self.kind,
            tuple([column.selection() for column in self.columns]),
            (self.start, self.start + self.size) if self.picks is None else self.start + self.picks,
            self.groups,
            self.progress if self.given_before else None,
            self.condemned,
            self.begin,
            self.event,
            careful and self.given_before,
            give_backs,
            followers and followers._replace(doomed=self.doomed),
        )

    def note(self, message: Published, item_range: ItemRange | None) -> None:
        """Move the progress, and queue the outputs that came with it."""
        total, first = self.progress.total, self.progress.first
        if total is not None and item_range is not None:
            total += len(item_range)
        self.progress = progress = Progress(message.done, message.extra, total, first, message.digest)
        if item_range is not None:
            item_range.hold(leased=True)
            ports = None if message.ports is None else np.frombuffer(message.ports, np.uint8)
            letters = list(message.letters.values()) if message.letters else []
            origins = (
                None if self.picks is None or message.origins is None else self.picks.take(message.origins)
            )
            self.outputs.append(
                Output(item_range, ports, letters, origins, progress, message.checksums, message.dropped)
            )
            self.output_bytes += item_range.frames[0].size
        elif message.dropped:
            self.outputs.append(Output(NO_ITEMS, None, [], progress=progress, dropped=message.dropped))

    def condemn(self, position: int, error: Exception) -> None:
        self.condemned = {position: error, **(self.condemned or {})}
        self.progress = self.progress._replace(total=None)

    def covers(self, position: int) -> bool:
        if self.picks is None:
            return self.start <= position < self.start + self.size
        return position - self.start in self.picks


@dataclass(slots=True, eq=False)
class Task:
    """A stretch of a node's input. It holds those items until `release` is called."""

    kind: int
    start: int = 0
    size: int = 0
    columns: list[ItemRange] = field(default_factory=list)
    groups: Indices | None = None
    progress: Progress = _UNBEGUN
    """How far its outputs have been passed on."""
    event: tuple[int, int] | None = None
    batch_size: int = 0
    """If its outputs are the next node's batches, of how many inputs."""
    subtasks: list[Subtask] = field(default_factory=list)
    input_bytes: int = 0
    skipped_before: Sequence[int] = ()
    """From a checkpoint: positions that became dead letters."""
    passed: list[tuple[Indices, Indices]] | None = field(default_factory=list)
    """At a keyed node with state, the origins and checksums of the outputs that were passed on. None if unknown."""

    def skipped(self) -> list[int]:
        condemned = [position for subtask in self.subtasks for position in subtask.condemned or ()]
        return [at for at in {*self.skipped_before, *condemned} if at < self.start + self.progress.done]

    def passed_in_order(self) -> Indices | None:
        """`passed` as one table, with a row of origins and a row of checksums."""
        if not self.passed:
            return None
        table = np.concatenate([np.stack(piece).astype("<u4") for piece in self.passed], axis=1)
        return table[:, np.argsort(table[0], kind="stable")]

    def share_out(self, replica: int, workers: int, claims: Claims) -> None:
        """Make the subtask for `replica` or, if keys decide, one for each replica that owns some of them."""
        for column in self.columns:
            self.input_bytes += int(column.item_bytes * self.size)
        if self.groups is None:
            subtask = Subtask(
                self.kind, replica, self.columns, self.start, self.size, claims=claims, progress=self.progress
            )
            subtask.event, subtask.given_before = self.event, self.progress != _UNBEGUN
            subtask.batch_size = self.batch_size
            self.subtasks = [subtask]
        else:
            self._split(workers)
            for subtask in self.subtasks:
                subtask.claims = [(edge, subtask.size) for edge, _ in claims]
        for position in self.skipped_before:
            for subtask in self.subtasks:
                subtask.condemn(position, SKIPPED)

    def batch_size_of(self, output: Output) -> int:
        """What comes after the last whole batch is plain items."""
        is_batches = self.batch_size and output.progress.done <= self.size - self.size % self.batch_size
        return self.batch_size if is_batches else 0

    def release(self) -> None:
        """Let go of its inputs, and of what outputs it still has."""
        for subtask in self.subtasks:
            for column in subtask.columns if subtask.outcome == RUNNING else ():
                column.end_lease()
            while subtask.outputs:
                subtask.outputs.pop().item_range.release(leased=True)
            for snapshot in subtask.snapshot:
                snapshot.release()
        for column in self.columns:
            column.release()

    def divide(self, size: int) -> Task:
        """Keep the first `size` inputs, and return the others as a task that nobody has yet."""
        [subtask] = self.subtasks
        rest = Task(
            self.kind, self.start + size, self.size - size, [column[size:] for column in self.columns]
        )
        rest.event = self.event
        rest.share_out(NOBODY, 1, subtask.claims)
        rest.input_bytes = self.input_bytes * rest.size // self.size
        self.input_bytes -= rest.input_bytes
        self.columns = subtask.columns = [column[:size] for column in self.columns]
        self.size = subtask.size = size
        subtask.claims = ()
        return rest

    def _split(self, workers: int) -> None:
        assert self.groups is not None
        owners = self.groups % workers
        done, extra, _, _, digest = self.progress
        if (passed := self.passed_in_order()) is not None:
            passed = passed[:, ~np.isin(self.start + passed[0].astype(np.int64), self.skipped_before)]
        for replica in np.flatnonzero(np.bincount(owners)).tolist():
            picks = np.flatnonzero(owners == replica)
            columns = [column[picks] for column in self.columns]
            subtask = Subtask(
                self.kind, replica, columns, self.start, len(picks), picks, self.groups.take(picks).tobytes()
            )
            if done or extra:
                in_hand = done < self.size and owners[done] == replica
                own = digest if in_hand else None
                if passed is not None:
                    own = digest_after(passed[1, owners[passed[0]] == replica], 0)
                subtask.progress = Progress(
                    int(np.searchsorted(picks, done)), extra if in_hand else 0, None, 0, own
                )
                subtask.given_before = True
            self.subtasks.append(subtask)

    def drain(self) -> Iterator[Output]:
        """The outputs that can be passed on now."""
        if len(self.subtasks) == 1 and self.groups is None:
            subtask = self.subtasks[0]
            while subtask.outputs:
                self.progress = subtask.outputs[0].progress
                yield subtask.outputs.popleft()
            self.progress = subtask.progress
        elif self.groups is not None:
            yield from self._merge()

    @property
    def has_news(self) -> bool:
        """For a task with one subtask: whether `drain` or `ending` would give anything."""
        subtask = self.subtasks[0]
        return bool(subtask.outputs) or subtask.outcome != RUNNING

    def ending(self) -> Subtask | None:
        """Once nothing more of the task will be passed on: the subtask whose outcome counts."""
        if self.groups is not None:
            subtask = min(self.subtasks, key=self._frontier)
            if subtask.outcome > DONE:
                return subtask
        if any(subtask.outcome == RUNNING for subtask in self.subtasks):
            return None
        return (
            self.subtasks[0]
            if len(self.subtasks) == 1
            else max(self.subtasks, key=lambda subtask: subtask.outcome)
        )

    def _frontier(self, subtask: Subtask) -> int:
        """The index in the task of the subtask's first unfinished input."""
        assert subtask.picks is not None
        if subtask.progress.done < subtask.size:
            return int(subtask.picks[subtask.progress.done])
        return self.size

    def _merge(self) -> Iterator[Output]:
        """Interleave the subtasks' outputs by their inputs, as far as the slowest subtask has come."""
        slowest = min(self.subtasks, key=self._frontier)
        frontier = self._frontier(slowest)
        self.progress = Progress(frontier, slowest.progress.extra, None, 0, slowest.progress.digest)
        ready: list[Output] = []
        for subtask in self.subtasks:
            while subtask.outputs:
                origins = subtask.outputs[0].origins
                assert origins is not None
                count = int(np.searchsorted(origins, frontier, "right"))
                if count < len(origins):
                    if count:
                        head, subtask.outputs[0] = _cut(subtask.outputs[0], count)
                        ready.append(head)
                    break
                ready.append(subtask.outputs.popleft())
        for output in ready:
            if output.checksums is not None and output.origins is not None and self.passed is not None:
                self.passed.append((output.origins, output.checksums))
        if len(ready) == 1:
            yield ready[0]
        elif ready:
            yield _interleave(ready)


def _cut(output: Output, count: int) -> tuple[Output, Output]:
    item_range, ports, letters, origins, _, checksums, _ = output
    early = 0 if ports is None or not letters else int(np.count_nonzero(ports[:count] == DEAD_LETTER))

    def piece(items: slice, letters: list[dict[str, Any]]) -> Output:
        its_ports, its_origins, sums = (
            None if each is None else each[items] for each in (ports, origins, checksums)
        )
        return Output(item_range[items], its_ports, letters, its_origins, checksums=sums)

    return piece(slice(count), letters[:early]), piece(slice(count, None), letters[early:])


def _interleave(outputs: list[Output]) -> Output:
    order = np.argsort(np.concatenate([output.origins for output in outputs]), kind="stable")
    ports = None
    if any(output.ports is not None for output in outputs):
        each = [np.zeros(len(o.item_range), np.uint8) if o.ports is None else o.ports for o in outputs]
        ports = np.concatenate(each)[order]
    letters = sorted((letter for output in outputs for letter in output.letters), key=lambda x: x["position"])
    return Output(ItemRange.join([output.item_range for output in outputs])[order], ports, letters)
