"""What a step's function carries with it: the arguments of a `partial` or a `Setup`, a closure, an object."""

import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ..world.bytecode import uses
from ..world.definitions import closure_of
from ..world.modules import is_own
from ..world.reach import LEAVES, Reach
from .node import Chain, Node

_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
"""Which of these a function carries is a value, though what they do is code."""

_MOST_SEARCHED, _MOST_PARTS = 1000, 64

Parts = Iterator[tuple[str, object]]


def given_values(node: Node[Any, Any], initializer: object) -> tuple[dict[str, object], list[object]]:
    """The values that the node was given, by what to call them, and the functions and classes among its parts."""
    values: dict[str, object] = {}
    definitions: dict[int, object] = {}
    waiting: list[tuple[str, object]] = [("", node), *([("", initializer)] if initializer else [])]
    for label, value in waiting:
        is_code = callable(value) or isinstance(value, Node | Chain | types.ModuleType)
        if label and (not is_code or isinstance(value, _NAMED) or hasattr(value, "__wrapped__")):
            while label in values:
                label += "'"
            values[label] = value
        if id(value) not in definitions:
            definitions[id(value)] = type(value) if isinstance(value, Node) else value
            if is_code:
                waiting += _node_parts(value) if isinstance(value, Node | Chain) else _parts(value)
    return values, list(definitions.values())


def _node_parts(node: Node[Any, Any] | Chain[Any, Any]) -> Parts:
    if isinstance(node, Chain):
        yield from (("", step) for step in node.nodes)
        return
    if node.node_options.key is not None:
        yield "", node.node_options.key
    yield from (("" if callable(value) else label, value) for label, value in node.given().items())


def _parts(function: Any) -> Parts:
    if isinstance(function, types.FunctionType):
        for name, value in closure_of(function):
            if is_own(function.__globals__.get("__name__")) or callable(value):
                yield f"the variable {name!r}", value
        if "<" in function.__qualname__:  # elsewhere, defaults are constants of the code
            yield from ((f"the default of {name!r}", value) for name, value in _defaults(function))
    elif isinstance(function, types.MethodType | types.BuiltinMethodType):
        owner = function.__self__
        yield "", getattr(function, "__func__", None)
        if _has_attributes(owner):
            yield from _attributes(owner)
        elif not isinstance(owner, types.ModuleType | types.NoneType):
            yield "the method's object", owner
    elif isinstance(function, functools.partial):
        yield "", function.func
        yield from ((f"argument {number}", value) for number, value in enumerate(function.args, 1))
        yield from ((f"the argument {name!r}", value) for name, value in function.keywords.items())
    elif _has_attributes(function):
        yield from _attributes(function)
    elif not isinstance(function, type | types.ModuleType):
        wrapped = getattr(function, "__wrapped__", None)
        yield ("", wrapped) if wrapped else (f"the {type(function).__name__}", [function])


def _has_attributes(value: object) -> bool:
    """Whether the value is an object of the user's or of ours, whose attributes are worth naming one by one."""
    module = type(value).__module__
    return (
        hasattr(value, "__dict__")
        and (is_own(module) or module.startswith("headrace."))
        and not isinstance(value, type)
    )


def _attributes(owner: object) -> Parts:
    yield "", type(owner)
    state = owner.__getstate__()
    if isinstance(state, dict):
        yield from ((f"the attribute {name!r}", value) for name, value in state.items())
    elif state is not None:
        yield f"the {type(owner).__name__}", state


def _defaults(function: types.FunctionType) -> Parts:
    code, defaults = function.__code__, function.__defaults__ or ()
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def state_holders(function: object, only_uncopied: bool = False) -> list[Any]:
    """The objects with `snapshot()` and `restore(state)` that the function is, or carries, or names.

    `only_uncopied` leaves out those that a deep copy of it would have copies of.
    """
    holders, seen, waiting = [], set(), [(function, False)]
    for value, uncopied in itertools.islice(waiting, _MOST_SEARCHED):
        if (
            type(value) in LEAVES
            or id(value) in seen
            or issubclass(type(value), type | Node | types.ModuleType)
        ):
            continue
        seen.add(id(value))
        parts: list[object] = []
        if takes(value, "snapshot") and takes(value, "restore", None):
            holders += [value] if uncopied or not only_uncopied else []
        elif type(value) is types.MethodType:
            parts += value.__self__, value.__func__
        elif type(value) is functools.partial:
            parts += value.func, *value.args, *value.keywords.values()
        elif type(value) is types.FunctionType:
            parts += (part for _, part in (*closure_of(value), *_defaults(value)))
            if is_own((home := value.__globals__).get("__name__")):
                parts += (home[name] for name in uses(value.__code__).globals if name in home)
            uncopied = True
        elif type(value) in (dict, list, tuple):
            parts += itertools.islice(value.values() if type(value) is dict else value, _MOST_PARTS)  # type: ignore[call-overload]
        elif is_own(type(value).__module__):
            parts += itertools.islice(getattr(value, "__dict__", {}).values(), _MOST_PARTS)
        waiting += ((part, uncopied) for part in parts)
    return holders


def takes(owner: object, method: str, *arguments: object) -> bool:
    """Whether the object has such a method. A column or a price may have its name, or a method for something else."""
    if issubclass(type(owner), type) or not inspect.isroutine(inspect.getattr_static(owner, method, None)):
        return False
    try:
        inspect.signature(getattr(owner, method)).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # native code need not tell its signature
        pass
    return True


def values_read(definitions: Iterable[object]) -> list[object]:
    """The globals, class attributes and closures of the user's code that these functions and classes can come to."""
    reach = Reach(definitions)
    attributes = [
        value for cls in reach.classes for name, value in vars(cls).items() if not name.startswith("__")
    ]
    return [
        *reach.globals.values(),
        *attributes,
        *(value for each in reach.functions for _, value in closure_of(each)),
    ]
