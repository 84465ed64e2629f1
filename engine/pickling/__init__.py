"""Pickling that keeps the identity of classes which other processes cannot import.

A class from `__main__`, a notebook or a function body travels by value once, with the job. Items and snapshots
refer to it by name, which is faster, and lets a resumed job use the class as it is defined now.

Saved state names `named_class`, `named_sentinel`, `tensor_from_array` and `_with_filename`, so these must keep their
place and meaning.
"""

import contextlib
import copyreg
import functools
import importlib
import io
import pickle
import secrets
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, BinaryIO

import cloudpickle
import numpy as np

from ..world.definitions import KINDS, Call, DefinitionPickler, Reduction
from ..world.old_code import Unpickler, make_code, mend_class
from ..world.sentinels import Sentinels, has_sentinels
from ..world.values import imported_tables
from . import sharing, views

_MOST_CLASSES = 4096
_SMALL_BYTES = 4 << 10
_DTYPE_NAMES = {id(dtype): dtype.str for dtype in map(np.dtype, "?bBhHiIlLefdFD")}  # these are singletons
_SHIPPED_APART = {np.ndarray, np.memmap, types.ModuleType}
_loading = threading.local()


def named_class(name: str, shipment: bytes | None) -> type:
    classes: Classes = _loading.classes
    return classes.find(name, shipment)


