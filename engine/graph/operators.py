"""Several steps as one piece of straight-line code, for the engine's chains and for `Fuse`.

A loop over the steps would cost as much as a trivial step does. Only names that we make up go into the code.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .node import SIGNALS, SKIP, Reject

_FUNCTION = """
def composed(item):
    {steps}
    return item
"""
_STEP = """
    item = call{n}(item)
    if item is SKIP or type(item) is Reject: return item
"""


def unroll(frame: str, steps: Sequence[str], calls: Sequence[Callable[[Any], Any]], **names: Any) -> Any:
    """Define the function `composed`, whose text is `frame` with a piece of `steps` for each of the `calls`.

    In its piece `{n}` is the number of a call, from 1, and `call{n}` is the call. The code also sees `names`.
    """
    names |= {f"call{n}": call for n, call in enumerate(calls, 1)}
    names |= {"SKIP": SKIP, "SIGNALS": SIGNALS}
    text = frame.format(steps="".join(step.format(n=n) for n, step in enumerate(steps, 1)))
    exec(compile(text, f"{__file__}<compiled>", "exec"), names)
    return names.pop("composed")  # which leaves no cycle, so the calls go when the function does


def compose(calls: Sequence[Callable[[Any], Any]]) -> Callable[[Any], Any]:
    """Join the `apply` methods of transforms. Items pass as they are, up to a `SKIP` or a `Reject`."""
    return unroll(_FUNCTION, [_STEP] * len(calls), calls, Reject=Reject)  # type: ignore[no-any-return]
