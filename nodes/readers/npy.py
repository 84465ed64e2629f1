"""`ReadNpy`."""

import io
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.lib import format as npy

from headrace.engine import Code, Many, StatusError, empty

from .base import ReaderOptions
from .files import InputFile, Paths, damaged
from .ranges import RangeReader
from .transit import emitted

_RANGE_BYTES = 1 << 20
_MOST_RANGES = 1 << 20
_HEADER_BYTES = 1 << 16
_AS_IN_PYTHON = (np.dtype(np.int64), np.dtype(np.float64), np.dtype(bool))


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    offset: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + self.shape[0] * self.row_bytes


class ReadNpy(RangeReader):
    """The rows along the first axis. Named fields give dicts or `Columns`, and so does any array with `column`.

    Otherwise a batch is an array.
    """

    def __init__(self, paths: Paths, *, column: str | None = None, **options: Unpack[ReaderOptions]) -> None:
        self._column = column
        super().__init__(paths, **options)

    def settings(self) -> Mapping[str, object]:
        return {"column": self._column}

    def survey(self, file: InputFile) -> tuple[int, Iterable[int]]:
        header = _read_header(file)
        if file.compression is None:
            _check_end(file, header, file.size)
        step = max(1, _RANGE_BYTES // max(header.row_bytes, 8), header.shape[0] // _MOST_RANGES)
        return header.shape[0], range(0, header.shape[0], step)

    def read(self, file: InputFile, start: int, stop: int, last: bool, kept: dict[str, Any]) -> Iterable[Any]:
        if not kept:
            header = _read_header(file)
            kept.update(header=header, cursor=_Cursor(file, header))
        header, size = kept["header"], self.batch_size
        if header.fortran:
            with file.open() as stream:
                array = np.array(
                    np.memmap(stream, header.dtype, "r", header.offset, header.shape, "F")[start:stop],
                    order="C",
                )
        else:
            is_one_item = stop - start <= (size or 1) and not header.dtype.names
            array = (empty if is_one_item else np.empty)((stop - start, *header.shape[1:]), header.dtype)
            kept["cursor"].fill(
                array.reshape(-1).view(np.uint8).data, header.offset + start * header.row_bytes, last
            )

        if self._column is not None:
            return emitted({self._column: array}, size)
        if header.dtype.names:
            return emitted({name: array[name] for name in header.dtype.names}, size)
        if size is not None:
            return (array[first : first + size] for first in range(0, len(array), size))
        rows: Any = array.tolist() if array.ndim == 1 and array.dtype in _AS_IN_PYTHON else array
        return [Many(rows)]


class _Cursor:
    """Reads at any offset of a file's content. In a compressed file, going back starts from the front."""

    def __init__(self, file: InputFile, header: _Header) -> None:
        self._file, self._header = file, header
        self._pieces: Iterator[tuple[int, bytes]] | None = None
        self._piece, self._offset = b"", 0

    def fill(self, target: memoryview, offset: int, last: bool) -> None:
        if self._file.compression is None:
            with self._file.open() as stream:
                stream.seek(offset)
                stream.readinto(target)  # type: ignore[attr-defined]
                self._file.check(stream)
            return
        if self._pieces is None or offset < self._offset:
            self._pieces, self._piece, self._offset = self._file.content(_RANGE_BYTES), b"", 0
        while True:
            part = memoryview(self._piece)[offset - self._offset :][: len(target)]
            target[: len(part)] = part
            target, offset = target[len(part) :], offset + len(part)
            if not target and not last:  # the last range reads on to the checksum
                return
            self._offset += len(self._piece)
            if not (piece := next(self._pieces, None)):
                self._pieces = None
                _check_end(self._file, self._header, self._offset)
                return
            self._piece = piece[1]


def _read_header(file: InputFile) -> _Header:
    top = b""
    for _, piece in file.content(_HEADER_BYTES):
        if len(top := top + piece) >= _HEADER_BYTES:
            break
    if top.startswith(b"PK"):
        raise StatusError(Code.INVALID_ARGUMENT, f"{file.name} is an .npz archive; unpack its .npy files")
    stream = io.BytesIO(top)
    try:
        version = npy.read_magic(stream)
        read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read(stream, max_header_size=_HEADER_BYTES)
        if version == (3, 0):  # as 2.0, but its names are UTF-8
            dtype.names = tuple(name.encode("latin1").decode() for name in dtype.names or ())
        if min(shape, default=0) < 0:
            raise ValueError(f"the shape is {shape}")
    except Exception as error:  # the header is a Python literal, whose parsing fails in many ways
        raise damaged(file.name, 0, f"this is not the header of an .npy file ({error})") from None
    for refused, problem in (
        (dtype.hasobject, "holds pickled objects, which are not safe to load"),
        (not shape, "holds a single value, and no rows"),
        (fortran and file.compression, "is in Fortran order, so it must be decompressed first"),
    ):
        if refused:
            raise StatusError(Code.INVALID_ARGUMENT, f"{file.name} {problem}")
    return _Header(shape, fortran, dtype, stream.tell())


def _check_end(file: InputFile, header: _Header, size: int) -> None:
    if size != header.end:
        cause = f"an array of the shape {header.shape} ends at {header.end}, but the file has {size} bytes"
        hint = "; were several arrays saved to it?" if size > header.end else ""
        raise damaged(file.name, min(size, header.end), cause + hint)
