"""The table that the live view, the summary and the report show, as plain text cells."""

import html
from typing import NamedTuple

from ..planning.plan import CALLER, Plan, Spec
from .bottleneck import Verdict, explain
from .stats import BLOCKED, BUSY, STARVED, NodeStats, Sample, shares


class View(NamedTuple):
    headings: list[str]
    rows: dict[str, list[str]]
    """By node. The first cell is its name."""
    verdict: Verdict


def count_of(spec: Spec, node: NodeStats) -> int:
    """What a node has finished; for a source, given out."""
    return node.items_in if spec.inlets else node.items_out


def printable(text: str) -> str:
    """Users' text, with nothing in it that a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def short(number: float) -> str:
    for limit, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= limit * 0.9995:
            return f"{number / limit:.3g}{unit}"
    return f"{number:.3g}" if number >= 1 else f"{number:.2g}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def make_view(plan: Plan, now: Sample, then: Sample | None = None) -> View:
    """Of the time between two samples, or of the whole run. Columns that no node has anything in are left out."""
    elapsed_s = now.running_s - (then.running_s if then else 0.0)
    cells: dict[str, dict[str, str]] = {}
    for spec in plan.specs:
        node, before = now.nodes[spec.name], then.nodes[spec.name] if then else None
        count = count_of(spec, node)
        gained = count - (count_of(spec, before) if before else 0)
        left = ""
        if before and node.done is not None and before.done is not None and before.done < node.done < 1:
            left = duration((1 - node.done) * elapsed_s / (node.done - before.done))
        unfinished = node.done is not None and (then is not None or node.done < 1)
        follows = spec.name in node.chain[1:]
        cells[spec.name] = {
            "node": printable(spec.name) + (f" x{node.workers}" if node.workers > 1 else ""),
            "runs in": printable(node.chain[0]) if follows else "",
            "items": f"{count:,}",
            "per s": short(gained / elapsed_s) if elapsed_s > 0 else "",
            "done": f"{int((node.done or 0) * 100)}%" if unfinished else "",
            "left": left,
            **_shares(spec.name, now, then),
            "fill": f"{node.fill:.0%}" if then and spec.inlets else "",
            "MiB": ""
            if follows
            else f"{(node.private_bytes + node.unread_bytes + node.kept_bytes) / 2**20:,.0f}",
            "restarts": str(node.restarts or ""),
            "skipped": f"{node.dead_letters:,}" if node.dead_letters else "",
        }
    if any(map(any, now.times.get(CALLER, ()))):
        cells[CALLER] = {"node": "your loop", **_shares(CALLER, now, then), "blocked": ""}
    headings = [key for key in cells[plan.specs[0].name] if any(row.get(key) for row in cells.values())]
    rows = {name: [row.get(key, "") for key in headings] for name, row in cells.items()}
    return View(headings, rows, explain(plan, now, then))


def _shares(name: str, now: Sample, then: Sample | None) -> dict[str, str]:
    spent = shares(now.times.get(name, ()), then.times.get(name, ()) if then else ())
    return {
        "busy": f"{spent[BUSY]:.0%}",
        "starved": f"{spent[STARVED]:.0%}",
        "blocked": f"{spent[BLOCKED]:.0%}",
    }


def as_html(view: View) -> str:
    def row(cells: list[str], tag: str, bold: bool) -> str:
        sides = ["left", *["right"] * (len(cells) - 1)]
        inner = "".join(
            f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
            for cell, side in zip(cells, sides, strict=True)
        )
        return f'<tr style="font-weight:{"bold" if bold else "normal"}">{inner}</tr>'

    rows = "".join(row(cells, "td", name == view.verdict.node) for name, cells in view.rows.items())
    table = f"<table>{row(view.headings, 'th', True)}{rows}</table><p>{html.escape(view.verdict.words)}</p>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{table}</div>'  # a notebook would typeset "$...$"
