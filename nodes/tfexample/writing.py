"""Kernels that write the wire format. Each fills `out` and `ends`, the data and the offsets of new `Records`."""

from ..jit import (
    BYTES,
    BYTES_OUT,
    INT,
    INTS,
    INTS_OUT,
    Bytes,
    Ints,
    kernel,
    load8,
    load64,
    step,
    store8,
    store64,
)


@step(BYTES_OUT, INT, INT)
def _put_varint(out: Bytes, to: int, value: int) -> int:
    while not 0 <= value < 0x80:
        store8(out, to, value | 0x80)
        value = (value >> 7) & ((1 << 57) - 1)
        to += 1
    store8(out, to, value)
    return to + 1


@step(BYTES_OUT, INT, BYTES, INT, INT)
def _put_bytes(out: Bytes, to: int, data: Bytes, at: int, end: int) -> int:
    while end - at >= 8:
        store64(out, to, load64(data, at))
        at, to = at + 8, to + 8
    while at < end:
        store8(out, to, load8(data, at))
        at, to = at + 1, to + 1
    return to


@kernel(INTS, BYTES_OUT, INTS_OUT)
def varints(values: Ints, out: Bytes, ends: Ints) -> None:
    for i in range(len(values)):
        ends[i + 1] = _put_varint(out, ends[i], values[i])


@kernel(BYTES, BYTES, INTS, INT, BYTES_OUT, INTS_OUT)
def delimit(head: Bytes, data: Bytes, offsets: Ints, shortest: int, out: Bytes, ends: Ints) -> None:
    """Put `head` and its length before each record. One with fewer than `shortest` bytes becomes empty."""
    for i in range(len(offsets) - 1):
        at, end, to = offsets[i], offsets[i + 1], ends[i]
        if end - at >= shortest:
            to = _put_varint(out, _put_bytes(out, to, head, 0, len(head)), end - at)
            to = _put_bytes(out, to, data, at, end)
        ends[i + 1] = to


@kernel(BYTES, INTS, BYTES_OUT, INTS_OUT)
def interleave(data: Bytes, offsets: Ints, out: Bytes, ends: Ints) -> None:
    """Given equally long batches back to back, join their first records, then their second, and so on."""
    count = len(ends) - 1
    for row in range(count):
        to, i = ends[row], row
        while i < len(offsets) - 1:
            to = _put_bytes(out, to, data, offsets[i], offsets[i + 1])
            i += count
        ends[row + 1] = to
