import contextlib
import gc
import os
import signal

import psutil
import pytest
from hypothesis import HealthCheck, settings

from headrace.engine import Carrier

_common = {"deadline": None, "suppress_health_check": list(HealthCheck), "print_blob": True}
settings.register_profile("quick", max_examples=100, derandomize=True, database=None, **_common)
settings.register_profile("long", max_examples=5000, **_common)
settings.load_profile("quick")

# A shell starts background jobs with Ctrl-C ignored, and the scripts that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--executor", choices=["local", "ray"], default="local", help="see `make test-ray`")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "cluster" and config.getoption("executor") == "local") or None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("executor") == "ray" and "HEADRACE_NO_SKIPS" in os.environ:
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def hosts(request):
    """With --executor=ray: the cluster, on which every carrier of this process then runs."""
    if request.config.getoption("executor") == "local":
        yield None
        return
    from ray_hosts import Hosts

    build = Carrier.__init__

    def on_ray(self, *flows, **options):
        build(self, *flows, **{"executor": "local" if options.get("inline") else "ray", **options})

    with contextlib.closing(Hosts()) as hosts, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", hosts.address)
        patch.setattr(Carrier, "__init__", on_ray)
        yield hosts


def _held(on_ray):
    """The processes, and the sockets and shared memory, that this process holds. Ray's own come and go."""
    links = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(f"/proc/self/fd/{fd}"))
    held = {link for link in links if link.startswith(("/memfd:",) if on_ray else ("socket:", "/memfd:"))}
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if not on_ray or "from headrace.engine." in " ".join(child.cmdline()):
                held.add(child.pid)
    return held


@pytest.fixture(autouse=True)
def leaves_nothing_behind(hosts):
    before = _held(hosts)
    yield
    if _held(hosts) - before:
        gc.collect()  # an exception that the test kept may hold an unfinished loop
    assert not _held(hosts) - before
