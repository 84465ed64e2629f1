"""Trying an input again. A step in the interceptor's own thread and a concurrent call go through the same loop."""

import itertools
import time
from collections.abc import Awaitable, Callable

from ..graph.options import Options

_LONGEST_BACKOFF_S = 60.0


async def retry(
    error: BaseException | None,
    options: Options,
    wait: Callable[[float], Awaitable[object]],
    again: Callable[[int], Awaitable[BaseException | None]],
) -> BaseException | None:
    """Go on from a first try that gave `error`, and return the error of the last, or None if that succeeded.

    `again` makes the try with this number, and returns its error.
    """
    for tries in itertools.count():
        if error is None or tries >= options.retries or not _is_wanted(error, options):
            break
        jitter = 1 + time.perf_counter() * 1e4 % 1 / 4  # so that workers do not come back in step
        await wait(
            min(max(_LONGEST_BACKOFF_S, options.backoff), options.backoff * 2.0 ** min(tries, 30)) * jitter
        )
        error = await again(tries + 1)
    return error


def _is_wanted(error: BaseException, options: Options) -> bool:
    wanted = options.retry_on
    return isinstance(error, wanted) if isinstance(wanted, type | tuple) else wanted(error)
