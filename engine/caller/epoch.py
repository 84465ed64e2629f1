"""One pass over a graph, as the caller sees it."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from headrace.storage import HeadraceError

from ..errors import WorkerDied
from ..pickling import Classes
from ..protocol.failure import Failure
from ..protocol.messages import (
    WORK,
    Began,
    Begin,
    CaughtUp,
    Command,
    Consumed,
    Ended,
    Message,
    Pause,
)
from ..runtimes.session import Session
from ..scheduler.edge import Error
from ..transport.codec import ITEMS_AT_ONCE
from ..transport.decoder import Decoder
from ..transport.loans import Loans
from .draws import CallerDraws
from .saved import take_cut


def exception_of(error: Error, classes: Classes) -> BaseException:
    return error.exception(classes) if isinstance(error, Failure) else error


class Epoch:
    """Owns the caller's side of one pass: the items in hand, how many were consumed, and how it ended."""

    def __init__(
        self,
        session: Session,
        classes: Classes,
        begin: Begin,
        notice: Callable[[Message], None],
        fed: Sequence[int],
    ) -> None:
        """`notice` is given every message that is no command. The nodes in `fed` draw from the caller's generators."""
        self._session = session
        self._classes = classes
        self._notice = notice
        self.begin = begin
        self.began = self.left = self.ended = self.succeeded = False
        self.left_clean = True
        """False if the session may be unfit for another epoch."""
        self._superseded = False
        self._in_hand: list[Any] = []
        self._cursor: tuple[int, Iterator[Any]] = (0, iter(()))
        self._early: list[Message] = []
        self._loans: Loans | None = None
        self._draws = CallerDraws() if fed else None
        if self._draws and begin.saved and (draws := begin.saved.get("draws")):
            with self._draws.repeated(draws):
                self._guarded(session.send, begin._replace(awaited=tuple(fed)))
                early: list[Message] = []
                while not any(type(message) in (CaughtUp, Ended) for message in early):
                    early += self.poll(None)
                self._early = early
        else:
            self._guarded(session.send, begin)

    @property
    def consumed(self) -> int:
        """The position after the last item that the loop was given. Right at any instant, for signal handlers."""
        end, unread = self._cursor
        return end - operator.length_hint(unread)

    @property
    def has_ready(self) -> bool:
        """Whether the next item is already decoded."""
        return operator.length_hint(self._cursor[1]) > 0

    def poll(self, timeout_s: float | None) -> list[Message]:
        """The next messages of this epoch. Its error comes as the last of them, in `Ended`."""
        messages, self._early = self._early, []
        for message in () if messages else self._guarded(self._session.receive, timeout_s):
            self._notice(message)
            if self.began:
                messages.append(message)
            elif type(message) is Began:
                self.began = message.serial == self.begin.serial
        return messages

    def cut(self, consumed: int | None) -> dict[str, Any]:
        """The state of the epoch at this instant. `consumed` is for a loop."""
        self.check_current()
        return {
            **take_cut(self._session, self._classes, consumed),
            "draws": self._draws and self._draws.saved(),
        }

    def end(self, message: Ended) -> None:
        self.ended, self.succeeded = True, message.error is None
        if message.error is not None:
            self.left_clean = isinstance(message.error, Failure)
            raise exception_of(message.error, self._classes)

    def items(self, borrow: bool, loan_bytes: int, owner: object) -> Iterator[Any]:
        """The loop keeps `owner` alive. Its arrays may keep `loan_bytes` of edge memory."""
        self._loans = loans = Loans(self._session.arena, loan_bytes) if loan_bytes and not borrow else None
        decoder = Decoder(self._session.arena, self._classes, loans)
        try:
            while not self.ended:
                for message in self.poll(None):
                    if type(message) is Ended:
                        self.end(message)
                    elif type(message) is Command:
                        start, end = message.positions
                        if loans is not None:
                            loans.columns = message.columns
                        if message.kind == WORK:
                            items, one_by_one = decoder.open(message.columns, borrow)
                            position, most = start, 1 if one_by_one else ITEMS_AT_ONCE
                            while position < end:
                                self._in_hand = piece = list(itertools.islice(items, most))
                                position += len(piece)
                                self._cursor = position, (unread := iter(piece))
                                yield from unread
                                self.check_current()
                        answer = Consumed(end - start) if loans is None else loans.answer(end - start)
                        self._guarded(self._session.send, answer)
        except GeneratorExit:
            if not self._superseded:
                with contextlib.suppress(WorkerDied, OSError):
                    self._session.send(Pause())
            raise
        finally:
            self.left = True
            self._end_loans()

    def supersede(self) -> None:
        """Another pass has begun, or the carrier is closing: give out nothing more."""
        self._superseded = True
        self._in_hand.clear()
        self._end_loans()

    def _end_loans(self) -> None:
        if self._loans is not None:
            self._loans.close()

    def check_current(self) -> None:
        if self._superseded:
            raise HeadraceError("this pass has ended, because its carrier was closed or began another")

    def _guarded(self, call: Callable[[Any], Any], argument: object) -> Any:
        """An interrupt may cut a message in two."""
        self.check_current()
        try:
            result = call(argument)
        except BaseException:
            self.left_clean = False
            self.check_current()
            raise
        self.check_current()
        return result
