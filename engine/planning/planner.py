"""From flows and hand-wired graphs to a checked `Plan`."""

import dataclasses
import dis
import operator
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..errors import GraphError
from ..graph.checks import check_placed
from ..graph.flow import Flow, Origin
from ..graph.inputs import InputPolicy
from ..graph.node import Job, Node, defines
from ..graph.options import Options
from ..graph.wiring import Graph
from ..protocol.messages import DEAD_LETTER
from ..system import memory_bytes
from .chains import plan_chains
from .plan import CALLER, Inlet, Plan, ReaderKey, Spec, Step

_LEAST_WINDOW_BYTES = 4096
_DEFAULT_WINDOW_BYTES = 64 << 20
_DEFAULT_SHARE = 4
"""By default the unread frames take at most one in this many bytes of the memory that the job may use."""


def make_plan(
    pieces: Sequence[Flow[Any] | Graph],
    job: Job,
    memory: int | None,
    max_errors: int | None,
    chain: bool = False,
    initializer: object = None,
) -> tuple[Plan, list[Step]]:
    for piece in pieces:
        if not isinstance(piece, Flow | Graph):
            raise GraphError(f"a carrier runs graphs, and flows, which begin with a source; got {piece!r}")
    flows = [piece for piece in pieces if isinstance(piece, Flow)]
    members = [flow for piece in pieces if isinstance(piece, Graph) for flow in piece.members()]
    origins = list(_in_order([*members, *flows]))
    if not origins:
        raise GraphError("a carrier needs at least one node")
    numbers = {id(origin.vertex): number for number, origin in enumerate(origins)}
    steps = [Step(origin.node) for origin in origins]
    names = list(_names([step.node for step in steps]))
    ports = [[] if _is_conversing(step.node) else list(step.node.outputs) for step in steps]

    def connect(flow: Flow[Any], reader: str, options: Options, is_stateful: bool = False) -> Inlet:
        source = flow.origin()
        writer, port = numbers[id(source.vertex)], source.port
        if not source.node.outputs:
            raise GraphError(f"node {reader!r} comes after {names[writer]!r}, a sink without outputs")
        if _is_conversing(source.node):  # it addresses each reader by name
            port = len(ports[writer])
            ports[writer].append(reader)
            if port >= DEAD_LETTER:
                raise GraphError(f"node {names[writer]!r} has too many readers")
        keys = steps[writer].reader_keys
        gets_keys = is_stateful and options.key is not None and not _only_looks_up(options.key)
        keys += [] if options.key is None else [ReaderKey(options.key, port, options.replicas, gets_keys)]
        slot = None if options.key is None else len(keys) - 1
        return Inlet(writer, port, slot, source.buffer or options.buffer, gets_keys)

    inlets = []
    for origin, name in zip(origins, names, strict=True):
        check_placed(origin.node, f"node {name!r}", len(origin.inputs))
        options, is_stateful = origin.node.node_options, not origin.node.stateless
        inlets.append(tuple(connect(flow, name, options, is_stateful) for flow in origin.inputs))
    open_ends = [connect(flow, CALLER, Options()) for flow in flows if flow.origin().node.outputs]
    read = {(inlet.stage, inlet.port) for each in (*inlets, open_ends) for inlet in each}
    for member in (numbers[id(flow.origin().vertex)] for flow in members):
        open_ends += [Inlet(member, port) for port in range(len(ports[member])) if (member, port) not in read]

    specs = _mark_cycles([_spec(*each) for each in zip(steps, names, inlets, ports, strict=True)])
    for number, spec in enumerate(specs):
        spec.policy.check(
            spec.name, [inlet.buffer for each in inlets for inlet in each if inlet.stage == number]
        )
    specs = plan_chains(specs, steps, open_ends, initializer) if chain else specs
    job.workers = {spec.name: spec.options.replicas for spec in specs}
    return Plan(specs, tuple(open_ends), job, _window_bytes(specs, memory), max_errors), steps


def _only_looks_up(key: object) -> bool:
    """Whether the key function calls nothing, so that it is cheaper to run it again than to send its result."""
    if type(key) is types.FunctionType:
        return not any(each.opname.startswith("CALL") for each in dis.get_instructions(key))
    return isinstance(key, operator.itemgetter | operator.attrgetter)


