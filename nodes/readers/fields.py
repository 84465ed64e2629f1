"""`types=` and `columns=`: from text to values, and from values to rows or arrays."""

import contextlib
import datetime
import functools
import re
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from headrace.engine import GraphError

from .text import BadValue

Types = Mapping[str, Any]

_BOOLS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}
_DTYPES = {int: np.int64, float: np.float64, bool: np.bool_}
_AS_IS = contextlib.nullcontext()


class Field:
    """A column's type: `int`, `float`, `bool`, a numpy number, a date, or any function of the text.

    With `| None` it may be empty.
    """

    def __init__(self, owner: str, name: str, kind: Any, decimal: str = ".") -> None:
        choices = (
            typing.get_args(kind) if typing.get_origin(kind) in (types.UnionType, typing.Union) else [kind]
        )
        kinds = [choice for choice in choices if choice is not types.NoneType]
        if len(kinds) != 1 or not callable(kinds[0]):
            raise GraphError(f"{owner}: the type of {name!r} must be like int or float | None, not {kind!r}")
        self.name, self.kind, self.optional = name, kinds[0], len(choices) > 1
        if typing.get_origin(self.kind) in (list, dict):  # what list[int] holds is not checked
            self.kind = typing.get_origin(self.kind)
        is_number = isinstance(self.kind, type) and issubclass(self.kind, np.number | np.bool_)
        self.dtype = np.dtype(self.kind if is_number else _DTYPES.get(self.kind, object))
        self.label = getattr(self.kind, "__name__", type(self.kind).__name__)
        self.from_text: Callable[[str], Any] = self.kind
        if self.dtype.kind == "b":
            self.from_text = _bool
        elif self.kind in (datetime.date, datetime.datetime, datetime.time):
            self.from_text = self.kind.fromisoformat
        elif decimal != "." and (self.dtype.kind == "f" or self.label == "Decimal"):
            self.from_text = functools.partial(_with_comma, self.kind)

    def __repr__(self) -> str:
        return self.label + " | None" * self.optional

    def column(self, texts: Sequence[str], batched: bool) -> Sequence[Any] | npt.NDArray[Any]:
        values = self._convert_all(texts)
        return self.array(values) if batched else values

    def _convert_all(self, texts: Sequence[str]) -> Sequence[Any]:
        try:
            with self._refusing_overflow():
                if self.optional:
                    return [self.from_text(text) if text else None for text in texts]
                return texts if self.kind is str else list(map(self.from_text, texts))
        except Exception:
            return [self.convert(text, batched=False) for text in texts]

    def convert(self, text: str, batched: bool) -> Any:
        if self.optional and not text:
            return None
        if self.dtype.kind in "iu" and text.endswith(".0"):  # as pandas writes the ints of a column with gaps
            text = text[:-2] or "0"
        try:
            with self._refusing_overflow():
                value = self.from_text(text)
        except Exception as error:
            raise self._refuse(text, "" if self.dtype.kind in "iufb" else f" ({error})") from None
        return self._fitted(value) if batched else value

    def from_json(self, value: Any, batched: bool) -> Any:
        if value is None and self.optional:
            return None
        if type(value) is self.kind:
            return self._fitted(value) if batched else value
        if type(value) is str and self.kind not in (list, dict):
            return self.convert(value, batched)
        if value is None or self.kind in (str, list, dict):
            raise self._refuse(value)
        if self.dtype.kind in "iu" and type(value) is float and value.is_integer():
            if abs(value) >= 1 << 53:
                raise self._refuse(value, " (written with a point or an exponent, it may have been rounded)")
            value = int(value)
        if not self.dtype.hasobject or self.label == "Decimal":
            return self.convert(str(value), batched)
        try:
            return self.from_text(value)
        except Exception as error:
            raise self._refuse(value, f" ({error})") from None

    def _refusing_overflow(self) -> contextlib.AbstractContextManager[object]:
        """numpy would make infinity of a number too large for its type."""
        return np.errstate(over="raise") if self.kind in (np.float16, np.float32) else _AS_IS

    def _fitted(self, value: Any) -> Any:
        if self.kind is int and not -(1 << 63) <= value < 1 << 63:
            raise BadValue(f"{reprlib.repr(value)} does not fit the int64 of a batch", self.name)
        return value

    def _refuse(self, value: Any, detail: str = "") -> BadValue:
        if value is None or value == "":
            return BadValue(
                f"the value is missing; to allow that, give the type {self.label} | None", self.name
            )
        if (
            self.dtype.kind == "f"
            and self.from_text is self.kind
            and re.fullmatch(r"[^.,]*,[^.,]*", str(value))
        ):
            detail += "; if the comma is the decimal mark, pass decimal=','"
        return BadValue(f"cannot read {reprlib.repr(value)} as {self.label}{detail}", self.name)

    def array(self, values: Sequence[Any]) -> npt.NDArray[Any]:
        return to_array(values, self.dtype, self.optional)


def _bool(text: str) -> bool:
    return _BOOLS[text.strip().lower()]


def _with_comma(kind: Callable[[str], Any], text: str) -> Any:
    if "." in text:
        raise ValueError("the decimal mark is a comma")
    return kind(text.replace(",", "."))


def to_array(values: Sequence[Any], dtype: np.dtype[Any], optional: bool) -> npt.NDArray[Any]:
    """Numbers that may be missing are masked. Among objects, None stands for itself."""
    if dtype.hasobject or not optional:
        return np.fromiter(values, dtype, len(values))
    filled = np.array([0 if value is None else value for value in values], dtype)
    return np.ma.MaskedArray(filled, [value is None for value in values])


def check_names(owner: str, option: str, names: Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    listed = [] if isinstance(names, str) else list(names)
    if not listed or len(set(listed)) < len(listed) or not all(isinstance(name, str) for name in listed):
        raise GraphError(f"{owner}: {option} must be a list of different names, not {names!r}")
    return listed
