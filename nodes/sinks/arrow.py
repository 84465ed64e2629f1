"""Python and numpy values as Arrow arrays.

Left to itself pyarrow makes 1.0 of a True among floats, and a date of a datetime among dates. Here a mix like that
is an error, so that a value's fate does not depend on its neighbours.
"""

import datetime
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from .tables import fields_of, refuse_unknown

_FAMILIES: tuple[Any, ...] = (
    bool | np.bool_,
    str,
    bytes | bytearray,
    datetime.datetime,
    datetime.date,
    Mapping,
    list | tuple | np.ndarray,
    object,
)


def arrays_of(fields: Mapping[str, Any], wanted: Any) -> list[pa.Array]:
    """An array for each field. `wanted` is the schema or struct type that the user gave, if any."""
    types = {} if wanted is None else {field.name: field.type for field in wanted}
    if wanted is not None:
        refuse_unknown(fields, types, "schema")
    arrays = []
    for name, values in fields.items():
        try:
            convert = _from_numpy if isinstance(values, np.ndarray) else _from_values
            arrays.append(convert(values, types.get(name)))
        except (pa.ArrowException, OverflowError, TypeError) as error:
            raise TypeError(f"field {name!r}: {error}") from None
    return arrays


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The batch in that schema, with nulls for the fields that it lacks."""
    if batch.schema == schema:
        return batch
    arrays, present = [], dict(zip(batch.schema.names, batch.columns, strict=True))
    for field in schema:
        try:
            array = present[field.name] if field.name in present else pa.nulls(len(batch), field.type)
            arrays.append(array.cast(field.type))
        except pa.ArrowException as error:
            raise ValueError(f"field {field.name!r} does not fit {field.type}: {error}") from None
        if not field.nullable and array.null_count:
            raise ValueError(f"field {field.name!r} has no value, which its schema does not allow")
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def weight(array: pa.Array) -> int:
    """The bytes in the values. Unlike `nbytes`, it adds up the same however the rows are cut."""
    kind = array.type
    if kind.num_fields or pa.types.is_dictionary(kind):
        if pa.types.is_struct(kind):
            return sum(map(weight, array.flatten()))
        if pa.types.is_map(kind):
            return weight(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
        return weight(array.flatten() if kind.num_fields else array.dictionary_decode())
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        offsets = np.frombuffer(array.buffers()[1], "i4" if kind in (pa.string(), pa.binary()) else "i8")
        return int(offsets[array.offset + len(array)] - offsets[array.offset]) if len(array) else 0
    values: int = len(array) - array.null_count
    return values * max(1, kind.bit_width // 8 if pa.types.is_primitive(kind) else 16) if values else 0


def _from_numpy(array: np.ndarray[Any, Any], wanted: Any) -> pa.Array:
    if array.ndim > 1:
        flat = array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
        values = _from_numpy(flat, getattr(wanted, "value_type", None))
        if not array.shape[1]:
            return pa.ListArray.from_arrays(np.zeros(len(array) + 1, np.int32), values)
        return pa.FixedSizeListArray.from_arrays(values, array.shape[1])
    if array.dtype.kind in "OSUT":  # pyarrow would end fixed-width text at its first zero
        return _from_values(array.tolist(), wanted)
    return pa.array(array.astype(array.dtype.newbyteorder("="), copy=False))


def _from_values(values: Sequence[Any], wanted: Any) -> pa.Array:
    kinds = set(map(type, values))
    has_nulls = type(None) in kinds
    kinds.discard(type(None))
    families = {next(family for family in _FAMILIES if issubclass(kind, family)) for kind in kinds}
    if len(families) > 1:
        raise TypeError(f"it mixes {' and '.join(sorted(kind.__name__ for kind in kinds))}")
    if wanted is not None and (pa.types.is_map(wanted) or (kinds == {int} and wanted == pa.uint64())):
        return pa.array(values, wanted)
    family = families.pop() if families else object
    if family is Mapping or family == list | tuple | np.ndarray:
        mask = pa.array([value is None for value in values]) if has_nulls else None
        return (_structs if family is Mapping else _lists)(values, wanted, mask)
    if family is datetime.datetime:
        aware = {value.tzinfo is not None for value in values if value is not None and value == value}
        if len(aware) > 1:
            raise TypeError("it mixes times with and without a zone")
        unit = "ns" if any(getattr(value, "nanosecond", 0) > 0 for value in values) else "us"
        return pa.array(values, pa.timestamp(unit, "UTC" if True in aware else None), from_pandas=True)
    return pa.array(values, _PLAIN.get(kinds.pop()) if len(kinds) == 1 else None)


_PLAIN = {int: pa.int64(), float: pa.float64(), str: pa.string()}


def _structs(values: Sequence[Any], wanted: Any, mask: Any) -> pa.Array:
    fields = fields_of([{} if value is None else value for value in values])
    if not fields:
        return pa.array(values, pa.struct([]))
    arrays = arrays_of(fields, wanted if wanted is not None and pa.types.is_struct(wanted) else None)
    return pa.StructArray.from_arrays(arrays, list(fields), mask=mask)


def _lists(values: Sequence[Any], wanted: Any, mask: Any) -> pa.Array:
    offsets = np.cumsum([0, *(0 if value is None else len(value) for value in values)])
    present, inner = [value for value in values if value is not None], getattr(wanted, "value_type", None)
    forms = {(value.dtype, value.ndim) if type(value) is np.ndarray else None for value in present}
    if len(forms) == 1 and None not in forms and present[0].ndim == 1:
        flat = _from_numpy(np.concatenate(present), inner)
    else:
        flat = _from_values(list(itertools.chain.from_iterable(present)), inner)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), flat, mask=mask)
