"""What all rows share: alternating repeats, medians, and the printing of ratios."""

import statistics
from collections.abc import Callable, Mapping

Measurement = tuple[float, object]
"""A figure, and a digest of the results on which all contenders must agree (None if there is none)."""


def rounds[T](contenders: Mapping[str, Callable[[], tuple[T, object]]], repeats: int) -> dict[str, list[T]]:
    """Return each contender's figures from rounds in which all take a turn, and check that their digests agree."""
    figures: dict[str, list[T]] = {name: [] for name in contenders}
    digests = {}
    for _ in range(repeats):
        for name, measure in contenders.items():
            figure, digest = measure()
            figures[name].append(figure)
            if digest is not None:
                digests[name] = digest
            if any(other != digest for other in digests.values() if digest is not None):
                raise AssertionError(f"the contenders' results differ: {digests}")
    return figures


def alternate(contenders: Mapping[str, Callable[[], Measurement]], repeats: int) -> dict[str, float]:
    """Return each contender's median over the rounds."""
    return {name: statistics.median(values) for name, values in rounds(contenders, repeats).items()}


def show(row: str, unit: str, medians: Mapping[str, float], lower_is_better: bool = False) -> None:
    """Print each figure, and how many times faster the first contender is."""
    ours = next(iter(medians.values()))
    print(f"\n{row} ({unit})")
    for number, (name, figure) in enumerate(medians.items()):
        ratio = figure / ours if lower_is_better else ours / figure
        shown = f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"
        print(f"  {name:<44}{shown:>12}" + (f"{ratio:>9.2f}x" if number else ""), flush=True)
