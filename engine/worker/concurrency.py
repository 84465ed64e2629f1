"""Several calls at once in one interceptor: coroutines, or threads. Results are taken in order.

An event loop in a thread of its own runs the coroutines, and waits for the threads, for `rate` and for `backoff`.
"""

import contextlib
import contextvars
import functools
import inspect
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..errors import ItemTimeout
from ..graph.node import SKIP, current_position
from ..graph.options import Options
from ..pickling import Classes
from ..protocol.heartbeat import BEATS, IDLE, POSITION, Heartbeat
from ..protocol.messages import Command
from .instances import Instances
from .retries import retry

if TYPE_CHECKING:
    from concurrent.futures import Future

PAUSE: Any = object()
"""Yielded while a result is awaited, so that the interceptor takes new commands meanwhile."""
PAUSE_S = 0.01


class Pacer:
    """Spaces one replica's calls, retries included, so that the node keeps to its `rate`."""

    def __init__(self, options: Options, replica: int) -> None:
        self._gap_s = options.replicas / options.rate if options.rate else 0.0
        self._next = time.monotonic() + self._gap_s * (replica + 1) / options.replicas

    def reserve(self) -> float:
        """Take the next turn, and return how long that is from now."""
        now = time.monotonic()
        turn = max(now, self._next)
        self._next = turn + self._gap_s
        return turn - now

    def forget_turns(self) -> None:
        self._next = min(self._next, time.monotonic() + self._gap_s)


class ConcurrentCalls:
    """Owns the event loop and the threads of an interceptor, and the calls that have been started in them."""

    def __init__(
        self, options: Options, instances: Instances, pacer: Pacer, heartbeat: Heartbeat, classes: Classes
    ) -> None:
        import asyncio  # slow to load, and most graphs never need it
        from concurrent.futures import ThreadPoolExecutor

        self._asyncio, self._classes = asyncio, classes
        self._options, self._instances, self._pacer, self._heartbeat = options, instances, pacer, heartbeat
        self._is_async = instances.template.is_async
        self._slots = asyncio.Semaphore(options.concurrency)
        self._new_threads = functools.partial(ThreadPoolExecutor, options.concurrency, "headrace call")
        self._threads = self._new_threads()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, name="headrace calls", daemon=True)
        self._thread.start()
        self._futures: dict[int, Future[Any]] = {}
        self._in_thread: dict[int, int] = {}
        """For each position whose call is running in a thread, the number of the try."""
        self._abandoned: list[dict[int, int]] = []

    @property
    def has_strays(self) -> bool:
        """Whether a thread is still in a call that was cancelled."""
        return any(self._abandoned)

    def expect(self, command: Command, positions: Sequence[int], items: Iterable[Any]) -> None:
        with contextlib.suppress(Exception):  # an item that cannot be decoded fails when its turn comes
            for position, item in zip(positions, items, strict=True):
                if position not in (command.condemned or ()):
                    self._start(position, item)

    def result(self, command: Command, position: int, inputs: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        """Yield PAUSE until the call has returned, and then its result."""
        heartbeat = self._heartbeat
        heartbeat[POSITION] = position
        if command.condemned and position in command.condemned:
            raise command.condemned[position]
        if position not in self._futures:
            self._start(position, next(iter(inputs())))
        future, tries = self._futures[position], None
        while not future.done():
            if (
                not self._is_async
            ):  # the carrier kills a thread that overruns, so it must see only the call itself
                previous, tries = tries, self._in_thread.get(position)
                heartbeat[BEATS] += previous != tries
                heartbeat[POSITION] = IDLE if tries is None and not command.careful else position
            with contextlib.suppress(TimeoutError):
                future.exception(PAUSE_S)
            if not future.done():
                yield PAUSE
        heartbeat[POSITION] = position
        value, error = self._futures.pop(position).result()
        if error is not None:
            raise error
        yield value

    def cancel(self) -> None:
        for future in self._futures.values():
            future.cancel()
        self._futures.clear()
        self._pacer.forget_turns()
        self._threads.shutdown(wait=False, cancel_futures=True)  # calls that are running keep their threads
        self._abandoned = [calls for calls in (*self._abandoned, self._in_thread) if calls]
        self._threads, self._in_thread = self._new_threads(), {}

    def close(self) -> None:
        async def wind_down() -> None:
            others = self._asyncio.all_tasks() - {self._asyncio.current_task()}
            for task in others:
                task.cancel()
            await self._asyncio.gather(*others, return_exceptions=True)

        self._asyncio.run_coroutine_threadsafe(wind_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def finish_in_loop(self, call: Callable[[], object]) -> None:
        """Make a call inside the loop, where clients such as aiohttp's want to be made, and await its result."""

        async def inside() -> BaseException | None:
            try:
                if inspect.isawaitable(result := call()):
                    await result
            except BaseException as error:
                return error
            return None

        if (error := self._asyncio.run_coroutine_threadsafe(inside(), self._loop).result()) is not None:
            raise error

    def _start(self, position: int, item: Any) -> None:
        self._futures[position] = self._asyncio.run_coroutine_threadsafe(
            self._tries(position, item), self._loop
        )

    async def _tries(self, position: int, item: Any) -> tuple[Any, BaseException | None]:
        current_position.set(position)
        value = None

        async def attempt(tries: int) -> BaseException | None:
            nonlocal value
            async with self._slots:
                if self._options.rate:
                    await self._asyncio.sleep(self._pacer.reserve())
                fresh = self._taken(item) if tries < self._options.retries else item
                value, error = await self._call(position, tries, fresh)
            return error

        error = await retry(await attempt(0), self._options, self._asyncio.sleep, attempt)
        return value, error

    async def _call(self, position: int, tries: int, item: Any) -> tuple[Any, BaseException | None]:
        apply = self._instances.template.apply  # type: ignore[attr-defined]
        if not self._is_async:
            arguments = (
                self._call_in_thread,
                self._in_thread,
                position,
                tries,
                lambda: self._taken(apply(item)),
            )
            return await self._loop.run_in_executor(self._threads, contextvars.copy_context().run, *arguments)
        limit = self._asyncio.timeout(self._options.timeout)
        try:
            async with limit:
                return self._taken(await apply(item)), None
        except BaseException as error:
            if limit.expired():
                return None, self._too_slow()
            if self._asyncio.current_task().cancelling():  # type: ignore[union-attr]
                raise
            return None, error

    def _call_in_thread(
        self, running: dict[int, int], position: int, tries: int, call: Callable[[], Any]
    ) -> tuple[Any, BaseException | None]:
        running[position], began = tries, time.monotonic()
        outcome = self._caught(call)
        del running[position]
        timeout_s = self._options.timeout
        return (
            outcome if timeout_s is None or time.monotonic() - began < timeout_s else (None, self._too_slow())
        )

    def _taken(self, value: Any) -> Any:
        """The value as it is now. A result waits for its turn while later calls run, which may reuse its parts."""
        return value if value is SKIP else self._classes.copy(value)

    def _too_slow(self) -> ItemTimeout:
        return ItemTimeout(f"the call took longer than timeout={self._options.timeout}")

    def _run_loop(self) -> None:
        while self._caught(self._loop.run_forever)[1] is not None:  # a task's SystemExit leaves the loop
            pass

    @staticmethod
    def _caught(function: Callable[..., Any], *arguments: Any) -> tuple[Any, BaseException | None]:
        """Neither SystemExit nor StopIteration may pass through a future."""
        try:
            return function(*arguments), None
        except BaseException as error:
            return None, error
