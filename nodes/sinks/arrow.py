"""Python and numpy values as Arrow arrays.

Left to itself pyarrow makes 1.0 of a True among floats, and a date of a datetime among dates. Here a mix like that
is an error, so that a value's fate does not depend on its neighbours.
"""

import datetime
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from .batches import PackedText
from .tables import fields_of, refuse_unknown

_FAMILIES: tuple[Any, ...] = (
    bool | np.bool_,
    str,
    bytes | bytearray,
    datetime.datetime,
    datetime.date,
    datetime.time,
    datetime.timedelta,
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
            if type(values) is PackedText:
                arrays.append(_from_text(values, types.get(name)))
            else:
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
            arrays.append(_cast(array, field.type))
        except pa.ArrowException as error:
            raise ValueError(f"field {field.name!r} does not fit {field.type}: {error}") from None
        if not field.nullable and array.null_count:
            raise ValueError(f"field {field.name!r} has no value, which its schema does not allow")
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def leaves(array: pa.Array, path: str = "") -> Iterator[tuple[str, pa.Array]]:
    """The flat arrays within a nested one, each with the names of the struct fields that lead to it."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        yield from leaves(array.dictionary_decode(), path)
    elif not kind.num_fields:
        yield path, array
    elif pa.types.is_struct(kind):
        for field, child in zip(kind, array.flatten(), strict=True):
            yield from leaves(child, f"{path}.{field.name}")
    elif pa.types.is_map(kind):
        yield from leaves(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))), path)
    else:
        yield from leaves(array.flatten(), path)


def weight(array: pa.Array) -> int:
    """The bytes in the values. Unlike `nbytes`, it adds up the same however the rows are cut."""
    return sum(_flat_weight(leaf) for _, leaf in leaves(array) if not pa.types.is_struct(leaf.type))


def _flat_weight(array: pa.Array) -> int:
    kind = array.type
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        offsets = np.frombuffer(array.buffers()[1], "i4" if kind in (pa.string(), pa.binary()) else "i8")
        return int(offsets[array.offset + len(array)] - offsets[array.offset]) if len(array) else 0
    values: int = len(array) - array.null_count
    return values * max(1, kind.bit_width // 8 if pa.types.is_primitive(kind) else 16) if values else 0


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """pyarrow's safe cast still makes infinity of 1e300, True of 2, and a date of noon."""
    if array.type == kind:
        return array
    cast, types = array.cast(kind), pa.types
    results = dict(leaves(cast))
    for path, old in leaves(array):
        new, same = results.get(path, old), True
        if types.is_floating(old.type) and types.is_floating(new.type):
            same = np.array_equal(*(np.isinf(each.to_numpy(zero_copy_only=False)) for each in (old, new)))
        elif (types.is_boolean(new.type) and types.is_primitive(old.type) and old.null_count < len(old)) or (
            types.is_timestamp(old.type) and (types.is_date(new.type) or types.is_time(new.type))
        ):
            same = new.cast(old.type).equals(old)
        if not same:
            raise pa.ArrowInvalid(f"a {old.type} would change as {new.type}")
    return cast


def _from_text(text: PackedText, wanted: Any) -> pa.Array:
    """Give what `_from_values` would, without a copy of the text."""
    if text.is_null.all() or (wanted is not None and pa.types.is_map(wanted)):
        return _from_numpy(text.unpack(), wanted)
    valid = pa.py_buffer(np.packbits(~text.is_null, bitorder="little")) if text.is_null.any() else None
    buffers = [valid, pa.py_buffer(text.values.offsets.astype(np.int32)), pa.py_buffer(text.values.data)]
    return pa.Array.from_buffers(pa.string() if text.is_str else pa.binary(), len(text.values), buffers)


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
    if wanted is not None and pa.types.is_map(wanted):
        items = [item for value in values if value is not None for item in dict(value).values()]
        _cast(_from_values(items, wanted.item_type), wanted.item_type)  # pyarrow alone would cut 1.5 to 1
        return pa.array(values, wanted)
    if kinds == {int} and wanted == pa.uint64():
        return pa.array(values, wanted)
    family = families.pop() if families else object
    if family is Mapping or family == list | tuple | np.ndarray:
        mask = pa.array([value is None for value in values]) if has_nulls else None
        return (_structs if family is Mapping else _lists)(values, wanted, mask)
    if family in (datetime.datetime, datetime.time, datetime.timedelta):
        return _times(values, family)
    if kinds == {np.datetime64} and len(units := {value.dtype for value in values if value is not None}) == 1:
        return _from_numpy(np.array(values, units.pop()), wanted)
    if len(kinds) > 1 and np.float16 in kinds:  # pyarrow would take them for integers
        values = [float(value) if type(value) is np.float16 else value for value in values]
    return pa.array(values, _PLAIN.get(kinds.pop()) if len(kinds) == 1 else None)


_PLAIN = {int: pa.int64(), float: pa.float64(), str: pa.string()}


def _times(values: Sequence[Any], family: type) -> pa.Array:
    present = [value for value in values if value is not None and value == value]
    aware = {getattr(value, "tzinfo", None) is not None for value in present}
    if family is datetime.time:
        if True in aware:
            raise TypeError("Parquet has no form for a time of day with a zone")
        return pa.array(values)
    if len(aware) > 1:
        raise TypeError("it mixes times with and without a zone")
    finest = "nanosecond" if family is datetime.datetime else "nanoseconds"  # as pandas names them
    unit = "ns" if any(getattr(value, finest, 0) for value in present) else "us"
    zone = "UTC" if True in aware else None
    kind = pa.timestamp(unit, zone) if family is datetime.datetime else pa.duration(unit)
    return pa.array(values, kind, from_pandas=True)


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
