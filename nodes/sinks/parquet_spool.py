"""The way from rows to a Parquet file.

Such a file cannot be cut back and continued, so the spool holds Arrow batches, each behind a prefix, and is
converted once it is committed. The schema may widen along the spool; the last batch has the widest.
"""

import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .arrow import arrays_of, conform, leaves, weight
from .base import Encoded

_PREFIX = struct.Struct("<QQQ")
"""The length of a batch in the spool, its rows, and their weight."""
_GROUP_BYTES = 32 << 20
_GROUP_ROWS = 1 << 20
_SAMPLE_ROWS = 8192
_MOST_PIECES = 1024


def record(fields: Mapping[str, Any], given: Any, layout: bytes | None, frozen: bool) -> tuple[Encoded, Any]:
    """Rows for the spool, and the layout after them: unless a schema is given, the one so far, serialized."""
    if not fields:
        raise ValueError("a row of a Parquet file needs at least one field")
    batch = pa.RecordBatch.from_arrays(arrays_of(fields, given), list(fields))
    schema = given
    if given is None:
        schema = batch.schema
        if layout is not None:
            schema = _widened(pa.ipc.read_schema(pa.py_buffer(layout)), schema, frozen)
        layout = schema.serialize().to_pybytes()
    batch = conform(batch, schema)
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, schema) as writer:
        writer.write_batch(batch)
    data, size = stream.getvalue(), len(batch) + sum(map(weight, batch.columns))
    return Encoded((_PREFIX.pack(len(data), len(batch), size), data), size), layout


def convert(spool: Path, target: Path, compression: str | None) -> None:
    with pa.OSFile(str(spool)) as file:

        def read(offset: int, length: int) -> pa.RecordBatch:
            file.seek(offset)
            return pa.ipc.open_stream(file.read_buffer(length)).read_next_batch()

        rows = size = 0
        for offset, length, batch_rows, batch_size in _records(file):
            last, rows, size = (offset, length), rows + batch_rows, size + batch_size
        schema = read(*last).schema
        for path, kind in _leaf_types(schema).items():
            if pa.types.is_struct(kind):
                raise TypeError(
                    f"field {path!r} holds only empty dicts, so it has no type; give WriteParquet a schema="
                )
        batches = (conform(read(offset, length), schema) for offset, length, _, _ in _records(file))
        groups = max(-(size // -_GROUP_BYTES), -(rows // -_GROUP_ROWS))
        regrouped = _regrouped(batches, -(rows // -groups))
        group = next(regrouped)
        options = _encodings(pa.table(group[: min(_SAMPLE_ROWS, len(group) // 16 + 1)]), compression)
        with pq.ParquetWriter(target, schema, **options) as writer:
            while group is not None:
                writer.write_batch(group)
                group = next(regrouped, None)


def write_empty(target: Path, given: pa.Schema | None) -> None:
    pq.ParquetWriter(target, given or pa.schema([])).close()


def _encodings(sample: pa.Table, compression: str | None) -> dict[str, Any]:
    """Integers are written twice as fast as differences. They get a dictionary only where it saves space."""

    def columns(options: dict[str, Any]) -> list[Any]:
        file = pa.BufferOutputStream()
        pq.write_table(sample, file, **options)
        group = pq.read_metadata(pa.BufferReader(file.getvalue())).row_group(0)
        return [group.column(number) for number in range(group.num_columns)]

    def with_differences(paths: set[str]) -> dict[str, Any]:
        return {
            "compression": compression,
            "use_dictionary": [path for path in sizes if path not in paths],
            "column_encoding": dict.fromkeys(paths, "DELTA_BINARY_PACKED"),
        }

    usual = columns({"compression": compression})
    sizes = {column.path_in_schema: column.total_compressed_size for column in usual}
    integers = {column.path_in_schema for column in usual if column.physical_type in ("INT32", "INT64")}
    tried = columns(with_differences(integers))
    small = {c.path_in_schema for c in tried if c.total_compressed_size < 1.5 * sizes[c.path_in_schema]}
    return with_differences(integers & small)


def _widened(known: pa.Schema, new: pa.Schema, frozen: bool) -> pa.Schema:
    if known == new:
        return known
    try:
        wide = pa.unify_schemas([known, new], promote_options="permissive")
    except pa.ArrowException as error:
        raise TypeError(f"{error}; convert it, or give WriteParquet a schema=") from None
    types = {field.name: field.type for field in known}
    for field in new:
        before, after = types.get(field.name), wide.field(field.name).type
        if frozen and (before is None or before != after):
            raise TypeError(
                f"field {field.name!r} was {'absent' if before is None else before} in earlier rows and is "
                f"now {field.type}; convert it, or give WriteParquet a schema="
            )
    widest = _leaf_types(wide)
    for path, before in (*_leaf_types(known).items(), *_leaf_types(new).items()):
        after = widest.get(path, before)
        if (before == pa.string() and after == pa.binary()) or (
            pa.types.is_decimal(before) and pa.types.is_floating(after)
        ):
            raise TypeError(
                f"field {path!r} mixes {before} and {after}; convert it, or give WriteParquet a schema="
            )
    return wide


def _leaf_types(schema: pa.Schema) -> dict[str, pa.DataType]:
    return {path: leaf.type for field in schema for path, leaf in leaves(pa.nulls(0, field.type), field.name)}


def _records(file: pa.NativeFile) -> Iterator[tuple[int, int, int, int]]:
    """The offset and the prefix of each batch."""
    offset = 0
    while prefix := file.read_at(_PREFIX.size, offset):
        length, rows, size = _PREFIX.unpack(prefix)
        yield offset + _PREFIX.size, length, rows, size
        offset += _PREFIX.size + length


def _regrouped(batches: Iterator[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Contiguous batches of `rows`, so that the file's bytes do not depend on how the rows arrived."""
    pieces: list[pa.RecordBatch] = []
    joined = count = 0
    for batch in batches:
        while len(batch):
            pieces.append(batch[: rows - count])
            batch, count = batch[len(pieces[-1]) :], count + len(pieces[-1])
            if count == rows:
                yield pa.concat_batches(pieces)
                pieces, joined, count = [], 0, 0
            elif len(pieces) - joined == _MOST_PIECES:
                pieces[joined:] = [pa.concat_batches(pieces[joined:])]
                joined += 1
    if pieces:
        yield pa.concat_batches(pieces)
