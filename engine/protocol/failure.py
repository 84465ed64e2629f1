"""An exception on its way from an interceptor to the caller, or to the dead letters."""

import contextlib
import os
import reprlib
import traceback
from dataclasses import dataclass, field
from typing import Any

from ..errors import NodeError, RemoteTraceback
from ..pickling import Classes

_ENGINE = os.path.dirname(os.path.dirname(__file__)) + os.sep
ON_SOME_ITEM = "on an item"
"""How a follower says where it failed. The router puts in the position."""
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
_brief.maxdict = _brief.maxlist = _brief.maxtuple = 10


def brief(item: object) -> str:
    return _brief.repr(item)


@dataclass
class Failure:
    node: str
    where: str
    """Such as "on item 7: 'x'" or "in open()"."""
    summary: str
    traceback: str
    pickled: bytes | None
    error: BaseException | None = field(default=None, repr=False)
    """The exception itself, as long as the failure stays in one process."""

    @classmethod
    def capture(cls, error: BaseException, node: str, where: str, classes: Classes) -> Failure:
        if type(error) is RuntimeError and isinstance(error.__cause__, StopIteration):  # from a generator
            error = error.__cause__
        summary = f"{type(error).__name__}: {error}"
        start = error.__traceback__
        while start is not None and start.tb_frame.f_code.co_filename.startswith(_ENGINE):
            start = start.tb_next
        text = "".join(traceback.format_exception(type(error), error, start))
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            # In the caller these would end a loop, or the program, as if all were well.
            cause, error = error, NodeError(f"node {node!r} raised {error!r} {where}")
            error.__cause__ = cause
        return cls(node, where, summary, text, _pickle(error, classes), error)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "error": None}

    def exception(self, classes: Classes) -> BaseException:
        error, self.error = self.error, None  # its traceback will hold the carrier, whose session holds this
        if error is None:
            error = NodeError(self.summary)
            if self.pickled is not None:
                with contextlib.suppress(Exception):  # its class may not be importable here
                    error = _unpickle(self.pickled, classes)
            error.__cause__ = RemoteTraceback("\n" + self.traceback.rstrip())
        error.add_note(f"in node {self.node!r}, {self.where}")
        return error


def _pickle(error: BaseException, classes: Classes) -> bytes | None:
    """Many exceptions do not survive pickling, for their constructor or their attributes. Try simpler forms."""
    kind = type(error)
    for form in (error, (kind, error.args, vars(error)), (kind, (str(error),), {})):
        with contextlib.suppress(Exception):
            data = classes.dumps(form)
            if str(_unpickle(data, classes)) == str(error) or form is not error:
                return data
    return None


def _unpickle(data: bytes, classes: Classes) -> BaseException:
    form = classes.loads(data)
    if isinstance(form, BaseException):
        return form
    kind, args, attributes = form
    error: BaseException = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error
