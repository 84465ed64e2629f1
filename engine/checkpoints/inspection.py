"""What a checkpoint folder says of its job, without the job's code, and without disturbing it if it runs."""

import contextlib
import datetime
import fcntl
import io
import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from headrace.storage import Code, StatusError
from headrace.storage.journal import read_journal

from .identity import FORMAT
from .letters import DeadLetter


class NodeProgress(NamedTuple):
    items_in: int
    """Inputs that a resume will not give out again. For a source, the calls of `process`."""
    done: float | None
    """The share of its work, if the sources know their length."""


@dataclass(frozen=True)
class SavedJob:
    id: str
    seed: int
    finished: bool
    running: bool
    saved_at: datetime.datetime
    nodes: dict[str, NodeProgress]
    dead_letters: tuple[DeadLetter, ...]


def read_checkpoint(folder: str | os.PathLike[str]) -> SavedJob:
    journal = Path(folder, "checkpoint.journal")
    contents = read_journal(journal)
    if contents is None or contents.mirror is None:
        raise StatusError(Code.NOT_FOUND, f"{folder} holds no checkpoint")
    state = _PlainData(io.BytesIO(contents.mirror)).load()
    if state["format"] > FORMAT:
        raise StatusError(Code.FAILED_PRECONDITION, f"{folder} was written by a newer version of Headrace")
    progress = state.get("progress", {})
    return SavedJob(
        state["job"],
        state["seed"],
        state["finished"],
        _is_held(Path(folder, "checkpoint.fence")),
        datetime.datetime.fromtimestamp(journal.stat().st_mtime).astimezone(),
        {name: NodeProgress(*progress.get(name, (0, None))) for name in state["graph"]},
        tuple(DeadLetter(**fields) for fields in (state["cut"] or {}).get("letters", ())),
    )


def _is_held(fence: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), open(fence, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class _Unloaded:
    """Takes the place of any object that is not plain data."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = __init__


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Unloaded
