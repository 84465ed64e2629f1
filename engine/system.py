"""Every call that is particular to Linux."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace.storage import Code, StatusError

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_ROOT = Path("/")
_MFD_CLOEXEC = 1
_PUNCH_HOLE_KEEP_SIZE = 3
_MAP_FIXED = 0x10
_MADV_POPULATE_WRITE = 23
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def _checked(result: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def reserve_standard_descriptors() -> None:
    """If standard input or output is closed, keep our files from taking its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def anonymous_file(name: str, size: int = 0) -> int:
    """A sparse file in memory. It has no path, and the size of /dev/shm does not limit it."""
    reserve_standard_descriptors()
    fd = _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))  # some builds have no os.memfd_create
    os.fchmod(fd, 0o600)
    try:
        os.ftruncate(fd, size)
    except OSError as error:
        os.close(fd)
        cause = "shared memory is a very large sparse file, so lift the limit on file sizes (ulimit -f)"
        raise StatusError(Code.FAILED_PRECONDITION, f"{error.strerror}: {cause}") from None
    return fd


def map_shared(fd: int, offset: int, size: int) -> memoryview:
    """Map part of a file until the last view of it is gone. The mapping holds no descriptor."""
    return memoryview(mmap.mmap(fd, size, offset=offset, trackfd=False))


def remap_private(mapping: Any, fd: int, offset: int) -> None:
    """Map the same part of the file again at the same address, so that writes are this process's alone."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    flags = mmap.MAP_PRIVATE | mmap.MAP_NORESERVE | _MAP_FIXED
    _checked(_libc.mmap(address, len(mapping), mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset))


@functools.cache
def can_copy_pages() -> bool:
    """Linux can since 5.14."""
    return bool(_libc.madvise(0, 0, _MADV_POPULATE_WRITE) == 0)


def copy_pages(address: int, size: int) -> None:
    """In a private mapping: give these bytes pages of their own, which no change to the file can reach."""
    lead = address % mmap.PAGESIZE
    _checked(_libc.madvise(address - lead, size + lead, _MADV_POPULATE_WRITE))


def drop_private_pages(address: int, size: int) -> None:
    """Give back the private pages that lie wholly within these bytes."""
    lead = -address % mmap.PAGESIZE
    _libc.madvise(address + lead, (size - lead) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_DONTNEED)


def mapped_file(address: int) -> str | None:
    """The path of the file that is mapped at this address. That of a file which is gone ends in "(deleted)"."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, *_, path = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:
            return os.fsdecode(path)
    return None


def discard_pages(fd: int, offset: int, size: int) -> None:
    """Give memory back to the system. The range reads as zeros afterwards."""
    _checked(_libc.fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, offset, size))


def die_with_parent() -> None:
    _checked(_libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0))


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies."""
    _checked(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


def name_process(name: str) -> None:
    """Set the name that `top` shows."""
    _libc.prctl(_PR_SET_NAME, name.encode(errors="replace")[:15], 0, 0, 0)


def reuse_freed_memory() -> None:
    """Stop glibc from returning large freed arrays to the kernel, only to fault them in for the next item."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def flush_native_streams() -> None:
    """Write out what C code has printed or written, which `os._exit` would drop."""
    _libc.fflush(None)


def private_bytes(pid: int | str = "self") -> int:
    """A process's resident memory, without what it shares with others."""
    _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_bytes().split()
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def usage(pid: int) -> tuple[float, int]:
    """A child's CPU seconds and private bytes, or zeros where the system does not tell."""
    with contextlib.suppress(OSError):
        user, kernel = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11:13]
        return (int(user) + int(kernel)) / os.sysconf("SC_CLK_TCK"), private_bytes(pid)
    return 0.0, 0


def queued_s() -> float:
    """How long this thread has been ready to run but had no core, or 0 where the system does not tell."""
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
        return int(file.read(128).split()[1]) / 1e9
    return 0.0


def memory_bytes(root: Path = _ROOT) -> int:
    """The memory that this process may use: the machine's, or the least limit of any cgroup above it."""
    limits = _cgroup_numbers(root, "memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *(limit for [limit] in limits)])


def usable_cpus(root: Path = _ROOT) -> int:
    """The CPUs that this process may use, by affinity and by the quota of any cgroup above it."""
    quotas = _cgroup_numbers(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([len(os.sched_getaffinity(0)), *(math.ceil(quota / period) for quota, period in quotas)])


def _cgroup_numbers(
    root: Path, controller: str, v2_files: list[str], v1_files: list[str]
) -> Iterator[list[int]]:
    """What these files hold in each cgroup above this process that sets a limit.

    A container may see only the lower part of its path, mounted as the top, so the longest tail that exists counts.
    """
    groups = []
    with contextlib.suppress(OSError):
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for _, controllers, path in groups:
        if not controllers or controller in controllers.split(","):
            mount, files = (controller, v1_files) if controllers else ("", v2_files)
            top, parts = root / "sys/fs/cgroup" / mount, Path(path).parts[1:]
            own = next((parts[n:] for n in range(len(parts)) if top.joinpath(*parts[n:]).is_dir()), ())
            for folder in (top.joinpath(*own[:n]) for n in range(len(own) + 1)):
                with contextlib.suppress(OSError):
                    words = " ".join((folder / file).read_text() for file in files).split()
                    if words[0].isdigit():
                        yield list(map(int, words))


def visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return [device.strip() for device in listed.split(",") if device.strip() not in ("", "-1")]
    return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
