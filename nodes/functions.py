"""The kinds that call a user's function on each item."""

import copy
import functools
import inspect
import io
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, Unpack

from headrace.engine import (
    SKIP,
    Chaining,
    Context,
    GraphError,
    Node,
    NodeOptions,
    Transform,
    duplicate,
    resource,
    state_holders,
)

from .keys import findable, original
from .state import FunctionState, called_object, refuse_half_a_contract


class Setup[Out]:
    """Stands for `factory(*args, **kwargs)`, which is called once in each interceptor, say to load a model.

    When the interceptor ends, the result is closed if it has `close`, `aclose`, `__exit__` or `__aexit__`.
    """

    def __init__(self, factory: Callable[..., Out], /, *args: Any, **kwargs: Any) -> None:
        self.factory = factory
        self._call = functools.partial(factory, *args, **kwargs)

    def __call__(self, *args: Any) -> Any:
        raise TypeError("a Setup is not called; give it to a node in place of a function")

    def build(self) -> Out:
        built = resource(self, self._call)
        if not isinstance(owner := called_object(built), io.IOBase):  # it may be a standard stream
            resource((self, "the object behind it"), lambda: owner)
        return built


def build(fn: Any) -> Any:
    return fn.build() if isinstance(fn, Setup) else fn


def has_state(fn: object) -> bool:
    if isinstance(fn, Setup):
        return hasattr(fn.factory, "snapshot") and hasattr(fn.factory, "restore")
    return bool(state_holders(fn))


def _is_async(fn: Any) -> bool:
    kind = fn.factory if isinstance(fn, Setup) else type(fn)
    return inspect.iscoroutinefunction(fn) or (
        isinstance(kind, type) and inspect.iscoroutinefunction(kind.__call__)
    )


