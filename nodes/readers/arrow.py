"""Arrow arrays as numpy and Python values. Importing this module loads pyarrow."""

from typing import Any

import numpy as np
import numpy.typing as npt

from ..extras import require
from .fields import to_array
from .transit import Coded, Column, plain

pa = require("pyarrow", "arrow")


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
