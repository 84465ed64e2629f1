"""`ReadJsonl`.

orjson does the parsing. The standard library takes the lines that orjson refuses (NaN, which Python writes) or
would round (integers beyond 64 bits). pyarrow, if it is there, makes the batches of blocks whose rows are
flat and alike.
"""

import itertools
import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import numpy.typing as npt
import orjson

from headrace.engine import Code, Many, Reject, StatusError

from ..columns import Columns, to_fields
from .blocks import Block
from .fields import Field, Types, check_names, to_array
from .files import Paths
from .padding import refuse_padding
from .text import ROWS_AT_ONCE, BadRow, BadValue, TextOptions, TextReader, lines_of, lines_with_ends
from .transit import JsonValues, emitted

_DIGITS = bytes(48 if byte in b"-0123456789" else 32 for byte in range(256))
_NONE = type(None)
_MOST_GAPS = 1 << 23
_LONG_LINE_BYTES = 512


class ReadJsonl(TextReader):
    """Each line's JSON value. `columns` picks keys, and `types` checks and converts their values."""

    piece_bytes = 512 << 10

    def __init__(
        self,
        paths: Paths,
        *,
        types: Types | None = None,
        columns: Iterable[str] | None = None,
        **options: Unpack[TextOptions],
    ) -> None:
        self._fields = {name: Field("ReadJsonl", name, kind) for name, kind in (types or {}).items()}
        self._columns = check_names("ReadJsonl", "columns", columns)
        self._decimals = [name for name, field in self._fields.items() if field.label == "Decimal"]
        super().__init__(paths, **options)
        self._needs_objects = bool(self._fields or self._columns or self.batch_size)

    def converters(self) -> Mapping[str, object]:
        return {name: field.kind for name, field in self._fields.items()}

    def settings(self) -> Mapping[str, object]:
        return {
            "types": {name: repr(field) for name, field in self._fields.items()},
            "columns": self._columns,
        }

    def parse_line(self, line: str, header: Any) -> Any:
        row = _load(line)
        if not self._needs_objects:
            return row
        if type(row) is not dict:
            raise BadValue(f"a row with columns is a JSON object, not {type(row).__name__}", 1)
        if rounded := [name for name in self._decimals if type(row.get(name)) is float]:
            as_written = json.loads(line.removeprefix("\ufeff"), parse_float=str)
            row.update({name: as_written[name] for name in rounded})
        for name, field in self._fields.items():
            row[name] = field.from_json(row.get(name), bool(self.batch_size))
        return row if self._columns is None else {name: row.get(name) for name in self._columns}

    def parse_all(self, block: Block) -> Iterable[Any] | None:
        if self._decimals:
            return None
        if self.batch_size and self.uses_arrow:
            from .arrow_text import json_columns

            if columns := json_columns(block, self._fields, self._columns, self.batch_size):
                return emitted(columns, self.batch_size)
        if _has_long_number(block.data):
            rows = list(map(_load, lines_of(block)))
        else:
            rows = _load_all(lines := JsonValues(*lines_with_ends(block)))
            if not self._needs_objects:
                lines.parsed = rows
                return self.outputs(lines, block.header)
        if self._needs_objects and set(map(type, rows)) != {dict}:
            return None
        for name, field in self._fields.items():
            values: list[Any] = list(map(dict.get, rows, itertools.repeat(name)))
            if set(map(type, values)) != {field.kind}:
                for row, value in zip(rows, values, strict=True):
                    row[name] = field.from_json(value, bool(self.batch_size))
            elif (
                self.batch_size
                and field.kind is int
                and not -(1 << 63) <= min(values) <= max(values) < 1 << 63
            ):
                return None
        if self.batch_size or (names := self._columns) is None:
            return self.outputs(rows, block.header)
        parts = itertools.batched(rows, ROWS_AT_ONCE, strict=False)
        return (Many([{name: row.get(name) for name in names} for row in part]) for part in parts)

    def batch(self, rows: list[Any], header: Any) -> Columns | Reject:
        if self._columns is None and not any(rows):
            cause = (
                f"ReadJsonl: a batch of {len(rows)} empty objects has no column to hold them; pass columns="
            )
            return Reject(rows, StatusError(Code.INVALID_ARGUMENT, cause))
        if self._columns is None and len(rows) * (values := sum(map(len, rows))) > _MOST_GAPS:
            width = len(set().union(*rows))
            cause = (
                f"they have {width:,} different keys; pass columns= or a smaller batch_size, or read by rows"
            )
            if refusal := refuse_padding(rows, values, width, _MOST_GAPS, cause):
                return refusal
        columns, fields = to_fields(rows, self._columns), self._fields
        return Columns(
            {name: fields[name].array(v) if name in fields else _inferred(v) for name, v in columns.items()}
        )


def _has_long_number(data: bytes) -> bool:
    """Twenty digits cover a whole aligned word, so of much text only what lies round such words is searched."""
    if len(data) > _LONG_LINE_BYTES * 32:
        words = np.frombuffer(data, np.uint64, len(data) // 8)
        suspects = np.flatnonzero(words & 0xF0F0F0F0F0F0F0F0 == 0x3030303030303030)
        data = words.take(suspects[:, None] + np.arange(-2, 3), mode="clip").tobytes() + data[-32:]
    return b"0" * 20 in data.translate(_DIGITS)


def _load_all(lines: JsonValues) -> list[Any]:
    """For short lines one call is a quarter faster. A random number between them shows that each is one value."""
    if len(lines.data) > len(lines) * _LONG_LINE_BYTES:
        data = memoryview(lines.data)
        return [orjson.loads(data[start:end]) for start, end in itertools.pairwise(lines.bounds.tolist())]
    mark = secrets.randbits(63)
    values: list[Any] = orjson.loads(b"[%b]" % lines.joined(b",%d," % mark))
    if len(values) != 2 * len(lines) - 1 or values[1::2] != [mark] * (len(lines) - 1):
        raise ValueError("some line is not one value")
    return values[::2]


def _load(line: str) -> Any:
    if not _has_long_number(line.encode()):
        try:
            return orjson.loads(line)
        except orjson.JSONDecodeError:
            pass
    try:
        return json.loads(line.removeprefix("\ufeff"))  # files that were joined keep their byte-order marks
    except json.JSONDecodeError as error:
        hint = "; each line must hold a whole value, so this is no JSON Lines" if line.strip() in "[{" else ""
        raise BadRow(f"not JSON: {error.msg}{hint}", error.colno) from None
    except RecursionError:
        raise BadValue("the value is nested too deeply", 1) from None


def _inferred(values: Sequence[Any]) -> npt.NDArray[Any]:
    """Numbers or booleans where that changes no value; otherwise objects."""
    kinds = set(map(type, values))
    present = kinds - {_NONE}
    dtype: type = object
    if present == {int, float}:
        dtype = float if all(abs(value) <= 1 << 53 for value in values if type(value) is int) else object
    elif present in ({int}, {float}, {bool}):
        (dtype,) = present
    try:
        return to_array(values, np.dtype(dtype), _NONE in kinds)
    except OverflowError:
        return to_array(values, np.dtype(object), False)
