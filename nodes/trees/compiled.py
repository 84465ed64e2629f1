"""What this package's kernels are built with. It loads numba, so kernels are imported on first use."""

from ..extras import require

require("numba", "trees")  # first, so that an error names this extra

from ..jit import BYTES, INT, INTS, INTS_OUT, kernel, load8, load32, step, types  # noqa: E402

__all__ = ["BYTES", "INT", "INTS", "INTS_OUT", "kernel", "load8", "load32", "step", "types"]
