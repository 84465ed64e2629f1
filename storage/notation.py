"""Attributes as people type them: `host:name[(type)][=value],...`, with space between hosts."""

import functools
import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from .attribute import (
    CENTRAL,
    MAX_INT,
    MIN_INT,
    Row,
    Value,
    check_host,
    check_key,
    check_value,
    from_text,
    invalid,
)

QUOTED = r'"(?:[^"\\]|\\.)*+"'
_ITEM = re.compile(rf"#\S*|(?:{QUOTED}|\S)+")
_HOST = re.compile(rf'({QUOTED}|[^:"]*):')
_ENTRY = re.compile(rf'([^(=,:]*)(?:\(([^)]*)\))?(?:=({QUOTED}|[^=,:"]*))?(,(?!$)|$)')
_PLAIN = re.compile(r'[^\s=,:"#]+')
_TYPES = ("boolean", "number", "string")


class Literal(NamedTuple):
    text: str
    type: str | None
    """None if the writer left it open."""


def parse_mapping(text: str, prefix: str = CENTRAL) -> dict[str, dict[str, Literal]]:
    """Each host's values by key, as written. Items that start with `#` are skipped."""
    mapping: dict[str, dict[str, Literal]] = {}
    for item in _ITEM.findall(text.removeprefix("\ufeff")):
        if item.startswith("#"):
            continue
        if not (start := _HOST.match(item)):
            raise invalid(f"{item[:200]!r} names no host; write host:name=value,... without spaces")
        if (host := check_host(unquote(start[1]))) in mapping:
            raise invalid(f"host {host!r} is given twice")
        row, at = mapping.setdefault(host, {}), start.end()
        while at < len(item):
            if not (entry := _ENTRY.match(item, at)):
                raise invalid(
                    f"cannot read {item[at:][:200]!r} as name, name=value or name(type)=value; "
                    'a value that holds one of = : , or a space needs "double quotes"'
                )
            name, stated, value, at = entry[1], entry[2], entry[3] or "", entry.end()
            if (key := check_key(name, prefix)) in row:
                raise invalid(f"host {host!r} is given {key!r} twice")
            if stated is not None and stated.lower() not in _TYPES:
                raise invalid(f"{key!r} has the unknown type {stated[:200]!r}; use string, number or boolean")
            row[key] = Literal(
                unquote(value), stated.lower() if stated else "string" if '"' in value else None
            )
    if not mapping:
        raise invalid("the mapping is empty; write host:name=value,...")
    return mapping


def typed(mapping: Mapping[str, Mapping[str, Literal]], known: Mapping[str, str]) -> dict[str, Row]:
    """Give each literal its stated type, or else its key's. A new key takes the first that fits all its values."""
    literals: dict[str, list[Literal]] = {}
    for row in mapping.values():
        for key, literal in row.items():
            literals.setdefault(key, []).append(literal)
    types = {key: known.get(key) or _fitting_type(all_) for key, all_ in literals.items()}
    return {
        host: {key: _value(key, literal, types[key]) for key, literal in row.items()}
        for host, row in mapping.items()
    }


def spell_row(label: str, row: Mapping[str, Value]) -> str:
    """The item that `parse_mapping` and `typed` read as this host and these values, in order of key."""
    entries = [_word(key) + _spell(row[key]) for key in sorted(row)]
    return f"{_word(label)}:{','.join(entries)}"


def unquote(word: str) -> str:
    try:
        return str(json.loads(word, strict=False)) if word.startswith('"') else word
    except ValueError:
        raise invalid(f"{word[:200]} has a bad escape; write a backslash as \\\\") from None


def _fitting_type(literals: list[Literal]) -> str:
    stated = next((literal.type for literal in literals if literal.type), None)
    return stated or next(name for name in _TYPES if all(_fits(text, name) for text, _ in literals))


def _fits(text: str, type_name: str) -> bool:
    """Whether nothing is lost by reading it so, as the zeros of 007 or of the version 1.10 would be."""
    value = from_text(text, type_name)
    if type(value) is int and not MIN_INT <= value <= MAX_INT:
        return False
    return value is not None and (type_name != "number" or text == repr(value))


def _value(key: str, literal: Literal, key_type: str) -> Value:
    value = from_text(literal.text, literal.type or key_type)
    if value is None:
        raise invalid(f"{key!r} is a {literal.type or key_type}, and {literal.text[:200]!r} is not")
    value = check_value(value, key)
    if literal.type is None and not _fits(literal.text, key_type):
        raise invalid(
            f"{key!r} is a number, so {literal.text} would be kept as {value}; if that is meant, "
            f"write {key}(number)={literal.text}"
        )
    return value


def _spell(value: Value) -> str:
    if isinstance(value, str):
        return value and f"={_text(value)}"
    return f"={value}".lower()


@functools.lru_cache(4096)
def _text(value: str) -> str:
    return _word(value) if _fitting_type([Literal(value, None)]) == "string" else json.dumps(value)


def _word(text: str) -> str:
    return (
        text
        if _PLAIN.fullmatch(text) and text.isprintable()
        else json.dumps(text, ensure_ascii=not text.isprintable())
    )
