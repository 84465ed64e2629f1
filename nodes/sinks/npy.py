"""`WriteNpy`: equally shaped arrays, stacked. The header is rewritten with the count when a file is full."""

import io
import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import numpy.typing as npt
from numpy.lib import format as npy

from ..columns import Columns
from .base import Encoded, FileSink, SinkOptions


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
            self.batch_types = (Columns, np.ndarray, list)

    def settings(self) -> Mapping[str, object]:
        return {"dtype": str(self._dtype), "batched": self._batched}

    def header(self, rows: int) -> bytes:
        descr, shape = self.layout
        file = io.BytesIO()
        # numpy pads the header so that the first axis can grow.
        npy.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": (rows, *shape)})
        return file.getvalue()

    def encode(self, rows: Sequence[Any]) -> Encoded:
        kinds = set(map(type, rows))
        if len(kinds) == 1 and issubclass(kinds.pop(), float | np.number | np.bool_):
            return self._bytes([np.array(rows)])
        if set(map(type, rows)) == {int} and (array := np.array(rows)).dtype == np.int64:
            return self._bytes([array])
        arrays = [row if type(row) is np.ndarray else _as_array(row) for row in rows]
        if arrays[0].nbytes < 1 << 14 and len({(array.dtype, array.shape) for array in arrays}) == 1:
            return self._bytes([np.array(arrays, arrays[0].dtype)])
        return self._bytes([array[np.newaxis] for array in arrays])

    def encode_batch(self, batch: Any) -> Encoded:
        if isinstance(batch, list):
            return self.encode(batch)
        return self._bytes([_records(batch) if isinstance(batch, Columns) else _as_array(batch)])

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


def _as_array(row: Any) -> npt.NDArray[Any]:
    if isinstance(row, Mapping):
        fields = {name: _as_array(value)[np.newaxis] for name, value in row.items()}
        return _records(Columns(fields)).reshape(())
    if np.ma.is_masked(row):
        raise ValueError("an .npy file cannot hold masked values; fill them in an earlier step")
    if isinstance(row, list | tuple) and len({isinstance(part, str | bytes) for part in row}) > 1:
        raise TypeError("this row mixes text and numbers; make it a dict, to get named fields")
    return np.asarray(row)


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
