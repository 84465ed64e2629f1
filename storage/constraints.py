"""Constraints on a host's attributes, such as `AND(GPU=nvidia:cores>=16)`."""

import operator
import re
import reprlib
from collections.abc import Callable, Mapping

from .attribute import Row, check_key, from_text, invalid
from .errors import StatusError
from .notation import QUOTED, unquote

Test = Callable[[Row], bool]

_GROUP = re.compile(r"\s*(AND|OR)\s*\(", re.IGNORECASE)
_TERM = re.compile(r"([^=!<>():,]*)(!=|<=|>=|=|<|>|)")
_VALUE = re.compile(rf'\s*+(?:({QUOTED})|([^=<>():,"]*))\s*')
_SIGN = re.compile(r"\s*(.?)", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MAX_DEPTH = 64


def parse_constraint(text: str, types: Mapping[str, str]) -> Test:
    """A test of one host's values. `types` gives each key's type, by which its literals are read."""
    if not isinstance(text, str):
        raise invalid(f"a constraint is text, such as 'GPU=nvidia', not {reprlib.repr(text)}")
    parser = _Parser(text, types)
    try:
        test = parser.expression(0)
        parser.expect("", "the end; join conditions as AND(x:y) or OR(x:y)")
    except StatusError as error:
        raise invalid(f"in the constraint {text[:200]!r}: {error.message}") from None
    return test


class _Parser:
    def __init__(self, text: str, types: Mapping[str, str]) -> None:
        self._text, self._types, self._at = text, types, 0

    def expression(self, depth: int) -> Test:
        if not _GROUP.match(self._text, self._at):
            return self._term()
        if depth == _MAX_DEPTH:
            raise invalid(f"it nests more than {_MAX_DEPTH} deep")
        decisive = self._take(_GROUP)[1].upper() == "OR"
        parts = [self.expression(depth + 1)]
        while self._skip(":"):
            parts.append(self.expression(depth + 1))
        self.expect(")", "':' or ')'")

        def test(row: Row) -> bool:
            for part in parts:
                if part(row) is decisive:
                    return decisive
            return not decisive

        return test

    def expect(self, sign: str, wanted: str) -> None:
        if not self._skip(sign):
            raise invalid(f"at character {self._at + 1}, expected {wanted}")

    def _term(self) -> Test:
        name, sign = self._take(_TERM).groups()
        key = check_key(name)
        if not sign:
            return lambda row: key in row
        literals = [self._literal()]
        while self._skip(","):
            literals.append(self._literal())
        if sign in _ORDERS:
            return self._order(key, sign, literals)
        values = {from_text(literal, self._types.get(key, "string")) for literal in literals} - {None}
        return (
            (lambda row: row.get(key) in values) if sign == "=" else (lambda row: row.get(key) not in values)
        )

    def _order(self, key: str, sign: str, literals: list[str]) -> Test:
        bound, holds = from_text(",".join(literals), "number"), _ORDERS[sign]
        if bound is None:
            raise invalid(f"{sign} needs one number, not {','.join(literals)[:200]!r}")
        if self._types.get(key, "number") != "number":
            raise invalid(f"{sign} compares numbers, but {key!r} is a {self._types[key]}")
        return lambda row: key in row and holds(row[key], bound)

    def _literal(self) -> str:
        quoted, bare = self._take(_VALUE).groups()
        return unquote(quoted) if quoted else bare.strip()

    def _skip(self, sign: str) -> bool:
        at = self._at
        if not (found := self._take(_SIGN)[1] == sign):
            self._at = at
        return found

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = pattern.match(self._text, self._at)
        assert match is not None
        self._at = match.end()
        return match
