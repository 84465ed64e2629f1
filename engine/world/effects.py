"""What a function may do besides turning its argument into its result, as far as its code shows.

The planner asks this before it lets a step move between processes. It sees the user's own code only, and judges
a library by its name and by the names of the calls into it.
"""

import collections
import datetime
import enum
import functools
import itertools
import logging
import numbers
import operator
import pathlib
import re
import struct
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from .bytecode import assigns_attributes, handled_names, rebinds, uses
from .definitions import closure_of
from .modules import is_own, is_own_function
from .reach import Reach

_FORGETFUL = (sys.stdlib_module_names - {"random"}) | {"headrace", "numpy", "orjson", "PIL"}
"""Libraries whose functions remember nothing from one call to the next that would change a result."""
_CLOSED = frozenset(
    {"builtins", "collections", "datetime", "functools", "itertools", "math", "operator", "_operator"}
    | {"json", "orjson", "re", "string", "unicodedata", "zlib"}
)
"""Those that also return nothing but new objects, and no arrays."""
_REFLECTION = {"globals", "vars", "eval", "exec", "setattr", "__dict__", "__import__"}
_CONTAINERS = (dict, list, set, bytearray, collections.deque)
_SCALARS = (str, bytes, numbers.Number, types.NoneType, datetime.date, datetime.time, datetime.timedelta)
_UNCHANGING = (
    *_SCALARS,
    datetime.tzinfo,
    re.Pattern,
    enum.Enum,
    pathlib.PurePath,
    range,
    slice,
    struct.Struct,
    np.dtype,
    np.generic,
    operator.attrgetter,
    operator.itemgetter,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MemberDescriptorType,
)
_WAITING = {"sleep", "wait", "acquire", "recv", "urlopen", "communicate", "result"}
_SETTING = {
    "seed",
    "manual_seed",
    "set_state",
    "setstate",
    "getcontext",
    "setcontext",
    "seterr",
    "set_grad_enabled",
}
_SETTING |= {"chdir", "setlocale", "umask", "setrlimit", "set_default_dtype", "set_num_threads", "alarm"}
_CACHE = type(functools.cache(len))
_MOST_DEPTH = 8
_MOST_VALUES = 1000


