"""`WriteTFRecord`: byte strings, framed with their lengths and checksums."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Unpack

from headrace.engine import Context, GraphError

from ..tfexample.records import Records, frame
from .base import FileSink, SinkOptions

_COMPRESSIONS = {None: ("", 0), "gzip": (".gz", 31), "zlib": (".zlib", 15)}
"""The end of the file's name, and zlib's `wbits`."""


class WriteTFRecord(FileSink):
    """Each item is a record, as bytes, or a list or `Records` of them."""

    batch_types = (Records, list)

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        compression: Literal["gzip", "zlib"] | None = None,
        **options: Unpack[SinkOptions],
    ) -> None:
        super().__init__(folder, **options)
        if compression not in _COMPRESSIONS:
            raise GraphError(
                f"WriteTFRecord: compression must be None, 'gzip' or 'zlib', not {compression!r}"
            )
        ending, self._wbits = _COMPRESSIONS[compression]
        self.suffix = ".tfrecord" + ending

    def open(self, ctx: Context) -> None:
        frame([])  # loads the kernel, so that a missing library is not blamed on a record
        super().open(ctx)

    @property
    def converts(self) -> bool:
        return bool(self._wbits)

    def encode(self, rows: Sequence[bytes]) -> memoryview:
        return frame(rows)

    def convert(self, spool: Path, target: Path) -> None:
        compressor = zlib.compressobj(wbits=self._wbits)
        with spool.open("rb") as source, target.open("wb") as file:
            while block := source.read(1 << 20):
                file.write(compressor.compress(block))
            file.write(compressor.flush())
