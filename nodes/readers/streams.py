"""Readers of formats that can only be read from the front: records in a row, perhaps compressed.

The splitter decompresses and finds where records end, and cuts the content into blocks of whole batches. Any
number of workers then parse the blocks. So that one process need not touch every byte, the splitter hands over a
small file among many as its number, and the worker that gets it cuts the same blocks for itself.

A replay of the splitter must give as many outputs as before. So a job pins the size below which files are handed
over, and one whose saved state has no such pin hands over none.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import numpy as np

from headrace.engine import Chaining, Code, Context, Flow, Job, Node, NodeOptions, StatusError, check_count

from .base import FileSource, Reader, ReaderOptions
from .blocks import Block, Scan
from .cutting import Cutter, Place
from .files import InputFile, Paths, Pieces

_SMALL_CONTENT_BYTES = 48 << 20
"""A file's outputs wait for those of the files before it, so they should fit a worker's share of `memory`."""
_LEAST_COMPRESSED_FILES, _LEAST_PLAIN_FILES = 4, 32
"""Workers cannot share a small file, so the input must make as many of its size as a splitter could keep busy."""
_LEAST_WORKERS = 2
"""A parser with one worker is faster if the splitter unpacks beside it."""
_OPTIONS_FOR_SMALL_FILES = {"name", "workers", "ordered", "on_error"}
"""Others, such as `timeout`, would take on another meaning if an input were a whole file."""
_PLAIN_CONVERTERS = {"builtins", "datetime", "decimal", "numpy"}

type _Work = tuple[Any, ...] | int
"""The fields of a block, or the number of a small file."""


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
        libraries = {getattr(each, "__module__", "").partition(".")[0] for each in self.converters().values()}
        module = type(self).__module__
        is_ours = module.startswith("headrace.") and libraries <= _PLAIN_CONVERTERS
        # Other parsers may be so slow that one file needs many workers, and then the splitter is no limit.
        is_fast = is_ours and module.startswith("headrace.nodes.readers.")
        may_hand_over = is_fast and not self.content_may_vary and options.keys() <= _OPTIONS_FOR_SMALL_FILES
        small_bytes = _small_file_bytes(self.files) if may_hand_over and self.files else 0
        split = _Split(self, options.get("name") or self.kind, small_bytes)
        parse = _Parse(self, is_ours, options)
        sizes = [
            file.size if file.size < small_bytes else min(file.size, self.piece_bytes) for file in self.files
        ]
        parse.input_share = max(sizes, default=0) / max(1, sum(file.size for file in self.files))
        return split | parse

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


def _small_file_bytes(files: list[InputFile]) -> int:
    """Return the size on disk below which a file is small. The file of median size stands for all."""
    typical = sorted(files, key=lambda file: file.size)[len(files) // 2]
    least_files = _LEAST_COMPRESSED_FILES if typical.compression else _LEAST_PLAIN_FILES
    if len(files) < least_files:
        return 0
    share_bytes = sum(file.size for file in files) // least_files
    return min(share_bytes, int(_SMALL_CONTENT_BYTES / typical.expansion())) + 1


class _Split(FileSource[_Work]):
    """Each call goes `piece_bytes` further on disk. A small file is handed over in the last of its calls."""

    def __init__(self, reader: StreamReader, parser: str, small_bytes: int) -> None:
        name = f"{parser}-split"
        super().__init__(reader, name, [file.size // reader.piece_bytes + 1 for file in reader.files], {})
        self._reader, self._parser, self._small_bytes = reader, parser, small_bytes
        self.deterministic = not reader.content_may_vary
        self._pin = f"small files of {name}"
        self._cutter: Cutter | None = None
        self._at = Place()

    def claim(self, job: Job) -> contextlib.AbstractContextManager[object]:
        """Readers of one name share a pin, which holds the least of their sizes. It outlasts a change of paths."""
        if not job.resumed:
            size = self._small_bytes if job.workers.get(self._parser, 1) >= _LEAST_WORKERS else 0
            job.pinned[self._pin] = b"%d" % min(size, int(job.pinned.get(self._pin, size)))
        return contextlib.nullcontext()

    def open(self, ctx: Context) -> None:
        self._small_bytes = int(ctx.job.pinned.get(self._pin, 0))

    def snapshot(self) -> dict[str, Any]:
        return vars(self._at)

    def restore(self, state: dict[str, Any]) -> None:
        self.close()
        self._at = Place(**state)

    def close(self) -> None:
        if self._cutter is not None:
            self._cutter.close()
            self._cutter = None

    def process(self, item: int) -> Iterator[_Work]:
        number, step, last = self.locate(item)
        file = self._reader.files[number]
        if file.size < self._small_bytes and not self._at.reached:
            if last:
                yield number
            return
        self._cutter = self._cutter or Cutter(self._reader, file, self._at)
        for block in self._cutter.blocks(None if last else step * self._reader.piece_bytes):
            data, records = np.frombuffer(block.buffer, np.uint8), (block.starts, block.ends, block.places)
            yield block.name, block.offset, block.line, block.header, data, *records
        if last:
            self.restore({})


class _Parse(Node[_Work, Any]):
    stateless = True
    draws_random = False
    deterministic = True

    def __init__(self, reader: StreamReader, is_ours: bool, options: NodeOptions) -> None:
        super().__init__(**options | NodeOptions(borrow=True))
        self._reader = reader
        self.chaining = Chaining.ANY_WORKERS if is_ours and "workers" not in options else Chaining.NONE

    def default_name(self) -> str:
        return self._reader.kind

    def may_skip(self, item: _Work) -> bool:
        """A bad row is a `Reject`. What makes a whole file fail is damage, which is never skipped."""
        return not isinstance(item, int)

    def process(self, item: _Work) -> Iterable[Any]:
        if isinstance(item, int):
            return self._parse_file(item)
        name, offset, line, header, data, *records = item
        return self._reader.parse(Block(name, offset, line, header, data.data, *records))

    def _parse_file(self, number: int) -> Iterator[Any]:
        if number >= len(self._reader.files):  # a resume with `allow_changes` has found fewer files
            return
        with contextlib.closing(Cutter(self._reader, self._reader.files[number], Place())) as cutter:
            for block in cutter.blocks():
                yield from self._reader.parse(block)
