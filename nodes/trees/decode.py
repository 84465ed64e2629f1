"""Kernels that take a tree file apart. They never read outside `data`, whatever it holds."""

import numpy as np

from ..jit import BYTES, INT, INTS, INTS_OUT, kernel, load8, load32, step, types
from .lookup import Array

FINE, CUT, EMPTY, GARBLED, BAD_KEY, TOO_LARGE, SECOND_META = range(7)
META_KEY = np.frombuffer(b".tree_meta", np.uint8)
META_FIELDS = 16

_BAD = -1
_LARGEST = 2**63 - 1


@step(BYTES, INT, INT)
def _varint(data: Array, at: int, end: int) -> tuple[int, int]:
    """The value, and where it ends or `_BAD`."""
    value = shift = 0
    while at < end and shift < 64:
        value |= (load8(data, at) & 0x7F) << shift
        at += 1
        shift += 7
        if data[at - 1] < 0x80:
            return value, at
    return 0, _BAD


@step(BYTES, INT, INT)
def _field(data: Array, at: int, end: int) -> tuple[int, int, int]:
    """A protobuf field's tag, its value (for bytes, their number), and where it ends or `_BAD`."""
    tag, at = _varint(data, at, end)
    if at != _BAD and tag >= 8:
        kind = tag & 7
        if kind == 0 or kind == 2:
            value, at = _varint(data, at, end)
            if kind == 0 or at == _BAD:
                return tag, value, at
            if 0 <= value <= end - at:
                return tag, value, at + value
        elif kind == 5 and at + 4 <= end:
            return tag, load32(data, at), at + 4
        elif kind == 1 and at + 8 <= end:
            return tag, 0, at + 8
    return 0, 0, _BAD


@step(BYTES, INT, INT)
def _decimal(data: Array, at: int, end: int) -> int:
    """The number, or `_BAD` if it is none or passes 63 bits."""
    value = 0 if at < end else _BAD
    for place in range(at, end):
        digit = load8(data, place) - 48
        if not 0 <= digit <= 9 or (value >= _LARGEST // 10 and value > (_LARGEST - digit) // 10):
            return _BAD
        value = value * 10 + digit
    return value


@step(BYTES, INT, INT)
def _is_meta(data: Array, at: int, end: int) -> bool:
    same = end - at == len(META_KEY)
    for place in range(len(META_KEY)):
        same = same and data[at + place] == META_KEY[place]
    return same


@kernel(BYTES)
def count_records(data: Array) -> tuple[int, int, int]:
    """A status, the place where it arose, and the number of records."""
    at = count = 0
    while at < len(data):
        size = load32(data, at) if at + 4 <= len(data) else 0
        if at + 4 + size > len(data):
            return CUT, at, count
        if size == 0:
            return EMPTY, at, count
        at += 4 + size
        count += 1
    return FINE, at, count


@kernel(BYTES, INTS_OUT, INTS_OUT, types.boolean[::1], types.uint32[::1], INT[:, ::1], INTS_OUT)
def read_records(
    data: Array, codes: Array, ids: Array, is_leaf: Array, probability_bits: Array, names: Array, meta: Array
) -> tuple[int, int, int]:
    """A status, the place where it arose, and the number of nodes. `count_records` must have passed.

    `names` gets the start and the length of each name, and `meta` the metadata's numbers by field.
    """
    record = count = 0
    seen_meta = False
    while record < len(data):
        at, end = record + 4, record + 4 + load32(data, record)
        key = key_end = body = body_end = _BAD
        while 0 <= at < end:
            tag, value, at = _field(data, at, end)
            if tag == 0x0A:
                key, key_end = at - value, at
            elif tag == 0x12:
                body, body_end = at - value, at
        if at == _BAD or key == _BAD or body == _BAD:
            return GARBLED, record, count
        code = _decimal(data, key, key_end)
        if code == _BAD:
            if not _is_meta(data, key, key_end):
                return BAD_KEY, record, count
            if seen_meta:
                return SECOND_META, record, count
            seen_meta = True
        at, found = body, 0
        while 0 <= at < body_end:
            tag, value, at = _field(data, at, body_end)
            if code == _BAD:
                if tag >> 3 < META_FIELDS:
                    meta[tag >> 3] = value
            elif tag == 0x08:
                if value < 0:
                    return TOO_LARGE, record, count
                ids[count], found = value, found | 1
            elif tag == 0x10:
                is_leaf[count], found = value != 0, found | 2
            elif tag == 0x1D:
                probability_bits[count], found = value, found | 4
            elif tag == 0x22:
                names[0, count], names[1, count] = at - value, value
        if at == _BAD or (code != _BAD and found != 7):
            return GARBLED, record, count
        if code != _BAD:
            codes[count] = code
            count += 1
        record = end
    return FINE, record, count


@kernel(BYTES, INTS, INTS, INTS_OUT)
def read_numbers(data: Array, starts: Array, lengths: Array, numbers: Array) -> bool:
    """Whether all the texts are numbers, written as Python would write them."""
    for n in range(len(starts)):
        sign = 1 if lengths[n] > 0 and data[starts[n]] == 45 else 0
        value = _decimal(data, starts[n] + sign, starts[n] + lengths[n])
        if value == _BAD or (data[starts[n] + sign] == 48 and lengths[n] > 1):
            return False
        numbers[n] = -value if sign else value
    return True