class Effects:
    """The effects of some functions, and of all the user's code that they can reach."""

    def __init__(self, functions: Iterable[object], unsettled: Collection[str] = ()) -> None:
        """The globals and attributes with the `unsettled` names may have other values where the functions run."""
        self._roots = list(functions)
        self._reach = reach = Reach(self._roots)
        self._codes = [function.__code__ for function in reach.functions]
        self._is_unsettled = any(name in unsettled for name, _ in self._named_values())

    @property
    def unsettles(self) -> set[str]:
        """The globals and attributes that it assigns, and the names of the containers that it might fill."""
        tables = {name for name, value in self._named_values() if isinstance(value, _CONTAINERS)}
        return tables.union(*(uses(code).writes for code in self._codes))

    @property
    def remembers(self) -> bool:
        """Whether it assigns a global or a variable of an outer function, or has a cache of its own."""
        caches = (each for each in self._reach.objects if type(each) is _CACHE)
        return any(is_own(cache.__module__) for cache in caches) or any(map(rebinds, self._codes))

    @property
    def collects(self) -> bool:
        """Whether it has a container or an attribute in which it may note what it has seen."""
        return self._is_unsettled or bool(self._containers) or self._changes_objects

    @property
    def may_remember(self) -> bool:
        """Whether it can reach anything that a call might change, a random generator included."""
        return (
            self.collects
            or "random" in self._reach.reads
            or not all(_is_among(name, _FORGETFUL) for name in self._reach.imports)
            or not all(_is_constant(value, _FORGETFUL) for value in self._handled)
        )

    @property
    def is_closed(self) -> bool:
        """Whether its result can hold nothing that may change, but for parts of its argument and what it makes."""
        has_arrays = any(type(each) is np.ndarray for each in self._reach.objects)
        return not (
            self.remembers
            or self.collects
            or has_arrays
            or self._reach.imports
            or "getattr" in self._reach.reads
        ) and all(_is_constant(value, _CLOSED) for value in self._handled)

    @property
    def may_wait(self) -> bool:
        """Whether it names a call that usually waits."""
        return self._calls_any(_WAITING)

    @property
    def changes_its_process(self) -> bool:
        """Whether it names a call that changes a setting for all the code in its process."""
        return self._calls_any(_SETTING)

    def disturbs(self, other: Effects) -> bool:
        """Whether it may change something that the other can read."""
        assigned = {
            name
            for code in self._codes
            if rebinds(code) or assigns_attributes(code)
            for name in uses(code).writes
        }
        return not self._containers.isdisjoint(map(id, other._reach.objects)) or any(
            name in assigned for name, _ in other._named_values()
        )

    def reaches(self, *things: Any) -> bool:
        """Whether it can come to one of these objects, itself or through a library's function that names it.

        The only one without a name of its own is `SKIP`.
        """
        names, ids = {getattr(thing, "__name__", "SKIP") for thing in things}, set(map(id, things))
        return not names.isdisjoint(self._reach.reads) or any(
            id(each) in ids
            or (type(each) is types.FunctionType and not names.isdisjoint(each.__code__.co_names))
            for each in self._reach.objects
        )

    def _calls_any(self, names: set[str]) -> bool:
        builtins = {each.__name__ for each in self._reach.objects if type(each) is types.BuiltinFunctionType}
        return not names.isdisjoint(self._reach.reads | builtins)

    @functools.cached_property
    def _changes_objects(self) -> bool:
        return any(map(assigns_attributes, self._codes)) or not _REFLECTION.isdisjoint(self._reach.reads)

    @functools.cached_property
    def _handled(self) -> list[object]:
        """The values that it holds, but for the flat tables in which it only looks things up."""
        names = frozenset[str]().union(*map(handled_names, self._codes))
        named = (
            value
            for name, value in self._named_values()
            if not name or name in names or not _is_flat_table(value)
        )
        return [*self._roots, *named, *(value for each in self._reach.functions for value in _defaults(each))]

    @functools.cached_property
    def _containers(self) -> set[int]:
        """The ids of the containers among those values, and among the parts of such as are objects or methods."""
        values = list(self._handled)
        for value in itertools.islice(values, _MOST_VALUES):
            values += _parts(value)
        return {id(value) for value in values if isinstance(value, _CONTAINERS)}

    def _named_values(self) -> Iterator[tuple[str, object]]:
        yield from ((name, value) for (_, name), value in self._reach.globals.items())
        for function in self._reach.functions:
            yield from (
                pair for pair in closure_of(function) if pair[0] != "__classdict__"
            )  # for annotations
        for cls in self._reach.classes:
            if issubclass(cls, tuple):
                yield from (("", value) for value in getattr(cls, "_field_defaults", {}).values())
            elif issubclass(cls, enum.Enum):
                yield from (("", member.value) for member in cls)
            else:
                yield from ((name, value) for name, value in vars(cls).items() if not name.startswith("__"))


def _defaults(function: types.FunctionType) -> list[object]:
    return [
        *vars(function).values(),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
    ]


def _parts(value: Any) -> list[object]:
    """What a method, a partial, a library's function or a plain object of the user's carries."""
    kind = type(value)
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [value.__self__, getattr(value, "__func__", None)]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is types.FunctionType:
        return [] if is_own_function(value) else [*_defaults(value), *dict(closure_of(value)).values()]
    return (
        list(getattr(value, "__dict__", {}).values())
        if is_own(kind.__module__) and not issubclass(kind, type)
        else []
    )


def _is_flat_table(value: Any) -> bool:
    if type(value) is np.ndarray:
        return not value.dtype.hasobject and max(value.shape[1:], default=1) == 1  # or a row would be a view
    if type(value) not in (dict, list, set):
        return False
    parts = value.values() if type(value) is dict else value
    return all(issubclass(kind, _SCALARS) for kind in set(map(type, parts)))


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
        is_known = is_own_function(value) or _is_among(value.__globals__.get("__name__"), libraries)
        return is_known and all_constant(_parts(value))
    if issubclass(kind, type) or kind in (np.ufunc, type(np.sum)):
        return _is_among(getattr(value, "__module__", None), libraries)
    if kind in (types.MethodType, types.BuiltinMethodType, functools.partial):
        return all_constant(_parts(value))
    if (
        kind in (object, property, staticmethod, classmethod)
        or issubclass(kind, _UNCHANGING)
        or kind.__module__ == "typing"
    ):
        return True
    # Its own methods leave such an object as it is, but a step that is given it might not.
    is_settled = is_own(kind.__module__) and kind.__base__ is object and hasattr(value, "__dict__")
    return libraries is _FORGETFUL and (
        issubclass(kind, logging.Logger) or (is_settled and all_constant(vars(value).values()))
    )
