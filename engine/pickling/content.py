"""A checksum of what a value holds, which is the same for equal values in any process and on any run.

A pickle will not do, because it also shows the order of a set and which parts are shared. So a value is written as
JSON with sorted keys, in which whatever JSON lacks stands as its own checksum. The checksum has 32 bits, and does
not tell a tuple from a list, nor NaN from None.
"""

import collections
import contextlib
import copyreg
import datetime
import functools
import gc
import itertools
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, MappingView
from typing import Any

import numpy as np
import orjson
from isal.isal_zlib import crc32

from .encoded import EncodedRow

_STRICT = orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_SUBCLASS
_MOST_DEPTH = 24
_MAPPED_SAMPLE_BYTES = 16 << 20
_PLAIN_NUMBERS = "?bBhHiIlLqQefdFD"
_NUMPY_NUMBERS = {np.dtype(code).type for code in "?bBhHiIlLqQefd"}
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)


def _leaf(value: Any) -> object:
    """What stands for the commonest values that JSON lacks. It needs no walk, which makes it several times faster."""
    if (kind := type(value)) is bytes:
        return crc32(value)
    if kind is np.ndarray and value.dtype.char in _PLAIN_NUMBERS:
        return value.dtype.str, value.shape, crc32(value if value.flags.c_contiguous else value.tobytes())
    if kind in _NUMPY_NUMBERS:
        return value.item()
    raise TypeError


def checksum(value: object) -> int:
    return crc32(value) if type(value) is EncodedRow else _Walk().checksum(value)


def checksum_as_sent(value: object, round_trip: Callable[[object], object]) -> int:
    """The checksum that the value's receiver would find. Pickling may leave parts out, or tidy them."""
    try:
        return crc32(value if type(value) is EncodedRow else orjson.dumps(value, _leaf, _STRICT))
    except orjson.JSONEncodeError:
        return checksum(round_trip(value))


def checksums(values: Callable[[], Iterable[object]]) -> list[int]:
    """`checksum` for each of the values that the function gives on every call."""
    with contextlib.suppress(orjson.JSONEncodeError):
        return list(
            map(crc32, map(orjson.dumps, values(), itertools.repeat(_leaf), itertools.repeat(_STRICT)))
        )
    return list(map(checksum, values()))


def checksum_of_given(value: object) -> int:
    """For what a step was given: the state of a random generator does not count, nor all of a mapped file."""
    return _Walk(as_given=True).checksum(value)


@functools.cache
def scheme() -> str:
    """Checksums can be compared only under one scheme. Pickles change with Python, and JSON with its library."""
    probe = [1e16, 1e-7, 0.1, "é\n\x7f", datetime.datetime(2000, 1, 1, 0, 0, 0, 1), {2: b"", 1: {3}}]
    return f"{sys.version_info.major}.{sys.version_info.minor}/{checksum(probe):08x}"


def is_generator(value: object) -> bool:
    """Whether the value is a generator of random numbers."""
    torch, kind = sys.modules.get("torch"), type(value)
    of_numpy = kind.__module__.startswith("numpy.random") and kind.__name__ != "SeedSequence"
    return of_numpy or issubclass(kind, random.Random) or kind is getattr(torch, "Generator", None)


