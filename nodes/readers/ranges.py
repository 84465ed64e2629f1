"""Readers of formats that say how many rows they hold: each worker reads ranges of rows by itself.

A range holds whole batches, and depends on the file alone. There is no state: a resume goes on at a range.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from headrace.engine import Flow, NodeOptions

from .base import FileSource, Reader
from .files import InputFile


class RangeReader(Reader):
    def survey(self, file: InputFile) -> tuple[int, Iterable[int]]:
        """The number of rows, and the rows at which it is cheap to begin. Called in the caller."""
        raise NotImplementedError

    def read(self, file: InputFile, start: int, stop: int, last: bool, kept: dict[str, Any]) -> Iterable[Any]:
        """The outputs for some rows. `kept` is for what the worker holds open until it leaves the file."""
        raise NotImplementedError

    def build(self, options: NodeOptions) -> Flow[Any]:
        # There are no bad rows here, only damaged files, and those are never skipped.
        return _ReadRanges(
            self, {**options, "on_error": "raise"} if options.get("on_error") == "skip" else options
        )

    def bounds(self, file: InputFile) -> list[int]:
        rows, cheap = self.survey(file)
        (index, count), size = file.share, self.batch_size or 1
        start, stop = rows * index // count, rows * (index + 1) // count
        cuts = start - (start - np.fromiter(cheap, np.int64)) // size * size
        return np.unique(np.append(cuts, (start, stop)).clip(start, stop)).tolist()  # type: ignore[no-any-return]


class _ReadRanges(FileSource[Any]):
    stateless = True

    def __init__(self, reader: RangeReader, options: NodeOptions) -> None:
        self._reader = reader
        self._bounds = [reader.bounds(file) for file in reader.files]
        super().__init__(reader, reader.kind, [len(bounds) - 1 for bounds in self._bounds], options)
        self._number = -1
        self._kept: dict[str, Any] = {}

    def process(self, item: int) -> Iterable[Any]:
        number, step, last = self.locate(item)
        if number != self._number:
            self._number, self._kept = number, {}
        start, stop = self._bounds[number][step : step + 2]
        return self._reader.read(self._reader.files[number], start, stop, last, self._kept)

    def close(self) -> None:
        self._number, self._kept = -1, {}
