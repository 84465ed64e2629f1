"""Arrow arrays as numpy and Python values. Importing this module loads pyarrow."""

import datetime
from typing import Any

import numpy as np
import numpy.typing as npt

from ..extras import require
from .fields import to_array
from .transit import Coded, Column, TextColumn, Times, plain

pa = require("pyarrow", "arrow")

_SHORT_BYTES = 32
"""Longer texts are pickled faster one by one."""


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
            values: npt.NDArray[Any] = plain(to_numpy(array.flatten()))
            return values.reshape(len(array), kind.list_size, *values.shape[1:])
    return to_array(array.to_pylist(), np.dtype(object), False)


def to_python(array: Any) -> Column | list[Any]:
    """The values for rows. They stay in an array where its `tolist` gives the same."""
    kind, types = array.type, pa.types
    is_number = types.is_integer(kind) or kind in (pa.float32(), pa.float64(), pa.bool_())
    if kind in (pa.string(), pa.large_string()) or (is_number and not array.null_count):
        return to_numpy(array)
    if kind in (pa.date32(), pa.timestamp("ms"), pa.timestamp("us")) and len(array):
        times = plain(to_numpy(array))
        extremes = (
            np.fmin.reduce(times).item(),
            np.fmax.reduce(times).item(),
        )  # ints beyond the years 1 to 9999
        if (
            all(isinstance(each, datetime.date) for each in extremes)
            and np.isnat(times).sum() == array.null_count
        ):
            return Times(times)
    return array.to_pylist()  # type: ignore[no-any-return]


def _texts(array: Any) -> Column:
    """Values that repeat become one object each. Short ones travel as one text, with a zero byte after each."""
    sample = array[:256].to_pylist()
    if len(set(sample)) <= 0.95 * len(sample):
        coded = array.dictionary_encode(null_encoding="encode")
        values = to_array(coded.dictionary.to_pylist(), np.dtype(object), False)
        return Coded(values, numbers(coded.indices, np.dtype(np.int32), False))
    if sample and not array.null_count:
        _, offsets, data = array.buffers()
        bounds = np.frombuffer(
            offsets, "i4" if array.type == pa.string() else "i8", array.offset + len(array) + 1
        )
        bounds = bounds[array.offset :].astype(np.int64)
        text = np.frombuffer(data, np.uint8)[bounds[0] : bounds[-1]]
        if len(text) <= _SHORT_BYTES * len(array) and text.all():
            bounds -= bounds[0]
            ended = np.insert(text, bounds[1:], 0).tobytes()
            return TextColumn(ended, bounds + np.arange(len(bounds)), "\0").checked()
    return to_array(array.to_pylist(), np.dtype(object), False)


def with_times_as(kind: Any, new: Any) -> Any:
    """The type, with `new` in place of each time of day in nanoseconds."""
    types = pa.types
    if kind == pa.time64("ns"):
        return new
    old = [kind.field(number) for number in range(kind.num_fields)]
    fields = [field.with_type(with_times_as(field.type, new)) for field in old]
    if fields == old:
        return kind
    if types.is_struct(kind):
        return pa.struct(fields)
    if types.is_map(kind):
        return pa.map_(*fields[0].type)
    return (
        pa.large_list(*fields)
        if types.is_large_list(kind)
        else pa.list_(*fields, getattr(kind, "list_size", -1))
    )
