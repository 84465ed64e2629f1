"""What an interceptor builds once, such as the object of a `Setup`, and closes when it ends."""

import contextlib
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from .given import takes

_NO_ERROR = None, None, None
_SYNC_ENDINGS = {"close": (), "aclose": (), "__exit__": _NO_ERROR, "__aexit__": _NO_ERROR}
_ASYNC_ENDINGS = {"aclose": (), "close": (), "__aexit__": _NO_ERROR, "__exit__": _NO_ERROR}
"""The methods that may end a resource, the best first, with their arguments."""

Finish = Callable[[Callable[[], object]], None]
"""Makes a call, and waits for its result if that is awaitable."""


class Resources:
    """Owns what one interceptor has built."""

    def __init__(self, finish: Finish, is_async: bool) -> None:
        self._finish = finish
        self._endings = _ASYNC_ENDINGS if is_async else _SYNC_ENDINGS
        self._built: dict[object, Any] = {}
        self._unentered: list[Any] = []
        self._open = contextlib.ExitStack()

    def get[T](self, key: object, build: Callable[[], T]) -> T:
        if key not in self._built:
            built: Any = build()
            if not any(built is each for each in self._built.values()):
                self._adopt(built)
            self._built[key] = built
        return self._built[key]  # type: ignore[no-any-return]

    def enter_async(self) -> None:
        """Enter the async context managers, for which `get` cannot wait."""
        while self._unentered:
            self._finish((manager := self._unentered.pop(0)).__aenter__)
            self._close_later(manager, "__aexit__")

    def close(self) -> None:
        """Close all, the last first, even if some fail."""
        self._built = {}
        self._open.close()

    def _adopt(self, built: Any) -> None:
        ending = next(
            (name for name, arguments in self._endings.items() if takes(built, name, *arguments)), None
        )
        if ending == "__aexit__" and takes(built, "__aenter__"):
            self._unentered.append(built)
        elif ending is not None:
            if ending == "__exit__" and takes(built, "__enter__"):
                built.__enter__()
            self._close_later(built, ending)

    def _close_later(self, built: object, ending: str) -> None:
        self._open.callback(self._finish, lambda: getattr(built, ending)(*self._endings[ending]))


current_resources: contextvars.ContextVar[Resources] = contextvars.ContextVar("headrace resources")


def resource[T](key: object, build: Callable[[], T]) -> T:
    """The result of `build`, which an interceptor calls once for each key, and closes after its node.

    It is closed through `close` or `aclose`. If it has neither but is a context manager, it is entered and left.
    Outside an interceptor this only calls `build`.
    """
    resources = current_resources.get(None)
    return build() if resources is None else resources.get(key, build)


def finish_here(call: Callable[[], object]) -> None:
    """A `Finish` for a thread that has no event loop."""
    if inspect.isawaitable(result := call()):
        import asyncio

        asyncio.run(_awaited(result))


async def _awaited(result: Awaitable[object]) -> None:
    await result
