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

from .arrow import arrays_of, conform, weight
from .base import Encoded

_PREFIX = struct.Struct("<QQQ")
"""The length of a batch in the spool, its rows, and their weight."""
_GROUP_BYTES = 32 << 20
_GROUP_ROWS = 1 << 20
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
    with pa.memory_map(str(spool)) as file:
        data = file.read_buffer()
        rows = size = 0
        for stream, batch_rows, batch_size in _records(data):
            last, rows, size = stream, rows + batch_rows, size + batch_size
        schema = pa.ipc.open_stream(last).schema
        batches = (conform(pa.ipc.open_stream(s).read_next_batch(), schema) for s, _, _ in _records(data))
        groups = max(-(size // -_GROUP_BYTES), -(rows // -_GROUP_ROWS))
        with pq.ParquetWriter(target, schema, compression=compression) as writer:
            for group in _regrouped(batches, -(rows // -groups)):
                writer.write_batch(group)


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
        text_to_bytes = after == pa.binary() and pa.string() in (before, field.type)
        if text_to_bytes or (frozen and (before is None or before != after)):
            raise TypeError(
                f"field {field.name!r} was {'absent' if before is None else before} in earlier rows and is "
                f"now {field.type}; convert it, or give WriteParquet a schema="
            )
    return wide


def _records(data: pa.Buffer) -> Iterator[tuple[pa.Buffer, int, int]]:
    offset = 0
    while offset < len(data):
        length, rows, size = _PREFIX.unpack_from(data, offset)
        offset += _PREFIX.size + length
        yield data[offset - length : offset], rows, size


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
