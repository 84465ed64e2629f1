"""What the caller needs of a running graph, wherever it runs."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..observing.stats import Sample
from ..protocol.messages import Message
from ..transport.arena import Arena


class Session(Protocol):
    arena: Arena

    def send(self, message: Message) -> None: ...

    def receive(self, timeout_s: float | None) -> list[Message]:
        """The router's next messages to the caller. There may be none, even before the time is up."""

    def sample(self) -> Sample: ...

    def dump(self) -> str:
        """Each interceptor's item and stack."""

    def pids(self) -> dict[str, list[int]]: ...

    def cut(self, consumed: int | None) -> AbstractContextManager[dict[str, Any]]:
        """A cut, whose ranges can be read while the context lasts."""

    def close(self) -> list[Message]:
        """Stop everything, and return the last messages. The very last is `Closed`."""
