"""What the readers do with pyarrow. Importing this module loads it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from ..extras import require
from .fields import Field, to_array
from .transit import Coded, Column, plain

pa = require("pyarrow", "arrow")
_csv = require("pyarrow.csv", "arrow")
_json = require("pyarrow.json", "arrow")

_EXTRA_SPELLINGS = {int: (b"0x", b"0X"), float: (b"n(", b"N(")}
"""pyarrow takes 0x1F for an int and nan(1) for a float, which Python does not."""


def numbers(array: Any, dtype: np.dtype[Any], masked: bool) -> npt.NDArray[Any]:
    """Straight from the buffers: pyarrow's own conversion would load pandas, and make floats of ints with gaps."""
    validity, data = array.buffers()
    stop = array.offset + len(array)
    values = _bits(data, stop) if dtype.kind == "b" else np.frombuffer(data, dtype, stop)
    values = values[array.offset :]
    if not masked:
        return values
    missing = ~_bits(validity, stop)[array.offset :] if array.null_count else np.zeros(len(array), bool)
    return np.ma.MaskedArray(np.where(missing, np.zeros((), dtype), values), missing)


def _bits(buffer: Any, count: int) -> npt.NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(buffer, np.uint8), count=count, bitorder="little").view(bool)


def _holds(data: bytes, pair: bytes) -> bool:
    """`pair in data`, several times faster."""
    text = np.frombuffer(data, np.uint8)
    return pair[1] in data and bool(((text[:-1] == pair[0]) & (text[1:] == pair[1])).any())


def to_numpy(array: Any) -> Column:
    """Numbers with gaps are masked, lists of a fixed size add an axis, and what numpy lacks becomes objects."""
    kind, types = array.type, pa.types
    if types.is_string(kind) or types.is_large_string(kind):
        return _texts(array)
    if types.is_dictionary(kind):
        return to_numpy(array.dictionary_decode())
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return numbers(array, np.dtype(kind.to_pandas_dtype()), array.null_count > 0)
    if types.is_timestamp(kind) or types.is_duration(kind) or types.is_date32(kind):
        letter, unit = "m" if types.is_duration(kind) else "M", getattr(kind, "unit", "D")
        counts = numbers(array, np.dtype(f"i{kind.byte_width}"), array.null_count > 0).astype(np.int64)
        return np.ma.filled(counts, np.iinfo(np.int64).min).view(f"{letter}8[{unit}]")  # the least is NaT
    if not array.null_count:
        if isinstance(kind, pa.FixedShapeTensorType):
            return array.to_numpy_ndarray()  # type: ignore[no-any-return]
        if types.is_fixed_size_list(kind):
            values = plain(to_numpy(array.flatten()))
            return values.reshape(len(array), kind.list_size, *values.shape[1:])
    return to_array(array.to_pylist(), np.dtype(object), False)


def to_python(array: Any) -> list[Any]:
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        return plain(_texts(array)).tolist()  # type: ignore[no-any-return]
    return array.to_pylist()  # type: ignore[no-any-return]


def _texts(array: Any) -> Column:
    """Where values repeat they become one object each, which is also pickled only once."""
    sample = array[:256].to_pylist()
    if len(set(sample)) > 0.95 * len(sample):
        return to_array(array.to_pylist(), np.dtype(object), False)
    coded = array.dictionary_encode(null_encoding="encode")
    return Coded(coded.dictionary.to_pylist(), numbers(coded.indices, np.dtype(np.int32), False))


def parse_csv(
    data: bytes, delimiter: str, width: int, fields: Mapping[int, Field], batched: bool
) -> list[Column] | None:
    """An array for each field, or None where pyarrow is not sure to agree with Python."""
    kinds = {field.kind for field in fields.values()} & _EXTRA_SPELLINGS.keys()
    safe = {kind for kind in kinds if not any(_holds(data, pair) for pair in _EXTRA_SPELLINGS[kind])}
    native = {place: f.dtype for place, f in fields.items() if f.kind in safe and f.from_text is f.kind}
    types = {
        str(place): pa.from_numpy_dtype(native[place]) if place in native else pa.string() for place in fields
    }
    try:
        if len(fields) < width and not data.isascii():
            data.decode()
        table = _csv.read_csv(
            pa.BufferReader(data),
            _csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(width)))
            ),
            _csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            _csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[""]),
        )
    except (ValueError, OverflowError):
        return None
    arrays: list[Column] = []
    for (place, field), chunks in zip(fields.items(), table.columns, strict=True):
        column = _whole(chunks)
        if field.kind is str and not field.optional:
            arrays.append(_texts(column))
        elif place not in native:
            values = field.convert_all(column.to_pylist())
            arrays.append(field.array(values) if batched else to_array(values, np.dtype(object), False))
        elif column.null_count and not field.optional:
            return None
        else:
            arrays.append(numbers(column, field.dtype, field.optional))
    return arrays


def parse_json(data: bytes, kinds: Mapping[str, type], others: bool) -> dict[str, Column] | None:
    """An array for each key, or None unless all objects have these keys with values of these kinds.

    If `others`, they may have more keys.
    """
    types = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}
    try:
        table = _json.read_json(
            pa.BufferReader(data),
            _json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            _json.ParseOptions(
                explicit_schema=pa.schema({name: types[kind] for name, kind in kinds.items()}),
                unexpected_field_behavior="ignore" if others else "error",
            ),
        )
    except (ValueError, OverflowError):
        return None
    if any(column.null_count for column in table.columns):
        return None
    return {name: to_numpy(_whole(column)) for name, column in zip(kinds, table.columns, strict=True)}


def _whole(chunks: Any) -> Any:
    return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
