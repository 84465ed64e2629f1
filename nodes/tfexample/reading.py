"""Kernels that read the protobuf wire format of Example and SequenceExample.

Every position comes from `_field`, which gives only spans that lie within the enclosing message. That is the
one check that keeps all reads in bounds.

A *cell* is a span of bytes in which one feature's values lie, or (-1, -1) if the feature is absent. Kernels
that give a varying number of results write as many as fit and count them all, so the caller can make room
and call again. They return that number and the index of the first faulty cell, or -1.
"""

from ..jit import (
    BYTES,
    BYTES_OUT,
    INT,
    INTS,
    INTS_OUT,
    TABLE_OUT,
    Bytes,
    Ints,
    kernel,
    load8,
    load32,
    load64,
    step,
    store32,
    store64,
)
from .wire import (
    ABSENT,
    BYTES_LIST,
    DELIMITED,
    FIRST,
    FIXED32,
    FIXED64,
    FLOAT_LIST,
    INT64_LIST,
    MALFORMED,
    NO_KIND,
    SECOND,
    VARINT,
)

_ODD = 0x2545F4914F6CDD1D


@step(BYTES, INT, INT)
def _varint(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """The number at `at` and the position after it, which is past `end` if there is no number."""
    value = shift = 0
    while at < end and shift < 70:
        byte = load8(data, at)
        value |= (byte & 0x7F) << shift
        at += 1
        if byte < 0x80:
            return value, at
        shift += 7
    return 0, end + 1


@kernel(BYTES, INT, INT)
def _any_field(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    tag, start = _varint(data, at, end)
    if start - at > 5 or not 8 <= tag < 1 << 32:
        return MALFORMED, end, end
    wire, size = tag & 7, -1
    if wire == DELIMITED:
        at = start
        size, start = _varint(data, at, end)
        if start - at > 5:
            size = -1
    elif wire == VARINT:
        size = _varint(data, start, end)[1] - start
    elif wire == FIXED32:
        size = 4
    elif wire == FIXED64:
        size = 8
    return (tag, start, start + size) if 0 <= size <= end - start else (MALFORMED, end, end)


@step(BYTES, INT, INT)
def _field(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, or MALFORMED, and the span of its content."""
    if end - at >= 2:
        tag, size = load8(data, at), load8(data, at + 1)
        if tag & 0x87 == DELIMITED and tag >= 8 and size < 0x80 and size <= end - at - 2:
            return tag, at + 2, at + 2 + size
    return _any_field(data, at, end)


@step(BYTES, INT, INT)
def _word(data: Bytes, at: int, end: int) -> int:
    """Up to eight bytes of a name."""
    if len(data) - at >= 8:
        return load64(data, at) & (-1 if end - at >= 8 else (1 << 8 * (end - at)) - 1)
    word = 0
    while end > at:
        end -= 1
        word = word << 8 | load8(data, end)
    return word


@kernel(BYTES, INT, INT, forceinline=True)
def name_hash(data: Bytes, at: int, end: int) -> int:
    mixed = end - at
    last = _word(data, at, end) if end - at < 8 else load64(data, end - 8)
    while end - at > 8:
        mixed = (mixed ^ load64(data, at)) * _ODD
        mixed ^= mixed >> 32
        at += 8
    mixed = (mixed ^ last) * _ODD
    return ((mixed ^ mixed >> 32) * _ODD) >> 40


@step(BYTES, INT, INT, BYTES, INT, INT)
def _same(data: Bytes, at: int, end: int, names: Bytes, start: int, stop: int) -> bool:
    """Whether two names are equal. Long ones end with a word that overlaps the one before."""
    if stop - start != end - at:
        return False
    if end - at < 8:
        return _word(data, at, end) == _word(names, start, stop)
    while end - at > 8 and load64(data, at) == load64(names, start):
        at, start = at + 8, start + 8
    return end - at <= 8 and load64(data, end - 8) == load64(names, stop - 8)


@step(BYTES, INT, INT, BYTES, INTS, INTS)
def _find(data: Bytes, at: int, end: int, names: Bytes, name_offsets: Ints, slots: Ints) -> int:
    """The number of a name, or -1. `slots` is a hash table with linear probing, whose size is a power of two."""
    slot = name_hash(data, at, end)
    while True:
        number: int = slots[slot & (len(slots) - 1)]
        if number < 0 or _same(data, at, end, names, name_offsets[number], name_offsets[number + 1]):
            return number
        slot += 1


@kernel(BYTES, INTS, INT, BYTES, INTS, INTS, TABLE_OUT)
def locate(
    data: Bytes, offsets: Ints, map_tag: int, names: Bytes, name_offsets: Ints, slots: Ints, cells: Ints
) -> int:
    """Put each record's last entry for a name in that name's row. Returns the first malformed record, or -1."""
    for record in range(len(offsets) - 1):
        at, end = offsets[record], offsets[record + 1]
        while at < end:
            tag, in_map, at = _field(data, at, end)
            if tag == MALFORMED:
                return record
            while tag == map_tag and in_map < at:
                entry_tag, in_entry, in_map = _field(data, in_map, at)
                if entry_tag == MALFORMED:
                    return record
                if entry_tag != FIRST:
                    continue
                name = name_end = cell = in_entry
                while in_entry < in_map:
                    leads = in_entry == cell
                    part_tag, start, in_entry = _field(data, in_entry, in_map)
                    if part_tag == MALFORMED:
                        return record
                    if part_tag == FIRST:
                        name, name_end = start, in_entry
                        cell = in_entry if leads else cell
                number = _find(data, name, name_end, names, name_offsets, slots)
                if number >= 0:
                    cells[number, 2 * record], cells[number, 2 * record + 1] = cell, in_map
    return -1


@kernel(BYTES, INTS, INTS_OUT, INTS_OUT)
def split_steps(data: Bytes, cells: Ints, counts: Ints, steps: Ints) -> tuple[int, int]:
    """Turn each cell of a feature list into one cell for each step."""
    total = 0
    for cell in range(len(counts)):
        at, end, before = cells[2 * cell], cells[2 * cell + 1], total
        while at < end:
            tag, in_list, at = _field(data, at, end)
            while tag == SECOND and in_list < at:
                start = in_list
                step_tag, _, in_list = _field(data, in_list, at)
                if step_tag == MALFORMED:
                    return total, cell
                if step_tag == FIRST:
                    if 2 * total < len(steps):
                        steps[2 * total], steps[2 * total + 1] = start, in_list
                    total += 1
        counts[cell] = total - before if end >= 0 else ABSENT
    return total, -1


@step(BYTES, INT, INT, INT, BYTES_OUT, INT, INT)
def _read_run(data: Bytes, at: int, end: int, kind: int, values: Bytes, total: int, room: int) -> int:
    """Append a run of numbers, or the span of one byte string. Returns the new total, or MALFORMED."""
    if kind == BYTES_LIST:
        if total < room:
            store64(values, 16 * total, at)
            store64(values, 16 * total + 8, end)
        return total + 1
    while kind == INT64_LIST and at < end:
        value, at = _varint(data, at, end)
        if total < room:
            store64(values, 8 * total, value)
        total += 1
    while end - at >= 4:
        if total < room:
            store32(values, 4 * total, load32(data, at))
        at, total = at + 4, total + 1
    return total if at == end else MALFORMED


@kernel(BYTES, INT, INT, INT, BYTES_OUT, INT, INT)
def _read_list(data: Bytes, at: int, end: int, kind: int, values: Bytes, total: int, room: int) -> int:
    unpacked = FIXED32 if kind == FLOAT_LIST else VARINT if kind == INT64_LIST else DELIMITED
    while at < end and total != MALFORMED:
        tag, start, at = _field(data, at, end)
        if tag in (FIRST, 1 << 3 | unpacked):
            total = _read_run(data, start, at, kind, values, total, room)
        elif tag < 2 << 3:  # malformed, or values of another type, which would be lost if skipped
            return MALFORMED
    return total


@kernel(BYTES, INTS, INT, INT, INTS_OUT, BYTES_OUT, INT)
def read_values(
    data: Bytes, cells: Ints, feature_tag: int, wanted: int, counts: Ints, values: Bytes, room: int
) -> tuple[int, int]:
    """Read the values of each cell. A faulty cell's count is the kind that it holds, or MALFORMED."""
    total = 0
    for cell in range(len(counts)):
        at, end, before, kind = cells[2 * cell], cells[2 * cell + 1], total, 0
        if 6 < end - at < 0x80 and len(data) - at >= 8:
            # What writers make of a short list is three headers, each for all that follows: check them at once.
            sizes = (end - at) * 0x010001000100 - 0x060004000200
            if load64(data, at) & 0xFFFFFFFFFFFF == sizes | FIRST << 32 | wanted << 16 | feature_tag:
                kind, total = wanted, _read_run(data, at + 6, end, wanted, values, total, room)
                at = end
        while at < end:
            tag, in_feature, at = _field(data, at, end)
            while tag == feature_tag and in_feature < at:
                list_tag, start, in_feature = _field(data, in_feature, at)
                if list_tag in (BYTES_LIST, FLOAT_LIST, INT64_LIST):
                    if list_tag != kind:  # as in any protobuf oneof, another kind replaces what came before
                        kind, total = list_tag, before
                    total = _read_list(data, start, in_feature, kind, values, total, room * (kind == wanted))
                if MALFORMED in (list_tag, total):
                    total, in_feature, at = MALFORMED, end, end
        if total == MALFORMED or (kind and kind != wanted):
            counts[cell] = MALFORMED if total == MALFORMED else kind
            return 0, cell
        counts[cell] = total - before if kind else NO_KIND if end >= 0 else ABSENT
    return total, -1
