"""`WriteParquet`."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from headrace.engine import Context, GraphError

from ..columns import Columns
from ..extras import require
from .base import Encoded, FileSink, SinkOptions
from .batches import PackedColumns, pack_columns
from .tables import fields_of

_COMPRESSIONS = (None, "snappy", "zstd", "gzip", "lz4", "brotli")


class WriteParquet(FileSink):
    """Rows or `Columns` as Parquet. All files get one schema: the given one, or that of the first file's rows."""

    suffix = ".parquet"

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        schema: Any = None,
        compression: str | None = "snappy",
        **options: Unpack[SinkOptions],
    ) -> None:
        super().__init__(folder, **options)
        if compression not in _COMPRESSIONS:
            raise GraphError(f"WriteParquet: compression must be one of {_COMPRESSIONS}, not {compression!r}")
        self._given = None if schema is None else require("pyarrow", "arrow").schema(schema)
        self._compression = compression

    def settings(self) -> Mapping[str, object]:
        schema = {field.name: str(field.type) for field in self._given or ()}
        return {**super().settings(), "schema": schema}

    def open(self, ctx: Context) -> None:
        require("pyarrow", "arrow")
        from . import parquet_spool

        self._spool = parquet_spool
        super().open(ctx)

    def encode(self, rows: Sequence[Any]) -> Encoded:
        return self._record(fields_of(rows, self._given and self._given.names))

    def encode_batch(self, batch: Columns | PackedColumns) -> Encoded:
        return self._record(batch.fields if isinstance(batch, PackedColumns) else batch)

    def convert(self, spool: Path, target: Path) -> None:
        if spool.stat().st_size:
            self._spool.convert(spool, target, self._compression)
        else:
            self._spool.write_empty(target, self._given)

    def _worker_encoder(self) -> Callable[[Any], Any]:
        """The workers lay text out as Arrow does. To load pyarrow in each would cost more than the rest of the work."""
        return pack_columns

    def _record(self, fields: Mapping[str, Any]) -> Encoded:
        encoded, self.layout = self._spool.record(fields, self._given, self.layout, self.files_written > 0)
        return encoded
