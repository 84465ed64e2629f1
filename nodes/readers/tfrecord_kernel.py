"""Importing this module loads numba."""

from ..jit import BYTES, INTS_OUT, Bytes, Ints, kernel, load64


@kernel(BYTES, INTS_OUT)
def find_bounds(framed: Bytes, bounds: Ints) -> None:
    """Where each record begins and the last one ends. Their lengths must have been verified."""
    at = bounds[0] = 0
    for i in range(1, len(bounds)):
        at += load64(framed, at) + 16
        bounds[i] = at
