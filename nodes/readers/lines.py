"""`ReadLines`."""

from collections.abc import Iterable
from typing import Any

from .streams import Block
from .text import TextReader, lines_of


class ReadLines(TextReader):
    """Each line as a string without its line end, blank ones too. A batch is a list."""

    blank = None

    def parse_line(self, line: str, header: Any) -> str:
        return line

    def parse_all(self, block: Block) -> Iterable[Any]:
        return self.outputs(lines_of(block), block.header)
