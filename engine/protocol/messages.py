"""What the router and the interceptors say to each other.

An interceptor carries out its `Command`s one after another, and answers each with any number of `Published`, of
which the last has an outcome. So messages need no ids: an answer belongs to the oldest command without one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from .failure import Failure
from .selections import Indices, Selection

BEGIN, WORK, FINISH, SNAPSHOT, COMMIT = range(5)
"""The kinds of command."""
RUNNING, DONE, STOPPED, FAILED = range(4)
"""The outcomes of a command."""
DEAD_LETTER = 255
"""The port of an output that stands for a dead letter."""


class Assignment(NamedTuple):
    """What a new interceptor is to be."""

    stage: int
    replica: int
    heartbeat: int
    region: int
    epoch: int
    seed: int
    life: int
    """How many interceptors have had this place before."""


class Progress(NamedTuple):
    """How far the outputs of a command have come."""

    done: int = 0
    """Inputs whose outputs are all published."""
    extra: int = 0
    """Outputs published beyond those."""
    total: int | None = 0
    """All outputs published, or None if that is not known."""
    first: int = 0
    """For a stateless node: the input at which the run that gave them began."""
    digest: int | None = None
    """Of the outputs that a replay must repeat, or None if their content is not checked."""


def digest_after(checksums: Sequence[int] | Indices, digest: int) -> int:
    """The digest after further outputs with these checksums. One of 0 stands for an output that does not count."""
    values = np.asarray(checksums, "<u4")
    return crc32(values[values != 0], digest)


class EpochStart(NamedTuple):
    """The details of a BEGIN command."""

    job: str
    epoch: int
    seed: int
    ports: frozenset[int]
    """The ports that somebody reads."""
    digest: int | None = None
    """Of the node's outputs up to the snapshot that it begins from, if that is known."""
    resumed_at: int = 0
    """The position from which saved state has the node go on."""


class Doomed(NamedTuple):
    """An item that has killed the interceptor in a follower, which must now fail on it without being called."""

    position: int
    step: int
    error: Exception


class Followers(NamedTuple):
    """What becomes of a node's outputs inside its interceptor."""

    depth: int = 0
    """How many followers they go through."""
    is_read: bool = True
    """Whether anybody reads the outputs of the last one."""
    doomed: Doomed | None = None
    batch_size: int = 0
    """If the outputs are to be made into the next node's batches, of how many. Progress then counts whole ones."""


class Cost(NamedTuple):
    """What one node of a chain has taken during a command."""

    items: int
    active_s: float
    """The time that its calls would have taken on a free core."""
    cpu_s: float
    hand_over_s: float
    """The time that it took besides to hand it the items, if it is a follower."""


class Command(NamedTuple):
    """One piece of work for an interceptor."""

    kind: int
    columns: tuple[Selection, ...] = ()
    """The input items, with a column for each zipped input; or, to BEGIN and COMMIT, the snapshots."""
    positions: tuple[int, int] | Indices = (0, 0)
    groups: bytes | None = None
    replay: Progress | None = None
    """Set if the command was given before: outputs up to here must not be published again."""
    condemned: dict[int, Exception] | None = None
    """Positions of items that must fail without being run, because they kill the interceptor."""
    start: EpochStart | None = None
    event: tuple[int, int] | None = None
    """A `MessageType`, and the number of the inlet or port that it concerns."""
    careful: bool = False
    """Run one call at a time, so that the item which kills the interceptor can be found."""
    give_backs: int = 0
    """How many `GaveBack`s the router had had from this interceptor. Work from before the last one is void."""
    followers: Followers | None = None


class Credit(NamedTuple):
    """Limits on all that the interceptor will have published since it started.

    They are totals, so it does no harm if the interceptor goes by an old one until the next has arrived.
    """

    freed: list[int]
    frames: int
    bytes: int
    items: dict[int, int] | None
    """By port, where a reader has set `buffer`."""


