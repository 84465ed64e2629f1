"""The base of readers whose records are lines of text. Blocks hold UTF-8, whatever the file's encoding."""

import codecs
import dataclasses
import functools
import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Unpack

import numpy as np

from headrace.engine import Code, GraphError, Many, Reject, StatusError

from .blocks import Block, Offsets, Scan
from .files import InputFile, Paths, Pieces, damaged, skip
from .line_ends import count_lines, first_record, line_ends, records_between
from .streams import StreamOptions, StreamReader

_ARROW_FROM_BYTES = 2 << 20
_WINDOW_BYTES = 1 << 20
_MOST_RECORDS = 1 << 19
"""In one block, besides a few batches."""
ROWS_AT_ONCE = 256
"""How many rows are made before they are emitted, where a row may be far larger than its line."""
_UNWRITTEN = bytes(64)
"""How a file ends whose space was set aside and never filled, as after a crash or a broken download."""
_LF, _CR = b"\n\r"
NOT_UTF8 = (
    "is not UTF-8; say what the file is, such as encoding='cp1252', encoding='utf-16' or compression='gzip'"
)


class TextOptions(StreamOptions, total=False):
    encoding: str


class BadRow(ValueError):
    """What `parse_line` raises to name a column, by its name or its number."""

    def __init__(self, cause: str, column: str | int | None = None) -> None:
        super().__init__(cause)
        self.column = column


class BadValue(BadRow):
    """A bad row that a cut in the file cannot explain."""


class TextReader(StreamReader):
    """A format defines `parse_line` and `batch`, and for speed `parse_all`."""

    blank: bytes | None = b" \t"
    """A line of only these bytes is no record. With None, every line is one."""

    def __init__(self, paths: Paths, **options: Unpack[TextOptions]) -> None:
        encoding = options.pop("encoding", "utf-8")
        try:
            self._encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise GraphError(f"{type(self).__name__}: there is no encoding {encoding!r}") from None
        rest: Any = options
        super().__init__(paths, **rest)

    def identity(self) -> Mapping[str, object]:
        return {**super().identity(), "encoding": self._encoding}

    def parse_line(self, line: str, header: Any) -> Any:
        """The row for one record, which comes without its line end. A `ValueError` makes it a bad row."""
        raise NotImplementedError

    def batch(self, rows: list[Any], header: Any) -> Any:
        """One item for these rows."""
        return rows

    def parse_all(self, block: Block) -> Iterable[Any] | None:
        """The outputs for a whole block. On None or a `ValueError`, it is parsed line by line."""
        return None

    @functools.cached_property
    def uses_arrow(self) -> bool:
        """Whether pyarrow is installed, and the input large enough to be worth loading it."""
        size = sum(file.size * (4 if file.compression else 1) for file in self.files)
        return size >= _ARROW_FROM_BYTES and importlib.util.find_spec("pyarrow") is not None

    def content(self, file: InputFile, start: int) -> Pieces:
        if self._encoding == "utf-8":
            return super().content(file, start)
        return skip(self._recoded(file), start)

    def _recoded(self, file: InputFile) -> Pieces:
        decoder = codecs.getincrementaldecoder(self._encoding)()
        taken = 0
        try:
            for reached, piece in super().content(file, 0):
                taken += len(piece)
                yield reached, decoder.decode(piece).encode()
            yield file.size, decoder.decode(b"", final=True).encode()
        except UnicodeError as error:
            offset = taken - len(error.object) + error.start if isinstance(error, UnicodeDecodeError) else 0
            message = f"{file.name} is cut, damaged or not {self._encoding} at offset {offset}: {error}"
            raise StatusError(Code.DATA_LOSS, message) from None

    def read_header(self, block: Block, final: bool) -> tuple[Any, int, int] | None:
        if len(block.data) < len(codecs.BOM_UTF8) and not final:
            return None
        try:
            codecs.utf_8_decode(block.data.partition(b"\n")[0])
        except UnicodeDecodeError:
            if 0 in block.data:  # then the whole file is wrong, and skipping its first line would hide that
                raise StatusError(Code.INVALID_ARGUMENT, f"{block.name}, line 1: it {NOT_UTF8}") from None
        return (), len(codecs.BOM_UTF8) if block.data.startswith(codecs.BOM_UTF8) else 0, 0

    def scan(self, block: Block, final: bool) -> Scan:
        if not (final and block.buffer[-len(_UNWRITTEN) :] == _UNWRITTEN):
            return self._scan_by_windows(block, final)
        scan = self._scan_by_windows(block, final=False)
        if not scan.has_more:
            offset = block.offset + len(block.data.rstrip(b"\0"))
            scan.error = damaged(block.name, offset, "only zero bytes follow")
        return scan

    def _scan_by_windows(self, block: Block, final: bool) -> Scan:
        """`find_records` takes many bytes for each line or quote, so it sees only a window at a time."""
        if len(block.buffer) <= _WINDOW_BYTES:
            return self.find_records(block, final)
        starts, ends, lines = [], [], []
        used = lines_used = count = 0
        while True:
            buffer = memoryview(block.buffer)[used:]
            rest = dataclasses.replace(
                block, buffer=buffer, offset=block.offset + used, line=block.line + lines_used
            )
            is_last = len(buffer) <= _WINDOW_BYTES
            window = dataclasses.replace(rest, buffer=buffer[:_WINDOW_BYTES])
            scan = self.find_records(window, final and is_last)
            if not scan.used and not is_last:
                scan = self.find_long_record(rest, final)
            starts.append(used + scan.starts)
            ends.append(used + scan.ends)
            lines.append(lines_used + scan.lines_before(slice(-1)))
            used, lines_used = used + scan.used, lines_used + int(scan.lines_before(-1))
            count += len(scan.starts)
            has_more = not (is_last or scan.error) and scan.used > 0
            if not has_more or count > _MOST_RECORDS + 4 * (self.batch_size or 1):
                all_lines = np.concatenate([*lines, [lines_used]])
                return Scan(
                    np.concatenate(starts), np.concatenate(ends), used, scan.error, all_lines, has_more
                )

    def find_records(self, block: Block, final: bool) -> Scan:
        ends = line_ends(block.data, final)
        return records_between(block.data, ends, np.arange(len(ends) + 1), self.blank)

    def find_long_record(self, block: Block, final: bool) -> Scan:
        """Find the first record alone, with no memory for each line or quote in it."""
        return first_record(block.buffer, 0, final, self.blank)

    def parse(self, block: Block) -> Iterable[Any]:
        try:
            outputs = self.parse_all(block)
        except ValueError, OverflowError:
            outputs = None
        return self._parse_each(block) if outputs is None else outputs

    def outputs(self, rows: Any, header: Any) -> Iterable[Any]:
        """The rows of a block without a bad one, as they are to be emitted."""
        if (size := self.batch_size) is None:
            return [Many(rows)]
        return (self.batch(rows[start : start + size], header) for start in range(0, len(rows), size))

    def _parse_each(self, block: Block) -> Iterator[Any]:
        line, counted, size = block.line, 0, self.batch_size or ROWS_AT_ONCE
        rows: list[Any] = []
        for count, (start, end) in enumerate(zip(block.starts.tolist(), block.ends.tolist(), strict=True), 1):
            raw = block.data[start:end]
            try:
                rows.append(self.parse_line(raw.decode().removesuffix("\n").removesuffix("\r"), block.header))
            except ValueError as error:
                if self.batch_size is None:
                    yield Many(rows)
                    rows = []
                if block.places is None:
                    line, counted = line + count_lines(block.data[counted:start]), start
                else:
                    line = int(block.places[1, count - 1])
                yield _reject(block.name, line, block.offset_of(count - 1), raw, error)
            if rows and (count == len(block.ends) or count % size == 0):
                yield from self.outputs(rows, block.header)
                rows = []