def named_sentinel(name: str, make: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    classes: Classes = _loading.classes
    return classes.sentinels.find(name, make, arguments)


def _with_filename(filename: str, _: object, arguments: Any) -> types.CodeType:
    return make_code(None, filename, *arguments)


class _Shipper(DefinitionPickler):
    """Pickles by value, and lists the classes that it met."""

    shares_globals = True

    def __init__(self, file: io.BytesIO, classes: Classes, segments: dict[int, object] | None) -> None:
        super().__init__(file)
        self.met: list[type] = []
        self._ordinary: set[type] = set()
        self.finalised: list[object] = []
        self._classes = classes
        self._segments = segments

    def imported(self, values: dict[str, Any]) -> dict[str, Any]:
        if (
            self._segments is None or self.module_value is not None
        ):  # only a job comes with its modules' values
            return {}
        return {name: Call(getattr, module, name) for name, module in imported_tables(values)}

    def reducer_override(self, obj: object) -> Reduction:
        if type(obj) in self._ordinary:
            return NotImplemented
        if hasattr(type(obj), "__del__"):
            self.finalised.append(obj)
        elif type(obj) not in _SHIPPED_APART and _is_ordinary(type(obj)):
            self._ordinary.add(type(obj))
        if type(obj) is np.ndarray and self._segments is not None and (place := sharing.locate(obj)):
            fd, self._segments[fd], reduction = place
            return reduction
        if type(obj) is np.memmap and self._segments is not None and (mapped := sharing.locate_file(obj)):
            return mapped
        if type(obj).__module__ == "torch" and self._segments is not None and _is_shared_tensor(obj):
            return _reduce_tensor(obj)
        if (smaller := _reduce_view(obj)) is not None:
            return smaller
        if has_sentinels(type(obj)) and (named := self._classes.sentinels.describe(obj, in_job=True)):
            return named_sentinel, named
        if isinstance(obj, type | types.FunctionType | types.ModuleType):
            self._classes.definitions[id(obj)] = obj
        reduction = super().reducer_override(obj)
        if reduction is not NotImplemented and isinstance(obj, type) and obj.__module__ != "builtins":
            self.met.append(obj)
        return reduction


class Classes:
    """One process's table of a job's classes that travel by value."""

    def __init__(self, shipments: dict[str, bytes] | None = None) -> None:
        self.shipments = shipments or {}
        """The classes that every process of the job can load."""
        self.sentinels = Sentinels()
        self.definitions: dict[int, object] = {}
        """The functions, classes and modules that what has been shipped refers to, by id."""
        self._borrowed: list[object] = []
        """Copies of the sender's objects with a `__del__`, which would release what the original still owns."""
        self._by_name: dict[str, type] = {}
        self._names: dict[type, str] = {}
        self._reductions: dict[type, Reduction] = {}

    def ship(
        self, value: object, segments: dict[int, object] | None = None, of_module: bool = False
    ) -> bytes:
        """Pickle a value with the code that it needs, for `receive`.

        Given `segments`, shared arrays go by reference, and their segments are added to it by descriptor. A value
        `of_module` is for a process that imports its module, so its lambdas need not bring that module's globals.
        """
        file = io.BytesIO()
        shipper = _Shipper(file, self, segments)
        shipper.module_value = value if of_module else None
        shipper.dump(value)
        shipper.dump({self._name(cls): cls for cls in shipper.met})
        shipper.dump(shipper.finalised[:])
        return file.getvalue()

    def receive(self, shipment: bytes) -> Any:
        _loading.classes = self
        unpickler = Unpickler(io.BytesIO(shipment))
        value = unpickler.load()
        for name, cls in unpickler.load().items():
            mend_class(cls)
            self._learn(name, cls)
        with contextlib.suppress(EOFError):  # a shipment in older saved state ends here
            self._borrowed += unpickler.load()
        return value

    def seal(self, segments: dict[int, object]) -> dict[str, bytes]:
        """Make a shipment of each class met so far. One that is met later goes along with its instances."""
        while missing := self._by_name.keys() - self.shipments.keys():
            for name in missing:
                self.shipments[name] = self.ship(self._by_name[name], segments)
        return self.shipments

    def find(self, name: str, shipment: bytes | None) -> type:
        if name not in self._by_name:
            shipment = self.shipments.get(name, shipment)
            if isinstance(cls := _in_main(name), type):
                self._learn(name, cls)
            elif shipment is None:
                raise pickle.UnpicklingError(f"the saved state needs a class {name!r}, which the job lacks")
            else:
                self._learn(name, self.receive(shipment))
        return self._by_name[name]

    def reduce(self, cls: type, by_value: Callable[[type], Reduction]) -> Reduction:
        reduction = self._reductions.get(cls)
        if reduction is None:
            reduction = by_value(cls)
            if len(self._reductions) >= _MOST_CLASSES:  # a step makes a class for each item
                return reduction
            if reduction is not NotImplemented and cls.__module__ != "builtins":
                name = self._name(cls, unique=True)
                reduction = named_class, (name, None if name in self.shipments else self.ship(cls))
            self._reductions[cls] = reduction
        return reduction

    def dumps(self, value: object) -> bytes:
        return Pickler(self).dumps(value)

    def loads(self, data: bytes | memoryview, buffers: Any = None) -> Any:
        _loading.classes = self
        return pickle.loads(data, buffers=buffers)

    def copy(self, value: object) -> Any:
        """The value as it would arrive in another process."""
        return self.loads(self.dumps(value))

    def load_saved(self, file: BinaryIO) -> Any:
        """Slower than `loads`, for a pickle that an older Python may have made."""
        _loading.classes = self
        return Unpickler(file).load()

    def _name(self, cls: type, unique: bool = False) -> str:
        if cls not in self._names:
            name = cls.__qualname__
            if unique and _in_main(name) is not cls:  # other processes name classes too
                name += "@" + secrets.token_hex(8)
            while name in self._by_name:
                name += "'"
            self._learn(name, cls)
        return self._names[cls]

    def _learn(self, name: str, cls: type) -> None:
        self._by_name.setdefault(name, cls)
        self._names.setdefault(cls, name)


def _in_main(name: str) -> object:
    found = getattr(sys.modules["__main__"], name, None)
    return found if getattr(found, "__module__", None) == "__main__" else None


def is_plain_array(value: object) -> bool:
    """Whether the value is an array that is wholly described by its dtype, shape and bytes."""
    return type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject  # type: ignore[attr-defined]


def describe_array(array: np.ndarray[Any, Any]) -> tuple[tuple[int, ...], Any, Any]:
    """Shape, dtype and order. Common dtypes become strings, which pickle several times faster."""
    dtype = array.dtype
    return array.shape, _DTYPE_NAMES.get(id(dtype), dtype), "F" if array.flags.fnc else "C"


def tensor_from_array(array: np.ndarray[Any, Any], dtype: object) -> object:
    return importlib.import_module("torch").from_numpy(np.require(array, requirements="W")).view(dtype)


def _reduce_tensor(obj: Any) -> Reduction:
    """A plain CPU tensor goes as an array. torch's own way copies it twice, with all of its storage."""
    torch = sys.modules["torch"]
    if type(obj) is not torch.Tensor or obj.requires_grad or vars(obj):
        return None
    try:
        array = (obj.view(torch.int16) if obj.dtype is torch.bfloat16 else obj).numpy()
    except TypeError, RuntimeError:  # on a GPU, sparse, quantised
        return None
    return tensor_from_array, (array, obj.dtype)


def _is_ordinary(kind: type) -> bool:
    """Whether instances are neither definitions, nor sentinels, nor views that may hold more than they show."""
    is_view = any(base.__module__ in views.LIBRARIES for base in kind.__mro__)
    return not (is_view or issubclass(kind, type) or kind in KINDS or has_sentinels(kind))


def _reduce_view(obj: Any) -> Reduction:
    return None if (copy := views.compacted(obj)) is None else copy.__reduce_ex__(5)


def _is_shared_tensor(obj: object) -> bool:
    """Other tensors keep torch's own pickling, which keeps their layout."""
    reduction = _reduce_tensor(obj)
    return reduction is not None and sharing.locate(reduction[1][0]) is not None


@functools.lru_cache(maxsize=1)
def _flat_dispatch_table(registered: int) -> dict[type, Any]:
    """cloudpickle's is a `ChainMap`, which costs more for each object than the pickling does."""
    first, *others = cloudpickle.Pickler.dispatch_table.maps
    return {kind: reducer for table in (*others, first) for kind, reducer in table.items()}


class Pickler(DefinitionPickler):
    """Pickles items and state. Arrays load writable and with their own byte order."""

    def __init__(self, classes: Classes, file: object = None, **options: Any) -> None:
        self._classes = classes
        self._chunks: list[bytes] = []
        self._ordinary: type | None = None
        """The last class that needed nothing special. A column holds many of one."""
        self._registered = len(copyreg.dispatch_table)
        self.dispatch_table = _flat_dispatch_table(self._registered)
        super().__init__(file or types.SimpleNamespace(write=self._chunks.append), **options)

    @property
    def is_current(self) -> bool:
        """False once a library has registered another way to pickle a type."""
        return self._registered == len(copyreg.dispatch_table)

    def dumps(self, value: object) -> bytes:
        try:
            pickle.Pickler.dump(self, value)
            return b"".join(self._chunks)
        finally:
            self._chunks.clear()
            self.clear_memo()
            self.forget_globals()

    def array_buffer(self, array: np.ndarray[Any, Any], order: Any) -> object:
        if array.nbytes > _SMALL_BYTES and array.flags.forc and array.flags.writeable:
            return pickle.PickleBuffer(array.ravel(order).view(np.uint8).data)
        return bytearray(array.tobytes(order))

    def reducer_override(self, obj: Any) -> Reduction:
        if (kind := type(obj)) is self._ordinary:
            return NotImplemented
        if kind is np.ndarray or kind is np.memmap:
            if obj.dtype.hasobject:
                return NotImplemented
            if not obj.nbytes:
                return np.ndarray, (obj.shape, obj.dtype)
            shape, dtype, order = describe_array(obj)
            buffer = self.array_buffer(obj, order)
            layout = () if order == "C" else (0, None, order)
            return np.ndarray, (shape, dtype, buffer, *layout)
        if isinstance(obj, type):
            return self._classes.reduce(obj, super().reducer_override)
        if kind in KINDS:
            return (
                NotImplemented
                if obj is named_class or obj is tensor_from_array
                else super().reducer_override(obj)
            )
        if has_sentinels(kind):
            named = self._classes.sentinels.describe(obj, in_job=False)
            return NotImplemented if named is None else (named_sentinel, named)
        if not _is_ordinary(kind):
            return (kind.__module__ == "torch" and _reduce_tensor(obj)) or _reduce_view(obj) or NotImplemented
        self._ordinary = kind
        return NotImplemented
