"""Graphs that are wired by hand, cycles included."""

from typing import Any

from ..errors import GraphError
from .flow import Flow, Origin
from .node import Node
from .options import check_count

Member = Node[Any, Any] | Flow[Any]


class _Wired(Flow[Any]):
    """A node of a graph, as a flow. Its inputs are whatever has been connected when a carrier is made."""

    def __init__(self, node: Node[Any, Any]) -> None:
        self.node = node
        self.inputs: list[Flow[Any]] = []

    def origin(self) -> Origin:
        return Origin(self, self.node, tuple(self.inputs), 0)


class _Tap(Flow[Any]):
    def __init__(self, flow: Flow[Any], port: str | None, buffer: int | None) -> None:
        self._flow, self._buffer = flow, buffer
        self._port = (flow if port is None else flow[port]).origin().port

    def origin(self) -> Origin:
        return self._flow.origin()._replace(port=self._port, buffer=self._buffer)


class Graph:
    """Nodes and the edges between them. A flow can feed a node, and `flow` continues from one."""

    def __init__(self) -> None:
        self._members: dict[int, Flow[Any]] = {}

    def add[M: Member](self, member: M) -> M:
        if not isinstance(member, Node | Flow):
            raise GraphError(f"a graph holds nodes and flows, not {member!r}")
        if id(member) in self._members:
            raise GraphError(f"{_label(member)} is in the graph already")
        self._members[id(member)] = member if isinstance(member, Flow) else _Wired(member)
        return member

    def connect(
        self, writer: Member, reader: Node[Any, Any], buffer: int | None = None, port: str | None = None
    ) -> None:
        """Declare an edge from `port` of `writer`. At most `buffer` items are between being sent and processed.

        A node that takes one item from each input gets them in the order in which they were connected.
        """
        wired = self._find(reader)
        if not isinstance(wired, _Wired):
            raise GraphError(f"{_label(reader)} is a source or a flow, so nothing can be connected to it")
        edge = f"the edge from {_label(writer)} to {_label(reader)}"
        tap = _Tap(self._find(writer), port, None if buffer is None else check_count(edge, "buffer", buffer))
        new = tap.origin()
        if any(
            old.vertex is new.vertex and old.port == new.port for old in (f.origin() for f in wired.inputs)
        ):
            raise GraphError(f"{edge} is declared twice")
        wired.inputs.append(tap)

    def flow(self, node: Member, port: str | None = None) -> Flow[Any]:
        """The outputs of a node, to iterate over or to go on from with `|`."""
        return _Tap(self._find(node), port, None)

    def members(self) -> list[Flow[Any]]:
        return list(self._members.values())

    def _find(self, member: Member) -> Flow[Any]:
        if isinstance(member, Flow):
            return member
        if id(member) not in self._members:
            raise GraphError(f"{_label(member)} has not been added to the graph")
        return self._members[id(member)]


def _label(member: object) -> str:
    node = member.origin().node if isinstance(member, Flow) else member
    return f"node {node.node_options.name or node.default_name()!r}" if isinstance(node, Node) else repr(node)
