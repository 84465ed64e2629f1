"""Cutting a file's content into blocks of whole batches. The cuts depend on the content alone.

The state is an offset in the content and the bytes not yet given out. A resume seeks there in a plain file, and in
a compressed one decompresses up to there without parsing.

Records that wait for their batch stay among those bytes, unless most of what lies around them is not wanted: the
rows of other shards, or blank lines. Then they are picked out, and the rest is dropped.
"""

import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.engine import ReplayError, StatusError

from .blocks import Block, Picked, Scan, join_picked, pick
from .files import InputFile, Pieces

if TYPE_CHECKING:
    from .streams import StreamReader

_MOST_BLANK_BYTES = 1 << 20


@dataclass
class Place:
    """How far a file has been cut into blocks. Its fields are the saved state."""

    reached: int = 0
    """On disk."""
    offset: int = 0
    """In the content, of the bytes that are `held`."""
    records: int = 0
    wanted: int = 0
    """How many bytes must be held for another scan to be worth it."""
    line: int = 1
    header: Any = None
    held: list[bytes] = field(default_factory=list)
    picked: Picked = field(default_factory=list)
    checksum: int | None = None
    """Of the content so far, if that need not come again."""


class Cutter:
    """Owns one open file, and moves a `Place` through it."""

    def __init__(self, reader: StreamReader, file: InputFile, at: Place) -> None:
        self._reader, self._file, self._at = reader, file, at
        self._pieces = self._content_from(at.offset + sum(map(len, at.held)))

    def close(self) -> None:
        self._pieces.close()

    def blocks(self, past: int | None = None) -> Iterator[Block]:
        """Yield the next blocks, until the reading is `past` this offset on disk, or else to the end of the file."""
        at = self._at
        held_bytes = sum(map(len, at.held))
        while past is None or at.reached <= past:
            try:
                at.reached, piece = next(self._pieces)
            except StopIteration:
                break
            except StatusError:
                with contextlib.suppress(StatusError):  # the damage explains what else is wrong
                    yield from self._cut(final=False, flush=True)
                raise
            at.held.append(piece)
            if at.checksum is not None:
                at.checksum = zlib.crc32(piece, at.checksum)
            held_bytes += len(piece)
            if held_bytes >= at.wanted:
                yield from self._cut(final=False, flush=False)
                held_bytes = sum(map(len, at.held))
        if past is None:
            yield from self._cut(final=True, flush=True)

    def _content_from(self, start: int) -> Pieces:
        file = self._file
        if not start and self._reader.content_may_vary:
            self._at.checksum = 0
        if self._at.checksum is None:
            return self._reader.content(file, start)
        pieces, found = self._reader.content(file, 0), 0
        while start > 0 and (piece := next(pieces, (0, b""))[1]):
            start, found = start - len(piece), zlib.crc32(piece, found)
        if start or found != self._at.checksum:
            pieces.close()
            raise ReplayError(
                f"{file.name} gave other content when it was read again; its command must repeat itself"
            )
        return pieces

    def _cut(self, final: bool, flush: bool) -> Iterator[Block]:
        """Give out the whole batches among the bytes held or, to flush, all the whole records."""
        reader, file, at, none = self._reader, self._file, self._at, np.empty(0, np.int64)
        block = Block(file.name, at.offset, at.line, at.header, b"".join(at.held), none, none)
        at.held = [block.data]
        if block.header is None:
            found = reader.read_header(block, final or flush)
            if found is None:
                if len(block.data) > reader.max_record_bytes:
                    raise reader.too_long(block, 0)
                at.wanted = 2 * len(block.data)
                return
            at.header, at.offset, lines = found
            at.line += lines
            block = self._rest(block, at.offset)
        while True:
            scan = reader.within_limit(block, reader.scan(block, final))
            batch = 1 if (flush and not scan.has_more) or scan.error else reader.batch_size or 1
            ready, passed = self._take(block, scan, batch)
            if ready:
                yield replace(ready, buffer=memoryview(ready.buffer)[: ready.ends[-1]])
            if scan.error:
                raise scan.error
            used = int(scan.starts[passed]) if passed < len(scan.starts) else scan.used
            at.offset += used
            at.line += int(scan.lines_before(passed))
            at.records += passed
            block = self._rest(block, used)
            if not scan.has_more:
                break
        at.held = [block.data]
        # Scanning again at every piece would take quadratic time over a long record or a large batch.
        rescans = batch > 1 and file.share[1] == 1 and not at.picked
        at.wanted = 2 * len(block.data) if not passed else used * batch // passed if rescans else 0

    def _rest(self, block: Block, used: int) -> Block:
        at = self._at
        buffer = memoryview(block.buffer)[used:]
        return replace(block, offset=at.offset, line=at.line, header=at.header, buffer=buffer)

    def _take(self, block: Block, scan: Scan, batch: int) -> tuple[Block | None, int]:
        """A block of whole batches, if there are any, and how many of the scan's records need not be held."""
        at, (index, count) = self._at, self._file.share
        if count > 1 or at.picked or _is_mostly_blank(scan):
            at.picked += pick(block, scan, slice((index - at.records) % count, None, count))
            ready, at.picked = join_picked(block, at.picked, batch)
            return ready, len(scan.starts)
        passed = len(scan.starts) // batch * batch
        ready = replace(block, starts=scan.starts[:passed], ends=scan.ends[:passed]) if passed else None
        return ready, passed


def _is_mostly_blank(scan: Scan) -> bool:
    if scan.used <= _MOST_BLANK_BYTES:
        return False
    filled = int((scan.ends - scan.starts).sum())
    return scan.used - filled > max(filled, _MOST_BLANK_BYTES)
