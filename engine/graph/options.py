"""The options that every node takes."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, TypedDict

from ..errors import GraphError
from ..system import usable_cpus

RetryOn = type[BaseException] | tuple[type[BaseException], ...] | Callable[[BaseException], bool]


class NodeOptions(TypedDict, total=False):
    """`Options` as keyword arguments: annotate a kind's `**options` with `Unpack[NodeOptions]`."""

    name: str | None
    workers: int | Literal["auto"]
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
    where: str | None
    concurrency: int
    rate: float | None
    retry_on: RetryOn
    backoff: float


@dataclass(frozen=True)
class Options:
    """The options of one node, with their defaults. The guide to flows explains each."""

    name: str | None = None
    workers: int | Literal["auto"] = 1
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
    concurrency: int = 1
    rate: float | None = None
    retry_on: RetryOn = BaseException
    backoff: float = 0
    where: str | None = None

    @property
    def replicas(self) -> int:
        """The most workers that the node may have."""
        return usable_cpus() if isinstance(self.workers, str) else self.workers

    @property
    def handles_errors(self) -> bool:
        return self.on_error == "skip" or self.retries > 0 or self.timeout is not None

    @property
    def needs_process(self) -> bool:
        """Recycling and timeouts end a worker, which a thread of the caller does not allow."""
        return bool(self.max_items or self.max_memory or self.timeout)

    def check(self, node: str) -> None:
        if self.workers != "auto":
            check_count(node, "workers", self.workers)
        elif self.key is not None or self.gpus or self.rate:
            raise GraphError(f"{node}: key, gpus and rate need a number of workers, not 'auto'")
        check_count(node, "concurrency", self.concurrency)
        if (self.rate is not None and not self.rate > 0) or not self.backoff >= 0:
            raise GraphError(f"{node}: rate must be positive, and backoff must not be negative")
        if not (isinstance(self.retry_on, tuple) or callable(self.retry_on)):
            raise GraphError(f"{node}: retry_on must be an exception type, a tuple of them, or a function")
        if not self.retries and (self.backoff or self.retry_on is not BaseException):
            raise GraphError(f"{node}: backoff and retry_on have no effect without retries=")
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
        if self.where is not None and not isinstance(self.where, str):
            raise GraphError(f"{node}: where must be a constraint, such as 'GPU=nvidia', not {self.where!r}")
        if self.gpus < 0 or (self.gpus > 1 and self.gpus % 1):
            raise GraphError(f"{node}: gpus must be a whole number or a share of one, not {self.gpus!r}")


def check_count(owner: str, parameter: str, value: object, least: int = 1) -> int:
    """Return `value` as an int, or refuse it in `owner`'s name."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise GraphError(f"{owner}: {parameter} must be a whole number of at least {least}, not {value!r}")
    return int(value)
