"""`FileSink`: files that hold each item once, whatever is killed.

Where a file ends depends on its rows alone. A frame is encoded whole, and is halved whenever that could give
another result than going row by row: when it fails, changes the layout, or passes the end of a file.

The workers of the step before may have done some of the work. A row then comes as an `EncodedRow`, and a batch in
one of the forms in `batches`.
"""

import contextlib
import dataclasses
import itertools
import operator
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Unpack

import numpy as np
import numpy.typing as npt
from isal.isal_zlib import crc32

from headrace.engine import (
    Code,
    Context,
    EncodedRow,
    EncodedRows,
    GraphError,
    Job,
    Node,
    NodeOptions,
    Reject,
    StatusError,
    check_count,
)
from headrace.storage import DISK

from ..columns import Columns
from .batches import EncodedBatch, PackedColumns
from .folder import OutputFolder
from .publisher import Publisher
from .receipts import Spool

FORMAT = 2
_SEEING_ITEMS = ("encode", "encode_batch", "process", "process_frame", "batch_types")
"""A subclass that changes one of these must get the items as they are."""


class SinkOptions(NodeOptions, total=False):
    overwrite: bool
    rows_per_file: int | None
    bytes_per_file: int
    empty_file: bool


class Encoded(NamedTuple):
    """Buffers for the spool, and what they count towards `bytes_per_file`."""

    buffers: Sequence[Any]
    size: int


@dataclasses.dataclass
class _Tail:
    """The file that is being written."""

    number: int = 0
    rows: int = 0
    size: int = 0
    length: int = 0
    """Of the spool, at the last snapshot."""
    header_bytes: int = 0
    checksum: int | None = None
    """Of the rows in the spool. There is none without a checkpoint, nor in state of format 1."""


