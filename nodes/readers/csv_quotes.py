"""Which bytes of CSV text lie between quotes. A quote opens a field only at the field's beginning."""

import re

import numpy as np

from .streams import Offsets

QUOTE = ord('"')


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
