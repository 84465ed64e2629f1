"""Readers of formats that can only be read from the front: records in a row, perhaps compressed.

One node decompresses and finds where records end, which is cheap, and cuts the content into blocks of whole
batches. Any number of workers then parse the blocks. The cuts depend on the content alone, never on the workers.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import numpy as np

from headrace.engine import Chaining, Code, Flow, Node, NodeOptions, StatusError, check_count

from .base import FileSource, Reader, ReaderOptions
from .blocks import Block, Scan
from .cutting import Cutter, Place
from .files import InputFile, Paths, Pieces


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


class _Split(FileSource[tuple[Any, ...]]):
    """Emits the fields of blocks. Each call goes `piece_bytes` further on disk."""

    def __init__(self, reader: StreamReader, name: str) -> None:
        super().__init__(reader, name, [file.size // reader.piece_bytes + 1 for file in reader.files], {})
        self._reader = reader
        self.deterministic = not reader.content_may_vary
        self._cutter: Cutter | None = None
        self._at = Place()

    def snapshot(self) -> dict[str, Any]:
        return vars(self._at)

    def restore(self, state: dict[str, Any]) -> None:
        self.close()
        self._at = Place(**state)

    def close(self) -> None:
        if self._cutter is not None:
            self._cutter.close()
            self._cutter = None

    def process(self, item: int) -> Iterator[tuple[Any, ...]]:
        number, step, last = self.locate(item)
        self._cutter = self._cutter or Cutter(self._reader, self._reader.files[number], self._at)
        for block in self._cutter.blocks(None if last else step * self._reader.piece_bytes):
            data, records = np.frombuffer(block.buffer, np.uint8), (block.starts, block.ends, block.places)
            yield block.name, block.offset, block.line, block.header, data, *records
        if last:
            self.restore({})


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
