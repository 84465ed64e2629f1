"""`MessageNode`: a node that sees the messages themselves."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from headrace.engine import (
    CARRIER,
    Context,
    End,
    EndOfStream,
    GraphError,
    InputPolicy,
    MessageType,
    Node,
    NodeState,
    Pick,
    To,
    current_context,
)


@dataclass(frozen=True, slots=True)
class Message:
    type: MessageType
    sender: str | None
    """The name of a neighbour, or None for the carrier."""
    payload: Any = None


class Conversation(InputPolicy):
    """Gives a node its items and the other events too: the start, each acknowledgement, and each input's end."""

    joins = is_racing = is_conversing = True

    def begin(self, node: NodeState) -> None:
        super().begin(node)
        self._acknowledged = [0] * len(node.outlets)
        self._unstopped = set(range(len(node.edges))) or {CARRIER}
        self._started = False
        for edge in node.outlets:
            edge.is_watched = True

    def pick(self, most: int) -> Pick | None:
        if any(edge.ready and edge.buffer is not None for edge in self.node.edges):
            most = 1  # each item's credit goes back when its handler returns
        if (news := self._news()) is None:
            return self.pick_in_turn(most)
        kind, number, count = news
        if kind == MessageType.DATA_IS_USELESS:
            count = min(most, count)
            self._acknowledged[number] += count
            number = self.node.outlets[number].port
        elif kind == MessageType.STOP:
            self._unstopped.remove(number)
        self._started = True
        return Pick(count, event=(int(kind), number))

    def has_news(self) -> bool:
        return not self.node.closed and self._news() is not None

    def end(self) -> End | None:
        end = self.end_of_edges()
        over = not self._unstopped and self._is_quiet() and self._news() is None
        return end if over or (end is not None and end.error is not None) else None

    def _is_quiet(self) -> bool:
        return self.node.is_idle and all(edge.cancelled or not edge.load for edge in self.node.outlets)

    def _news(self) -> tuple[MessageType, int, int] | None:
        if not self._started:
            return MessageType.START, CARRIER, 1
        for number, edge in enumerate(self.node.outlets):
            if edge.finished > self._acknowledged[number]:
                return MessageType.DATA_IS_USELESS, number, edge.finished - self._acknowledged[number]
        for number in self._unstopped:
            if self._is_quiet() if number == CARRIER else self.node.edges[number].drained:
                return MessageType.STOP, number, 1
        return None


class MessageNode(Node[Any, Any]):
    """Define `handle`, and perhaps `start`; both may call `send` and `stop`. State follows the usual contract.

    DATA_IS_READY brings an item, whose credit goes back when `handle` returns. DATA_IS_USELESS says that a reader
    has processed one of ours. STOP says that an input has ended; a node without inputs gets it from the carrier,
    when all that it sent has been acknowledged.
    """

    input_policy = Conversation()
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
