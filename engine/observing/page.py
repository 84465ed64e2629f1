"""The report of a run: one HTML page that needs no other file, and has no script."""

import html
import itertools

from ..planning.plan import Plan, Spec
from .drawing import Drawing
from .stats import BLOCKED, BUSY, STARVED, Sample, shares
from .view import as_html, count_of, make_view, printable, short

_WIDTH, _HEIGHT, _MARGIN, _BAND = 800, 64, 60, 10
_COLOURS = {BUSY: "#3574b8", STARVED: "#c9ccd1", BLOCKED: "#e0a030"}
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Headrace report</title>
<style>
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 880px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 3px 12px; border-bottom: 1px solid #8884 }
h3 { font-size: 1em; margin: 1em 0 0; overflow-wrap: anywhere }
div { overflow-x: auto }
</style>
<h1>Headrace report</h1>
"""


def make_page(plan: Plan, samples: list[Sample]) -> str:
    last = samples[-1]
    view = make_view(plan, last)
    keys = zip(("busy", "starved", "blocked"), _COLOURS.values(), strict=True)
    legend = ", ".join(f'<span style="color:{colour}">&#9632;</span> {name}' for name, colour in keys)
    ended = all(node.done == 1 for node in last.nodes.values())
    ending = "" if ended else ", and its last epoch did not come to its end"
    parts = [
        f"<p>The graph ran for {last.running_s:.1f} s{ending}.</p>",
        as_html(view),
        f"<h2>Graph</h2><div>{Drawing(plan).svg(view.verdict.node)}</div>",
        f"<h2>Items a second</h2><p>The band under each chart shows how the workers spent that time: {legend}.</p>",
        *(f"<h3>{html.escape(printable(spec.name))}</h3>{_chart(spec, samples)}" for spec in plan.specs),
    ]
    return _HEAD + "\n".join(parts) + "\n</html>\n"


def _chart(spec: Spec, samples: list[Sample]) -> str:
    total_s = samples[-1].running_s or 1.0
    marks = [(0.0, 0, samples[0].times.get(spec.name, ())[:0])]
    for sample in samples:
        if sample is samples[-1] and len(marks) > 1:
            marks.pop()  # or the last stretch could be too short to have a rate
        if sample.running_s > marks[-1][0]:
            marks.append((sample.running_s, count_of(spec, sample.nodes[spec.name]), sample.times[spec.name]))
    steps, shapes = [], []
    for (began, before, earlier), (ended, count, times) in itertools.pairwise(marks):
        left, right = (_MARGIN + _WIDTH * at / total_s for at in (began, ended))
        steps += [(x, (count - before) / (ended - began)) for x in (left, right)]
        top, spent = _HEIGHT + 3.0, shares(times, earlier)
        for activity, colour in _COLOURS.items():
            if height := spent[activity] * _BAND:
                box = f'x="{left:.1f}" y="{top:.1f}" width="{right - left + 0.3:.1f}" height="{height:.1f}"'
                shapes.append(f'<rect {box} fill="{colour}"/>')
                top += height
    peak = max((rate for _, rate in steps), default=0.0)
    points = " ".join(f"{x:.1f},{_HEIGHT * (1 - rate / (peak or 1)):.1f}" for x, rate in steps)
    points = f"{_MARGIN},{_HEIGHT} {points} {_MARGIN + _WIDTH},{_HEIGHT}"
    shapes.append(f'<polygon points="{points}" fill="#3574b833" stroke="#3574b8"/>')
    for y, rate in ((8, peak), (_HEIGHT, 0)):
        shapes.append(f'<text x="{_MARGIN - 6}" y="{y}" text-anchor="end">{short(rate)}</text>')
    for quarter, anchor in enumerate(("start", "middle", "middle", "middle", "end")):
        where = f'x="{_MARGIN + _WIDTH * quarter / 4}" y="{_HEIGHT + _BAND + 17}" text-anchor="{anchor}"'
        shapes.append(f"<text {where}>{short(total_s * quarter / 4)} s</text>")
    frame = f"0 -3 {_MARGIN + _WIDTH + 2} {_HEIGHT + _BAND + 24}"
    return f'<svg viewBox="{frame}" font-size="12" fill="currentColor">{"".join(shapes)}</svg>'
