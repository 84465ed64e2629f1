"""The user's code that some objects can lead to, found by following the names in it."""

import collections
import gc
import itertools
import sys
import types
from collections.abc import Iterable
from typing import Any

from .bytecode import uses
from .modules import Namespace, is_own, is_own_function, namespace_of

LEAVES = {int, float, str, bytes, bool, types.NoneType}
_MOST_PARTS = 1000
"""How many objects are looked at inside one value, such as a table of handlers."""


class Reach:
    """It errs towards too much: an attribute of a module counts if any reached code reads one of that name."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.functions: list[types.FunctionType] = []
        self.classes: list[type] = []
        self.reads: set[str] = set()
        """The globals and attributes that the functions read."""
        self.imports: set[str] = set()
        """The modules that the functions import in their bodies."""
        self.globals: dict[tuple[str, str], object] = {}
        """The values that they can read, by module and name."""
        self._seen: dict[int, object] = {}
        self._modules: list[Namespace] = []
        self._waiting = list(roots)
        while self._waiting:
            while self._waiting:
                self._search(self._waiting.pop())
            for namespace in self._modules:
                self._read(namespace, sorted(self.reads))

    @property
    def objects(self) -> Iterable[object]:
        return self._seen.values()

    @property
    def uses_hash(self) -> bool:
        """Whether the code calls `hash`, which gives other numbers for text in each new interpreter."""
        callers = (each for each in self.functions if each.__name__ != "__hash__")
        return id(hash) in self._seen or any("hash" in uses(each.__code__).globals for each in callers)

    def _read(self, namespace: Namespace, names: Iterable[str]) -> None:
        for name in names:
            if name in namespace and (place := (namespace.get("__name__", ""), name)) not in self.globals:
                self.globals[place] = namespace[name]
                self._waiting.append(namespace[name])

    def _search(self, root: object) -> None:
        queue = collections.deque([root])
        for _ in range(_MOST_PARTS):
            if not queue:
                return
            value: Any = queue.popleft()
            if id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            kind = type(value)
            if kind is types.FunctionType:
                self._enter(value)
            elif issubclass(kind, types.ModuleType):
                self._modules += [namespace_of(value)] if is_own(namespace_of(value).get("__name__")) else []
            elif issubclass(kind, type):
                if is_own(value.__module__):
                    self.classes.append(value)
                    self._waiting += *value.__bases__, *vars(value).values()
            else:
                queue += (part for part in _parts(value) if type(part) not in LEAVES)

    def _enter(self, function: types.FunctionType) -> None:
        """Of a library's function only what it wraps is followed."""
        self._waiting += *(function.__closure__ or ()), vars(function)
        if is_own_function(function):
            self.functions.append(function)
            self._waiting += function.__defaults__, function.__kwdefaults__
            used = uses(function.__code__)
            self.reads |= used.reads
            self.imports |= used.imports
            self._read(function.__globals__, used.globals)
            package = function.__globals__.get("__package__") or function.__globals__.get("__name__")
            for name in used.imports:
                self._waiting += map(
                    sys.modules.get, (name, name.partition(".")[0], f"{package}.{name}".rstrip("."))
                )


def _parts(value: Any) -> Iterable[object]:
    if type(value) in (list, tuple, set, dict):  # these may be huge
        return itertools.islice(value.values() if type(value) is dict else value, _MOST_PARTS)
    return gc.get_referents(value)[:_MOST_PARTS]
