"""Columns that are kept in the names of folders, such as `year=2024/`, as Hive, Spark and pandas write them."""

import re
from collections.abc import Iterable
from pathlib import PurePath
from urllib.parse import unquote

_MISSING = "__HIVE_DEFAULT_PARTITION__"
_PLAIN_INT = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partition_kinds(names: Iterable[str]) -> dict[str, type]:
    """The keys in the paths of these files. A key is an `int` if that changes none of its values."""
    kinds: dict[str, type] = {}
    for name in names:
        for key, text in _texts(name).items():
            is_int = kinds.get(key, int) is int and (text is None or _PLAIN_INT.fullmatch(text))
            kinds[key] = int if is_int else str
    return kinds


def partition_values(name: str, kinds: dict[str, type]) -> dict[str, int | str | None]:
    texts = _texts(name)
    return {key: None if texts.get(key) is None else kind(texts[key]) for key, kind in kinds.items()}


def _texts(name: str) -> dict[str, str | None]:
    folders = (folder.partition("=") for folder in PurePath(name).parent.parts)
    return {
        unquote(key): None if text == _MISSING else unquote(text)
        for key, found, text in folders
        if key and found
    }
