"""`ReadLines`."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .streams import Block
from .text import TextReader, lines_of


class ReadLines(TextReader):
    """Each line as a string without its line end, blank ones too. A batch is a list."""

    blank = None
    piece_bytes = 512 << 10

    def parse_line(self, line: str, header: Any) -> str:
        return line

    def parse_all(self, block: Block) -> Iterable[Any]:
        if self.batch_size is None:
            return self.outputs(lines_of(block), block.header)
        data, size = block.packed(), self.batch_size
        ends = np.cumsum(block.ends - block.starts)[size - 1 : -1 : size].tolist()
        spans = zip([0, *ends], [*ends, len(data)], strict=True)
        texts = [str(data[start:end], "utf-8") for start, end in spans]
        if any("\r" in text for text in texts):
            lines = lines_of(block)
            texts = ["\n".join(lines[start : start + size]) + "\n" for start in range(0, len(lines), size)]
        return [_Unsplit(text.removesuffix("\n")) for text in texts]


class _Unsplit(Sequence[str]):
    """Lines that cross the edge as one string and arrive as a list, so that each is made only once.

    Only a receiver's `key` function sees this class.
    """

    def __init__(self, text: str) -> None:
        self._text = text

    def __reduce__(self) -> tuple[Any, ...]:
        return str.split, (self._text, "\n")

    @functools.cached_property
    def _lines(self) -> list[str]:
        return self._text.split("\n")

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: Any) -> Any:
        return self._lines[index]
