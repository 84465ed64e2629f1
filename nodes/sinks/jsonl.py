"""`WriteJsonl`: one JSON value a line.

orjson writes NaN and infinity as null without a word, so output that holds a null has its floats checked.
"""

import dataclasses
import datetime
import decimal
import functools
import io
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np
import numpy.typing as npt
import orjson

from headrace.engine import GraphError

from ..columns import Columns, dataclass_values
from .base import FileSink, SinkOptions
from .batches import encode_columns
from .tables import PLAIN_ARRAYS, weave

_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_PASSTHROUGH_DATACLASS
_FINITE = frozenset({str, int, bool, type(None)})
_LONG_LINE_BYTES = 256
"""To search a longer line takes more time than to look at the types in its row."""


class JsonLine(NamedTuple):
    """A row that is already encoded. Older checkpoints hold these, so the class must keep its name and place."""

    data: bytes


class WriteJsonl(FileSink):
    """Each item, or each row of `Columns`, as a line of JSON. `nan="null"` allows NaN and infinity, as null."""

    suffix = ".jsonl"
    rows_at_once = 4096

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        nan: Literal["raise", "null"] = "raise",
        **options: Unpack[SinkOptions],
    ) -> None:
        super().__init__(folder, **options)
        if nan not in ("raise", "null"):
            raise GraphError(f"WriteJsonl: nan must be 'raise' or 'null', not {nan!r}")
        self._refuses_nan = nan == "raise"

    def encode(self, rows: Sequence[Any]) -> bytes:
        kinds = set(map(type, rows))
        if kinds == {JsonLine}:
            return b"".join(itertools.chain.from_iterable(rows))
        if JsonLine in kinds:
            runs = itertools.groupby(rows, lambda row: type(row) is JsonLine)
            return b"".join([self.encode(list(run)) for _, run in runs])
        data = _lines(rows)
        if self._refuses_nan and b"null" in data:
            _check_finite(rows)
        return data

    def encode_batch(self, batch: Columns) -> bytes:
        """Writes a column at a time, and weaves the values between their keys, which spares a dict for each row."""
        line: list[str | list[str]] = []
        for name, column in batch.items():
            line.append(("," if line else "{") + _lines([{name: 0}])[1:-3].decode())
            if column.ndim == 1 and column.dtype.kind in "biuf":
                line.append(self.encode([column])[1:-2].decode().split(","))
            else:
                values = _from_numpy(column) if column.dtype.kind not in "biuf" else list(column)
                line.append(self.encode(values)[:-1].decode().split("\n"))
        return weave([*line, "}\n"], batch.num_rows)

    def _worker_encoder(self) -> Callable[[Any], Any]:
        sink = WriteJsonl(self.folder, nan="raise" if self._refuses_nan else "null")
        return functools.partial(_encode_item, sink, self._refuses_nan)

    def _row_ends(self, data: npt.NDArray[np.uint8]) -> npt.NDArray[np.int64]:
        return np.flatnonzero(data == ord("\n")) + 1


def _encode_item(sink: WriteJsonl, refuses_nan: bool, row: Any) -> Any:
    """Encode a dict or a batch in the worker that made it. What that fails on goes to the sink, and fails there."""
    if type(row) is not dict:
        return encode_columns(sink, False, row)
    try:
        # The sum is a copy without the kilobytes of spare room that each of orjson's results holds.
        data = orjson.dumps(row, _plain, orjson.OPT_PASSTHROUGH_DATACLASS) + b"\n"
        if len(data) > _LONG_LINE_BYTES and _FINITE.issuperset(map(type, row.values())):
            return data
        if refuses_nan and data.find(b"null") >= 0:  # `in` takes four times as long
            _check_finite([row])
    except Exception:
        return row
    return data


def _lines(rows: Sequence[Any]) -> bytes:
    try:
        return _dumped(rows)
    except orjson.JSONEncodeError:
        pass
    try:
        return _dumped(map(_spelled_out, rows))
    except orjson.JSONEncodeError as error:
        raise TypeError(f"cannot write this as JSON: {error}") from None


def _dumped(rows: Iterable[Any]) -> bytes:
    lines = io.BytesIO()  # each of orjson's results holds kilobytes of spare room, so a join is far slower
    lines.writelines(map(orjson.dumps, rows, itertools.repeat(_plain), itertools.repeat(_OPTIONS)))
    return lines.getvalue()


def _plain(value: Any) -> Any:
    """What stands in JSON for a value that orjson does not know."""
    match value:
        case np.ndarray() | np.generic():
            return _from_numpy(value)
        case Mapping():
            return dict(value)
        case tuple():
            return list(value)
        case float():
            return float(value)
        case datetime.date():
            return value.isoformat() if value == value else None  # pandas' NaT is a missing value
        case decimal.Decimal():
            return orjson.Fragment(str(value)) if value.is_finite() else math.nan
        case os.PathLike():
            return os.fspath(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclass_values(value)
    raise TypeError(f"JSON has no form for {type(value).__name__}; convert it in an earlier step")


def _from_numpy(value: Any) -> Any:
    dtype = value.dtype
    if dtype.kind in "mcV" or dtype == np.longdouble:
        raise TypeError(f"JSON has no form for the dtype {dtype}; convert it in an earlier step")
    if dtype.kind == "M":
        value = np.ma.filled(value, np.datetime64("NaT", "s"))
        return np.ma.array(np.datetime_as_string(value), mask=np.isnat(value)).tolist()
    if type(value) in PLAIN_ARRAYS and value.ndim and value.size and dtype.kind in "biuf":
        native = np.ascontiguousarray(value, dtype.newbyteorder("="))
        return orjson.Fragment(orjson.dumps(native, option=orjson.OPT_SERIALIZE_NUMPY))
    return value.tolist()


def _spelled_out(value: Any) -> Any:
    """The slow way: it keeps all the digits of an int beyond 64 bits, and says what cannot be written."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the keys of a JSON object are strings, so {key!r} would not read back")
        return {str.__str__(key): _spelled_out(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_spelled_out(part) for part in value]
    if type(value) is int:
        return orjson.Fragment(str(value))
    try:
        orjson.dumps(value, option=_OPTIONS)
    except orjson.JSONEncodeError:
        return value if isinstance(value, str) else _spelled_out(_plain(value))
    return value


def _check_finite(values: Sequence[Any]) -> None:
    """Goes through nested values a level and a type at a time, which keeps the loops out of Python."""
    kinds = set(map(type, values))
    for kind in kinds:
        if issubclass(kind, str | int | None):
            continue
        alike: Any = values if len(kinds) == 1 else [value for value in values if type(value) is kind]
        finite = True
        if issubclass(kind, float | np.floating):
            finite = all(map(math.isfinite, alike))
        elif issubclass(kind, decimal.Decimal):
            finite = all(map(kind.is_finite, alike))
        elif issubclass(kind, np.ndarray):
            finite = all(np.isfinite(np.ma.filled(a, 0)).all() for a in alike if a.dtype.kind == "f")
            _check_finite([array.tolist() for array in alike if array.dtype.hasobject])
        elif issubclass(kind, Mapping):
            _check_finite(list(itertools.chain.from_iterable(map(kind.values, alike))))
        elif issubclass(kind, list | tuple):
            _check_finite(list(itertools.chain.from_iterable(alike)))
        elif dataclasses.is_dataclass(kind):
            _check_finite(list(map(_plain, alike)))
        if not finite:
            raise ValueError(
                "JSON has no NaN or infinity; to write them as null, pass nan='null' to WriteJsonl"
            )
