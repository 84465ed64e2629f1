"""Changes to attributes: as users ask for them, and checked, as the journal holds them."""

import itertools
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from .attribute import (
    CENTRAL,
    MAX_TEXT,
    REPORTED,
    TYPE_NAMES,
    Attribute,
    Row,
    Value,
    check_host,
    check_key,
    check_prefix,
    check_value,
    invalid,
    prefix_of,
)

Hosts = Mapping[Any, Mapping[str, Any] | Iterable[Attribute | str] | Attribute | str]
"""For each host `{name: value}`, or `Attribute`s, or names (which stand for the empty value)."""


@dataclass(slots=True)
class Add:
    """Set attributes, keeping each host's others."""

    mapping: Hosts


@dataclass(slots=True)
class Remove:
    """Drop attributes by key, whatever their values."""

    mapping: Hosts


@dataclass(slots=True)
class Replace:
    """Make these a host's only attributes under `prefix` or, if that is None, its only ones at all."""

    mapping: Hosts
    prefix: str | None = CENTRAL


Request = Add | Remove | Replace


@dataclass(slots=True)
class Change:
    """A request that breaks no rule by itself. Its fields are part of the stored format."""

    verb: Literal["add", "remove", "replace"]
    rows: dict[str, Row]
    types: dict[str, str]
    """The type of each key that it sets."""
    prefix: str | None = None

    def touches_reported(self) -> bool:
        keys = itertools.chain.from_iterable(self.rows.values()) if self.verb == "remove" else self.types
        return self.prefix == REPORTED or REPORTED in map(prefix_of, keys)


def check(request: Request) -> Change:
    change = Change("add", {}, {})
    if isinstance(request, Replace):
        change.verb = "replace"
        change.prefix = None if request.prefix is None else check_prefix(request.prefix)
    elif isinstance(request, Remove):
        change.verb = "remove"
    elif not isinstance(request, Add):
        raise invalid(f"expected Add, Remove or Replace, not {reprlib.repr(request)}")
    if not isinstance(request.mapping, Mapping):
        raise invalid(f"expected a mapping of hosts to attributes, not {reprlib.repr(request.mapping)}")
    rows, classes = change.rows, dict[str, type]()
    for given, attributes in request.mapping.items():
        if host := plain_host(given, attributes, classes):
            row = dict(attributes)  # type: ignore[arg-type]
        else:
            row = _checked_row(host := check_host(given), attributes, change)
            if change.prefix in (None, CENTRAL):  # else a bare name is not its own key
                classes |= classes_of(row)
        if rows.setdefault(host, row) is not row:
            raise invalid(f"host {host!r} is given twice")
    for key in change.types if change.prefix else ():
        if prefix_of(key) != change.prefix:
            raise invalid(
                f"{key!r} is under the prefix {prefix_of(key)!r}, but {change.prefix!r} is replaced"
            )
    return change


def plain_host(host: Any, attributes: Any, classes: dict[str, type]) -> str | None:
    """A shortcut: the host's name, if its attributes are plainly valid and like ones that were checked before."""
    if type(attributes) is not dict:
        return None
    for key in attributes:
        if (kind := type(value := attributes[key])) is not classes.get(key) or type(key) is not str:
            return None
        if kind is int:
            if value.bit_length() > 63:
                return None
        elif kind is str:
            if len(value) > MAX_TEXT or not value.isascii():
                return None
        elif value - value:  # infinite, or not a number
            return None
    if type(host) is str:
        return host.strip() if len(host) <= MAX_TEXT and host.isascii() else None
    return str(host) if type(host) is int else None


def classes_of(row: Row) -> dict[str, type]:
    return {key: type(value) for key, value in row.items()}


def _checked_row(host: str, attributes: object, change: Change) -> Row:
    """Also notes the types in `change`."""
    row: Row = {}
    for key, value in _pairs(host, attributes, change.prefix or CENTRAL):
        if row.setdefault(key, value) != value and change.verb != "remove":
            raise invalid(f"host {host!r} is given two values for {key!r}")
        if change.verb != "remove" and change.types.setdefault(key, name := TYPE_NAMES[type(value)]) != name:
            raise invalid(f"{key!r} is given both as a {change.types[key]} and as a {name}")
    return row


def _pairs(host: str, attributes: object, prefix: str) -> Iterator[tuple[str, Value]]:
    if isinstance(attributes, dict | Mapping):
        for name, value in attributes.items():
            yield check_key(name, prefix), check_value(value, name)
    elif isinstance(attributes, Attribute):
        yield attributes.key, attributes.value
    elif isinstance(attributes, str):
        yield check_key(attributes, prefix), ""
    elif isinstance(attributes, Iterable):
        for one in attributes:
            yield (one.key, one.value) if isinstance(one, Attribute) else (check_key(one, prefix), "")
    else:
        raise invalid(
            f"host {host!r} needs attributes, such as {{name: value}}, not {reprlib.repr(attributes)}"
        )
