"""Heavy libraries, which load on use and come with an extra."""

import importlib
from types import ModuleType

from headrace.engine import HeadraceError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise HeadraceError(
            f"{error.name or module} is needed for this and is not installed: pip install 'headrace[{extra}]'"
        ) from error
