"""Dead letters: items that a node with `on_error="skip"` could not process.

On disk each is one file, a pickle of `(format version, fields, the classes that the item needs)`.
"""

import io
import os
import pickle
import urllib.parse
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.storage import Code, StatusError

from ..pickling import Classes

_FORMAT = 1
_SUFFIX = ".letter"


@dataclass(frozen=True)
class DeadLetter:
    node: str
    epoch: int
    position: int
    error: str
    """The exception's type and message, or the signal that killed the interceptor."""
    traceback: str = field(repr=False)
    pickled: bytes = field(repr=False)
    classes: Classes = field(default_factory=Classes, repr=False, compare=False)

    @property
    def item(self) -> Any:
        """The input, as it was before the node touched it."""
        return self.classes.load_saved(io.BytesIO(self.pickled))

    def fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "classes"}


def write_letter(folder: Path, job: str, number: int, letter: DeadLetter) -> None:
    """Durably store a job's letter of this number, in a form that another program can load."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    name = f"{job}-{number:08}-{urllib.parse.quote(letter.node, safe='')[:100]}{_SUFFIX}"
    pickled_steps = {k: v for k, v in letter.classes.shipments.items() if k.encode() in letter.pickled}
    staged = folder / f".{name}.part"
    with open(staged, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        pickle.dump((_FORMAT, letter.fields(), pickled_steps), file)
        file.flush()
        os.fsync(file.fileno())
    staged.rename(folder / name)


def remove_letters(folder: Path, job: str) -> None:
    for path in folder.glob(f"{job}-*{_SUFFIX}"):
        path.unlink()


def letter_files(folder: str | os.PathLike[str]) -> list[Path]:
    return sorted(path for path in Path(folder).iterdir() if path.suffix == _SUFFIX)


def read_letter(path: Path) -> DeadLetter:
    try:
        version, *content = pickle.loads(path.read_bytes())
    except (pickle.UnpicklingError, EOFError, ValueError, TypeError) as error:
        raise StatusError(Code.DATA_LOSS, f"{path} is not a whole dead letter: {error}") from error
    if version > _FORMAT:
        raise StatusError(Code.FAILED_PRECONDITION, f"{path} was written by a newer version of Headrace")
    fields, pickled_steps = content
    return DeadLetter(**fields, classes=Classes(pickled_steps))
