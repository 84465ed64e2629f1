"""Flows: immutable descriptions of a graph, built with `|`."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import GraphError
from .node import Chain, Node, steps_of


class Origin(NamedTuple):
    """Where a flow's items come from. Flows with the same `vertex` share one running node."""

    vertex: object
    node: Node[Any, Any]
    inputs: tuple[Flow[Any], ...]
    port: int
    buffer: int | None = None
    """Of the edge that takes this flow, if it was wired by hand."""


class Flow[Out]:
    """The items that leave `node` when it is fed by `inputs`. Using a flow twice fans out."""

    def __init__(self, node: Node[Any, Out], inputs: Sequence[Flow[Any]]) -> None:
        for flow in inputs:
            if not isinstance(flow, Flow):
                raise GraphError(f"{node.default_name()} takes flows, such as Source(items), not {flow!r}")
        self._origin = Origin(object(), node, tuple(inputs), 0)

    def origin(self) -> Origin:
        return self._origin

    def __or__[Next](self, other: Node[Out, Next] | Chain[Out, Next]) -> Flow[Next]:
        flow: Flow[Any] = self
        for node in steps_of(other):
            flow = Flow(node, [flow])
        return flow

    def __getitem__(self, port: str) -> Flow[Any]:
        origin = self.origin()
        ports = origin.node.outputs
        if port not in ports:
            name = origin.node.node_options.name or origin.node.default_name()
            raise GraphError(f"node {name!r} has no output {port!r}; its outputs are {list(ports)}")
        picked: Flow[Any] = Flow(origin.node, origin.inputs)
        picked._origin = origin._replace(port=ports.index(port))
        return picked

    def __iter__(self) -> Iterator[Out]:
        """Run one epoch on a carrier of its own, which stops however the loop ends."""
        from ..carrier import OnePass  # the one upward import: a carrier is made of flows

        with OnePass(self) as carrier:
            yield from carrier

    async def __aiter__(self) -> AsyncIterator[Out]:
        from ..carrier import OnePass

        async with OnePass(self) as carrier:
            async for item in carrier:
                yield item


class SourceNode[Out](Flow[Out], Node[int, Out]):  # type: ignore[misc]
    """A node without inputs. `process` is called with 0, 1, 2, ... up to `input_limit` or `EndOfStream`.

    A stateless source computes its outputs from that number, and may have several workers. A stateful one
    yields its next few items on each call, so that snapshots can be taken in between.
    """

    __init__ = Node.__init__

    def origin(self) -> Origin:
        return Origin(self, self, (), 0)
