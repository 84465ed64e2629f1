"""Readers of formats that can only be read from the front: records in a row, perhaps compressed.

One node decompresses and finds where records end, which is cheap, and cuts the content into blocks of whole
batches. Any number of workers then parse the blocks. The cuts depend on the content alone, never on the workers.

The first node's state is an offset in the content and the bytes not yet given out. A resume seeks there in a
plain file, and in a compressed one decompresses up to there without parsing.

Records that wait for their batch stay among those bytes, unless most of what lies around them is not wanted: the
rows of other shards, or blank lines. Then they are picked out, and the rest is dropped.
"""

import contextlib
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import numpy as np

from headrace.engine import Chaining, Code, Flow, Node, NodeOptions, ReplayError, StatusError, check_count

from .base import FileSource, Reader, ReaderOptions
from .blocks import Block, Picked, Scan, join_picked, pick
from .files import InputFile, Paths, Pieces

_MOST_BLANK_BYTES = 1 << 20


class StreamOptions(ReaderOptions, total=False):
    max_record_bytes: int


class StreamReader(Reader):
    """A format defines `scan` and `parse`. Both must give the same for the same bytes."""

    piece_bytes = 256 << 10
    content_may_vary = False
    """The same file may give other content, so a restart reads it from the start, and compares."""

    def __init__(self, paths: Paths, **options: Unpack[StreamOptions]) -> None:
        limit = options.pop("max_record_bytes", 64 << 20)
        self.max_record_bytes = check_count(type(self).__name__, "max_record_bytes", limit)
        rest: Any = options
        super().__init__(paths, **rest)

    def build(self, options: NodeOptions) -> Flow[Any]:
        return _Split(self, f"{options.get('name') or self.kind}-split") | _Parse(self, options)

    def content(self, file: InputFile, start: int) -> Pieces:
        """The content from the offset `start`, which is 0 or the end of a piece. It must repeat its pieces."""
        return file.content(self.piece_bytes, start)

    def read_header(self, block: Block, final: bool) -> tuple[Any, int, int] | None:
        """The header as plain data, and the bytes and lines that it takes; or None if more bytes are needed."""
        return (), 0, 0

    def scan(self, block: Block, final: bool) -> Scan:
        """Find the records in `block.buffer`. If `final`, the file ends there."""
        raise NotImplementedError

    def parse(self, block: Block) -> Iterable[Any]:
        """The outputs for a block: rows, or a batch for every `batch_size` records; and a `Reject` for a bad one."""
        raise NotImplementedError

    def within_limit(self, block: Block, scan: Scan) -> Scan:
        """The scan up to the first record, whole or begun, that is too long."""
        if len(block.buffer) > self.max_record_bytes:
            begun = 0 if scan.error or scan.has_more else len(block.buffer) - scan.used
            sizes = np.append(scan.ends - scan.starts, begun)
            for first in np.flatnonzero(sizes > self.max_record_bytes):
                start = int(np.append(scan.starts, scan.used)[first])
                error = self.too_long(block, start)
                return Scan(scan.starts[:first], scan.ends[:first], start, error, scan.lines)
        return scan

    def too_long(self, block: Block, start: int) -> StatusError:
        return StatusError(
            Code.RESOURCE_EXHAUSTED,
            f"{block.name}: the record at offset {block.offset + start} is longer than "
            f"max_record_bytes={self.max_record_bytes}",
        )


@dataclass
class _Place:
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


class _Split(FileSource[tuple[Any, ...]]):
    """Emits the fields of blocks. Each call goes `piece_bytes` further on disk."""

    def __init__(self, reader: StreamReader, name: str) -> None:
        super().__init__(reader, name, [file.size // reader.piece_bytes + 1 for file in reader.files], {})
        self._reader = reader
        self.deterministic = not reader.content_may_vary
        self._pieces: Pieces | None = None
        self._at = _Place()

    def snapshot(self) -> dict[str, Any]:
        return vars(self._at)

    def restore(self, state: dict[str, Any]) -> None:
        self.close()
        self._at = _Place(**state)

    def close(self) -> None:
        if self._pieces is not None:
            self._pieces.close()
            self._pieces = None

    def process(self, item: int) -> Iterator[tuple[Any, ...]]:
        number, step, last = self.locate(item)
        file, at = self._reader.files[number], self._at
        held_bytes = sum(map(len, at.held))
        if self._pieces is None:
            self._pieces = self._content_from(file, at.offset + held_bytes)
        while last or at.reached <= step * self._reader.piece_bytes:
            try:
                at.reached, piece = next(self._pieces)
            except StopIteration:
                break
            except StatusError:
                with contextlib.suppress(StatusError):  # the damage explains what else is wrong
                    yield from self._cut(file, final=False, flush=True)
                raise
            at.held.append(piece)
            if at.checksum is not None:
                at.checksum = zlib.crc32(piece, at.checksum)
            held_bytes += len(piece)
            if held_bytes >= at.wanted:
                yield from self._cut(file, final=False, flush=False)
                held_bytes = sum(map(len, at.held))
        if last:
            yield from self._cut(file, final=True, flush=True)
            self.restore({})

    def _content_from(self, file: InputFile, start: int) -> Pieces:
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

    def _cut(self, file: InputFile, final: bool, flush: bool) -> Iterator[tuple[Any, ...]]:
        """Give out the whole batches among the bytes held or, to flush, all the whole records."""
        reader, at, none = self._reader, self._at, np.empty(0, np.int64)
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
            ready, passed = self._take(file, block, scan, batch)
            if ready:
                data = np.frombuffer(ready.buffer, np.uint8, ready.ends[-1])
                records = ready.starts, ready.ends, ready.places
                yield ready.name, ready.offset, ready.line, ready.header, data, *records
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

    def _take(self, file: InputFile, block: Block, scan: Scan, batch: int) -> tuple[Block | None, int]:
        """A block of whole batches, if there are any, and how many of the scan's records need not be held."""
        at, (index, count) = self._at, file.share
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


_PLAIN_CONVERTERS = {"builtins", "datetime", "decimal", "numpy"}


class _Parse(Node[tuple[Any, ...], Any]):
    stateless = True
    draws_random = False
    deterministic = True

    def __init__(self, reader: StreamReader, options: NodeOptions) -> None:
        super().__init__(**options | NodeOptions(borrow=True))
        self._reader = reader
        libraries = {
            getattr(each, "__module__", "").partition(".")[0] for each in reader.converters().values()
        }
        is_ours = type(reader).__module__.startswith("headrace.") and libraries <= _PLAIN_CONVERTERS
        self.chaining = Chaining.ANY_WORKERS if is_ours and "workers" not in options else Chaining.NONE

    def default_name(self) -> str:
        return self._reader.kind

    def process(self, item: tuple[Any, ...]) -> Iterable[Any]:
        name, offset, line, header, data, *records = item
        return self._reader.parse(Block(name, offset, line, header, data.data, *records))
