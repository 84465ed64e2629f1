"""Encoding Examples and SequenceExamples, as calls and as nodes.

One record is built from `bytes` in Python. A batch is built a layer at a time, for all its records at once.
Both give the same bytes.
"""

import functools
import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from headrace.engine import Code, NodeOptions, StatusError, Transform

from ..columns import Columns
from .arrays import RaggedArray
from .records import Records
from .wire import BYTES_LIST, FIRST, FLOAT_LIST, INT64_LIST, LIST_TAGS, SECOND, Array, as_values, dtype_name

Dtypes = Mapping[str, str] | None

_BYTE = [bytes([value]) for value in range(0x80)]
_MAX_VARINT_BYTES = 10
_LONG_LIST = 32
_pack_float = struct.Struct("<f").pack


def _varint(value: int) -> bytes:
    if 0 <= value < 0x80:
        return _BYTE[value]
    value &= (1 << 64) - 1
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _field(tag: int, content: bytes) -> bytes:
    size = len(content)
    return _BYTE[tag] + (_BYTE[size] if size < 0x80 else _varint(size)) + content


def _key(name: str) -> bytes:
    if not isinstance(name, str):
        raise ValueError("a name must be text")
    return _field(FIRST, name.encode())


def _single(value: Any, dtype: str | None) -> tuple[int, bytes] | None:
    """The kind of list and the bytes for one plain value, which is too common to send through numpy."""
    kind = type(value)
    if (kind is int or kind is np.int64) and dtype in (None, "int64") and -(1 << 63) <= value < 1 << 63:
        return INT64_LIST, _varint(int(value))
    if (kind is float or kind is np.float32) and dtype in (None, "float32") and abs(value) < 3e38:
        return FLOAT_LIST, _pack_float(value)
    if (kind is bytes or kind is str) and dtype in (None, "bytes"):
        return BYTES_LIST, value if kind is bytes else value.encode()
    return None


@functools.lru_cache(4096)
def _head(name: str, tag: int, size: int) -> bytes:
    """All that comes before the value, in an entry that holds a single one of `size` bytes."""
    entry = _field(FIRST, _key(name) + _field(SECOND, _field(tag, _field(FIRST, bytes(size)))))
    return entry[: len(entry) - size]


def _feature(value: Any, dtype: str | None) -> bytes:
    if single := _single(value, dtype):
        return _field(single[0], _field(FIRST, single[1]))
    if np.ma.is_masked(value):
        raise ValueError("some of its values are masked")
    values, dtype = as_values(value, dtype)
    if dtype is None:
        return b""
    if dtype == "bytes":
        return _field(BYTES_LIST, b"".join([_field(FIRST, text) for text in values.flat]))
    if dtype == "float32":
        packed = values.tobytes()
    elif values.size < _LONG_LIST:
        packed = b"".join(map(_varint, values.ravel().tolist()))
    else:
        packed = _varints(values.ravel()).data.tobytes()
    return _field(LIST_TAGS[dtype], packed and _field(FIRST, packed))


def _feature_list(steps: Iterable[Any], dtype: str | None) -> bytes:
    if isinstance(steps, str | bytes | Mapping) or not isinstance(steps, Iterable):
        raise ValueError(f"a feature list is a sequence of steps, not {type(steps).__name__}")
    return b"".join([_field(FIRST, _feature(step, dtype)) for step in steps])


def _entry(
    name: str, value: Any, dtype: str | None, encode: Callable[[Any, str | None], bytes] = _feature
) -> bytes:
    if value is None or value is np.ma.masked:
        return b""
    try:
        if encode is _feature and (single := _single(value, dtype)):
            return _head(name, single[0], len(single[1])) + single[1]
        return _field(FIRST, _key(name) + _field(SECOND, encode(value, dtype)))
    except ValueError as error:
        raise _invalid(name, error) from None


def _invalid(name: str, error: ValueError) -> StatusError:
    return StatusError(Code.INVALID_ARGUMENT, f"cannot encode feature {name!r}: {error}")


def _checked(dtypes: Dtypes) -> dict[str, str]:
    return {name: dtype_name(dtype) for name, dtype in (dtypes or {}).items()}


