"""A tree as the bytes of its file.

Many records are encoded at once, as a matrix with a row of byte values for each. Gaps in it hold `_GAP`.
"""

import zlib
from collections.abc import Iterator

import numpy as np

from .layout import Layout
from .lookup import Array

HEIGHT, BRANCH, TEXT_ITEMS, CHECKSUM = 1, 2, 14, 15
"""The fields of the metadata."""

_GAP = -1
_NODES_AT_ONCE = 1 << 15


def encode(tree: Layout) -> bytes:
    data = b"".join(_pieces(tree))
    return data + zlib.crc32(data).to_bytes(4, "little")


def _pieces(tree: Layout) -> Iterator[bytes]:
    """All of the file but the checksum's four bytes."""
    for start, end in ((0, tree.first_leaf), (tree.first_leaf, len(tree.codes))):
        is_leaf = start == tree.first_leaf
        for first in range(start, end, _NODES_AT_ONCE):
            rows = np.arange(first, min(first + _NODES_AT_ONCE, end))
            probabilities = _fixed(tree.probabilities[rows].astype("<f4"))
            node = _join(b"\x08", _varint(tree.ids[rows]), bytes([0x10, is_leaf, 0x1D]), probabilities)
            if is_leaf and tree.has_items:
                node = _join(node, b"\x22", _sized(_text(tree.items[rows - start])))
            yield _records(_text(tree.codes[rows]), node)
    height, branch, text = (_varint(np.array([n])) for n in (tree.height, tree.branch, _has_text(tree)))
    meta = _join(b"\x08", height, b"\x10", branch, bytes([TEXT_ITEMS << 3]), text)
    meta = _join(meta, bytes([CHECKSUM << 3 | 5, 0, 0, 0, 0]))
    yield _records(_text(np.array([b".tree_meta"])), meta)[:-4]


def _has_text(tree: Layout) -> int:
    return int(tree.items.dtype.kind == "S")


def _records(keys: Array, values: Array) -> bytes:
    pairs = _join(b"\x0a", _sized(keys), b"\x12", _sized(values))
    records = _join(_fixed(_sizes(pairs).astype("<i4")), pairs)
    return bytes(records[records != _GAP].astype(np.uint8))


def _join(*parts: bytes | Array) -> Array:
    count = next(len(part) for part in parts if not isinstance(part, bytes))
    matrices = [np.tile(np.frombuffer(p, np.uint8), (count, 1)) if isinstance(p, bytes) else p for p in parts]
    return np.concatenate(matrices, axis=1, dtype=np.int16)


def _sizes(matrix: Array) -> Array:
    return np.asarray(np.count_nonzero(matrix != _GAP, axis=1))


def _sized(matrix: Array) -> Array:
    return _join(_varint(_sizes(matrix)), matrix)


def _fixed(values: Array) -> Array:
    return values.view(np.uint8).reshape(len(values), -1).astype(np.int16)


def _text(values: Array) -> Array:
    texts = values.astype("S")
    lengths = np.char.str_len(texts)
    letters = _fixed(texts)[:, : lengths.max()]
    return np.where(np.arange(letters.shape[1]) < lengths[:, None], letters, _GAP)


def _varint(values: Array) -> Array:
    shifts = np.arange(0, max(1, int(values.max()).bit_length()), 7)
    rest = values[:, None] >> shifts
    return np.where((rest > 0) | (shifts == 0), rest & 0x7F | (rest > 0x7F) << 7, _GAP).astype(np.int16)
