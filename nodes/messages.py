"""`MessageNode`: a node that sees the messages themselves."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from headrace.engine import Context, EndOfStream, GraphError, Join, MessageType, Node, To, current_context


@dataclass(frozen=True, slots=True)
class Message:
    type: MessageType
    sender: str | None
    """The name of a neighbour, or None for the carrier."""
    payload: Any = None


class MessageNode(Node[Any, Any]):
    """Define `handle`, and perhaps `start`; both may call `send` and `stop`. State follows the usual contract.

    DATA_IS_READY brings an item, whose credit goes back when `handle` returns. DATA_IS_USELESS says that a reader
    has processed one of ours. STOP says that an input has ended; a node without inputs gets it from the carrier,
    when all that it sent has been acknowledged.
    """

    input_join = Join("messages")
    single_worker = True

    @functools.cached_property
    def ctx(self) -> Context:
        """There even if a subclass's `open` does not keep it."""
        return current_context.get()

    def start(self) -> None:
        """Called once in each run, before any message."""

    def handle(self, message: Message) -> None:
        raise NotImplementedError

    def send(self, payload: Any = None, to: str | None = None) -> None:
        """Send DATA_IS_READY to the reader of this name, or to all. It waits for credit after the handler."""
        if to is not None and to not in self.ctx.ports:
            raise GraphError(f"{to!r} is not connected; this node's readers are {list(self.ctx.ports)}")
        payload = copy.deepcopy(payload)
        self.__sent += [To(port, payload) for port in (self.ctx.ports if to is None else [to])]

    def stop(self) -> None:
        """End after this handler. The readers get STOP, and nothing more is received."""
        self.__stopping = True

    def process(self, item: Any) -> Iterator[To]:
        self.__sent: list[To] = []
        self.__stopping = False
        kind, sender, _ = self.ctx.event
        if kind is MessageType.START:
            self.start()
        else:
            self.handle(Message(kind, sender, item if kind is MessageType.DATA_IS_READY else None))
        yield from self.__sent
        if self.__stopping:
            raise EndOfStream