class _Walk:
    def __init__(self, as_given: bool = False) -> None:
        self._as_given = as_given
        self._known: dict[tuple[int, int], tuple[int, object]] = {}
        """By id and depth, a checksum and the object. The limit on depth ends a cycle alike in any order."""
        self._depth = 0

    def checksum(self, value: object) -> int:
        for option in (_STRICT, _STRICT | orjson.OPT_NON_STR_KEYS):
            with contextlib.suppress(orjson.JSONEncodeError):
                return crc32(orjson.dumps(value, self._stand_in, option))
        return self._walked(value)

    def _stand_in(self, value: Any) -> object:
        if type(value) is np.memmap or (type(value) is np.ndarray and self._as_given):
            value = np.asarray(_sampled(value) if self._as_given else value)
        try:
            return _leaf(value)
        except TypeError:
            return self._walked(value)

    def _walked(self, value: object) -> int:
        if self._depth >= _MOST_DEPTH:
            return 0
        if (place := (id(value), self._depth)) not in self._known:
            self._depth += 1
            try:
                parts = self._parts(value)
            except Exception:  # such as a lock or a connection
                parts = type(value).__name__
            self._known[place] = self.checksum(parts), value
            self._depth -= 1
        return self._known[place][0]

    def _parts(self, value: Any) -> object:
        """Something simpler that stands for the value."""
        kind = type(value)
        if kind is int:
            return hex(value)
        if kind is str:
            return value.encode(errors="surrogatepass")
        if kind in (list, tuple):
            return [self.checksum(part) for part in value]
        if isinstance(value, set | frozenset):
            return sorted(map(self.checksum, value))
        if (
            isinstance(value, dict) and not isinstance(value, collections.OrderedDict)
        ) or kind.__name__ == "frozendict":
            return sorted(self.checksum(key) << 32 | self.checksum(part) for key, part in value.items())
        if isinstance(value, bytearray | memoryview | pickle.PickleBuffer):
            return bytes(value)
        if isinstance(value, np.ndarray | np.generic):
            return self._array_parts(value)
        if isinstance(value, MappingView):
            return list(value)  # type: ignore[call-overload]
        if kind is types.FunctionType and "<" in value.__qualname__:
            return (
                value.__qualname__,
                value.__defaults__,
                list(map(gc.get_referents, value.__closure__ or ())),
            )
        if isinstance(value, _NAMED):
            return value.__qualname__
        if isinstance(value, types.ModuleType) or (self._as_given and is_generator(value)):
            return getattr(value, "__name__", kind.__name__)
        if (library := _LIBRARIES.get(kind.__module__.partition(".")[0])) and (
            parts := library(value)
        ) is not None:
            return parts
        reduce = copyreg.dispatch_table.get(kind)
        reduction = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduction, str):
            return reduction
        return [*reduction[:3], *(list(each or ()) for each in reduction[3:5])]

    def _array_parts(self, array: Any) -> object:
        """Bytes that are no part of any value, such as padding and what lies under a mask, do not count."""
        shape, dtype = array.shape, array.dtype
        if isinstance(array, np.ma.MaskedArray):
            return np.ma.getmaskarray(array), array.filled()
        if dtype.names:
            return [(name, array[name]) for name in dtype.names]
        if dtype.hasobject:
            return shape, array.tolist()
        values = np.ascontiguousarray(array, np.complex128 if dtype.char in "gG" else None)
        return shape, dtype.str, crc32(values.reshape(-1).view(np.uint8)) if values.nbytes else 0


def _sampled(array: Any) -> Any:
    """Some rows of a large array that maps a file, and all of any other."""
    owner = array
    while isinstance(owner, np.ndarray) and not isinstance(owner, np.memmap):
        owner = owner.base
    step = array.nbytes // _MAPPED_SAMPLE_BYTES
    return array[::step] if step and isinstance(owner, np.memmap) else array


def _torch_parts(value: Any) -> object:
    torch = sys.modules["torch"]
    if not isinstance(value, torch.Tensor):
        return None
    dense = value.detach().cpu().to_dense().contiguous()
    return str(dense.dtype), list(dense.shape), dense.reshape(-1).view(torch.uint8).numpy()


def _arrow_parts(value: Any) -> object:
    """A pickle would show a slice's whole parent, the cuts between chunks, and what lies under the nulls."""
    arrow = sys.modules["pyarrow"]
    if isinstance(value, arrow.Table | arrow.RecordBatch):
        return value.column_names, value.columns
    if isinstance(value, arrow.ChunkedArray):
        return value.combine_chunks()
    if not isinstance(value, arrow.Array):
        return None
    if isinstance(value, arrow.DictionaryArray):
        return value.dictionary_decode()
    if value.null_count:
        return value.is_valid().to_numpy(zero_copy_only=False), value.drop_null()
    if arrow.types.is_boolean(value.type):
        return value.to_numpy(zero_copy_only=False)
    return str(value.type), crc32(arrow.record_batch([arrow.concat_arrays([value])], [""]).serialize())


def _pandas_parts(value: Any) -> object:
    """A pickle would show how the columns are grouped into blocks, and what has been cached."""
    pandas = sys.modules["pandas"]
    if isinstance(value, pandas.DataFrame):
        return value.index, [(name, column.array) for name, column in value.items()]
    if isinstance(value, pandas.Series):
        return value.index, value.name, value.array
    if isinstance(value, pandas.arrays.ArrowExtensionArray):
        return value.__arrow_array__()
    return value.to_numpy() if isinstance(value, pandas.arrays.NumpyExtensionArray) else None


_LIBRARIES = {"pandas": _pandas_parts, "torch": _torch_parts, "pyarrow": _arrow_parts}
