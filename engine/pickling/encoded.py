"""Rows that a node's `input_encoder` has turned into bytes. Saved state holds `EncodedRow`s, so it keeps its place."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt


class EncodedRow(bytes):
    """The bytes that an `input_encoder` gave for one item."""

    __slots__ = ()


class EncodedRows(Sequence[EncodedRow]):
    """Encoded rows back to back in `data`, each up to its offset in `ends`. The data lasts as long as the call."""

    def __init__(self, data: bytes | memoryview, ends: npt.NDArray[np.int64]) -> None:
        self.data, self.ends = data, ends

    def __len__(self) -> int:
        return len(self.ends)

    def __iter__(self) -> Iterator[EncodedRow]:
        data = self.data
        return (EncodedRow(data[start:end]) for start, end in itertools.pairwise([0, *self.ends.tolist()]))

    def __getitem__(self, places: Any) -> Any:
        picked = range(len(self))[places]
        if isinstance(picked, int):
            return EncodedRow(self[picked : picked + 1].data)
        if picked.step != 1 or not picked:
            return self.pick(np.array(picked, np.int64))
        start = self.ends[picked.start - 1] if picked.start else 0
        return EncodedRows(
            memoryview(self.data)[start : self.ends[picked.stop - 1]], self.ends[places] - start
        )

    @classmethod
    def join(cls, parts: Sequence[EncodedRows]) -> EncodedRows:
        offsets = np.cumsum([0, *(len(part.data) for part in parts)])
        ends = [part.ends + offset for part, offset in zip(parts, offsets, strict=False)]
        return cls(b"".join([part.data for part in parts]), np.concatenate(ends))

    def pick(self, places: npt.NDArray[Any]) -> EncodedRows:
        """Copy the rows at these places, with one slice for each run of neighbours."""
        ends = self.ends[places]
        starts = np.where(places > 0, self.ends[places - 1], 0)
        is_apart = np.ones(len(places) + 1, bool)
        is_apart[1:-1] = starts[1:] != ends[:-1]
        data, runs = (
            bytes(self.data),
            zip(starts[is_apart[:-1]].tolist(), ends[is_apart[1:]].tolist(), strict=True),
        )
        return EncodedRows(b"".join([data[start:end] for start, end in runs]), np.cumsum(ends - starts))
