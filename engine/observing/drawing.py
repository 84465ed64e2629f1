"""A graph as a picture: each node on a row of its own, and each edge in a lane that runs down to its reader."""

import html
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..graph.flow import Flow
from ..graph.node import Job
from ..graph.wiring import Graph
from ..planning.plan import Plan, Spec
from ..planning.planner import make_plan
from .view import printable

_LANE_PX, _ROW_PX, _LETTER_PX = 22, 40, 8.5


class _Edge(NamedTuple):
    writer: int
    reader: int
    port: str
    """Empty if the writer has no other."""


def draw(*flows: Flow[Any] | Graph) -> Drawing:
    """Checks the graph, and runs nothing. Print the result, or leave it at the end of a notebook's cell."""
    return Drawing(make_plan(flows, Job("", checkpointed=False), None, None)[0])


class Drawing:
    def __init__(self, plan: Plan) -> None:
        specs = plan.specs
        readers = [*(spec.inlets for spec in specs), *((end,) for end in plan.open_ends)]
        self._names = [*(printable(spec.name) for spec in specs), *["(results)"] * len(plan.open_ends)]
        self._edges = []
        for reader, inlets in enumerate(readers):
            for inlet in inlets:
                writer = specs[inlet.stage]
                has_choice = len(writer.ports) > 1 and not writer.policy.is_conversing
                self._edges.append(
                    _Edge(inlet.stage, reader, printable(writer.ports[inlet.port]) * has_choice)
                )
        self._facts = [", ".join(_facts(spec)) for spec in specs] + [""] * len(plan.open_ends)

        self._columns: list[int] = []
        self._lanes: dict[int, int] = {}
        """For each edge that leads down."""
        for node in range(len(self._names)):
            arriving = [lane for n, lane in self._lanes.items() if self._edges[n].reader == node]
            passing = {lane for n, lane in self._lanes.items() if self._edges[n].reader > node}
            free = [lane for lane in range(len(self._edges) + 1) if lane not in passing]
            self._columns.append(column := min(arriving or free))
            free.sort(key=lambda lane: lane != column)
            for number, edge in enumerate(self._edges):
                if edge.writer == node < edge.reader:
                    self._lanes[number] = free.pop(0)
        self._width = max([*self._columns, *self._lanes.values()]) + 1

    def __repr__(self) -> str:
        lines: list[str] = []
        for node, column in enumerate(self._columns):
            spans = [(self._edges[n], lane) for n, lane in self._lanes.items()]
            passing = {lane for edge, lane in spans if edge.writer < node < edge.reader}
            arriving = {lane for edge, lane in spans if edge.reader == node}
            leaving = {lane for edge, lane in spans if edge.writer == node}
            if len(arriving) > 1 or (arriving and "●" in lines[-1]):
                lines.append(self._junction(passing, arriving, column, "╰┴╯"))
            marks = (
                "●" if lane == column else "│" if lane in passing else " " for lane in range(self._width)
            )
            lines.append(f"{' '.join(marks)}  {self._names[node]}  {self._notes(node)}")
            if len(leaving) > 1:
                lines.append(self._junction(passing, leaving, column, "╭┬╮"))
        return "\n".join(line.rstrip() for line in lines)

    def svg(self, marked: str | None = None) -> str:
        """`marked` names a node that is to stand out."""

        def at(lane: int, row: float) -> str:
            return f"{(lane + 0.5) * _LANE_PX} {(row + 0.5) * _ROW_PX}"

        shapes = []
        for number, lane in self._lanes.items():
            top, bottom, _ = self._edges[number]
            path = f"M {at(self._columns[top], top)} Q {at(lane, top)} {at(lane, top + 0.5)} "
            path += f"L {at(lane, bottom - 0.5)} Q {at(lane, bottom)} {at(self._columns[bottom], bottom)}"
            shapes.append(f'<path d="{path}" fill="none" stroke="#999" stroke-width="2"/>')
        left, letters = self._width * _LANE_PX + 8, 0
        for node, (name, column) in enumerate(zip(self._names, self._columns, strict=True)):
            colour = "#d9730d" if marked is not None and name == printable(marked) else "#3574b8"
            notes, letters = self._notes(node), max(letters, len(name + self._notes(node)) + 3)
            shapes.append(f'<circle transform="translate({at(column, node)})" r="7" fill="{colour}"/>')
            shapes.append(
                f'<text x="{left}" y="{(node + 0.5) * _ROW_PX + 5}" fill="currentColor">{html.escape(name)}'
                f'<tspan dx="14" opacity="0.6">{html.escape(notes)}</tspan></text>'
            )
        size = f'width="{left + letters * _LETTER_PX}" height="{len(self._names) * _ROW_PX}"'
        font = 'font-family="monospace" font-size="14"'
        return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(shapes)}</svg>'

    def dot(self) -> str:
        """For Graphviz."""

        def label(*lines: str) -> str:
            escaped = (
                html.escape(line, quote=False).replace("\\", "\\\\").replace('"', '\\"')
                for line in lines
                if line
            )
            return '[label="' + "\\n".join(escaped) + '"]'

        nodes = [f"  {n} {label(name, self._facts[n])}" for n, name in enumerate(self._names)]
        edges = [f"  {edge.writer} -> {edge.reader} {label(edge.port)}" for edge in self._edges]
        return "\n".join(["digraph {", "  node [shape=box]", *nodes, *edges, "}"])

    def _repr_svg_(self) -> str:
        return self.svg()

    def _notes(self, node: int) -> str:
        notes = [self._facts[node]]
        for writer, reader, port in self._edges:
            if reader == node and port:
                notes.append(f"takes {self._names[writer]}[{port}]")
            if writer == node >= reader:
                notes.append(f"back to {self._names[reader]}")
        return ", ".join(filter(None, notes))

    def _junction(self, passing: set[int], joined: set[int], column: int, bends: str) -> str:
        """The row in which the lanes `joined` meet `column`."""
        first, last, row = min(joined), max(joined), ""
        for lane in range(self._width):
            if lane in passing or first == lane == last:
                row += "│"
            elif lane in joined:
                row += ("├┼┤" if lane == column else bends)[(lane > first) + (lane == last)]
            else:
                row += "─" if first < lane < last else " "
            row += "─" if first <= lane < last else " "
        return row


def _facts(spec: Spec) -> Iterator[str]:
    options = spec.options
    if options.replicas > 1:
        yield f"{'up to ' * spec.grows}{options.replicas} workers"
    if options.concurrency > 1:
        yield f"{options.concurrency} calls at once"
    if spec.keyed or spec.stateful:
        yield "keyed" if spec.keyed else "stateful"
    if not options.ordered:
        yield "unordered"
    for buffer in sorted({inlet.buffer for inlet in spec.inlets if inlet.buffer is not None}):
        yield f"buffer {buffer}"
