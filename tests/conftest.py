import gc
import os

import psutil
import pytest
from hypothesis import HealthCheck, settings

_common = {"deadline": None, "suppress_health_check": list(HealthCheck), "print_blob": True}
settings.register_profile("quick", max_examples=100, derandomize=True, database=None, **_common)
settings.register_profile("long", max_examples=5000, **_common)
settings.load_profile("quick")


def _held():
    """The processes, and the sockets and shared memory, that this process holds."""
    links = []
    for fd in os.listdir("/proc/self/fd"):
        if os.path.exists(f"/proc/self/fd/{fd}"):
            links.append(os.readlink(f"/proc/self/fd/{fd}"))
    children = [child.pid for child in psutil.Process().children(recursive=True)]
    return {*children, *(link for link in links if link.startswith(("socket:", "/memfd:")))}


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    before = _held()
    yield
    if _held() - before:
        gc.collect()  # an exception that the test kept may hold an unfinished loop
    assert not _held() - before
