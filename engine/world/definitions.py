"""Pickling by value whatever a script can define.

cloudpickle makes the classes. Functions are made here, since it reads their annotations eagerly, misses the globals
of class bodies, and gives each pickle its own copy of the globals. Saved state names the module-level functions
without an underscore, so those must keep their place and meaning.
"""

import builtins
import contextlib
import enum
import functools
import importlib
import sys
import types
import typing
import weakref
from annotationlib import ForwardRef
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle

from . import annotations
from .bytecode import uses
from .modules import Namespace, is_importable, is_script, namespace_of, script_namespace
from .old_code import VERSION, make_code

Reduction = Any
"""What `reducer_override` returns."""

_FUNCTION_FIELDS = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__type_params__", "__dict__"),
)
_EVALUATED_LATE = ("__annotate__", "__annotations__", "__annotations_cache__", "__classdictcell__")
_CACHED: type = type(functools.cache(len))
_LAZY = getattr(types, "LazyImportType", None)
_NAMED = (
    typing.TypeAliasType,
    typing.NewType,
    typing.TypeVar,
    typing.ParamSpec,
    typing.TypeVarTuple,
    _CACHED,
)
_WEAK = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
KINDS = frozenset(
    {
        *_WEAK,
        *_NAMED,
        types.FunctionType,
        types.CellType,
        types.CodeType,
        ForwardRef,
        typing.ParamSpecArgs,
        typing.ParamSpecKwargs,
    }
)
"""Apart from classes, the types for which `DefinitionPickler` has a way of its own."""

_whole_classes: weakref.WeakSet[type] = weakref.WeakSet()
"""The classes that travel by value and are complete in this process. A copy that arrives must not reset them."""


class Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


class DefinitionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    shares_globals = False
    """Whether a script's functions join the module that stands for it, or keep the globals that they come with."""
    module_value: object = None
    """Set if this value is pickled to be put into a module, whose lambdas then need not bring its globals along."""

    def __init__(self, file: object, **options: Any) -> None:
        super().__init__(file, protocol=5, **options)
        self._namespaces: dict[int, object] = {}
        self._parameters: dict[int, Reduction] = {}

    def imported(self, values: Namespace) -> Namespace:
        """What to send in place of those among a function's globals that belong to another module."""
        return {}

    def forget_globals(self) -> None:
        """Between two pickles, since the ids that it knows namespaces by may be used again."""
        self._namespaces.clear()

    def reducer_override(self, obj: Any) -> Reduction:
        kind = type(obj)
        if issubclass(kind, type):
            return self._reduce_class(obj)
        if kind not in KINDS:
            return NotImplemented
        if kind is types.CodeType:  # cloudpickle drops the file's name, which tracebacks need
            return make_code, (VERSION, obj.co_filename, *self.dispatch_table[kind](obj)[1])
        if kind is types.CellType:
            return make_cell, (), cell_contents(obj), None, None, fill_cell
        if kind is ForwardRef:
            return annotations.reduce_reference(obj)
        if kind in (typing.ParamSpecArgs, typing.ParamSpecKwargs):
            return kind, (obj.__origin__,)
        if kind in _WEAK:
            return kind, (), None, None, iter(dict(obj).items())
        # A wrapper that has been assigned over a function has taken its name, so the name would not find it.
        is_patch = obj is self.module_value and hasattr(obj, "__wrapped__")
        if (is_importable(obj) and not is_patch) or (kind is typing.TypeVar and not obj.__infer_variance__):
            return NotImplemented
        if kind is types.FunctionType:
            return self._reduce_function(obj)
        if kind is _CACHED:
            return make_cached, (obj.cache_parameters(), obj.__wrapped__)
        if kind is typing.NewType:
            return kind, (obj.__qualname__, obj.__supertype__), {"__module__": obj.__module__}
        if kind is typing.ParamSpec and not obj.__infer_variance__:
            return kind, (obj.__name__,)
        if kind is typing.TypeAliasType:
            return annotations.reduce_alias(obj, self._parameters)
        return self._parameters.get(id(obj)) or annotations.reduce_parameter(obj)

    def _reduce_function(self, function: types.FunctionType) -> Reduction:
        code, home = function.__code__, function.__globals__
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
        fields["__annotate__"] = annotator = annotations.annotator(function)
        names = [*uses(code).globals, *annotations.quoted_names(annotator), *_own_name(function, home)]
        values = {} if self._joins(home) else _values(home, names)
        values |= self.imported(values)
        in_cells = [value for cell in function.__closure__ or () for value in cell_contents(cell) or ()]
        state = fields, values, _submodules([*values.values(), *in_cells], uses(code).reads)
        return (
            make_function,
            (code, self._namespace(home), function.__closure__),
            state,
            None,
            None,
            fill_function,
        )

    def _reduce_class(self, cls: type) -> Reduction:
        is_script(cls.__module__)  # tells cloudpickle
        reduction = super().reducer_override(cls)
        if reduction is NotImplemented or len(reduction) < 6:
            return reduction
        _whole_classes.add(cls)
        build, arguments, (fields, _), _, _, fill = reduction
        own, members = vars(cls), {}
        if issubclass(cls, enum.Enum):  # cloudpickle drops aliases, and what `__init__` has set
            values = {name: member._value_ for name, member in cls.__members__.items()}
            arguments = *arguments[:3], values, *arguments[4:]
            members = {name: vars(member) for name, member in cls.__members__.items()}
            fields = {name: value for name, value in fields.items() if name not in values}
        elif "__slots__" in own and not issubclass(cls, tuple):
            arguments[3]["__slots__"] = own["__slots__"]
        fields = {
            name: value
            for name, value in fields.items()
            if name not in _EVALUATED_LATE and type(value) is not types.MemberDescriptorType
        }
        annotator = annotations.annotator(cls)
        fields |= {"__qualname__": cls.__qualname__, "__annotate__": annotator}
        home = namespace_of(sys.modules.get(cls.__module__)) if is_script(cls.__module__) else {}
        values = _values(home, [*annotations.quoted_names(annotator), *_own_name(cls, home)])
        state = fill, fields, members, self._namespace(home), values
        return make_class, (build, arguments), state, None, None, fill_class

    def _namespace(self, home: Namespace) -> object:
        if id(home) not in self._namespaces:
            name = home.get("__name__")
            if self._joins(home):
                self._namespaces[id(home)] = Call(vars, sys.modules[str(name)])
            elif self.shares_globals and is_script(name) and _is_of_module(home):
                self._namespaces[id(home)] = Call(script_namespace, name, home.get("__package__"))
            else:
                self._namespaces[id(home)] = _values(
                    home, ("__name__", "__package__", "__path__", "__file__")
                )
        return self._namespaces[id(home)]

    def _joins(self, home: Namespace) -> bool:
        return self.module_value is not None and _is_of_module(home) and not is_script(home["__name__"])


