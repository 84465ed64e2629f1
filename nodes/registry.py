"""Node kinds by name: the built-in ones, and those that other packages declare as entry points."""

import importlib
import importlib.metadata
from typing import Any

from headrace.engine import Code, Flow, Node, StatusError

ENTRY_POINTS = "headrace.kinds"
_registered: dict[str, type[Any]] = {}


def _is_kind(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Node | Flow)


def _built_in(name: str) -> Any:
    package = importlib.import_module("headrace.nodes")
    return kind if name in package.__all__ and _is_kind(kind := getattr(package, name)) else None


def kind_names() -> list[str]:
    built_in = filter(_built_in, importlib.import_module("headrace.nodes").__all__)
    return sorted({*built_in, *_registered, *importlib.metadata.entry_points(group=ENTRY_POINTS).names})


def find_kind(name: str) -> type[Any]:
    """The class of this name. Only the packages that declare the name are imported."""
    declared = [entry.load() for entry in importlib.metadata.entry_points(group=ENTRY_POINTS, name=name)]
    found = list(dict.fromkeys(kind for kind in (_built_in(name), _registered.get(name), *declared) if kind))
    if not found:
        raise StatusError(Code.NOT_FOUND, f"there is no node kind {name!r}; `headrace kinds` lists them")
    if len(found) > 1:
        raise StatusError(Code.ALREADY_EXISTS, f"the name {name!r} stands for several kinds: {found}")
    return _checked(name, found[0])


def register_kind(name: str, kind: type[Any]) -> None:
    """Name a kind for this process. A name that is taken is refused."""
    if (
        name in _registered
        or _built_in(name)
        or importlib.metadata.entry_points(group=ENTRY_POINTS, name=name)
    ):
        raise StatusError(Code.ALREADY_EXISTS, f"there is a node kind {name!r} already")
    _registered[name] = _checked(name, kind)


def _checked(name: str, kind: type[Any]) -> type[Any]:
    if not _is_kind(kind):
        raise StatusError(
            Code.INVALID_ARGUMENT, f"{name!r} is {kind!r}, which is no subclass of Node or Flow"
        )
    return kind
