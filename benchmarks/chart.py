"""`python -m benchmarks.chart` draws docs/speed.svg from the table of single steps in docs/speed.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_DOCS = Path(__file__).parent.parent / "docs"
_OURS, _THEIRS = "#1f6feb", "#a8b1bb"


def _rates() -> dict[str, dict[str, float]]:
    """For each row in bold, each contender's figure."""
    table = re.search(r"(?m)(^\|.*\n)+", (_DOCS / "speed.md").read_text().partition("## One step")[2])[0]
    (_, *names), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    rates = {}
    for title, *cells in rows:
        if (row := re.match(r"\*\*(\w+)\*\*", title)) and row[1] != "start":
            figures = (re.match(r"([\d,.]+)(M?)", cell) for cell in cells)
            rates[row[1]] = {
                name.strip("`"): float(figure[1].replace(",", "")) * (1e6 if figure[2] else 1)
                for name, figure in zip(names, figures, strict=True)
                if figure
            }
    return rates


def main() -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure = Figure(figsize=(14, 3), layout="constrained")
    figure.suptitle("Items a second, with two workers on two cores")
    for axes, (row, rates) in zip(figure.subplots(1, 5).flat, _rates().items(), strict=True):
        names = sorted(rates, key=rates.get)
        colours = [_OURS if name == "Headrace" else _THEIRS for name in names]
        bars = axes.barh(names, [rates[name] for name in names], color=colours)
        axes.bar_label(bars, [f"{rates[name]:,.0f}" for name in names], padding=2)
        axes.set(title=row, xticks=[], xlim=(0, 1.3 * max(rates.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(_DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
