"""`Fuse`: several cheap steps in one interceptor."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, Unpack

from headrace.engine import (
    Chain,
    Context,
    EndOfStream,
    Flow,
    GraphError,
    Job,
    Node,
    NodeOptions,
    Options,
    Reject,
    Transform,
    check_contract,
    compose,
    duplicate,
    is_plain_transform,
    items_of,
    outputs_of,
)

from .functions import Folding

_CALL_SHIFT = 48


class _StepContext(Context):
    """A step has no positions of its own: its n-th call for one input is told apart in the high bits."""

    def __init__(self, outer: Context, number: int) -> None:
        self._outer = outer
        self.name = f"{outer.name}/{number}"
        self.replica, self.workers, self.job = outer.replica, outer.workers, outer.job
        self.calls = 0

    epoch = property(lambda self: self._outer.epoch)
    seed = property(lambda self: self._outer.seed)

    @property
    def position(self) -> int:
        return self._outer.position % (1 << _CALL_SHIFT) + (self.calls << _CALL_SHIFT)


class Fuse[In, Out](Node[In, Out]):
    """Runs a chain, such as `Map(f) | Filter(g)`, as one node. Options go on the `Fuse`, not on its steps.

    Items pass from step to step as they are, without a copy.
    """

    def __new__(cls, chain: Any = None, **options: Unpack[NodeOptions]) -> Fuse[In, Out]:
        simple = isinstance(chain, Chain) and all(map(_is_simple, chain.nodes))
        return super().__new__(_FusedTransforms if simple else cls)

    def __init__(self, chain: Chain[In, Out] | Node[In, Out], **options: Unpack[NodeOptions]) -> None:
        super().__init__(**options)
        if isinstance(chain, Flow) or not isinstance(chain, Chain | Node):
            raise GraphError("Fuse takes steps without a source, such as Map(f) | Filter(g)")
        self.chain = chain if isinstance(chain, Chain) else Chain[In, Out]((chain,))
        steps = self.chain.nodes
        for step in steps:
            who = f"{step.default_name()} in a Fuse"
            check_contract(step, who)
            if step.is_async or (
                isinstance(step, Folding) and (step.node_options.key or self.node_options.key)
            ):
                raise GraphError(
                    f"{who}: an async step, or one with a state for each key, needs its own node"
                )
            if dataclasses.replace(step.node_options, name=None, borrow=False) != Options():
                raise GraphError(f"{who} has options; give them to the Fuse")
            if (
                isinstance(step, Flow)
                or not step.outputs
                or step.input_policy
                or type(step).commit is not Node.commit
                or (len(step.outputs) > 1 and step is not steps[-1])
            ):
                raise GraphError(
                    f"{who}: a source, a sink, a join or a step with named outputs needs its own node"
                )
        self.outputs = steps[-1].outputs
        self.stateless = all(step.stateless and step.input_limit is None for step in steps)
        self.single_worker = any(step.single_worker for step in steps)
        self.keeps_items = not self.stateless
        self.shared_folders = tuple(folder for step in steps for folder in step.shared_folders)
        self.deterministic = all(step.deterministic for step in steps)
        self.draws_random = any(step.draws_random for step in steps)

    def settings(self) -> Mapping[str, object]:
        return {"steps": [(type(step).__name__, dict(step.settings())) for step in self.chain.nodes]}

    def with_options(self, **options: Unpack[NodeOptions]) -> Self:
        return type(self)(self.chain, **{**vars(self.node_options), **options})

    @contextlib.contextmanager
    def claim(self, job: Job) -> Iterator[None]:
        with contextlib.ExitStack() as claims:
            for step in self.chain.nodes:
                claims.enter_context(step.claim(job))
            yield

    def open(self, ctx: Context) -> None:
        ctx.unrepeatable = "its steps share one position; give the step a node of its own"
        self._steps = [(copy.copy if step.stateless else duplicate)(step) for step in self.chain.nodes]
        self._contexts = [_StepContext(ctx, number) for number in range(len(self._steps))]
        self._taken = [0] * len(self._steps)
        self._first_open = 0
        """The steps before this one feed nothing any more."""
        with contextlib.ExitStack() as opened:
            for step, context in zip(self._steps, self._contexts, strict=True):
                step.open(context)
                opened.callback(step.close)
            self._opened = opened.pop_all()

    def process(self, item: In) -> Iterable[Out]:
        for context in self._contexts:
            context.calls = 0
        return self._feed(0, (item,))

    def finish(self) -> Iterator[Out]:
        for context in self._contexts:
            context.calls = 0
        for number, step in enumerate(self._steps):
            if number >= self._first_open:
                with contextlib.suppress(EndOfStream):
                    yield from self._feed(number + 1, outputs_of(step.finish()))

    def snapshot(self) -> Any:
        return [None if step.stateless else step.snapshot() for step in self._steps], self._taken

    def restore(self, state: Any) -> None:
        states, self._taken = state
        self._first_open = 0
        for step, step_state in zip(self._steps, states, strict=True):
            if not step.stateless:
                step.restore(step_state)

    def close(self) -> None:
        self._opened.close()

    def _feed(self, number: int, items: Iterable[Any]) -> Iterator[Any]:
        if number == len(self._steps):
            yield from items
            return
        step = self._steps[number]
        for item in items_of(items):
            if type(item) is Reject:
                yield item
            else:
                try:
                    if step.input_limit != 0:
                        yield from self._feed(number + 1, outputs_of(step.process(item)))
                        self._contexts[number].calls += 1
                        self._taken[number] += 1
                    if self._taken[number] == step.input_limit:
                        raise EndOfStream
                except EndOfStream:
                    self._first_open = max(self._first_open, number)
                    raise


def _is_simple(step: Node[Any, Any]) -> bool:
    return is_plain_transform(step) and type(step).finish is Node.finish and step.input_limit is None


class _FusedTransforms[In, Out](Transform[In, Out], Fuse[In, Out]):
    """Steps with at most one output each are one such step."""

    finish = Node.finish  # type: ignore[assignment]

    def default_name(self) -> str:
        return "Fuse"

    def open(self, ctx: Context) -> None:
        super().open(ctx)
        applies = [step.apply for step in self._steps]  # type: ignore[attr-defined]
        self.apply = self._composed = compose(applies)  # type: ignore[method-assign, assignment]  # spares a call for each item

    def apply(self, item: Any) -> Any:
        return self._composed(item)