def _is_of_module(home: Namespace) -> bool:
    return namespace_of(sys.modules.get(home.get("__name__", ""))) is home


def _own_name(definition: Any, home: Namespace) -> list[str]:
    """So that a step can pickle it with the standard library."""
    name = definition.__name__
    return [name] if name in home and home[name] is definition else []


def _values(home: Namespace, names: Iterable[str]) -> Namespace:
    return {name: _resolved(home[name]) for name in names if name in home}


def _resolved(value: Any) -> object:
    """A lazy import that fails is left to fail where it is used."""
    try:
        return value.resolve() if type(value) is _LAZY else value
    except ImportError as error:
        return Call(failing_import, error.name)


def _submodules(values: list[object], names: frozenset[str]) -> list[str]:
    """`import a.b` binds only `a`, so find the modules below these values that the code may name."""
    found, parents = [], [value.__name__ for value in values if isinstance(value, types.ModuleType)]
    lazy = [name.split(".") for name in getattr(sys, "lazy_modules", ())] if parents else []
    known = {".".join(parts[:end]) for parts in lazy for end in range(2, len(parts) + 1)}
    while parents := [
        child
        for parent in parents
        for name in names
        if (child := f"{parent}.{name}") in sys.modules or child in known
    ]:
        found += parents
    return sorted(found)


def closure_of(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """The variables that a function closes over, by name, but for those that have no value yet."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield from ((name, value) for value in cell_contents(cell) or ())


def cell_contents(cell: types.CellType) -> tuple[object] | None:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return None


def failing_import(name: str) -> object:
    exec(f"lazy import {name} as module", namespace := {"__name__": __name__})
    return namespace["module"]


def make_cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, contents: tuple[object]) -> None:
    [cell.cell_contents] = contents


def make_function(
    code: types.CodeType, home: Namespace, closure: tuple[types.CellType, ...] | None
) -> object:
    home.setdefault("__builtins__", vars(builtins))
    return types.FunctionType(code, home, None, None, closure)


def fill_function(function: types.FunctionType, state: tuple[Namespace, Namespace, list[str]]) -> None:
    fields, values, submodules = state
    for name, value in fields.items():
        setattr(function, name, value)
    _add_missing(function.__globals__, values)
    for name in submodules:
        with contextlib.suppress(ModuleNotFoundError):  # a lazy `from a import b` is listed like a module
            importlib.import_module(name)


def make_cached(parameters: dict[str, Any], function: Callable[..., Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def make_class(build: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    """The class is made empty, so the script's own `__init_subclass__` must not see it. Its effects travel too."""
    bases = [
        part for argument in arguments if type(argument) is tuple for part in types.resolve_bases(argument)
    ]
    with contextlib.ExitStack() as undo:
        for base in {each for given in bases for each in given.__mro__ if each in _whole_classes}:
            if hook := vars(base).get("__init_subclass__"):
                delattr(base, "__init_subclass__")
                undo.callback(setattr, base, "__init_subclass__", hook)
        return build(*arguments)


def fill_class(cls: Any, state: tuple[Any, ...]) -> None:
    fill, fields, members, home, values = state
    if cls not in _whole_classes:
        fill(cls, (fields, {}))
        for name, attributes in members.items():
            vars(cls[name]).update(attributes)
        _whole_classes.add(cls)
    _add_missing(home, values)


def _add_missing(home: Namespace, values: Namespace) -> None:
    """What is there already may have been changed by the code that uses it."""
    for name, value in values.items():
        home.setdefault(name, value)
