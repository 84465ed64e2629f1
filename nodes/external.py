"""Datasets that the embedding program supplies. A graph names one by a token and a selector.

The registry belongs to the caller's process. A carrier looks the token up once, when it is made, and its
interceptors get the provider. Saved state holds neither token nor provider, so a resume may bring new ones.
"""

import contextlib
import copy
import dataclasses
import itertools
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, Unpack

import orjson

from headrace.engine import Code, Context, EndOfStream, GraphError, Job, NodeOptions, SourceNode, StatusError

from .functions import build

TOKEN_BYTES = 16
_JSON_TYPES = {"bool": (bool,), "int": (int,), "float": (float, int), "str": (str,)}
_POSITION_METHODS = (("snapshot", "restore"), ("state_dict", "load_state_dict"), ("get_state", "set_state"))


class _Entry(NamedTuple):
    provider: Any
    selector_type: Any


_registry: dict[bytes, _Entry] = {}
"""Each use is a single operation on the dict, so threads need no lock."""


@dataclasses.dataclass(frozen=True)
class Registration:
    """A provider's place in the registry, until `close` or the end of the `with` block."""

    token: bytes = dataclasses.field(repr=False)

    def close(self) -> None:
        """Withdraw the token. Carriers that exist already keep their provider."""
        _registry.pop(self.token, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def register_provider(provider: Any, selector_type: type | None = None) -> Registration:
    """Give a fresh token to a function of the selector, or to an object with `make_dataset(selector)`.

    The selector arrives as bytes, or parsed as `selector_type`: a protobuf message, or a dataclass from JSON.
    """
    if not (callable(provider) or hasattr(provider, "make_dataset")):
        raise GraphError(f"a provider is a function or has make_dataset(selector); got {provider!r}")
    parsable = hasattr(selector_type, "FromString") or dataclasses.is_dataclass(selector_type)
    if selector_type is not None and not (parsable and isinstance(selector_type, type)):
        raise GraphError(f"selector_type must be a protobuf message or a dataclass, not {selector_type!r}")
    token = secrets.token_bytes(TOKEN_BYTES)
    _registry[token] = _Entry(provider, selector_type)
    return Registration(token)


class ExternalDataset(SourceNode[Any]):
    """The items of the dataset that the token's provider makes of the selector."""

    runs_in_caller = "if unpicklable"
    single_worker = True

    def __init__(self, token: bytes, selector: bytes = b"", **options: Unpack[NodeOptions]) -> None:
        super().__init__(**options)
        for what, value in ("token", token), ("selector", selector):
            if not isinstance(value, bytes | bytearray | memoryview):
                raise StatusError(Code.INVALID_ARGUMENT, f"a {what} is bytes, not {type(value).__name__}")
        self.token, self.selector = bytes(token), bytes(selector)
        if len(self.token) != TOKEN_BYTES:
            raise StatusError(
                Code.INVALID_ARGUMENT, f"a token has {TOKEN_BYTES} bytes, not {len(self.token)}"
            )
        self._entry: _Entry | None = None

    def origin(self) -> Any:
        """What a carrier runs: a copy that holds the provider, which the graph itself never does."""
        bound = copy.copy(self)
        bound._entry = _registry.get(self.token)
        return super().origin()._replace(node=bound)

    def settings(self) -> Mapping[str, object]:
        return {"selector": self.selector}

    def claim(self, job: Job) -> contextlib.AbstractContextManager[object]:
        self._found()
        return contextlib.nullcontext()

    def open(self, ctx: Context) -> None:
        provider, selector_type = self._found()
        self._ctx, self._name = ctx, ctx.name
        self._selector = self.selector if selector_type is None else _parse(self.selector, selector_type)
        provider = build(provider)
        self._provide = getattr(provider, "make_dataset", provider)
        self._dataset = self._make_dataset()
        self._iterator: Iterator[Any] | None = None
        self._used: Iterator[Any] | None = None
        self._state: dict[str, Any] = {"count": 0, "ended": False}

    def process(self, item: int) -> Iterable[Any]:
        return self.process_frame((item,))

    def process_frame(self, items: Sequence[int]) -> Iterator[Any]:
        state = self._state
        if not state["ended"]:
            iterator = self._start() if self._iterator is None else self._iterator
            count = 0
            for count, item in enumerate(_in_range(itertools.islice(iterator, len(items))), 1):  # noqa: B007
                yield item
            state["count"] += count
            if count == len(items):
                return
            state["ended"] = True
            self.close()
        raise EndOfStream

    def snapshot(self) -> dict[str, Any]:
        if methods := _position_methods(self._iterator):
            self._state["position"] = methods[0]()
        return self._state

    def restore(self, state: dict[str, Any]) -> None:
        self.close()
        self._state = state
        if state["count"] and not state["ended"]:
            self._start()

    def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        if close := getattr(iterator, "close", None):
            close()

    def _found(self) -> _Entry:
        if self._entry is None:
            raise StatusError(
                Code.INVALID_ARGUMENT,
                f"no provider has the token {self.token.hex()}: it was withdrawn, or never registered "
                "in this process",
            )
        return self._entry

    def _make_dataset(self) -> Any:
        dataset = self._provide(self._selector)
        iterable = isinstance(dataset, Iterable) or callable(dataset) or hasattr(dataset, "__getitem__")
        if not iterable or isinstance(dataset, str | bytes):
            raise StatusError(
                Code.INVALID_ARGUMENT,
                f"a provider must return an iterable of items, or a function that gives one, not "
                f"{type(dataset).__name__}",
            )
        return dataset

    def _start(self) -> Iterator[Any]:
        """A new iterator, brought to where the state says."""
        if self._used is not None and isinstance(self._dataset, Iterator):
            self._dataset = self._make_dataset()
        dataset = self._dataset
        iterator: Iterator[Any] = iter(
            dataset() if callable(dataset) and not isinstance(dataset, Iterable) else dataset
        )
        if iterator is self._used:
            raise StatusError(
                Code.FAILED_PRECONDITION,
                f"the dataset of {self._name!r} gave the iterator of an earlier pass; each pass needs a new one",
            )
        self._iterator = self._used = iterator
        count, methods = self._state["count"], _position_methods(iterator)
        if methods and "position" in self._state:
            methods[1](self._state["position"])
        elif count:
            self._state.pop("position", None)
            self._ctx.read_past(_in_range(iterator), count)
        return iterator


def _parse(selector: bytes, kind: Any) -> Any:
    try:
        if hasattr(kind, "FromString"):
            return kind.FromString(selector)
        values = orjson.loads(selector or b"{}")
        for field in dataclasses.fields(kind):
            allowed = _JSON_TYPES.get(getattr(field.type, "__name__", str(field.type)))
            if allowed and field.name in values and type(values[field.name]) not in allowed:
                raise TypeError(
                    f"{field.name} is {values[field.name]!r}, and not of the type {allowed[0].__name__}"
                )
        return kind(**values)
    except Exception as error:
        raise StatusError(
            Code.INVALID_ARGUMENT, f"the selector is not a valid {kind.__name__}: {error}"
        ) from error


def _position_methods(iterator: object) -> tuple[Any, Any] | None:
    for save, load in _POSITION_METHODS:
        if hasattr(iterator, save) and hasattr(iterator, load):
            return getattr(iterator, save), getattr(iterator, load)
    return None


def _in_range(iterator: Iterator[Any]) -> Iterator[Any]:
    """OUT_OF_RANGE is how an iterator over a status-based interface says that it has ended."""
    try:
        for item in iterator:  # noqa: UP028 - `yield from` would close the iterator along with this one
            yield item
    except StatusError as error:
        if error.code != Code.OUT_OF_RANGE:
            raise
