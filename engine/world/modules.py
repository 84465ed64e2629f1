"""The three sorts of module: scripts, the user's own importable modules, and libraries.

A *script* is a module that no other process can import: `__main__`, a notebook, or a file that was loaded from a
path. What it defines travels by value. An interceptor gathers all of that in one module of the same name, so that
functions share their globals there as they do in the caller.
"""

import functools
import importlib.util
import itertools
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

Namespace = dict[str, Any]

_stand_ins: dict[str, types.ModuleType] | None = None
"""In an interceptor's process, the modules that stand for the caller's scripts."""


def is_script(name: object) -> bool:
    return isinstance(name, str) and name in sys.modules and (name in (_stand_ins or ()) or _is_script(name))


@functools.cache
def _is_script(name: str) -> bool:
    if name == "__main__":
        return True
    package = name.partition(".")[0]
    if not _is_source(_file_of(name)) or any(f.find_spec(package, None) for f in sys.meta_path):
        return False
    cloudpickle.register_pickle_by_value(sys.modules[name])
    return True


def is_own(name: object) -> bool:
    """Whether the module of this name is the user's: a script, or a source file that was not installed."""
    if not isinstance(name, str) or name.partition(".")[0] == "headrace":
        return False
    if name == "__main__" or name in (_stand_ins or ()):
        return True
    file, package_file = _file_of(name), _file_of(name.partition(".")[0])
    return _is_source(file) and not _is_installed(file) and not _is_installed(package_file)


def is_own_function(function: types.FunctionType) -> bool:
    """A lambda travels by value, so an interceptor may have it without having imported its module."""
    name, file = function.__globals__.get("__name__"), function.__globals__.get("__file__")
    return is_own(name) if name in sys.modules else isinstance(file, str) and not _is_installed(file)


def own_modules(skipped: int = 0) -> Iterator[tuple[str, types.ModuleType]]:
    """Each of the user's modules once, under its own name. The first `skipped` that were loaded are passed over."""
    for name, module in itertools.islice(sys.modules.copy().items(), skipped, None):
        if is_own(name) and namespace_of(module).get("__name__") == name:
            yield name, module


def unloaded_sources(names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """The text of those among these top-level modules that are the user's own, and have not been imported."""
    for name in sorted(name for name in names if name.isidentifier() and name not in sys.modules):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and spec.origin.endswith(".py") and not _is_installed(spec.origin):
            yield name, Path(spec.origin).read_bytes()


def is_importable(value: Any) -> bool:
    """Whether another process finds this function, class or type by its module and name."""
    name = getattr(value, "__module__", None)
    if type(value) is types.FunctionType and is_script(value.__globals__.get("__name__")):
        return False  # though `functools.wraps` may have given it another module's name
    by_value = (f"{each}." for each in cloudpickle.list_registry_pickle_by_value())
    return not is_script(name) and not f"{name}.".startswith(tuple(by_value)) and is_global(value)


def is_global(value: Any) -> bool:
    """Whether the value is what its module has under its name."""
    found = sys.modules.get(getattr(value, "__module__", None) or "")
    for part in getattr(value, "__qualname__", value.__name__).split("."):
        found = getattr(found, part, None)
    return found is value


def namespace_of(module: object) -> Namespace:
    """Unlike `vars`, this does not make a lazily loaded module load."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}


def host_scripts() -> None:
    """From now on, what arrives from a script goes into a module that stands for it."""
    global _stand_ins
    _stand_ins = {}


def script_namespace(name: str, package: str | None) -> Namespace:
    """The globals for what arrives from this script. Only in an interceptor's process are they shared."""
    if _stand_ins is None:
        return {"__name__": name, "__package__": package}
    if name not in _stand_ins:
        sys.modules.pop(name, None)
        _stand_ins[name] = sys.modules[name] = types.ModuleType(name)
        _stand_ins[name].__package__ = package
        cloudpickle.register_pickle_by_value(_stand_ins[name])
    return vars(_stand_ins[name])


def _file_of(name: str) -> str:
    return str(namespace_of(sys.modules.get(name)).get("__file__"))


def _is_source(file: str) -> bool:
    """A job's file may have any name."""
    return file != "None" and not file.endswith((".so", ".pyc"))


@functools.cache
def _is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file or file.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = sysconfig.get_path("stdlib"), os.path.dirname(os.__file__), *site.getsitepackages()
    return tuple(os.path.join(folder, "") for folder in folders)
