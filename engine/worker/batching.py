"""Making the batches of the node after a chain, in the chain's own process. `scheduler.batching` says when."""

import inspect
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from ..errors import GraphError

NOT_ONE_FOR_ONE = (
    "a step before a batch gave other than one item for an input; pass chain=False to the carrier"
)


class BatchError(Exception):
    """Its cause was raised by the making of a batch, and not by a step before."""


def batches(
    make: Callable[[Iterator[Any]], Any], size: int, outputs: Generator[Any], inputs_done: Callable[[], int]
) -> Iterator[Any]:
    """Yield a batch for each `size` outputs. `inputs_done` does not count the input whose output came last."""
    expected = inputs_done()

    def one(first: Any) -> Any:
        try:
            batch = make(itertools.chain([first], itertools.islice(outputs, size - 1)))
        except Exception as error:
            if inspect.getgeneratorstate(outputs) == inspect.GEN_CLOSED:
                raise
            raise BatchError from error
        if inputs_done() != expected - 1 or inspect.getgeneratorstate(outputs) == inspect.GEN_CLOSED:
            raise GraphError(NOT_ONE_FOR_ONE)
        return batch

    for first in outputs:
        expected += size
        yield one(first)
    if inputs_done() != expected:
        raise GraphError(NOT_ONE_FOR_ONE)
