"""`ReadLines`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .blocks import Block
from .text import TextReader, lines_of
from .transit import Unsplit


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
        return [Unsplit(text.removesuffix("\n")) for text in texts]
