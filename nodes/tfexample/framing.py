"""Kernels for TFRecord framing: length (8 bytes), its checksum (4), payload, its checksum (4).

A checksum is a masked CRC-32C. The checksum libraries take a call for each buffer, which costs more than a
small record does, so it is computed here, in the loop that copies the payload.
"""

from typing import Any

import numpy as np

from ..jit import (
    BYTES,
    BYTES_OUT,
    INT,
    INTS,
    INTS_OUT,
    Bytes,
    Ints,
    cgutils,
    intrinsic,
    ir,
    kernel,
    load8,
    load32,
    load64,
    step,
    store8,
    store32,
    store64,
)

WHOLE, BAD_LENGTH, TOO_LONG = range(3)
_ONES = 0xFFFFFFFF


def _crc_tables() -> Ints:
    """Row `k` holds the effect of each byte when `k` more follow it."""
    rows, crc = [], np.arange(256, dtype=np.int64)
    for _ in range(8):
        for _ in range(8):
            crc = (crc >> 1) ^ (crc & 1) * 0x82F63B78
        rows.append(crc)
    return np.array(rows)


_TABLES = _crc_tables()


def crc_word_by_table(crc: int, word: int) -> int:
    word ^= crc
    crc = 0
    for k in range(8):
        crc ^= _TABLES[7 - k, (word >> 8 * k) & 0xFF]
    return crc


def _crc_word(typing: Any, crc: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        triple, _, features = context.codegen().magic_tuple()
        if not (triple.startswith("x86_64") and "+crc32" in features.split(",")):
            return context.compile_internal(builder, crc_word_by_table, signature, values)
        kind = ir.FunctionType(values[0].type, [values[0].type] * 2)
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse42.crc32.64.64"), values
        )

    return INT(INT, INT), emit


crc_word = intrinsic(_crc_word)


@step(INT)
def _masked(crc: int) -> int:
    crc ^= _ONES
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & _ONES


@step(BYTES, INT, BYTES_OUT, INT, INT)
def _copy_and_sum(source: Bytes, at: int, target: Bytes, to: int, size: int) -> int:
    crc = _ONES
    for i in range(0, size & ~7, 8):
        word = load64(source, at + i)
        store64(target, to + i, word)
        crc = crc_word(crc, word)
    for i in range(size & ~7, size):
        byte = load8(source, at + i)
        store8(target, to + i, byte)
        crc = (crc >> 8) ^ _TABLES[0, (crc ^ byte) & 0xFF]
    return _masked(crc)


@kernel(BYTES, INT, INTS_OUT)
def walk(framed: Bytes, max_record_bytes: int, bounds: Ints) -> tuple[int, int]:
    """The number of whole records at the start, and what is wrong with the next. Only lengths are verified.

    `bounds` gets where each record begins and the last one ends, and must have room for the most that could fit.
    """
    count = at = bounds[0] = 0
    while len(framed) - at >= 12:
        size = load64(framed, at)
        if _masked(crc_word(_ONES, size)) != load32(framed, at + 8):
            return count, BAD_LENGTH
        if not 0 <= size <= max_record_bytes:
            return count, TOO_LONG
        if size > len(framed) - at - 16:
            break
        at += size + 16
        count += 1
        bounds[count] = at
    return count, WHOLE


@kernel(BYTES, INTS, INTS, BYTES_OUT, BYTES_OUT)
def unframe(framed: Bytes, starts: Ints, offsets: Ints, data: Bytes, is_damaged: Bytes) -> None:
    for i in range(len(starts)):
        at, size = starts[i] + 12, offsets[i + 1] - offsets[i]
        is_damaged[i] = _copy_and_sum(framed, at, data, offsets[i], size) != load32(framed, at + size)


@kernel(BYTES, INTS, BYTES_OUT)
def frame(data: Bytes, offsets: Ints, framed: Bytes) -> None:
    for i in range(len(offsets) - 1):
        at, size = offsets[i] + 16 * i, offsets[i + 1] - offsets[i]
        store64(framed, at, size)
        store32(framed, at + 8, _masked(crc_word(_ONES, size)))
        store32(framed, at + 12 + size, _copy_and_sum(data, offsets[i], framed, at + 12, size))