def _is_conversing(node: Node[Any, Any]) -> bool:
    return node.input_policy is not None and node.input_policy.is_conversing


def _spec(step: Step, name: str, inlets: tuple[Inlet, ...], ports: list[str]) -> Spec:
    node, options = step.node, step.node.node_options
    return Spec(
        name,
        inlets,
        dataclasses.replace(options, key=None, retry_on=BaseException, workers=options.replicas),
        grows=options.workers == "auto",
        concurrent=options.concurrency > 1 or node.is_async,
        is_async=node.is_async,
        ports=tuple(ports),
        stateful=not node.stateless,
        keyed=node.node_options.key is not None,
        finishes=defines(node, "finish"),
        commits=defines(node, "commit"),
        has_frame_hook=defines(node, "process_frame"),
        limit=node.input_limit,
        state_period=node.state_period if options.key is None else 1,
        policy=node.input_policy or InputPolicy(),
        is_end=not ports or defines(node, "commit"),
    )


def _mark_cycles(specs: list[Spec]) -> tuple[Spec, ...]:
    if all(inlet.stage < number for number, spec in enumerate(specs) for inlet in spec.inlets):
        return tuple(specs)
    edges = [(inlet.stage, inlet.port, number) for number, spec in enumerate(specs) for inlet in spec.inlets]

    def reached(start: Iterable[int], without_passing: int | None = None) -> set[int]:
        found = set(start)
        while more := {to for at, _, to in edges if at in found and at != without_passing} - found:
            found |= more
        return found

    after = [reached(to for at, _, to in edges if at == number) for number in range(len(specs))]
    marked = []
    for number, spec in enumerate(specs):
        cycle = {other for other in after[number] if number in after[other]}
        body = reached((to for at, port, to in edges if (at, port) == (number, 0)), number)
        inlets = [
            dataclasses.replace(i, in_cycle=i.stage in cycle, returns=i.stage in body) for i in spec.inlets
        ]
        if spec.policy.closes_loop:
            for member in (specs[other] for other in body & cycle):
                if not member.options.ordered or member.options.on_error == "skip":
                    raise GraphError(
                        f"node {member.name!r} is in the loop of {spec.name!r}, so it cannot reorder or skip items"
                    )
        is_end = spec.is_end or (bool(cycle) and cycle == after[number])  # nothing else would wait for it
        marked.append(
            dataclasses.replace(spec, inlets=tuple(inlets), cycle=min(cycle, default=None), is_end=is_end)
        )
    return tuple(marked)


def _in_order(flows: Sequence[Flow[Any]]) -> Iterator[Origin]:
    seen: set[int] = set()
    stack = [(flow.origin(), False) for flow in reversed(flows)]
    while stack:
        origin, inputs_done = stack.pop()
        if inputs_done:
            yield origin
        elif id(origin.vertex) not in seen:
            seen.add(id(origin.vertex))
            stack.append((origin, True))
            stack += [(flow.origin(), False) for flow in reversed(origin.inputs)]


def _names(nodes: Sequence[Node[Any, Any]]) -> Iterator[str]:
    given = [node.node_options.name for node in nodes]
    taken = set(given)
    for node, name in zip(nodes, given, strict=True):
        if name is None:
            name = base = node.default_name()
            count = 1
            while name in taken:
                count += 1
                name = f"{base}-{count}"
            taken.add(name)
        elif given.count(name) > 1:
            raise GraphError(f"two nodes are named {name!r}")
        yield name


def _window_bytes(specs: Sequence[Spec], memory: int | None) -> int:
    writers = sum(spec.options.replicas for spec in specs if spec.ports) or 1
    if memory is None:
        return min(_DEFAULT_WINDOW_BYTES, memory_bytes() // _DEFAULT_SHARE // writers)
    if memory < writers * _LEAST_WINDOW_BYTES:
        raise GraphError(f"memory is in bytes, and this graph needs at least {writers * _LEAST_WINDOW_BYTES}")
    return int(memory) // writers
