"""What runs first in an interceptor, and what is closed and written out when it ends."""

import asyncio
import gzip
import os
import queue
import signal
import threading
from pathlib import Path

import pytest
from support import collect, finished, first_time, forever, python, script, wait_until

from headrace.engine import Carrier, GraphError, WorkerDied, system
from headrace.nodes import Fuse, Map, Setup, Source


def test_the_initializer_runs_first_and_after_a_restart(tmp_path):
    def register():
        import codecs

        codecs.register(lambda name: codecs.lookup("utf-16") if name == "ours" else None)

    class NeedsItToLoad:
        def __reduce__(self):
            return str.encode, ("", "ours")

    def step(n, prefix=NeedsItToLoad()):  # noqa: B008
        if n == 1 and first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return prefix + str(n).encode("ours")[2:]

    with Carrier(Source(range(3)) | Map(step, name="step"), initializer=register) as carrier:
        assert [each.decode("utf-16") for each in carrier] == ["0", "1", "2"]
        assert carrier.stats()["step"].restarts == 1


def test_an_initializer_that_fails_or_is_none():
    with pytest.raises(ZeroDivisionError, match="in the initializer"):
        collect(Source([1]), initializer=lambda: 1 / 0)
    with pytest.raises(GraphError, match="initializer must be a plain function"):
        Carrier(Source([1]), initializer=asyncio.sleep)


def test_inline_the_caller_runs_the_initializer():
    calls = []
    assert collect(
        Source([1]) | Map(lambda _: len(calls)), inline=True, initializer=lambda: calls.append(1)
    ) == [1]


class Audit:
    """Keeps its lines to itself until it is closed."""

    def __init__(self, folder):
        self.folder, self.lines = folder, []

    def __call__(self, n):
        self.lines.append(f"{n}\n")
        return n

    def write(self, *_):
        with open(Path(self.folder, "audit"), "a") as file:
            file.writelines(self.lines)


async def write_later(self, *_):
    await asyncio.sleep(0)
    self.write()


def audited(folder):
    return sorted(map(int, Path(folder, "audit").read_text().split()))


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize(
    "ending",
    [{"close": Audit.write}, {"__exit__": Audit.write}, {"aclose": write_later}, {"__aexit__": write_later}],
)
def test_what_a_setup_built_is_closed_once(ending, inline, tmp_path):
    step = Map(Setup(type("Closing", (Audit,), ending), tmp_path))
    assert (
        len(collect(Source(range(100)) | Fuse(step | Map(int), workers=2, max_items=30), inline=inline))
        == 100
    )
    assert audited(tmp_path) == list(range(100))


def test_an_async_setup_is_closed_in_its_loop(tmp_path):
    class Client(Audit):
        def __init__(self, folder):
            super().__init__(folder)
            self.loop = asyncio.get_running_loop()

        async def __call__(self, n):
            return super().__call__(n)

        async def close(self):
            assert asyncio.get_running_loop() is self.loop
            await write_later(self)

    collect(Source(range(50)) | Map(Setup(Client, tmp_path), concurrency=5))
    assert audited(tmp_path) == list(range(50))


def test_an_error_in_closing_surfaces(tmp_path):
    failing = type("Failing", (Audit,), {"close": lambda self: 1 / 0})
    with pytest.raises(ZeroDivisionError, match=r"in close\(\)"):
        collect(Source([1]) | Map(Setup(failing, tmp_path)))


def test_a_buffer_that_cannot_be_written_surfaces():
    class Full:
        def __init__(self):
            self.file = open("/dev/full", "w")  # noqa: SIM115

        def __call__(self, n):
            return self.file.write("line")

    with pytest.raises(OSError, match="No space left"):
        collect(Source([1]) | Map(Setup(Full)))


def test_a_worker_ends_as_a_script_does(tmp_path):
    text = """
        import atexit, ctypes, gzip, pathlib, tempfile, threading, zipfile
        import journal
        from headrace.nodes import Map, Setup, Source

        packed = None

        class Step:
            def __init__(self):
                self.cycle, self.file = self, open("text", "w")
                self.scratch = tempfile.TemporaryDirectory(dir=".")
                atexit.register(pathlib.Path("hook").touch)
                threading.Thread(target=lambda: (threading.main_thread().join(), open("thread", "w").close())).start()
            def __call__(self, n):
                global packed
                packed = packed or gzip.open("packed.gz", "wt")
                for file in self.file, packed, journal.FILE:
                    print(n, file=file)
                ctypes.CDLL(None).printf(b"from C ")

        class Archive:
            file = None
            def __call__(self, item):
                self.file = self.file or zipfile.ZipFile("archive.zip", "w")

        list(Source(range(3)) | Map(Setup(Step)) | Map(Archive()))
        print(zipfile.is_zipfile("archive.zip"))
    """
    script(tmp_path, "FILE = open('journal', 'a')", "journal.py")
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    job = python("-B", script(tmp_path, text), cwd=tmp_path, env=environment)
    assert finished(job) == (0, "from C " * 3 + "True\n", "")
    written = [(tmp_path / name).read_bytes() for name in ("text", "journal", "packed.gz")]
    assert [*written[:2], gzip.decompress(written[2])] == [b"0\n1\n2\n"] * 3
    assert {"hook", "thread"} < set(os.listdir(tmp_path)) and not list(tmp_path.glob("tmp*"))


