"""Kinds for hand-wired schedules: micro-batches, waves and loops."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Unpack

from headrace.engine import (
    Context,
    GraphError,
    Node,
    NodeOptions,
    NodeState,
    Pick,
    To,
    Transform,
    check_count,
)

from .functions import Calling
from .joins import AsTheyCome, Together


class Waves(Together):
    """Takes as many inputs as the one output edge holds, sends their outputs at once, and waits until all are read."""

    paces_itself = True

    def check(self, name: str, buffers: Sequence[int | None]) -> None:
        if len(buffers) != 1 or buffers[0] is None:
            raise GraphError(f"node {name!r} works in waves, so it needs one output edge, with a buffer")

    def begin(self, node: NodeState) -> None:
        super().begin(node)
        [(self._outlet, self._size)] = [(edge, edge.buffer) for edge in node.outlets if edge.buffer]

    def pick(self, most: int) -> Pick | None:
        taken = self.node.position % self._size
        if not taken and (self._outlet.load or self.node.has_open_work):
            return None
        return super().pick(min(most, self._size - taken))

    def withholds(self) -> bool:
        is_whole = self.node.position % self._size == 0 or self.node.end() is not None
        return not is_whole or self.node.is_running


class Loop(AsTheyCome):
    """Takes what comes round the cycle before anything new."""

    closes_loop = True


def _pass_on(*inputs: Any) -> Any:
    return inputs[0] if len(inputs) == 1 else inputs


class _Firing(Calling[Any, Any]):
    """Fires when every input has an item and every output has credit."""

    input_policy = Together()

    def __init__(
        self,
        fn: Callable[..., Any] | None = None,
        *,
        times: int | None = None,
        **options: Unpack[NodeOptions],
    ) -> None:
        super().__init__(_pass_on if fn is None else fn, **options)
        self.input_limit = (
            None if times is None else check_count(type(self).__name__, "times", times, least=0)
        )

    def default_name(self) -> str:
        return type(self).__name__ if self.fn is _pass_on else super().default_name()

    def settings(self) -> Mapping[str, object]:
        return {"times": self.input_limit}

    def open(self, ctx: Context) -> None:
        super().open(ctx)
        self._ctx = ctx

    def arguments(self, item: Any) -> tuple[Any, ...]:
        count = len(self._ctx.inputs)
        return item if count > 1 else (item,)[:count]


class Compute(_Firing, Transform[Any, Any]):
    """Sends `fn(*inputs)` to every reader. Without inputs it fires `times` times."""

    def apply(self, item: Any) -> Any:
        return self.call(*self.arguments(item))


class Start(Compute):
    """Admits items in waves as large as its one output's buffer: all are sent at once, and all must be processed
    before the next wave begins."""

    input_policy = Waves()
    single_worker = True


class Amplifier(_Firing):
    """A `Compute` that counts its firings k = 0, 1, 2, ...

    It fires `reply_up_per_steps` times on each input. It calls `fn` when k % `run_per_steps` is `run_at_offset`,
    and otherwise passes its input on. It sends the result when k + 1 is a multiple of `send_down_per_steps`.
    """

    def __init__(
        self,
        fn: Callable[..., Any] | None = None,
        run_per_steps: int = 1,
        run_at_offset: int = 0,
        reply_up_per_steps: int = 1,
        send_down_per_steps: int = 1,
        *,
        times: int | None = None,
        **options: Unpack[NodeOptions],
    ) -> None:
        super().__init__(fn, times=times, **options)
        self._period = check_count("Amplifier", "run_per_steps", run_per_steps)
        self._offset = check_count("Amplifier", "run_at_offset", run_at_offset, least=0)
        self._repeats = check_count("Amplifier", "reply_up_per_steps", reply_up_per_steps)
        self._send_every = check_count("Amplifier", "send_down_per_steps", send_down_per_steps)
        if self._offset >= self._period:
            raise GraphError(
                f"Amplifier: run_at_offset={run_at_offset} must be below run_per_steps={run_per_steps}"
            )

    def settings(self) -> Mapping[str, object]:
        return {**super().settings(), "counts": (self._period, self._offset, self._repeats, self._send_every)}

    def process(self, item: Any) -> Iterator[Any]:
        first, inputs = self._ctx.position * self._repeats, self.arguments(item)
        for firing in range(first, first + self._repeats):
            result = (self.call if firing % self._period == self._offset else _pass_on)(*inputs)
            if (firing + 1) % self._send_every == 0:
                yield result


class Cond(Calling[Any, Any]):
    """A while loop for each item: round the body on port "loop" while `fn(item)` holds, then out on "done".

    The body must give one output for each input, in order. Items leave in the order in which they came.
    """

    outputs = ("loop", "done")
    input_policy = Loop()
    single_worker = True
    keeps_items = True

    def __init__(self, fn: Callable[[Any], object], **options: Unpack[NodeOptions]) -> None:
        super().__init__(fn, **options)
        self.stateless = self.survives_errors = False
        self._looping: collections.deque[int] = collections.deque()
        """The numbers of the items that are in the body, in order."""
        self._waiting: dict[int, Any] = {}
        self._entered = self._left = 0

    def open(self, ctx: Context) -> None:
        super().open(ctx)
        self._ctx = ctx

    def process(self, item: Any) -> Iterator[Any]:
        if not self._ctx.event.returns:
            number, self._entered = self._entered, self._entered + 1
        elif self._looping:
            number = self._looping.popleft()
        else:
            raise GraphError("more items came back from the loop's body than went in")
        if self.call(item):
            self._looping.append(number)
            yield item
            return
        self._waiting[number] = item
        while self._left in self._waiting:
            self._left += 1
            yield To("done", self._waiting.pop(self._left - 1))

    def finish(self) -> None:
        if self._looping:
            raise GraphError(f"{len(self._looping)} items did not come back from the loop's body")

    def snapshot(self) -> Any:
        return list(self._looping), self._waiting, self._entered, self._left, super().snapshot()

    def restore(self, state: Any) -> None:
        looping, self._waiting, self._entered, self._left, inner = state
        self._looping = collections.deque(looping)
        super().restore(inner)


class Sink(Node[Any, None]):
    """Counts the items of all its inputs, which `stats()` shows. With `expect`, another count is an error."""

    outputs = ()
    input_policy = AsTheyCome()
    single_worker = True
    draws_random = False

    def __init__(self, expect: int | None = None, **options: Unpack[NodeOptions]) -> None:
        options.setdefault("borrow", True)
        super().__init__(**options)
        self._expect = expect
        self._count = 0

    def process(self, item: Any) -> None:
        self._count += 1

    def finish(self) -> None:
        if self._expect not in (None, self._count):
            raise GraphError(f"the sink expected {self._expect} items, and got {self._count}")

    def snapshot(self) -> int:
        return self._count

    def restore(self, state: int) -> None:
        self._count = state