def credit_cost(frame_bytes: int) -> int:
    """Even the smallest frame costs something, which bounds their number."""
    return max(frame_bytes, 256)


class Cancel(NamedTuple):
    """Abandon all commands given so far."""


class Close(NamedTuple):
    """Close the node and exit."""


class Published(NamedTuple):
    """An answer to a command: perhaps a frame of outputs, and how far the command has come with them."""

    outcome: int
    done: int = 0
    extra: int = 0
    frame: tuple[int, int, int, int] | None = None
    """Offset, length, size with all its blocks, and number of items."""
    ports: bytes | None = None
    groups: tuple[bytes, ...] = ()
    letters: dict[int, dict[str, Any]] | None = None
    origins: Indices | None = None
    """From a keyed node: for each output, the index of its input in the command."""
    failure: Failure | None = None
    busy_s: float = 0.0
    private_bytes: int = 0
    skipped: int | None = None
    """The position of an input that has just become a dead letter."""
    digest: int | None = None
    checksums: Indices | None = None
    """From a keyed node with state: one for each output, so that any other set of workers can be checked."""
    state_bytes: int = 0
    """The size of a snapshot, with what of it lies in files."""
    dropped: list[int] | None = None
    """For each node of the chain, how many of the head's outputs ended there. `extra` counts these too."""
    costs: list[Cost] | None = None
    """For each node of the chain, if the command was timed."""


class Blocked(NamedTuple):
    """The interceptor holds an item that its credit does not cover."""

    port: int
    size: int
    credits: int
    """How many `Credit`s it has had. If another is on its way, this message is out of date."""


class GaveBack(NamedTuple):
    """The interceptor is held up by a slow item. It does only this many inputs of its command, and no queued work."""

    keep: int
    busy_s: float


class Repeated(NamedTuple):
    """A source has given again all the outputs that it had given for its command. Its next may be long in coming."""


class Broken(NamedTuple):
    """The node could not be loaded, opened or closed."""

    failure: Failure


class Begin(NamedTuple):
    """From the caller: abandon any epoch under way and start this one."""

    serial: int
    job: str
    epoch: int
    seed: int
    iterated: bool
    saved: dict[str, Any] | None
    awaited: tuple[int, ...] = ()
    """The caller is to be told when these nodes have come back to where the saved state has them."""


class Pause(NamedTuple):
    """From the caller: its loop was left, so start no more work."""


class Consumed(NamedTuple):
    """From the caller: its answer to its oldest command. Its loop may own arrays that lie in the command's frames."""

    done: int
    kept: int | None = None
    """If so, a number for the command."""
    returned: Sequence[int] = ()
    """The commands whose frames need no longer be kept."""


class Commit(NamedTuple):
    """From the caller: the last cut is on disk."""


class Began(NamedTuple):
    """To the caller: what follows belongs to the epoch that `Begin` asked for under this number."""

    serial: int


class CaughtUp(NamedTuple):
    """To the caller: the nodes that it awaits have repeated all that they had done."""


class Skipped(NamedTuple):
    """To the caller: an item was skipped."""

    fields: dict[str, Any]


class Restarted(NamedTuple):
    """To the caller: a line for the log."""

    text: str


class Drained(NamedTuple):
    """To the caller: every node has ended, and the sinks wait for a last checkpoint."""


class Closed(NamedTuple):
    """To the caller, last of all: any error from setting up or closing a node."""

    error: Failure | Exception | None


class Ended(NamedTuple):
    error: Failure | Exception | None


KINDS: tuple[type[tuple[Any, ...]], ...] = (
    Command,
    Credit,
    Cancel,
    Close,
    Published,
    Blocked,
    GaveBack,
    Broken,
)
KINDS += (
    Repeated,
    Begin,
    Pause,
    Consumed,
    Commit,
    Began,
    CaughtUp,
    Skipped,
    Restarted,
    Drained,
    Ended,
    Closed,
)
Message = tuple[Any, ...]
