"""`ReadLines`."""

from collections.abc import Iterable
from typing import Any

from .blocks import Block
from .text import TextReader, lines_with_ends
from .transit import Lines


class ReadLines(TextReader):
    """Each line as a string without its line end, blank ones too. A batch is a list."""

    blank = None
    piece_bytes = 512 << 10

    def parse_line(self, line: str, header: Any) -> str:
        return line

    def parse_all(self, block: Block) -> Iterable[Any]:
        return self.outputs(Lines(*lines_with_ends(block)).checked(), block.header)
