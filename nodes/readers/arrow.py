"""What the readers do with pyarrow. Importing this module loads it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from ..extras import require
from .fields import Field, to_array

pa = require("pyarrow", "arrow")
_csv = require("pyarrow.csv", "arrow")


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


def parse_csv(
    data: bytes, delimiter: str, width: int, fields: Mapping[int, Field], batched: bool
) -> list[npt.NDArray[Any]] | None:
    """An array for each field, or None where pyarrow is not sure to agree with Python."""
    # pyarrow would also take 0x1F for an int, and nan(1) for a float.
    odd = {int: (b"x", b"X"), float: (b"(",)}
    text = np.frombuffer(data, np.uint8)
    for kind, before in ((int, b"0"), (float, b"nN")):
        for mark in odd[kind] if any(field.kind is kind for field in fields.values()) else ():
            if mark in data and np.isin(text[:-1][text[1:] == mark[0]], list(before)).any():
                odd[kind] = ()
    native = {
        place: field.dtype
        for place, field in fields.items()
        if odd.get(field.kind) and field.from_text is field.kind
    }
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
    arrays = []
    for (place, field), chunks in zip(fields.items(), table.columns, strict=True):
        column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        if place not in native:
            values = field.convert_all(column.to_pylist())
            arrays.append(field.array(values) if batched else to_array(values, np.dtype(object), False))
        elif column.null_count and not field.optional:
            return None
        else:
            arrays.append(numbers(column, field.dtype, field.optional))
    return arrays
