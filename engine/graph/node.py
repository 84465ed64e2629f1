"""The contract between the engine and a node kind.

The object that the user builds is only a description. Each interceptor works on a copy, and calls it in this
order: `open`, then for each epoch `restore`, `process` for each item, and `finish`; at last `close`.
`snapshot` and `commit` come between two calls of `process`, never inside one.

Nothing is promised after a crash: `close` is not called, and a new copy is opened, restored from the last
snapshot, and given the same items again.
"""

import contextlib
import contextvars
import copy
import dataclasses
import enum
import os
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, Unpack

import numpy as np

from headrace.storage import HeadraceError

from .inputs import InputPolicy, MessageType
from .options import NodeOptions, Options

SKIP: Any = object()
"""What a `Transform` returns to emit nothing."""
MOST_PORTS = 255
_ITERABLES: set[type] = set()
"""The types that `outputs_of` has let pass, which spares asking again."""


class EndOfStream(Exception):
    """Raised by `process` to take no more input. This is how a source ends. `finish` still runs."""


@dataclass(slots=True)
class To:
    """An output for the named port."""

    port: str
    item: Any


@dataclass(slots=True)
class Many:
    """Several small outputs at once, which spares the engine a look at each.

    `items` is a list, range, array or other sequence. Slices of it are pickled, and the reader iterates over those.
    The items must share nothing mutable with each other, and the node must never touch them again. For a keyed
    reader the slices are taken apart by `divide`.
    """

    items: Sequence[Any]


@dataclass(slots=True)
class Reject:
    """An output that stands for a bad part of the input, such as one row of a block. It follows `on_error`."""

    item: Any
    error: Exception


SIGNALS = frozenset({To, Many, Reject})
"""The types of outputs that are no items."""


class Chaining(enum.Flag):
    """What a stateless kind tells the planner about sharing a process with the nodes beside it."""

    NONE = 0
    FOLLOWS = enum.auto()
    """It is a `Transform` that holds nothing but its function, so it may move into its writer's processes."""
    ONE_FOR_ONE = enum.auto()
    """It never drops an item."""
    NEEDS_POSITION = enum.auto()
    """It reads `ctx.position`."""
    ANY_WORKERS = enum.auto()
    """It runs none of the user's code and was given no `workers`, so it may take those of the step after it."""


class Event(NamedTuple):
    """Why `process` is called, for a node that has an input policy which `is_racing`."""

    type: MessageType = MessageType.DATA_IS_READY
    peer: str | None = None
    """The node that sent the item, has processed one of ours, or has ended. None stands for the carrier."""
    returns: bool = False
    """The item comes back round a cycle that begins at this node's first port."""


@dataclass
class Job:
    """One piece of work, which may take several runs of a program when it has a checkpoint."""

    id: str
    checkpointed: bool = False
    resumed: bool = False
    finished: bool = False
    attempt: int = 0
    """Rises with each resume. A process of an earlier attempt may live on, cut off, and must change no output."""
    replaces: str | None = None
    """After `restart=True`: the id of the job that the checkpoint held. Its output may be removed."""
    workers: dict[str, int] = field(default_factory=dict)
    """The most workers that each node has in this run, by its name."""
    pinned: dict[str, bytes] = field(default_factory=dict)
    """What the job saw when it first started. `claim` adds to it; it reaches every interceptor and every resume."""


@dataclass
class Context:
    """Where a copy of a node runs. `epoch`, `seed`, `event` and `position` are current whenever they are read."""

    name: str
    replica: int
    workers: int
    job: Job
    epoch: int = 0
    seed: int = 0
    locate: Callable[[], int] = field(default=lambda: 0, repr=False)
    inputs: tuple[str, ...] = ()
    """The names of the nodes that feed this one."""
    ports: tuple[str, ...] = ()
    """Its outputs. For a node that takes messages these are the names of its readers."""
    event: Event = Event()  # noqa: RUF009 - immutable
    unrepeatable: str | None = None
    """Why a position may stand for another item after a resume, if it may."""
    read_past: Callable[[Iterable[object], int], None] = field(default=lambda *_: None, repr=False)
    """For `restore` in a source that starts over: take the first so many of these outputs, which must be those that
    the snapshot covers. Raises `ReplayError` if they are fewer, or others."""
    key: Callable[[Any], Any] | None = field(default=None, repr=False)
    """The node's key function. For the item in hand it gives what the writer found, without calling the user's."""
    at_work: Callable[[], Context] | None = field(default=None, repr=False)
    """Gives the context of the node that is running now, of those that share this one's process."""

    @property
    def position(self) -> int:
        """The index, within this epoch's input, of the item that `process` is working on."""
        return self.locate()

    def rng(self, *path: int) -> np.random.Generator:
        """A generator fixed by the seed, the epoch, the node's name and `path` (such as `ctx.position`)."""
        spawn_key = (self.epoch, zlib.crc32(self.name.encode()), *path)
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=spawn_key))


