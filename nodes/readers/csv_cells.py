"""From CSV text to cells. A quote opens a field only at the field's beginning.

A header is a dict: `delimiter`, `quoted`, `spaced` (a space follows each delimiter), `names`, which has None
for a blank column, and `text`, its own bytes. State that an earlier release saved lacks `text`.
"""

import contextlib
import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .blocks import Block, Offsets
from .text import BadValue, lines_of

QUOTE = ord('"')


@contextlib.contextmanager
def long_fields() -> Iterator[None]:
    """The csv module has one limit for the whole process. Ours is `max_record_bytes`."""
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def csv_reader(text: str, delimiter: str, quoted: bool, spaced: bool, strict: bool = True) -> Any:
    lines = io.StringIO(text, newline="")
    if not quoted:
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, quoting=csv.QUOTE_NONE)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=strict)


def _records(text: str, header: Any) -> list[list[str]]:
    with long_fields():
        return list(csv_reader(text, header["delimiter"], header["quoted"], header["spaced"]))


def cells_of(line: str, header: Any) -> list[str]:
    if '"' not in line and not header["spaced"]:
        return line.split(header["delimiter"])
    try:
        return _records(line, header)[0]
    except csv.Error:
        delimiter, names = re.escape(header["delimiter"]), header["names"]
    field = re.compile(rf'(?:"[^"]*+(?:""[^"]*+)*+"|(?!")[^{delimiter}]*+){delimiter}')
    place = end = 0
    while sound := field.match(line, end):
        place, end = place + 1, sound.end()
    raise BadValue(
        "text follows the quote that closes a field; if quotes are plain text in this file, pass quoted=False",
        names[place] if place < len(names) else place + 1,
    )


def columns_of(block: Block) -> Sequence[Sequence[str]]:
    """The cells of each column. A `ValueError` if some record is amiss."""
    delimiter, width = block.header["delimiter"], len(block.header["names"])
    if QUOTE in block.data or block.header["spaced"]:
        with contextlib.suppress(csv.Error):
            columns = list(zip(*_records(str(block.packed(), "utf-8"), block.header), strict=True))
            if len(columns) == width:
                return columns
    else:
        # Each line end becomes a cell of its own, which must then be found in its place.
        cells = f"{delimiter}\n{delimiter}".join(lines_of(block)).split(delimiter)
        count = len(block.ends)
        if len(cells) == count * (width + 1) - 1 and cells[width :: width + 1].count("\n") == count - 1:
            return [cells[place :: width + 1] for place in range(width)]
    raise ValueError("some record is amiss")


def regular_quotes(data: bytes, delimiter: bytes) -> Offsets | None:
    """The offsets of the quotes, if each opens or closes a field or is doubled inside one."""
    array = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(array == QUOTE)
    is_border = np.zeros(256, bool)
    is_border[list(delimiter + b'"\r\n')] = True
    neighbours = np.concatenate((quotes[::2] - 1, quotes[1::2] + 1))
    return quotes if is_border.take(array.take(neighbours, mode="clip")).all() else None


def quoted_spans(data: bytes, delimiter: bytes, spaced: bool) -> Offsets:
    """Offsets of quotes that open and close in turn. If `spaced`, spaces may stand before a field."""
    quotes = regular_quotes(data, delimiter)
    if quotes is not None:
        return quotes
    opening = rb"(?<![^\r\n%s])%s" % (re.escape(delimiter), b" *+" if spaced else b"")
    fields = re.finditer(opening + rb'(")[^"]*+(?:""[^"]*+)*+(")?', data)
    return np.array([at for field in fields for at in (field.start(1), field.start(2)) if at >= 0], np.int64)