class FileSink(Node[Any, Any]):
    """A base for sinks. A kind sets `suffix` and defines `encode`; the other hooks are optional."""

    suffix = ""
    batch_types: tuple[type, ...] = (Columns,)
    """Items of these types hold many rows. Any other item is one row."""
    layout: Any = None
    """Plain data that `encode` learns from the rows, such as column names. Assign to it; it is saved."""
    rows_at_once = sys.maxsize
    """The most rows for one call of `encode`. Text is made faster in pieces that stay in the cache."""

    outputs = ()
    single_worker = True
    survives_errors = True
    draws_random = False
    deterministic = True

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        rows_per_file: int | None = None,
        bytes_per_file: int = 128 << 20,
        empty_file: bool = False,
        **options: Unpack[NodeOptions],
    ) -> None:
        options.setdefault("borrow", True)
        super().__init__(**options)
        kind = type(self).__name__
        if type(self).encode is FileSink.encode:
            raise GraphError(f"{kind} does not define encode(rows)")
        if "://" in str(folder):
            raise GraphError(f"{kind} writes to a local folder, not to {folder}")
        self.folder = Path(folder).expanduser().absolute()
        self.shared_folders = (self.folder,)
        self._overwrite = overwrite
        self._wants_a_file = empty_file
        self._most_rows = (
            sys.maxsize if rows_per_file is None else check_count(kind, "rows_per_file", rows_per_file)
        )
        self._most_bytes = check_count(kind, "bytes_per_file", bytes_per_file)

    def encode(self, rows: Sequence[Any]) -> bytes | memoryview | Encoded:
        """The bytes of these rows, one after another. It may be called again for the same rows."""
        raise NotImplementedError

    def encode_batch(self, batch: Any) -> bytes | memoryview | Encoded:
        """The same for an item of one of the `batch_types`, or for a slice of it."""
        return self.encode(batch.rows() if isinstance(batch, Columns) else batch)

    def header(self, rows: int) -> bytes:
        """What a file starts with. It is written with 0, and again in place once the count is known."""
        return b""

    def convert(self, spool: Path, target: Path) -> None:
        """Write the file `target` from a whole spool. Runs on a thread, perhaps beside other calls."""
        raise NotImplementedError

    @property
    def converts(self) -> bool:
        """Whether spools go through `convert`. If not, they are the files."""
        return type(self).convert is not FileSink.convert

    @property
    def input_encoder(self) -> Callable[[Any], Any] | None:  # type: ignore[override]
        """A user's `encode` stays in the sink, since it may need what `open` made, or count on seeing every row."""
        kind = type(self)
        built_in = next(base for base in kind.__mro__ if base.__module__.startswith(f"{__package__}."))
        is_alike = all(getattr(kind, name) is getattr(built_in, name) for name in _SEEING_ITEMS)
        return self._worker_encoder() if is_alike else None

    @property
    def files_written(self) -> int:
        """How many files of this epoch are full."""
        return self._tail.number

    def settings(self) -> Mapping[str, object]:
        return {"folder": str(self.folder.resolve()), "suffix": self.suffix}

    def claim(self, job: Job) -> contextlib.AbstractContextManager[object]:
        output = OutputFolder(self.folder, self.suffix, job, self._wants_a_file)
        if job.finished:
            output.check_finished()
            return contextlib.nullcontext()
        return output.claim(self._overwrite)

    def open(self, ctx: Context) -> None:
        self._ctx = ctx
        self._output = OutputFolder(self.folder, self.suffix, ctx.job, self._wants_a_file)
        self._output.enter()
        self._tail, self._ended = _Tail(), False
        self._full: dict[int, Spool] = {}
        """The spools that are full and may not have become files yet, by their numbers."""
        self._file: BinaryIO | None = None
        self._failure: Exception | None = None
        self._publisher = Publisher(self._output, self.convert if self.converts else None)

    def process(self, item: Any) -> Iterator[Reject]:
        if type(item) is EncodedRow:
            return self._put(self._decode(EncodedRows(item, np.array([len(item)]))), False)
        if type(item) is EncodedBatch:
            return self._put_encoded(item)
        is_batch = type(item) is PackedColumns or isinstance(item, self.batch_types)
        return self._put(item if is_batch else [item], is_batch)

    def process_frame(self, items: Sequence[Any]) -> Iterator[Reject]:
        if isinstance(items, EncodedRows):
            yield from self._put(self._decode(items), False)
            return
        batch_types = (EncodedBatch, PackedColumns, *self.batch_types)
        forms = {
            kind: "encoded" if kind is EncodedRow else "batch" if issubclass(kind, batch_types) else "row"
            for kind in set(map(type, items))
        }
        if set(forms.values()) == {"row"}:
            yield from self._put(items, False)
            return
        for form, group in itertools.groupby(items, lambda item: forms[type(item)]):
            run = list(group)
            if form == "encoded":
                rows = EncodedRows(b"".join(run), np.cumsum(list(map(len, run))))
                yield from self._put(self._decode(rows), False)
            elif form == "row":
                yield from self._put(run, False)
            else:
                for batch in run:
                    yield from FileSink.process(self, batch)

    def finish(self) -> None:
        if self._failure is None and (self._tail.rows or (self._wants_a_file and not self._tail.number)):
            self._roll()
        self._ended = True

    def snapshot(self) -> dict[str, Any]:
        if self._failure is not None:
            raise self._failure
        if self._file is not None:
            with self._writing():
                self._flush(self._file)
            self._tail.length = self._file.tell()
        return {
            "format": FORMAT,
            "tail": vars(self._tail),
            "full": {number: tuple(spool) for number, spool in self._full.items()},
            "ended": self._ended,
            "layout": self.layout,
        }

    def restore(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise StatusError(
                Code.FAILED_PRECONDITION, "the sink's state is from a newer version of Headrace"
            )
        self._drop_file()
        self._publisher.reset()
        self._tail, self._ended, self.layout = _Tail(**state["tail"]), state["ended"], state["layout"]
        self._failure = None
        self._full = {number: Spool(*spool) for number, spool in state.get("full", {}).items()}
        epoch, tail = self._ctx.epoch, self._tail
        self._output.check(
            epoch, tail.number, Spool(tail.length, tail.header_bytes, tail.checksum), self._full
        )
        self._output.rewind(epoch, tail.number, tail.length)
        if not self._ended:
            self._output.begin_epoch()
        if tail.length:
            self._file = self._output.spool(epoch, tail.number).open("r+b")
            self._file.seek(tail.length)

    def commit(self, state: dict[str, Any]) -> None:
        with self._writing():
            self._publisher.commit(self._ctx.epoch, state["tail"]["number"], state["ended"])
        published = self._publisher.published
        self._full = {number: spool for number, spool in self._full.items() if number >= published}

    def close(self) -> None:
        self._drop_file()
        self._publisher.close()

    def _worker_encoder(self) -> Callable[[Any], Any] | None:
        """Return the format's `input_encoder`."""
        return None

    def _decode(self, rows: EncodedRows) -> Sequence[Any]:
        """Return rows for `encode`, unless the workers' bytes are those of the file already."""
        return rows

    def _row_ends(self, data: npt.NDArray[np.uint8]) -> npt.NDArray[np.int64]:
        """Find where each row ends in the bytes of an `EncodedBatch`."""
        raise NotImplementedError

    def _put_encoded(self, batch: EncodedBatch) -> Iterator[Reject]:
        tail, size = self._tail, sum(map(len, batch.pieces))
        if batch.original is not None and batch.layout != self.layout:
            yield from self._put(batch.original.unpack(), True)
        elif tail.rows + batch.rows <= self._most_rows and tail.size + size <= self._most_bytes:
            self._append(Encoded(batch.pieces, size), batch.rows)
        else:
            data = np.concatenate(batch.pieces)
            yield from self._put(EncodedRows(data.data, self._row_ends(data)), False)

    def _put(self, rows: Any, is_batch: bool) -> Iterator[Reject]:
        count = rows.num_rows if isinstance(rows, Columns) else len(rows)
        encode: Callable[[Any], Any] = self.encode_batch if is_batch else self.encode
        if isinstance(rows, EncodedRows):
            encode = operator.attrgetter("data")
        spans = [(0, count)] if count else []
        while spans:
            start, stop = spans.pop()
            room = max(1, self._most_rows - self._tail.rows)  # a resume may have lowered the limit
            cut = start + min(room, self.rows_at_once)
            if cut >= stop:
                span = rows if stop - start == count else _slice(rows, start, stop)
                layout, alone, cut = self.layout, stop - start == 1, (start + stop) // 2
                try:
                    data = encode(span)
                    data = data if isinstance(data, Encoded) else Encoded((data,), memoryview(data).nbytes)
                except Exception as error:
                    if alone:
                        self.layout = layout
                        item = span if is_batch else span[0]
                        yield Reject(item.unpack() if type(item) is PackedColumns else item, error)
                        continue
                else:
                    if alone or (self.layout == layout and self._tail.size + data.size < self._most_bytes):
                        self._append(data, stop - start)
                        continue
                    if layout is None and self.layout is not None:  # the first row sets it
                        cut = start + 1
                self.layout = layout
            spans += (cut, stop), (start, cut)

    def _append(self, data: Encoded, rows: int) -> None:
        if self._failure is not None:
            return
        tail = self._tail
        tail.rows += rows
        tail.size += data.size
        try:
            with self._writing():
                self._tail_file().writelines(data.buffers)
            if tail.checksum is not None:
                for buffer in data.buffers:
                    tail.checksum = crc32(buffer, tail.checksum)
            if tail.rows >= self._most_rows or tail.size >= self._most_bytes:
                self._roll()
        except Exception as error:
            # A full disk or a bad header is no fault of the item, so is not skipped: the next snapshot raises it.
            self._failure = error
            if not self.node_options.handles_errors:
                raise

    def _tail_file(self) -> BinaryIO:
        if self._file is None:
            self._file = self._output.spool(self._ctx.epoch, self._tail.number).open("wb")
            self._tail.header_bytes = self._file.write(self.header(0))
            self._tail.checksum = 0 if self._ctx.job.checkpointed else None
        return self._file

    def _roll(self) -> None:
        header = self.header(self._tail.rows)
        if len(header) != len(self.header(0)):
            raise GraphError(
                f"{type(self).__name__}: header(0) and header({self._tail.rows}) must be equally long"
            )
        with self._writing():
            file = self._tail_file()
            length = file.tell()
            file.seek(0)
            file.write(header)
            self._flush(file)
            file.close()
        tail = self._tail
        if tail.checksum is not None:
            self._full[tail.number] = Spool(length, tail.header_bytes, crc32(header, tail.checksum))
        self._file, self._tail = None, _Tail(tail.number + 1)

    def _flush(self, file: BinaryIO) -> None:
        file.flush()
        if self._ctx.job.checkpointed:
            DISK.sync(file.fileno())
            if not self._tail.length:
                self._output.sync()

    def _drop_file(self) -> None:
        """What cannot be written now lies past the last snapshot."""
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
            self._file = None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno and not error.filename:
                error.filename = str(self.folder)
            raise


def _slice(rows: Any, start: int, stop: int) -> Any:
    return rows.take(slice(start, stop)) if isinstance(rows, Columns) else rows[start:stop]
