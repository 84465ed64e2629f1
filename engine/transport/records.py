"""Classes whose instances are nothing but their fields, so that the engine may look into them."""

import copyreg
import dataclasses
import functools

_PICKLING_HOOKS = {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__del__"}


@functools.lru_cache(maxsize=256)
def is_record_class(kind: type) -> bool:
    """Whether this is a named tuple or a dataclass whose instances are nothing but their fields."""
    if kind.__bases__ == (tuple,) and "_fields" in vars(kind):
        return is_plain(kind, "__dict__", "__iter__", "__len__")
    return dataclasses.is_dataclass(kind) and is_plain(kind, "__new__", "__slots__")


def is_plain(kind: type, *more_hooks: str) -> bool:
    """Whether a pickle of an instance would hold nothing but its class and its fields."""
    own = {name for base in kind.__mro__ if base not in (tuple, object) for name in vars(base)}
    return own.isdisjoint({*_PICKLING_HOOKS, *more_hooks}) and kind not in copyreg.dispatch_table
