"""`WriteNpy`: equally shaped arrays, stacked. The header is rewritten with the count when a file is full."""

import functools
import io
import marshal
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import numpy.typing as npt
from numpy.lib import format as npy

from headrace.engine import EncodedRows

from ..columns import Columns
from .base import Encoded, FileSink, SinkOptions

_FORM = operator.attrgetter("dtype", "shape")
_SMALL_BYTES = 16 << 10
_LABELLED_BYTES = 4 << 10
"""A larger row reaches the sink without a copy, which saves more than joining the rows would."""


class WriteNpy(FileSink):
    """Each item is one row of the files' arrays or, if `batched`, an array of rows. `Columns` give records."""

    suffix = ".npy"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        dtype: npt.DTypeLike | None = None,
        batched: bool = False,
        **options: Unpack[SinkOptions],
    ) -> None:
        super().__init__(folder, **options)
        self._dtype = None if dtype is None else np.dtype(dtype)
        self._batched = batched
        if batched:
            self.batch_types = (Columns, np.ndarray, list, tuple)

    def settings(self) -> Mapping[str, object]:
        return {**super().settings(), "dtype": str(self._dtype), "batched": self._batched}

    def header(self, rows: int) -> bytes:
        descr, shape = self.layout or (npy.dtype_to_descr(np.dtype(self._dtype)), ())
        file = io.BytesIO()
        # numpy pads the header so that the first axis can grow.
        npy.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": (rows, *shape)})
        return file.getvalue()

    def encode(self, rows: Sequence[Any]) -> Encoded:
        if self._batched:
            raise TypeError(
                f"with batched=True an item is an array, a list or Columns, not {type(rows[0]).__name__}; "
                "for a dict of arrays, put Map(Columns) before the sink"
            )
        return self._stacked(rows)

    def encode_batch(self, batch: Any) -> Encoded:
        if isinstance(batch, list | tuple):
            return self._stacked(batch)
        return self._bytes([_records(batch) if isinstance(batch, Columns) else _as_array(batch)])

    def _worker_encoder(self) -> Callable[[Any], Any] | None:
        """A sink that handles errors takes rows one at a time, and then has more work with a labelled one."""
        return None if self._batched or self.node_options.handles_errors else _labelled

    def _decode(self, rows: EncodedRows) -> Any:
        """Give one array if all rows have the same label, and otherwise an array for each."""
        data, first = np.frombuffer(rows.data, np.uint8), int(rows.ends[0])
        dtype, shape = marshal.loads(data[:first].data)
        if len(data) == first * len(rows):
            table, start = data.reshape(-1, first), len(_label(dtype, shape))
            if (table[:, :start] == table[0, :start]).all():
                return table[:, start:].copy().view(dtype).reshape(-1, *shape)
        return [self._decode(rows[row : row + 1])[0] for row in range(len(rows))]

    def _stacked(self, rows: Sequence[Any]) -> Encoded:
        if isinstance(rows, np.ndarray):
            return self._bytes([rows])
        kinds = set(map(type, rows))
        if len(kinds) == 1 and issubclass(type(rows[0]), float | np.number | np.bool_):
            return self._bytes([np.array(rows)])
        if kinds == {int} and (array := np.array(rows)).dtype == np.int64:
            return self._bytes([array])
        arrays = rows if kinds == {np.ndarray} else list(map(_as_array, rows))
        if arrays[0].nbytes < _SMALL_BYTES and len(set(map(_FORM, arrays))) == 1:
            return self._bytes([np.array(arrays, arrays[0].dtype)])
        return self._bytes([array[np.newaxis] for array in arrays])

    def _bytes(self, blocks: list[npt.NDArray[Any]]) -> Encoded:
        if self.layout is None:
            dtype = blocks[0].dtype if self._dtype is None else self._dtype
            if dtype.hasobject or dtype.kind == "T" or not dtype.itemsize:
                raise TypeError(f"an .npy file cannot hold the dtype {dtype}; give WriteNpy a dtype=")
            self.layout = npy.dtype_to_descr(dtype), blocks[0].shape[1:]
            self.header(0)  # names that cannot be written are this row's fault
        dtype, shape = npy.descr_to_dtype(self.layout[0]), self.layout[1]
        buffers = []
        for block in blocks:
            if block.shape[1:] != shape:
                raise ValueError(f"this row has the shape {block.shape[1:]}, but earlier rows have {shape}")
            if block.dtype != dtype:
                block = _cast(block, dtype, rounding=self._dtype is not None)
            buffers.append(np.ascontiguousarray(block).reshape(-1).view(np.uint8))
        return Encoded(buffers, sum(map(len, buffers)))


