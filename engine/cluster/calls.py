"""Calls to a host's actor, which fail now and then, and for good when the host is lost."""

import collections
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError, RuntimeEnvSetupError

from headrace.storage import HeadraceError

from ..errors import HostLost, WorkerDied
from .parcels import Parcel, Want, loads

_PATIENCE_S = 30.0
_RETRY_S = 0.1

DIRECT_CALLS = dict.fromkeys(
    ("RAY_max_direct_call_object_size", "RAY_task_rpc_inlined_bytes_limit"), str(128 << 20)
)
"""Settings for our own processes. A parcel is read once, by one host, and inside the call itself it costs well under
half of what it does through two object stores. Larger ones still go through those."""


class Pickup(NamedTuple):
    host: str
    actor: Any
    wants: list[Want]


def insist(
    host: str, call: Callable[[], Any], first: Any = None, on: type[Exception] = ActorUnavailableError
) -> Any:
    """The result of a call, which is made again after such an error. `first` is one that is already under way."""
    deadline = None
    while True:
        try:
            return ray.get(call() if first is None else first)
        except RayError as error:
            first, deadline = None, deadline or time.monotonic() + _PATIENCE_S
            if not isinstance(error, on) or time.monotonic() > deadline:
                raise _explained(host, error) from None
            time.sleep(_RETRY_S)


def insist_on_all(calls: Iterable[tuple[str, Callable[[], Any]]]) -> Iterator[Any]:
    """The results of several calls, made side by side."""
    made = collections.deque((host, call, call()) for host, call in calls)
    while made:
        yield insist(*made.popleft())


def collect(pickups: Iterable[Pickup]) -> Iterator[Parcel]:
    return insist_on_all(
        (host, functools.partial(actor.read.remote, load))
        for host, actor, wants in pickups
        for load in loads(wants)
    )


def _explained(host: str, error: RayError) -> HeadraceError:
    cause = getattr(error, "cause", None)
    if isinstance(cause, HostLost):
        return cause
    if isinstance(error, RayTaskError | RuntimeEnvSetupError) or getattr(error, "actor_init_failed", False):
        return WorkerDied(f"the carrier has failed on the host with Ray node id {host}: {error}")
    return HostLost(host, " ".join(str(error).rpartition("\n")[2].split()))
