"""Text that a spreadsheet would run as a formula: `WriteCsv` guards it, and `ReadCsv` can undo that."""

import re

SIGNS = "=+-@\uff1d\uff0b\uff0d\uff20"  # and their full-width forms
_FORMULA = re.compile(rf"'*(?:[\t\r]|[\s\0\ufeff]*[{re.escape(SIGNS)}])")
_HARMLESS = re.compile(r"'* *(?:-|[+-](?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?)")


def guard_formula(text: str) -> str:
    """Put an apostrophe before a would-be formula, and before what looks like a guarded one."""
    return "'" + text if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text


def unguard_formula(cell: str) -> str:
    """The text that `WriteCsv` was given for this cell."""
    return cell[1:] if cell.startswith("'") and guard_formula(cell[1:]) == cell else cell