current_context: contextvars.ContextVar[Context] = contextvars.ContextVar("headrace context")
"""Holds the interceptor's context while it calls its node on an input."""
current_position: contextvars.ContextVar[int] = contextvars.ContextVar("headrace position")
"""Set for a concurrent call only."""


def running_context() -> Context | None:
    ctx = current_context.get(None)
    return ctx if ctx is None or ctx.at_work is None else ctx.at_work()


def item_id() -> str:
    """Inside a step: a UUID for this node's work on the item in hand, as an idempotency key.

    It is the same on every retry, replay and resume, and differs between items, nodes, epochs and jobs.
    """
    if (ctx := running_context()) is None:
        raise HeadraceError("item_id() can only be called inside a step")
    if ctx.unrepeatable is not None:
        raise HeadraceError(f"item_id() cannot tell the items of node {ctx.name!r} apart: {ctx.unrepeatable}")
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{ctx.job.id}/{ctx.epoch}/{ctx.position}/{ctx.name}"))


class Node[In, Out]:
    """A step of a graph. A kind sets `stateless = True`, or defines `snapshot` and `restore`."""

    stateless: bool = False
    outputs: tuple[str, ...] = ("out",)
    """The output ports; a bare output goes to the first. A sink has none."""
    input_limit: int | None = None
    """The node takes no more items than this in an epoch."""
    state_period: int = 1
    """The state is smallest after each so many inputs, which is when the engine prefers to take a snapshot."""
    input_policy: InputPolicy | None = None
    """How its inputs are taken, unless they are those of one edge, as they come."""
    is_async: bool = False
    """`apply` returns an awaitable."""
    single_worker: bool = False
    """The results would depend on the number of workers, so `workers` and `key` are refused."""
    survives_errors: bool = False
    """A failed `process` leaves the state sound, so `on_error`, `retries` and `timeout` are allowed."""
    keeps_items: bool = False
    """Items stay in the state, so `borrow` is refused. A borrowed view lasts only until the next `snapshot`."""
    draws_random: bool = True
    """`process` may use the global generators, so the engine spends time on making them repeat."""
    deterministic: bool = False
    """Its outputs follow from its inputs and state alone, so the engine does not check the content of a replay."""
    runs_in_caller: Literal["never", "if unpicklable", "always"] = "never"
    shared_folders: tuple[os.PathLike[str], ...] = ()
    """Folders that all hosts of a cluster must see. They exist once `claim` is held."""
    chaining: Chaining = Chaining.NONE
    input_share: float | None = None
    """For a kind with many outputs for an input: the largest share of all its work that one input holds, if known."""
    input_encoder: Callable[[Any], Any] | None = None
    """A part of its work that its writer's workers may do for it. The function returns the item itself, or what is
    to stand for it, always the same. It neither fails nor changes or keeps the item. Bytes that it makes arrive as
    an `EncodedRow`, or a frame of them as `EncodedRows`. The node must give the same result for either form."""
    make_batch: Callable[[Iterator[Any]], Any] | None = None
    """For a kind that gives one output for each `state_period` inputs, and is then as it was at the start: a function
    that gives the same from an iterator over those. Its writer's workers may call it, in place of `process`. If the
    iterator ends early, it returns a list of inputs that are as good as those it took."""
    node_options: Options = Options()

    def __init__(self, **options: Unpack[NodeOptions]) -> None:
        self.node_options = Options(**options)

    def with_options(self, **options: Unpack[NodeOptions]) -> Self:
        """A copy with some options changed, for kinds whose constructor does not pass them on."""
        changed = copy.copy(self)
        changed.node_options = dataclasses.replace(self.node_options, **options)
        return changed

    def __or__[Next](self, other: Node[Out, Next] | Chain[Out, Next]) -> Chain[In, Next]:
        return Chain[In, Out]((self,)) | other

    def default_name(self) -> str:
        return type(self).__name__

    def settings(self) -> Mapping[str, object]:
        """Plain values that must be the same for saved state to be resumed. Called in the caller."""
        return {}

    def given(self) -> Mapping[str, object]:
        """The functions and values that must be the same on a resume, by what to call them in a message.

        These are the functions among its attributes or, if a user's kind has no `settings`, all its attributes.
        """
        says_what_counts = defines(self, "settings") or type(self).__module__.startswith("headrace.")
        return {
            f"the attribute {name!r}": value
            for name, value in vars(self).items()
            if callable(value) or isinstance(value, Chain) or not (says_what_counts or hasattr(Node, name))
        }

    def claim(self, job: Job) -> contextlib.AbstractContextManager[object]:
        """Held by the caller from before any process starts until all are gone, say to lock a folder."""
        return contextlib.nullcontext()

    def open(self, ctx: Context) -> None:
        """Acquire resources."""

    def process(self, item: In) -> Iterable[Out] | None:
        """Yield the outputs for one item."""
        raise NotImplementedError

    def process_frame(self, items: Sequence[In]) -> Iterable[Out] | None:
        """Optionally do for many items at once exactly what `process` does for each.

        The engine chooses between the two, and cuts frames as it likes.
        """
        raise NotImplementedError

    def may_skip(self, item: In) -> bool:
        """Whether `on_error="skip"` may make a dead letter of this input, on which the node has failed."""
        return True

    def finish(self) -> Iterable[Out] | None:
        """Yield what is left at the end of the input. Not called after an error or a `break`."""
        return None

    def snapshot(self) -> Any:
        """The state, as a picklable value. It is pickled at once, so it need not be a copy."""
        raise NotImplementedError

    def restore(self, state: Any) -> None:
        raise NotImplementedError

    def commit(self, state: Any) -> None:
        """The job will never go back before this snapshot: publish what it covers. May be repeated."""

    def close(self) -> None:
        """Release resources."""


