"""`WriteCsv`: tables as text that stays text in a spreadsheet.

Cells are made a column at a time, so that one look at a column's types spares a look at each value.
"""

import datetime
import enum
import functools
import itertools
import numbers
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import numpy.typing as npt
import orjson

from headrace.engine import GraphError

from ..columns import Columns
from ..formulas import SIGNS, guard_formula
from .base import FileSink, SinkOptions
from .batches import encode_columns
from .tables import PLAIN_ARRAYS, fields_of, refuse_unknown, weave

_MARKS = ',;|\t"\r\n'
"""Text with any of these is quoted, so that a reader that guesses the delimiter is not misled."""
_MARKED = re.compile(f"[{_MARKS}]")
_PRINTABLE = (str, numbers.Number, np.bool_, np.datetime64, datetime.date, datetime.time, datetime.timedelta)


class WriteCsv(FileSink):
    """Rows as UTF-8 CSV, with a header in each file. The columns are the first row's, unless they are given."""

    suffix = ".csv"
    rows_at_once = 4096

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
        return {
            **super().settings(),
            "columns": self._given,
            "delimiter": self._delimiter,
            "guard_formulas": self._guards,
        }

    def header(self, rows: int) -> bytes:
        if self.layout is None:
            return b""
        return self._lines(_never_blank([self._escaped([name]) for name in self.layout]))

    def encode(self, rows: Sequence[Any]) -> bytes:
        return self._table(fields_of(rows, self._given), len(rows))

    def encode_batch(self, batch: Columns) -> bytes:
        return self._table(batch, batch.num_rows)

    def _worker_encoder(self) -> Callable[[Any], Any]:
        sink = WriteCsv(
            self.folder, columns=self._given, delimiter=self._delimiter, guard_formulas=self._guards
        )
        return functools.partial(encode_columns, sink, True)

    def _row_ends(self, data: npt.NDArray[np.uint8]) -> npt.NDArray[np.int64]:
        """A line break ends a row unless an odd number of quotes precede it."""
        breaks, quotes = np.flatnonzero(data == ord("\n")), np.flatnonzero(data == ord('"'))
        return np.extract(quotes.searchsorted(breaks) % 2 == 0, breaks) + 1

    def _table(self, fields: Mapping[str, Any], count: int) -> bytes:
        if self.layout is None:
            if not fields:
                raise ValueError("the first row has no fields; name them in columns=")
            self.layout = list(fields)
            self.header(0)  # a name that cannot be written is this row's fault
        refuse_unknown(fields, dict.fromkeys(self.layout), "columns")
        columns, has_numbers = [], False
        for dtype, names in itertools.groupby(self.layout, lambda name: _number_dtype(fields.get(name))):
            if dtype is None:
                columns += [self._cells(n, fields[n]) if n in fields else [""] * count for n in names]
            else:
                columns.append(self._numbers(np.stack([fields[name] for name in names], 1, dtype=dtype)))
                has_numbers = True
        return self._lines(columns if has_numbers else _never_blank(columns))

    def _lines(self, columns: list[list[str]]) -> bytes:
        line = [part for cells in columns for part in (cells, self._delimiter)]
        return weave([*line[:-1], "\n"], len(columns[0]))

    def _numbers(self, table: np.ndarray[Any, Any]) -> list[str]:
        """Each row's cells, joined. orjson prints the shortest exact digits several times faster than `repr`."""
        one_column = table.shape[1] == 1
        text = orjson.dumps(
            table.ravel() if one_column else table, option=orjson.OPT_SERIALIZE_NUMPY
        ).decode()
        if len(unwritten := table[~np.isfinite(table)]):
            text = text.replace("null", "%s") % tuple(unwritten)
        if one_column:
            return text[1:-1].split(",")
        return text[2:-2].replace(",", self._delimiter).split(f"]{self._delimiter}[")

    def _cells(self, name: str, values: Any) -> list[str]:
        if isinstance(values, np.ndarray):
            if values.ndim > 1:
                raise TypeError(f"a CSV cell cannot hold the arrays of the field {name!r}")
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
        if self._guards and any(sign in whole for sign in SIGNS + "\t\r"):
            texts = [text if text[:1].isalnum() else guard_formula(text) for text in texts]
        if any(mark in whole for mark in _MARKS):
            return ['"' + text.replace('"', '""') + '"' if _MARKED.search(text) else text for text in texts]
        return texts


def _number_dtype(values: Any) -> str | None:
    """Neighbouring arrays of numbers of one dtype are printed together."""
    is_flat = type(values) in PLAIN_ARRAYS and values.ndim == 1
    return values.dtype.name if is_flat and values.dtype.kind in "iuf" and values.itemsize <= 8 else None


def _never_blank(columns: list[list[str]]) -> list[list[str]]:
    """Readers skip a blank row, unless it has quotes."""
    if all(map(str.strip, columns[0])):
        return columns
    rows = zip(*columns, strict=True)
    return [[row[0] if "".join(row).strip() else f'"{row[0]}"' for row in rows], *columns[1:]]
