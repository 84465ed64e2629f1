"""How a message names items that lie in shared memory."""

from typing import Any

import numpy.typing as npt

Indices = npt.NDArray[Any]
FrameRef = tuple[int, int, int, int]
"""A frame's serial number, region, offset and length."""
Selection = tuple[tuple[FrameRef, ...], Indices | None, Indices | tuple[int, int]]
"""Some items: their frames, the frame of each item if there are several, and its index there."""