class Transform[In, Out](Node[In, Out]):
    """A node with at most one output for each input, which the engine runs faster than a generator."""

    def apply(self, item: In) -> Out:
        """The output for one item, or `SKIP`."""
        raise NotImplementedError

    def process(self, item: In) -> Iterable[Out]:
        output = self.apply(item)
        return () if output is SKIP else (output,)


@dataclass(frozen=True)
class Chain[In, Out]:
    """Steps joined with `|` that have no source yet."""

    nodes: tuple[Node[Any, Any], ...]

    def __or__[Next](self, other: Node[Out, Next] | Chain[Out, Next]) -> Chain[In, Next]:
        return Chain(self.nodes + steps_of(other))


def steps_of(piece: Node[Any, Any] | Chain[Any, Any]) -> tuple[Node[Any, Any], ...]:
    if isinstance(piece, Chain):
        return piece.nodes
    if isinstance(piece, Node):
        return (piece,)
    raise TypeError(
        f"expected a node, such as Map(fn), but got {piece!r}; to join flows use Zip, Merge or Mix"
    )


def is_plain_transform(node: Node[Any, Any]) -> bool:
    """Whether `apply` says all that the node does with an item."""
    return type(node).process is Transform.process


def defines(node: Node[Any, Any], method: str) -> bool:
    """Whether the node's kind overrides one of the optional methods."""
    return getattr(type(node), method) is not getattr(Node, method)


def items_of(outputs: Iterable[Any]) -> Iterator[Any]:
    """The items in these outputs, whatever their ports. A `Reject` stays as it is."""
    for output in outputs:
        item = output.item if type(output) is To else output
        if type(item) is Many:
            yield from item.items
        elif item is not SKIP:
            yield item


def divide(items: Any, shares: Sequence[Any]) -> Sequence[Any]:
    """A sequence of the items at each array of places. One with a method `divided(shares)` makes them itself."""
    if hasattr(items, "divided"):
        return items.divided(shares)  # type: ignore[no-any-return]
    if isinstance(items, np.ndarray):
        return [items[places] for places in shares]
    item_at = list(items).__getitem__
    return [list(map(item_at, places.tolist())) for places in shares]


def outputs_of[T](result: Iterable[T] | None) -> Iterable[T]:
    """The outputs in what `process`, `process_frame` or `finish` has returned."""
    if type(result) not in _ITERABLES:
        if isinstance(result, Mapping | str | bytes | bytearray):
            raise TypeError(
                f"the node returned a {type(result).__name__}, whose parts would be taken for its outputs; "
                "yield it instead, or return a list"
            )
        _ITERABLES.add(type(result))
    return () if result is None else result
