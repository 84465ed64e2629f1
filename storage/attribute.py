"""An attribute, and the rules for hosts, names and values.

Inside the package an attribute is a key and a value. The key is the name alone under the prefix "central",
and `prefix/name` under any other.
"""

import functools
import math
import numbers
import re
import reprlib
from dataclasses import dataclass
from typing import Any

from .errors import Code, StatusError

Value = str | int | float | bool
Row = dict[str, Value]
"""One host's values, by key."""

CENTRAL = "central"
REPORTED = "reported"
MAX_TEXT = 4096
"""The most characters in a text value or in a host's name."""
MIN_INT, MAX_INT = -(2**63), 2**64 - 1
TYPE_NAMES: dict[type, str] = {str: "string", int: "number", float: "number", bool: "boolean"}

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,254}")
_PREFIX = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,254}")
_NUMBER = re.compile(r"[-+]?(?:([0-9]+)|(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+)(?:[eE][-+]?[0-9]+)?)")


@dataclass(frozen=True, slots=True, eq=False)
class Attribute:
    """A named value. Two are equal if all their fields are; `True` is not the number 1."""

    name: str
    value: Value = ""
    prefix: str = CENTRAL

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", _check_word("name", self.name, _NAME, "'-' and '_'"))
        object.__setattr__(self, "prefix", check_prefix(self.prefix))
        object.__setattr__(self, "value", check_value(self.value, self.name))

    @property
    def key(self) -> str:
        return self.name if self.prefix == CENTRAL else f"{self.prefix}/{self.name}"

    @property
    def type(self) -> str:
        """One of "string", "number" and "boolean"."""
        return TYPE_NAMES[type(self.value)]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Attribute):
            return NotImplemented
        return (self.key, self.type, self.value) == (other.key, other.type, other.value)

    def __hash__(self) -> int:
        return hash((self.name, self.value, self.prefix))


def attributes_of(row: Row) -> set[Attribute]:
    return {Attribute(key.rpartition("/")[2], value, prefix_of(key)) for key, value in row.items()}


def prefix_of(key: str) -> str:
    return key.rpartition("/")[0] or CENTRAL


def invalid(message: str) -> StatusError:
    return StatusError(Code.INVALID_ARGUMENT, message)


def check_prefix(prefix: object) -> str:
    return _check_word("prefix", prefix, _PREFIX, "'-', '_' and '.'")


def check_key(key: object, prefix: str = CENTRAL) -> str:
    """The key for a `name` or `prefix/name` as a user wrote it."""
    if not isinstance(key, str):
        raise invalid(f"an attribute's name must be text, not {reprlib.repr(key)}")
    return _key(key, prefix)


@functools.lru_cache(4096)
def _key(text: str, prefix: str) -> str:
    before, slash, name = text.rpartition("/")
    return Attribute(name, prefix=before if slash else prefix).key


def check_host(host: object) -> str:
    """A host's name without surrounding space. A whole number stands for its digits."""
    if isinstance(host, str) and (name := host.strip()):
        return name if name.isascii() and len(name) <= MAX_TEXT else _check_text(name, "a host's name")
    if type(host) is int or (isinstance(host, numbers.Integral) and not isinstance(host, bool)):
        return str(int(host))
    raise invalid(f"a host must be non-empty text or a whole number, not {reprlib.repr(host)}")


def check_value(value: Any, key: str) -> Value:
    """The value as a built-in type."""
    if isinstance(value, str):
        return _check_text(value, f"the value of {key!r}")
    if isinstance(value, bool) or (
        type(value).__module__ == "numpy" and value.dtype == bool and not value.ndim
    ):
        return bool(value)
    if isinstance(value, int | numbers.Integral):
        if MIN_INT <= (whole := int(value)) <= MAX_INT:
            return whole
        raise invalid(f"the value of {key!r} does not fit in 64 bits; store it as text")
    if isinstance(value, float | numbers.Real) and math.isfinite(value):
        return float(value)
    raise invalid(
        f"the value of {key!r} must be text, a finite number or a boolean, not {reprlib.repr(value)}"
    )


def from_text(text: str, type_name: str) -> Value | None:
    """What `text` means as a value of that type, if anything."""
    if type_name == "boolean":
        return {"true": True, "false": False}.get(text.lower())
    if type_name == "number":
        match = _NUMBER.fullmatch(text) if len(text) < 400 else None
        return None if match is None else int(text) if match[1] else float(text)
    return text


def _check_text(text: str, what: str) -> str:
    if len(text) > MAX_TEXT:
        raise invalid(f"{what} has {len(text):,} characters, and the limit is {MAX_TEXT:,}")
    try:
        return text.encode().decode()  # also turns a subclass into plain text
    except UnicodeEncodeError:
        raise invalid(f"{what} is not valid Unicode: {reprlib.repr(text)}") from None


def _check_word(part: str, word: object, pattern: re.Pattern[str], signs: str) -> str:
    if isinstance(word, str) and (match := pattern.fullmatch(word.strip())):
        return match[0]
    raise invalid(
        f"{reprlib.repr(word)} is no attribute {part}: use 1 to 255 ASCII letters, digits, {signs}, "
        "starting with a letter or digit"
    )
