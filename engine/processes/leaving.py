"""What Python does at its exit, for an interceptor's process.

That process is a fork, and leaves through `os._exit`, because its parent's objects must not be finalised.
"""

import atexit
import contextlib
import gc
import io
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from .. import system
from ..world.modules import namespace_of, own_modules

_KEPT = (types.ModuleType, type, types.FunctionType, str, bytes, int, float, types.NoneType)
"""Globals that hold nothing open, and that a `__del__` may need."""
_BUFFERED = (io.BufferedWriter, io.BufferedRandom)

_files: weakref.WeakSet[Any] = weakref.WeakSet()


def note_files() -> None:
    """Find the files among the objects that are not frozen. Call this before freezing them."""
    objects = gc.get_objects()
    kinds = {
        kind for kind in set(map(type, objects)) if issubclass(kind, io.TextIOWrapper | io.BufferedIOBase)
    }
    _files.update(each for each in objects if type(each) in kinds)


def wind_down(
    let_go: Callable[[], object], join_threads: bool, before_hooks: Callable[[], object], inherited: int
) -> None:
    """Wait for the step's threads, run its `atexit` hooks, write out its files, and finalise its objects.

    `let_go` drops what the nodes hold. `inherited` is the number of modules that the process began with, none of
    which are the user's.
    """
    if join_threads:
        threading._shutdown()  # type: ignore[attr-defined]
    before_hooks()
    atexit._run_exitfuncs()
    note_files()
    _for_each_written(
        lambda file: file.flush()
    )  # finalising a file hides its errors, and in a cycle loses its buffer
    threading.excepthook = lambda _: None  # daemon threads lose their globals now
    let_go()
    for _, module in own_modules(inherited):
        namespace = namespace_of(module)
        for name in reversed(list(namespace)):
            if not name.startswith("__") and not issubclass(type(namespace.get(name)), _KEPT):
                namespace[name] = None
    gc.collect()
    _for_each_written(lambda file: file.close())
    system.flush_native_streams()


def _for_each_written(action: Callable[[Any], object]) -> None:
    """Text comes first and a buffer on a descriptor last, so that each file precedes the one that it writes to."""
    for file in sorted(_files, key=lambda file: (type(file) in _BUFFERED) - (type(file) is io.TextIOWrapper)):
        is_written = False
        with contextlib.suppress(ValueError):  # it is detached, or in memory
            is_written = not file.closed and file.writable() and file.fileno() > 2
        if is_written:
            action(file)