class Calling[In, Out](Node[In, Out]):
    """A base for kinds around one function. It may be a `Setup`, and may carry objects with state."""

    def __init__(self, fn: Callable[..., Any], *, rng: bool = False, **options: Unpack[NodeOptions]) -> None:
        super().__init__(**options)
        if not callable(fn):
            raise GraphError(f"{type(self).__name__} takes a function, not {fn!r}")
        self.fn = fn
        self._rng = rng
        self._has_state = has_state(fn)
        self.stateless = not self._has_state
        self.is_async = _is_async(fn)
        owners = [fn.factory] if isinstance(fn, Setup) else state_holders(fn) or [called_object(fn)]
        refuse_half_a_contract(type(self).__name__, owners[0])
        self.survives_errors = getattr(
            fn, "survives_errors", all(getattr(owner, "survives_errors", False) for owner in owners)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A function without state may hold large data, which the key groups of an interceptor share."""
        if not self._has_state:
            memo[id(self.fn)] = self.fn
        twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _follows_as(self, kind: type) -> Chaining:
        """A subclass or a `Setup` may hold what a move to another process would lose."""
        if type(self) is not kind or isinstance(self.fn, Setup):
            return Chaining.NONE
        return Chaining.FOLLOWS | Chaining.NEEDS_POSITION if self._rng else Chaining.FOLLOWS

    def default_name(self) -> str:
        fn = self.fn.factory if isinstance(self.fn, Setup) else getattr(self.fn, "func", self.fn)
        name = getattr(fn, "__name__", type(fn).__name__)
        return type(self).__name__ + ("" if name == "<lambda>" else f"({name})")

    def open(self, ctx: Context) -> None:
        fn = build(self.fn)
        self._state = FunctionState(fn)
        if (bool(self._state.holders), _is_async(fn)) != (self._has_state, self.is_async):
            raise GraphError(
                "what the Setup built holds state or is async; give Setup a class that has snapshot and restore, "
                "or an async __call__"
                if isinstance(self.fn, Setup)
                else "an object with state that the function uses must exist before the node is made"
            )
        self.call: Callable[..., Any] = (
            (lambda *args: fn(*args, ctx.rng(0, ctx.position))) if self._rng else fn
        )

    def snapshot(self) -> Any:
        return self._state.snapshot()

    def restore(self, state: Any) -> None:
        self._state.restore(state)


class Map[In, Out](Calling[In, Out], Transform[In, Out]):
    """Emits `fn(item)`."""

    def __init__(self, fn: Callable[..., Out], *, rng: bool = False, **options: Unpack[NodeOptions]) -> None:
        super().__init__(fn, rng=rng, **options)

    @property
    def chaining(self) -> Chaining:  # type: ignore[override]
        return self._follows_as(Map) | (Chaining.ONE_FOR_ONE if type(self) is Map else Chaining.NONE)

    def open(self, ctx: Context) -> None:
        super().open(ctx)
        self.apply = self.call  # type: ignore[method-assign]  # spares a call for each item

    def apply(self, item: In) -> Out:
        return self.call(item)  # type: ignore[no-any-return]


class Filter[In](Calling[In, In], Transform[In, In]):
    """Keeps the items for which `fn(item)` is true."""

    @property
    def chaining(self) -> Chaining:  # type: ignore[override]
        return self._follows_as(Filter)

    def apply(self, item: In) -> In:
        if self.is_async:
            return self._awaited(item)  # type: ignore[return-value]
        call = self.call
        return item if call(item) else SKIP

    async def _awaited(self, item: In) -> In:
        return item if await self.call(item) else SKIP


class FlatMap[In, Out](Calling[In, Out]):
    """Emits each item of `fn(item)`, which may be an endless generator."""

    def __init__(
        self, fn: Callable[..., Iterable[Out]], *, rng: bool = False, **options: Unpack[NodeOptions]
    ) -> None:
        super().__init__(fn, rng=rng, **options)

    def process(self, item: In) -> Iterable[Out]:
        return iter(self.call(item))  # type: ignore[no-any-return]


class Folding[In, Out](Calling[In, Out]):
    """Keeps one state for each key. Each starts as a copy of `initial`."""

    def __init__(
        self, fn: Callable[..., Any], initial: Any, *, rng: bool = False, **options: Unpack[NodeOptions]
    ) -> None:
        super().__init__(fn, rng=rng, **options)
        self.stateless = False
        self._initial = initial
        self._key = self.node_options.key
        self._states: dict[Any, Any] = {}

    def open(self, ctx: Context) -> None:
        super().open(ctx)
        self._key = ctx.key or self.node_options.key

    def given(self) -> Mapping[str, object]:
        return {**super().given(), "the initial state": self._initial}

    def snapshot(self) -> Any:
        return self._states, super().snapshot()

    def restore(self, state: Any) -> None:
        self._states = state[0]
        super().restore(state[1])

    def admit(self, key: Any) -> tuple[Any, Any]:
        """For a key that was not found: what to file it under, and its state."""
        key = findable(key)
        return key, self._states[key] if key in self._states else duplicate(self._initial)


class Scan[In, Out](Folding[In, Out], Transform[In, Out]):
    """`fn(state, item)` returns `(state, output)`."""

    def apply(self, item: In) -> Out:
        call, key_of, states = (
            self.call,
            self._key,
            self._states,
        )  # a call through `self` looks for a method first
        if (state := states.get(key := key_of and key_of(item), SKIP)) is SKIP:
            key, state = self.admit(key)
        states[key], output = call(state, item)
        return output  # type: ignore[no-any-return]


class Reduce[In, Out](Folding[In, Out]):
    """Emits the last `state = fn(state, item)` at the end; with a key, `(key, state)` for each key."""

    def process(self, item: In) -> None:
        call, key_of, states = self.call, self._key, self._states
        if (state := states.get(key := key_of and key_of(item), SKIP)) is SKIP:
            key, state = self.admit(key)
        states[key] = call(state, item)

    def finish(self) -> Iterable[Any]:
        if not self._key:
            return [self._states.get(None, self._initial)]
        return ((original(key), state) for key, state in self._states.items())
