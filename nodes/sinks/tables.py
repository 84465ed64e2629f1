"""What the sinks for tables share: rows as named fields, and lines from columns of cells."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..columns import dataclass_values, to_fields

PLAIN_ARRAYS = (np.ndarray, np.memmap)
"""An edge makes the first of the second, so both must be written alike."""


def fields_of(rows: Sequence[Any], names: Sequence[str] | None = None) -> dict[str, list[Any]]:
    """The values of each field. `names`, if the user gave them, are the fields of plain tuples and lists."""
    if (kinds := set(map(type, rows))) != {dict}:
        rows = [_as_mapping(row, names) for row in rows]
        kinds = set(map(type, rows))
    if kinds == {dict}:
        fields = to_fields(rows)
    else:
        keys = dict.fromkeys(itertools.chain.from_iterable(rows))
        fields = {key: [row.get(key) for row in rows] for key in keys}
    for name in fields:
        if not isinstance(name, str):
            raise TypeError(f"the name of a field must be a string, not {name!r}")
    return fields


def refuse_unknown(fields: Iterable[str], known: Collection[str], option: str) -> None:
    if unknown := [name for name in fields if name not in known]:
        raise ValueError(f"the field {unknown[0]!r} is not among {list(known)}; name all fields in {option}=")


def weave(line: list[Any], count: int) -> bytes:
    """So many lines. A string in `line` stands in all of them, and a list has a string for each."""
    parts = line * count
    for place, cells in enumerate(line):
        if isinstance(cells, list):
            parts[place :: len(line)] = cells
    return "".join(parts).encode()


def _as_mapping(row: Any, names: Sequence[str] | None) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    if dataclasses.is_dataclass(row):
        return dataclass_values(row)
    if isinstance(row, tuple | list) and (names := getattr(row, "_fields", names)) is not None:
        if len(row) != len(names):
            raise ValueError(f"the row has {len(row)} values for the {len(names)} columns {list(names)}")
        return dict(zip(names, row, strict=True))
    raise TypeError(
        f"a row is a dict, a dataclass or a named tuple, or a tuple if the columns are named, not "
        f"{type(row).__name__}; for a list of rows, put Unbatch() before the sink"
    )
