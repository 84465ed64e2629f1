"""`WriteCsv`: tables as text that stays text in a spreadsheet.

Cells are made a column at a time, so that one look at a column's types spares a look at each value.
"""

import datetime
import enum
import numbers
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import orjson

from headrace.engine import GraphError

from ..columns import Columns
from .base import FileSink, SinkOptions
from .tables import as_mappings, fields_of, refuse_unknown

_SIGNS = "=+-@\uff1d\uff0b\uff0d\uff20"  # and their full-width forms
_FORMULA = re.compile(rf"'*(?:[\t\r]|[\s\0\ufeff]*[{re.escape(_SIGNS)}])")
_HARMLESS = re.compile(r"'* *(?:-|[+-](?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?)")
_MARKS = ',;|\t"\r\n'
"""Text with any of these is quoted, so that a reader that guesses the delimiter is not misled."""
_MARKED = re.compile(f"[{_MARKS}]")
_PRINTABLE = (str, numbers.Number, np.bool_, np.datetime64, datetime.date, datetime.time, datetime.timedelta)


def guard_formula(text: str) -> str:
    """Put an apostrophe before a would-be formula, and before what looks like a guarded one."""
    return "'" + text if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text


def unguard_formula(cell: str) -> str:
    """The text that `WriteCsv` was given for this cell."""
    return cell[1:] if cell.startswith("'") and guard_formula(cell[1:]) == cell else cell


class WriteCsv(FileSink):
    """Rows as UTF-8 CSV, with a header in each file. The columns are the first row's, unless they are given."""

    suffix = ".csv"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        delimiter: str = ",",
        guard_formulas: bool = True,
        **options: Unpack[SinkOptions],
    ) -> None:
        super().__init__(folder, **options)
        if delimiter not in (",", ";", "\t", "|"):
            raise GraphError(f"WriteCsv: delimiter must be ',', ';', '|' or a tab, not {delimiter!r}")
        if columns is not None and (isinstance(columns, str) or not 0 < len(set(columns)) == len(columns)):
            raise GraphError(f"WriteCsv: columns must be a list of distinct names, not {columns!r}")
        self.layout = self._given = None if columns is None else list(columns)
        self._delimiter = delimiter
        self._guards = guard_formulas

    def settings(self) -> Mapping[str, object]:
        return {"columns": self._given, "delimiter": self._delimiter, "guard_formulas": self._guards}

    def header(self, rows: int) -> bytes:
        return self._lines([self._escaped([name]) for name in self.layout])

    def encode(self, rows: Sequence[Any]) -> bytes:
        return self._table(fields_of(as_mappings(rows, self._given)), len(rows))

    def encode_batch(self, batch: Columns) -> bytes:
        return self._table(batch, batch.num_rows)

    def _table(self, fields: Mapping[str, Any], count: int) -> bytes:
        if self.layout is None:
            if not fields:
                raise ValueError("the first row has no fields; name them in columns=")
            self.layout = list(fields)
            self.header(0)  # a name that cannot be written is this row's fault
        refuse_unknown(fields, dict.fromkeys(self.layout), "columns")
        return self._lines(
            [self._cells(name, fields[name]) if name in fields else [""] * count for name in self.layout]
        )

    def _lines(self, columns: list[list[str]]) -> bytes:
        lines = list(map(self._delimiter.join, zip(*columns, strict=True)))
        if not all(map(str.strip, columns[0])):  # readers skip a blank row, unless it has quotes
            for number, (line, first) in enumerate(zip(lines, columns[0], strict=True)):
                if not line.replace(self._delimiter, "").strip():
                    lines[number] = f'"{first}"{line[len(first) :]}'
        lines.append("")
        return "\n".join(lines).encode()

    def _cells(self, name: str, values: Any) -> list[str]:
        if isinstance(values, np.ndarray):
            if values.ndim > 1:
                raise TypeError(f"a CSV cell cannot hold the arrays of the field {name!r}")
            if type(values) is np.ndarray and values.dtype.kind in "iuf" and values.itemsize <= 8:
                return _numbers(values)
            if values.dtype.kind in "mM":
                values = [None if value is np.ma.masked or np.isnat(value) else value for value in values]
            else:
                values = values.tolist()
        kinds = set(map(type, values))
        if kinds <= {int, float, bool}:
            return list(map(repr, values))
        if kinds == {str}:
            return self._escaped(values)
        for kind in kinds - {type(None)}:
            if not issubclass(kind, (*_PRINTABLE, os.PathLike, uuid.UUID, enum.Enum)):
                raise TypeError(f"a CSV cell cannot hold the {kind.__name__} of the field {name!r}")
        texts = ["" if value is None else str(value) for value in values]
        cells = zip(values, texts, self._escaped(texts), strict=True)
        return [text if isinstance(value, float | np.floating) else cell for value, text, cell in cells]

    def _escaped(self, texts: list[str]) -> list[str]:
        whole = "".join(texts)
        if self._guards and any(sign in whole for sign in _SIGNS + "\t\r"):
            texts = [text if text[:1].isalnum() else guard_formula(text) for text in texts]
        if any(mark in whole for mark in _MARKS):
            return ['"' + text.replace('"', '""') + '"' if _MARKED.search(text) else text for text in texts]
        return texts


def _numbers(array: np.ndarray[Any, Any]) -> list[str]:
    """orjson prints the shortest exact digits several times faster than `repr`."""
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    cells = orjson.dumps(native, option=orjson.OPT_SERIALIZE_NUMPY).decode()[1:-1].split(",")
    for index in np.flatnonzero(~np.isfinite(native)).tolist():
        cells[index] = str(native[index])
    return cells