def test_a_script_that_ends_in_mid_loop_is_silent():
    text = "from headrace.nodes import Map, Source; it = iter(Source(range(10**6)) | Map(str)); next(it)"
    assert finished(python("-c", text)) == (0, "", "")


def test_a_caller_that_blocks_sigchld(tmp_path):
    def step(n):
        if n == 1 and first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return n

    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    try:
        assert collect(Source(range(3)) | Map(step)) == [0, 1, 2]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@pytest.mark.parametrize("last", [None, "late"])
def test_a_source_that_waits_on_a_queue_past_the_close(last, caplog):
    before, waiting, waits = set(threading.enumerate()), queue.Queue(), threading.Semaphore(0)
    waiting.put("first")
    with Carrier(Source(iter(lambda: waits.release() or waiting.get(), None))) as carrier:
        assert next(iter(carrier)) == "first"
        assert waits.acquire() and waits.acquire()
    [feeder] = set(threading.enumerate()) - before
    waiting.put(last)
    waiting.put("untouched")
    wait_until(lambda: not feeder.is_alive())
    assert waiting.get_nowait() == "untouched"
    assert caplog.messages == ["node 'Source' took 'late' after its carrier had closed; it is lost"] * bool(
        last
    )


V1 = "4:memory:/pod/job\n2:cpu,cpuacct:/pod/job\n0::/"


@pytest.mark.parametrize(
    ("member", "files", "cpus", "memory"),
    [
        ("0::/pod/job", {"pod/cpu.max": "150000 100000", "pod/job/cpu.max": "max 100000"}, 2, None),
        ("0::/pod/job", {"pod/memory.max": "4096", "pod/job/memory.max": "max"}, 64, 4096),
        (V1, {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3, None),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, None),
        (V1, {"cpu/pod/job/cpu.cfs_quota_us": "100000", "cpu/pod/job/cpu.cfs_period_us": "100000"}, 1, None),
        (
            V1,
            {"memory/job/memory.limit_in_bytes": "8192", "memory/memory.limit_in_bytes": str(2**63)},
            64,
            8192,
        ),
    ],
)
def test_the_limits_of_cgroups_are_read(member, files, cpus, memory, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in {"../../../proc/self/cgroup": member, **files}.items():
        path = Path(os.path.normpath(tmp_path / "sys/fs/cgroup" / name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    assert (system.usable_cpus(tmp_path), system.memory_bytes(tmp_path)) == (cpus, memory or physical)


def test_a_memory_limit_bounds_the_unread_frames(monkeypatch):
    monkeypatch.setattr("headrace.engine.planning.planner.memory_bytes", lambda: 32 << 20)
    unread = []
    with Carrier(Source(range(200)) | Map(lambda n: bytes(1 << 20), name="writer")) as carrier:
        unread += (carrier.stats()["writer"].unread_bytes for _ in carrier)
    assert 0 < max(unread) <= 5 << 20


def test_a_worker_that_is_in_a_call_when_the_flow_ends_is_closed(tmp_path):
    class Slow(Audit):
        close = Audit.write

        def __call__(self, n):
            if n == 2:
                (tmp_path / "busy").touch()
                forever()
            return super().__call__(n)

    with Carrier(Source(range(3)) | Map(Setup(lambda: Slow(tmp_path).__call__))) as carrier:
        items = iter(carrier)
        assert [next(items), next(items)] == [0, 1]
        wait_until((tmp_path / "busy").exists)
    assert audited(tmp_path) == [0, 1]


def test_a_crash_in_closing_surfaces(tmp_path):
    crashing = type("Crashing", (Audit,), {"close": lambda self: os.abort()})
    with pytest.raises(WorkerDied, match="was killed by SIGABRT while it closed"):
        collect(Source([1]) | Map(Setup(crashing, tmp_path)))


def test_a_context_manager_is_entered_and_left(tmp_path):
    class Managed(Audit):
        def __enter__(self):
            self.lines.append("-1\n")

        __exit__ = Audit.write

    collect(Source([1]) | Map(Setup(Managed, tmp_path)))
    assert audited(tmp_path) == [-1, 1]


def test_a_worker_cleans_up_its_own_folders_and_not_the_callers(tmp_path):
    module = """
        import atexit, shutil, tempfile
        FOLDER = tempfile.mkdtemp(dir=".")
        atexit.register(lambda: shutil.rmtree(FOLDER))
    """
    text = """
        import os, shutil, tempfile, scratch
        from headrace.nodes import Map, Source

        class Step:
            def __init__(self): self.folder = tempfile.mkdtemp(dir=".")
            def __del__(self, remove=shutil.rmtree): remove(self.folder)
            def __call__(self, n): return scratch.FOLDER

        step = Step()
        print(list(Source([0]) | Map(step)) == [scratch.FOLDER], sum(name.startswith("tmp") for name in os.listdir()))
    """
    script(tmp_path, module, "scratch.py")
    assert finished(python(script(tmp_path, text), cwd=tmp_path)) == (0, "True 2\n", "")
