"""The options that every node takes."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, TypedDict

from .errors import GraphError


class NodeOptions(TypedDict, total=False):
    """`Options` as keyword arguments: annotate a kind's `**options` with `Unpack[NodeOptions]`."""

    name: str | None
    workers: int
    ordered: bool
    key: Callable[[Any], Any] | None
    buffer: int | None
    borrow: bool
    on_error: Literal["raise", "skip"]
    retries: int
    timeout: float | None
    max_memory: int | None
    max_items: int | None
    gpus: float


@dataclass(frozen=True)
class Options:
    name: str | None = None
    workers: int = 1
    ordered: bool = True
    key: Callable[[Any], Any] | None = None
    buffer: int | None = None
    borrow: bool = False
    on_error: Literal["raise", "skip"] = "raise"
    retries: int = 0
    timeout: float | None = None
    max_memory: int | None = None
    max_items: int | None = None
    gpus: float = 0

    @property
    def handles_errors(self) -> bool:
        return self.on_error == "skip" or self.retries > 0 or self.timeout is not None

    def check(self, node: str) -> None:
        check_count(node, "workers", self.workers)
        check_count(node, "retries", self.retries, least=0)
        for option in ("buffer", "max_memory", "max_items"):
            if (value := getattr(self, option)) is not None:
                check_count(node, option, value)
        if self.on_error not in ("raise", "skip"):
            raise GraphError(f"{node}: on_error must be 'raise' or 'skip', not {self.on_error!r}")
        if self.timeout is not None and not self.timeout > 0:
            raise GraphError(f"{node}: timeout must be a positive number of seconds, not {self.timeout!r}")
        if self.key is not None and not callable(self.key):
            raise GraphError(f"{node}: key must be a function of the item, not {self.key!r}")
        if self.gpus < 0 or (self.gpus > 1 and self.gpus % 1):
            raise GraphError(f"{node}: gpus must be a whole number or a share of one, not {self.gpus!r}")


def check_count(owner: str, parameter: str, value: object, least: int = 1) -> int:
    """Return `value` as an int, or refuse it in `owner`'s name."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise GraphError(f"{owner}: {parameter} must be a whole number of at least {least}, not {value!r}")
    return int(value)
