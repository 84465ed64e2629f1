"""What this package's kernels are built with. It loads numba, so kernels are imported on first use."""

from typing import Any

from ..extras import require

require("numba", "trees")  # first, so that an error names this extra

from ..tfexample.jit import BYTES, INT, INTS, INTS_OUT, TABLE, TABLE_OUT, kernel, load8, load32, step, types  # noqa: E402

__all__ = [
    "BYTES",
    "INT",
    "INTS",
    "INTS_OUT",
    "TABLE",
    "TABLE_OUT",
    "given",
    "kernel",
    "load8",
    "load32",
    "step",
    "types",
]


def given(dtype: Any, ndim: int = 1) -> Any:
    """The type of an array that a kernel only reads, so that it need not be writable."""
    return types.Array(dtype, ndim, "C", readonly=True)
