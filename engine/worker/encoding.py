"""Applying a reader's `input_encoder` to a node's outputs. Among what comes of it, plain bytes are encoded rows."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..graph.node import Many, To
from .frames import NOT_ITEMS


class _Declined:
    """Arrives as the bytes that it holds, which would otherwise be taken for an encoded row."""

    def __init__(self, item: bytes) -> None:
        self._item = item

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self._item,)


def encoded(encode: Callable[[Any], Any], port: str, outputs: Iterable[Any]) -> Iterator[Any]:
    """A `Many` stays whole if the encoder declines its first item."""
    for output in outputs:
        if type(output) not in NOT_ITEMS:
            if (result := encode(output)) is output and type(result) is bytes:
                result = _Declined(result)
            output = None  # it may be large
            yield result
        elif type(output) is To and output.port == port:
            yield from encoded(encode, port, [output.item])
        elif type(output) is Many and _is_wanted(encode, output):
            yield from encoded(encode, port, output.items)
        else:
            yield output


def _is_wanted(encode: Callable[[Any], Any], many: Many) -> bool:
    return any(encode(first) is not first for first in many.items[:1])
