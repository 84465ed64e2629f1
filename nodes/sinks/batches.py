"""The forms in which the workers before a sink send it `Columns`. Checkpoints hold these, so they keep their places.

A worker cannot know the sink's layout, which may follow from rows that it never saw. So it encodes each batch as if it
were the first, and sends the layout that this gave. The sink takes the bytes only if that layout is its own. Otherwise
it encodes the batch itself, and so finds every error and every change of layout just as it would without the workers.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ..columns import Columns
from ..tfexample.records import Records

if TYPE_CHECKING:
    from .base import FileSink

_MOST_TEXT_BYTES = (1 << 31) - 1
"""Arrow's offsets have 32 bits."""
_STAND_INS = "headrace.nodes.readers.transit"
"""It is named and not imported, so that a sink does not load the readers."""
_LEAST_PACKED_ROWS = 512
"""For a smaller batch, the further buffers on the edge cost more than they save."""


@dataclasses.dataclass
class PackedText:
    """A column of strings or of bytes in a few buffers, which cross an edge with no work for each value."""

    values: Records
    is_null: npt.NDArray[np.bool_]
    is_str: bool

    def __getitem__(self, rows: slice) -> PackedText:
        return PackedText(self.values[rows], self.is_null[rows], self.is_str)

    def unpack(self) -> npt.NDArray[np.object_]:
        array = np.array(list(map(bytes.decode, self.values) if self.is_str else self.values), object)
        array[self.is_null] = None
        return array


@dataclasses.dataclass
class PackedColumns:
    """`Columns` whose text is packed."""

    fields: dict[str, Any]
    num_rows: int

    def __len__(self) -> int:
        return self.num_rows

    def __getitem__(self, rows: slice) -> PackedColumns:
        fields = {name: column[rows] for name, column in self.fields.items()}
        return PackedColumns(fields, len(range(self.num_rows)[rows]))

    def unpack(self) -> Columns:
        return Columns({name: c.unpack() if type(c) is PackedText else c for name, c in self.fields.items()})


class EncodedBatch(NamedTuple):
    """The bytes of a batch under a layout. Without a layout they suit any sink, and the batch is left out."""

    pieces: list[npt.NDArray[np.uint8]]
    rows: int
    layout: Any
    original: PackedColumns | None


def encode_columns(sink: FileSink, has_layout: bool, item: Any) -> Any:
    """Encode `Columns` with a sink that is never opened. Any other item, and any that fails, is returned as it is."""
    if not _arrives_as_columns(item.__class__):
        return item
    if (batch := Columns(item)).num_rows < (_LEAST_PACKED_ROWS if has_layout else 1):
        return item
    given, step = sink.layout, sink.rows_at_once
    try:
        parts = [batch.take(slice(start, start + step)) for start in range(0, batch.num_rows, step)]
        pieces = [np.frombuffer(sink.encode_batch(part), np.uint8) for part in parts]  # type: ignore[arg-type]
        return EncodedBatch(pieces, batch.num_rows, sink.layout, _packed(batch) if has_layout else None)
    except Exception:
        return item
    finally:
        sink.layout = given


def pack_columns(item: Any) -> Any:
    """Pack the text in `Columns`. An item without any is returned as it is."""
    if not _arrives_as_columns(item.__class__) or (batch := Columns(item)).num_rows < _LEAST_PACKED_ROWS:
        return item
    packed = _packed(batch)
    return packed if PackedText in map(type, packed.fields.values()) else item


@functools.cache
def _arrives_as_columns(kind: type) -> bool:
    """A reader emits a mapping that stands in for `Columns`."""
    return kind is Columns or (kind.__module__ == _STAND_INS and issubclass(kind, Mapping))


def _packed(batch: Columns) -> PackedColumns:
    return PackedColumns({name: _text(array) or array for name, array in batch.items()}, batch.num_rows)


def _text(array: npt.NDArray[Any]) -> PackedText | None:
    if type(array) is not np.ndarray or array.dtype != object or array.ndim != 1:
        return None
    values, is_null = array.tolist(), np.zeros(len(array), bool)
    kinds = set(map(type, values))
    if kinds - {type(None)} not in ({str}, {bytes}):
        return None
    empty: Any = "" if str in kinds else b""
    if type(None) in kinds:
        is_null, values = np.equal(array, None), [value or empty for value in values]  # type: ignore[call-overload]
    if str in kinds and not all(map(str.isascii, values)):
        try:
            values, empty = list(map(str.encode, values)), b""
        except UnicodeEncodeError:
            return None
    offsets = np.zeros(len(values) + 1, np.int64)
    np.fromiter(map(len, values), np.int64, len(values)).cumsum(out=offsets[1:])
    if offsets[-1] > _MOST_TEXT_BYTES:
        return None
    data = empty.join(values)
    return PackedText(Records(data.encode() if type(data) is str else data, offsets), is_null, str in kinds)