def _labelled(row: Any) -> Any:
    """Give a small array of numbers as bytes behind its dtype and shape, from which the sink can make it again."""
    if (
        type(row) is np.ndarray
        and row.ndim
        and 0 < row.nbytes < _LABELLED_BYTES
        and row.dtype.kind in "biufc"
    ):
        return _label(row.dtype, row.shape) + row.tobytes()
    return row


@functools.lru_cache
def _label(dtype: npt.DTypeLike, shape: tuple[int, ...]) -> bytes:
    """In version 2 of marshal's format, equal values give equal bytes."""
    return marshal.dumps((np.dtype(dtype).str, shape), 2)


def _as_array(row: Any) -> npt.NDArray[Any]:
    if isinstance(row, Mapping):
        fields = {name: _as_array(value)[np.newaxis] for name, value in row.items()}
        return _records(Columns(fields)).reshape(())
    nested = isinstance(row, list | tuple) and any(issubclass(k, np.ndarray) for k in set(map(type, row)))
    if any(map(np.ma.is_masked, row if nested else [row])):
        raise ValueError("an .npy file cannot hold masked values; fill them in an earlier step")
    array = np.asarray(row)
    if isinstance(row, list | tuple | str | bytes):
        doubtful = array.dtype.kind in "SU" or (
            array.dtype.kind == "f" and (abs(array) >= np.float64(2**53)).any()
        )
        if doubtful and not np.all((np.array(row, object) == array.astype(object)) | (array != array)):
            raise ValueError(
                f"as {array.dtype} this row would change: it mixes types (make it a dict, to get named "
                "fields), or its text ends in a zero byte (make it an array of uint8)"
            )
    return array


def _records(columns: Columns) -> npt.NDArray[Any]:
    records = np.empty(columns.num_rows, [(name, a.dtype, a.shape[1:]) for name, a in columns.items()])
    for name, array in columns.items():
        records[name] = _as_array(array)
    return records


def _cast(block: npt.NDArray[Any], dtype: np.dtype[Any], rounding: bool) -> npt.NDArray[Any]:
    """Convert without changing a value, except that floats may be rounded to a dtype that the user gave."""
    fits = set(block.dtype.names or ()) == set(dtype.names or ())
    if fits and dtype.names:
        records = np.zeros(block.shape, dtype)
        for name in dtype.names:
            if block[name].shape != records[name].shape:
                raise ValueError(f"the field {name!r} of this row has another shape than in earlier rows")
            records[name] = _cast(block[name], dtype[name].base, rounding)
        return records
    kinds = {block.dtype.kind, dtype.kind}
    if fits and (len(kinds) == 1 or kinds <= set("biuf") or block.dtype.kind in "OT"):
        with np.errstate(all="ignore"):
            cast = block.astype(dtype)
            if rounding and dtype.kind == block.dtype.kind == "f":
                same = np.isinf(cast) == np.isinf(block)
            else:
                same = ((cast == block) & (cast.astype(block.dtype) == block)) | (cast != cast) & (
                    block != block
                )
        if same.all():
            return cast
    raise ValueError(
        f"this row's {block.dtype} does not fit the file's {dtype}; give WriteNpy a dtype= that holds all rows"
    )
