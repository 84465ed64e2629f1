"""The bytes of a journal, and what a reader makes of them.

    file    = header, the mirror's record, a record for each edit, perhaps zeros
    header  = "headrace", format version (u32), the file's seal (8 random bytes)
    record  = payload length (u64), CRC-32 of seal, length and payload (u32), payload, seal

Numbers are little-endian. An edit's seal is written only after the edit is on disk. So a bad record with a
seal anywhere behind it was once whole, and is damage; without one it is a write that a crash cut short,
which nobody was told had succeeded.
"""

import struct
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

from .errors import Code, StatusError

VERSION = 1
SEAL_BYTES = 8
_MAGIC = b"headrace"
_HEADER = struct.Struct(f"<8sI{SEAL_BYTES}s")
_PREFIX = struct.Struct("<QI")


@dataclass(frozen=True)
class Contents:
    """Whole records of a journal. `mirror` is None if they carry on from an earlier reading."""

    mirror: memoryview | None
    edits: list[memoryview]
    seal: bytes
    end: int
    """Where the next record goes."""
    landmark: tuple[int, bytes]
    """The offset and prefix of the last record, by which a reader knows the file again."""


class Damaged(StatusError):
    """A journal holds something that no crash could have left."""


def header(seal: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, seal)


def prefix(payload: bytes, seal: bytes) -> bytes:
    return _PREFIX.pack(len(payload), _checksum(payload, seal))


def parse(data: bytes, path: Path) -> Contents:
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise _damaged(path, 0)
    _, version, seal = _HEADER.unpack_from(data)
    if version > VERSION:
        raise StatusError(
            Code.FAILED_PRECONDITION,
            f"{path} has format version {version}, and this release reads up to {VERSION}; upgrade Headrace",
        )
    if version < 1:
        raise _damaged(path, len(_MAGIC))
    start = Contents(None, [], seal, _HEADER.size, (0, b""))
    found = parse_more(memoryview(data)[start.end :], start)
    if not found.edits or data.find(seal, found.end) >= 0:
        raise _damaged(path, found.end)
    return replace(found, mirror=found.edits[0], edits=found.edits[1:])


def parse_more(tail: memoryview, known: Contents) -> Contents:
    """The whole records at the start of `tail`, which is the file from `known.end` on."""
    offset, last, payloads = 0, 0, []
    while (start := offset + _PREFIX.size) <= len(tail):
        length, checksum = _PREFIX.unpack_from(tail, offset)
        payload = tail[start : start + length]
        if len(payload) < length or _checksum(payload, known.seal) != checksum:
            break
        payloads.append(payload)
        last, offset = offset, start + length + SEAL_BYTES
    landmark = (known.end + last, bytes(tail[last : last + _PREFIX.size])) if payloads else known.landmark
    return Contents(None, payloads, known.seal, known.end + offset, landmark)


def _checksum(payload: bytes | memoryview, seal: bytes) -> int:
    return zlib.crc32(payload, zlib.crc32(seal + len(payload).to_bytes(8, "little")))


def _damaged(path: Path, offset: int) -> Damaged:
    return Damaged(
        Code.DATA_LOSS, f"{path} is damaged at byte {offset}. It was left as it is; restore it from a backup"
    )
