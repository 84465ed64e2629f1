"""Graphs as plain data, for Hypothesis to draw and shrink. A failure prints a case that `@example` takes as it is.

A `Recipe` decides what a graph computes, and a list of `Tuning` all that must make no difference.
"""

from typing import NamedTuple

from hypothesis import strategies as st

LOOP_BODY = ("map", "frames", "awaited", "threads", "arrays", "loop")
"""The kinds of step that give one output for each input, keep no state, and keep its remainder by 4 or clear it."""
ONE_FOR_ONE = (*LOOP_BODY, "scan", "keyed_scan", "ports", "diamond")
CHAINS = ("chain", "spread", "batched")
"""The kinds of step that are several nodes which may share a process."""
SOUND = (
    *ONE_FOR_ONE,
    *CHAINS,
    "filter",
    "expand",
    "batch",
    "take",
    "dedup",
    "skip",
    "fuse",
    "zip",
    "unordered",
)
FAILING = ("fail",)
"""The step that ends the epoch with `Planted`."""
FAULTY = ("fault",)
"""The step that kills its interceptor, which only the simulation understands."""
_INNER = {"loop": LOOP_BODY, "diamond": ONE_FOR_ONE, "zip": SOUND, "unordered": SOUND}


class Step(NamedTuple):
    kind: str
    """The name of a method of the builder in `graphs.py`."""
    n: int = 0
    """The step's size, or its choice among variants."""
    inner: tuple[Step, ...] = ()
    """The body of a loop, or the steps on a join's other branch."""


class Recipe(NamedTuple):
    items: int
    steps: list[Step]


class Tuning(NamedTuple):
    workers: int = 1
    buffer: int | None = None
    recycles: bool = False
    variant: int = 0
    """The choice among ways to say the same, such as a source's type or a number of retries."""


def recipes(kinds=SOUND, items=(0, 50), most_steps=5):
    """`items` are the bounds of a source's length."""

    @st.composite
    def step(draw, kinds, depth):
        kind, n = draw(st.sampled_from(kinds)), draw(st.integers(*items))
        nests = depth and kind in _INNER
        return Step(
            kind, n, tuple(draw(st.lists(step(_INNER[kind], depth - 1), max_size=depth))) if nests else ()
        )

    return st.builds(Recipe, st.integers(*items), st.lists(step(kinds, 2), min_size=1, max_size=most_steps))


tunings = st.lists(
    st.builds(
        Tuning,
        workers=st.integers(1, 3),
        buffer=st.sampled_from((None, None, None, 40, 5, 2, 1)),
        recycles=st.sampled_from((False,) * 7 + (True,)),
        variant=st.integers(0, 5),
    ),
    min_size=1,
    max_size=6,
)