def _items(features: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    if not isinstance(features, Mapping):
        raise TypeError(f"features are a mapping of names to values, not {type(features).__name__}")
    return features.items()


def encode_example(features: Mapping[str, Any], dtypes: Dtypes = None) -> bytes:
    """A serialized Example. Values give a feature its type unless `dtypes` names it; `None` leaves it out."""
    dtype = _checked(dtypes).get
    return _field(FIRST, b"".join([_entry(name, value, dtype(name)) for name, value in _items(features)]))


def encode_sequence_example(
    context: Mapping[str, Any], feature_lists: Mapping[str, Iterable[Any]], dtypes: Dtypes = None
) -> bytes:
    """A serialized SequenceExample. Each feature list has the values of one step after another."""
    dtype = _checked(dtypes).get
    entries = [_entry(name, steps, dtype(name), _feature_list) for name, steps in _items(feature_lists)]
    return encode_example(context, dtypes) + _field(SECOND, b"".join(entries))


def _written(kernel: str, count: int, most_bytes: int, *arguments: object) -> Records:
    from . import writing

    out, ends = np.empty(most_bytes, np.uint8), np.zeros(count + 1, np.int64)
    getattr(writing, kernel)(*arguments, out, ends)
    return Records(out[: ends[-1]], ends)


def _varints(values: Array) -> Records:
    return _written(
        "varints", len(values), _MAX_VARINT_BYTES * len(values), np.require(values, None, ["C", "A"])
    )


def _fields(tag: int, contents: Records, before: bytes = b"", shortest: int = 0) -> Records:
    head = np.frombuffer(before + _BYTE[tag], np.uint8)
    most_bytes = len(contents.data) + len(contents) * (len(head) + _MAX_VARINT_BYTES)
    return _written("delimit", len(contents), most_bytes, head, contents.data, contents.offsets, shortest)


def _entries(name: str, column: Any, dtype: str | None) -> Records:
    """The map entry of one feature, for each record."""
    flat: Any = column.values if isinstance(column, RaggedArray) else column
    regular = isinstance(flat, np.ndarray) and flat.ndim and not np.ma.is_masked(flat)
    if not regular or (flat.dtype == object and not set(map(type, flat.flat)) <= {bytes, str}):
        if isinstance(column, str | bytes | Mapping) or not np.iterable(column):
            raise ValueError(
                f"a batch holds an array, a list or a RaggedArray for it, not {type(column).__name__}"
            )
        return Records.pack([_entry(name, value, dtype) for value in column])
    values, dtype = as_values(flat, dtype)
    splits = column.row_splits.astype(np.int64) if flat is not column else np.arange(len(flat) + 1)
    splits *= math.prod(flat.shape[1:])
    values = values.ravel()
    if dtype == "float32":
        lists = Records(values.view(np.uint8), 4 * splits)
    else:
        each = _varints(values) if dtype == "int64" else _fields(FIRST, Records.pack(values.tolist()))
        lists = Records(each.data, each.offsets[splits])
    if dtype in ("float32", "int64"):
        lists = _fields(FIRST, lists, shortest=1)
    features = lists if dtype is None else _fields(LIST_TAGS[dtype], lists)
    return _fields(FIRST, _fields(SECOND, features, _key(name)))


def encode_examples(columns: Mapping[str, Any], dtypes: Dtypes = None) -> Records:
    """A serialized Example for each row of equally long arrays, lists or `RaggedArray`s."""
    dtype, entries = _checked(dtypes).get, {}
    for name, column in _items(columns):
        try:
            entries[name] = _entries(name, column, dtype(name))
        except ValueError as error:
            raise _invalid(name, error) from None
    lengths = {name: len(entry) for name, entry in entries.items()}
    if len(set(lengths.values())) > 1:
        raise StatusError(Code.INVALID_ARGUMENT, f"cannot encode columns of unequal lengths: {lengths}")
    joined, count = Records.concatenate(list(entries.values())), max(lengths.values(), default=0)
    return _fields(FIRST, _written("interleave", count, len(joined.data), joined.data, joined.offsets))


class _Encode(Transform[Any, bytes | Records]):
    stateless = True
    draws_random = False

    def __init__(self, dtypes: Dtypes = None, **options: Unpack[NodeOptions]) -> None:
        super().__init__(**options)
        self._dtypes = _checked(dtypes)

    def settings(self) -> Mapping[str, object]:
        return {"dtypes": self._dtypes}


class EncodeExample(_Encode):
    """Turns a dict into a serialized Example, and `Columns` into a batch of them.

    With `batched=True` every dict is a batch, such as `ParseExample` gives for one.
    """

    def __init__(
        self, dtypes: Dtypes = None, *, batched: bool = False, **options: Unpack[NodeOptions]
    ) -> None:
        super().__init__(dtypes, **options)
        self._batched = batched

    def settings(self) -> Mapping[str, object]:
        return {**super().settings(), "batched": self._batched}

    def apply(self, item: Mapping[str, Any]) -> bytes | Records:
        encode = encode_examples if self._batched or isinstance(item, Columns) else encode_example
        return encode(item, self._dtypes)


class EncodeSequenceExample(_Encode):
    """Turns `(context, feature_lists)`, or the `SequenceFeatures` of one record, into a serialized SequenceExample."""

    def apply(self, item: Sequence[Mapping[str, Any]]) -> bytes:
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise TypeError(
                f"EncodeSequenceExample takes (context, feature_lists), not {type(item).__name__}"
            )
        return encode_sequence_example(item[0], item[1], self._dtypes)