def _reject(name: str, line: int, offset: int, raw: bytes, error: ValueError) -> Reject:
    cause, column = str(error), error.column if isinstance(error, BadRow) else None
    if isinstance(error, UnicodeDecodeError):
        cause = f"the byte {raw[error.start]:#x} {NOT_UTF8}"
        column = len(raw[: error.start].decode()) + 1
    where = f"{name}, line {line}" + ("" if column is None else f", column {column!r}")
    code = Code.INVALID_ARGUMENT
    if raw[-1] not in b"\r\n" and not isinstance(error, BadValue):
        code = Code.DATA_LOSS
        cause += f"; the file ends inside this line, at offset {offset + len(raw)}, and may be cut"
    return Reject(
        raw.rstrip(b"\r\n").decode(errors="surrogateescape"), StatusError(code, f"{where}: {cause}")
    )


def lines_of(block: Block) -> list[str]:
    """The block's records as text, without their line ends."""
    text = str(block.packed(), "utf-8")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    lines = text.split("\n")
    if text.endswith("\n"):
        lines.pop()
    if len(lines) != len(block.ends):
        raise ValueError("a CR and an LF of two lines have met")
    return lines


def lines_with_ends(block: Block) -> tuple[bytes, Offsets]:
    """The block's records with an LF after each, and their bounds."""
    packed = block.packed()
    data = block.data if len(packed) == len(block.buffer) else bytes(packed)
    if _CR not in data and data[-1] == _LF:
        return data, np.concatenate(([0], np.cumsum(block.ends - block.starts)))
    data = "\n".join([*lines_of(block), ""]).encode()
    return data, np.concatenate(([0], line_ends(data, final=True)))
