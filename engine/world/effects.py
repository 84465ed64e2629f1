"""What a function may do besides turning its argument into its result, as far as its code shows.

The planner asks this before it lets a step move between processes. Every answer errs towards "it may".
"""

import datetime
import dis
import enum
import functools
import logging
import numbers
import operator
import pathlib
import re
import struct
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .bytecode import nested, uses
from .definitions import cell_contents
from .modules import is_own, is_own_function
from .reach import Reach

_FORGETFUL = (sys.stdlib_module_names - {"random"}) | {"headrace", "numpy", "orjson", "PIL"}
"""Libraries whose functions remember nothing from one call to the next that would change a result."""
_CLOSED = frozenset(
    {"builtins", "collections", "datetime", "functools", "itertools", "math", "operator", "_operator"}
    | {"json", "orjson", "re", "string", "unicodedata", "zlib"}
)
"""Those that also return nothing but new objects, and no arrays."""
_REFLECTION = {"globals", "vars", "eval", "exec", "getattr", "setattr", "__dict__", "__import__"}
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
_UNCHANGING = (
    *(str, bytes, numbers.Number, types.NoneType),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
    re.Pattern,
    enum.Enum,
    pathlib.PurePath,
    range,
    slice,
    struct.Struct,
    logging.Logger,
    np.dtype,
    np.generic,
    operator.attrgetter,
    operator.itemgetter,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MemberDescriptorType,
)
_WAITING = {"sleep", "wait", "acquire", "recv", "urlopen", "communicate", "result"}
_CACHE = type(functools.cache(len))
_MOST_DEPTH = 8


class Effects:
    """The effects of some functions, and of all the user's code that they can reach."""

    def __init__(self, functions: Iterable[object]) -> None:
        self._roots = list(functions)
        self._reach = Reach(self._roots)

    @property
    def remembers(self) -> bool:
        """Whether it assigns a global or a variable of an outer function, or has a cache of its own."""
        caches = (each for each in self._reach.objects if type(each) is _CACHE)
        return any(is_own(cache.__module__) for cache in caches) or any(
            map(_rebinds, (function.__code__ for function in self._reach.functions))
        )

    @property
    def may_remember(self) -> bool:
        """Whether it can reach anything that a call might change, a random generator included."""
        reach = self._reach
        return (
            "random" in reach.reads
            or self._assigns_attributes()
            or not all(_is_among(name, _FORGETFUL) for name in reach.imports)
            or not all(_is_constant(value, _FORGETFUL) for value in self._values())
        )

    @property
    def is_closed(self) -> bool:
        """Whether its result can hold nothing that may change, but for parts of its argument and what it makes."""
        return (
            not self.remembers
            and _REFLECTION.isdisjoint(self._reach.reads)
            and not (self._reach.imports or self._assigns_attributes())
            and all(_is_constant(value, _CLOSED) for value in self._values())
        )

    @property
    def may_wait(self) -> bool:
        """Whether it names a call that usually waits."""
        names = {each.__name__ for each in self._reach.objects if type(each) is types.BuiltinFunctionType}
        return not _WAITING.isdisjoint(self._reach.reads | names)

    def names(self, name: str) -> bool:
        return name in self._reach.reads

    def reaches(self, *things: Any) -> bool:
        """Whether it can come to one of these functions or classes, itself or through a library that knows them."""
        names, ids = {thing.__name__ for thing in things}, set(map(id, things))
        return not names.isdisjoint(self._reach.reads) or any(
            id(each) in ids
            or (type(each) is types.FunctionType and not names.isdisjoint(each.__code__.co_names))
            for each in self._reach.objects
        )

    def _assigns_attributes(self) -> bool:
        functions = (each for each in self._reach.functions if each.__name__ not in _CONSTRUCTORS)
        return any(uses(function.__code__).writes for function in functions)

    def _values(self) -> Iterator[object]:
        yield from self._roots
        yield from self._reach.globals.values()
        for function in self._reach.functions:
            yield from _carried(function)
        for cls in self._reach.classes:
            if issubclass(cls, tuple):
                yield from getattr(cls, "_field_defaults", {}).values()
            elif not issubclass(cls, enum.Enum):
                yield from (value for name, value in vars(cls).items() if not name.startswith("__"))


def _rebinds(code: types.CodeType) -> bool:
    return any(
        step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for each in nested(code)
        for step in dis.get_instructions(each)
    )


def _carried(function: types.FunctionType) -> Iterator[object]:
    yield from vars(function).values()
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        yield from cell_contents(cell) or ()


def _is_among(module: object, libraries: frozenset[str]) -> bool:
    parts = str(module).split(".")
    return is_own(module) or (parts[0] in libraries and "random" not in parts)


def _is_constant(value: Any, libraries: frozenset[str], depth: int = _MOST_DEPTH) -> bool:
    """What the user's own functions and classes hold is judged apart, since `Reach` lists them."""

    def all_constant(parts: Iterable[object]) -> bool:
        return depth > 0 and all(_is_constant(part, libraries, depth - 1) for part in parts)

    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        return all_constant(value)
    if issubclass(kind, types.ModuleType):
        return _is_among(value.__name__, libraries)
    if kind is types.FunctionType:
        module = value.__globals__.get("__name__")
        return is_own_function(value) or (_is_among(module, libraries) and all_constant(_carried(value)))
    if issubclass(kind, type) or kind in (np.ufunc, type(np.sum)):
        return _is_among(getattr(value, "__module__", None), libraries)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return all_constant([value.__self__, getattr(value, "__func__", None)])
    if kind is functools.partial:
        return all_constant([value.func, *value.args, *value.keywords.values()])
    if kind in (object, property, staticmethod, classmethod) or issubclass(kind, _UNCHANGING):
        return True
    # Its own methods leave such an object as it is, but a step that is given it might not.
    is_settled = is_own(kind.__module__) and kind.__base__ is object and hasattr(value, "__dict__")
    return libraries is _FORGETFUL and is_settled and all_constant(vars(value).values())
