"""One read-only copy of large arrays for all interceptors.

Each call of `share` makes an anonymous file. When a node is shipped, an array that lies in such a file is pickled
as its place there, and the job's processes inherit the file's descriptor under the same number. Each other
host of a cluster gets one copy.
"""

import functools
import mmap
import os
import weakref
from typing import Any

import numpy as np
import numpy.typing as npt

from headrace.storage import Code, StatusError

from .. import system

_segments: weakref.WeakValueDictionary[int, npt.NDArray[np.uint8]] = weakref.WeakValueDictionary()
_numbers: dict[int, int] = {}


def new_segment(size: int) -> tuple[int, npt.NDArray[np.uint8]]:
    """A descriptor and its shared bytes, which last as long as any view of them."""
    fd = system.anonymous_file("headrace-shared", size)
    segment = _segments[fd] = np.frombuffer(system.map_shared(fd, 0, size), np.uint8)
    weakref.finalize(segment, os.close, fd).atexit = False
    return fd, segment


def renumber(descriptors: dict[int, int]) -> None:
    """On another host: the descriptor that stands for each of the caller's."""
    _numbers.update(descriptors)


def locate(array: npt.NDArray[Any]) -> tuple[int, npt.NDArray[np.uint8], tuple[Any, ...]] | None:
    """If the array is shared: the descriptor, the segment, and the array's reduction."""
    for fd, segment in list(_segments.items()):
        if 0 <= (offset := array.ctypes.data - segment.ctypes.data) < len(segment):
            return fd, segment, (_view, (fd, offset, array.shape, array.dtype, array.strides))
    return None


def locate_file(array: np.memmap[Any, Any]) -> tuple[Any, ...] | None:
    """If the array maps a file that others can open, a reduction that maps it again."""
    whole = array.base if isinstance(array.base, np.memmap) else array
    if not isinstance(whole.base, mmap.mmap) or whole.mode == "c" or whole.filename is None:
        return None
    if system.mapped_file(whole.ctypes.data) != os.path.realpath(
        whole.filename
    ):  # it was replaced or removed
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    mode = "r+" if array.flags.writeable else "r"
    layout = array.shape, array.dtype, array.strides
    return _file_view, (
        whole.filename,
        os.uname().nodename,
        os.stat(whole.filename).st_ino,
        mode,
        offset,
        *layout,
    )


def _file_view(
    path: str, host: str, inode: int, mode: Any, offset: int, shape: tuple[int, ...], dtype: Any, strides: Any
) -> Any:
    with open(path, f"{mode}b") as file:
        if os.uname().nodename == host and os.fstat(file.fileno()).st_ino != inode:
            raise StatusError(Code.FAILED_PRECONDITION, f"{path} was replaced while the job had it mapped")
        return np.ndarray(shape, dtype, np.memmap(file, np.uint8, mode), offset, strides)


@functools.cache
def inherited(fd: int) -> memoryview:
    fd = _numbers.get(fd, fd)
    return system.map_shared(fd, 0, os.fstat(fd).st_size).toreadonly()


def _view(fd: int, offset: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> Any:
    return np.ndarray(shape, dtype, inherited(fd), offset, strides)
