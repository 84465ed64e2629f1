"""Making the batches of the node after a chain, in the chain's own process. `scheduler.batching` says when."""

import inspect
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from ..errors import GraphError
from .tally import Tally

NOT_ONE_FOR_ONE = (
    "a step before a batch gave other than one item for an input; pass chain=False to the carrier"
)


class BatchError(Exception):
    """Its cause was raised by the making of a batch, and not by a step before."""


def batches(
    make: Callable[[Iterator[Any]], Any],
    size: int,
    outputs: Generator[Any],
    tally: Tally,
    left_over: list[Any],
) -> Iterator[Any]:
    """Yield a batch for each `size` outputs. If work was handed back in mid-batch, its items go into `left_over`."""
    expected = tally.done

    def has_ended() -> bool:
        return inspect.getgeneratorstate(outputs) == inspect.GEN_CLOSED

    for first in outputs:
        try:
            made = [make(itertools.chain([first], itertools.islice(outputs, size - 1)))]
        except Exception as error:
            if has_ended():
                raise
            raise BatchError from error
        if has_ended():
            left_over += made.pop()
            break
        expected += size
        if tally.done != expected - 1:  # the last input ends when the next output is asked for
            raise GraphError(NOT_ONE_FOR_ONE)
        yield made.pop()  # the caller can own it only if nothing here refers to it
    if tally.done != expected + len(left_over):
        raise GraphError(NOT_ONE_FOR_ONE)
