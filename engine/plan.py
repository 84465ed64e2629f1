"""From flows to a checked plan: the graph as plain data, which the router runs without seeing a node."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .errors import GraphError
from .flow import Flow, Origin, SourceNode
from .messages import DEAD_LETTER
from .node import Job, Join, Node, Transform, defines
from .options import Options

LEAST_WINDOW_BYTES = 4096
DEFAULT_WINDOW_BYTES = 64 << 20


@dataclass(frozen=True)
class Inlet:
    """The reading end of an edge."""

    stage: int
    port: int
    key_slot: int | None = None
    """Which of the writer's key functions is this reader's."""


@dataclass(frozen=True)
class Spec:
    """One node of the plan. Its options hold no `key`, which is user code."""

    name: str
    inlets: tuple[Inlet, ...] = ()
    options: Options = field(default_factory=Options)
    ports: tuple[str, ...] = ()
    stateful: bool = False
    keyed: bool = False
    finishes: bool = False
    commits: bool = False
    limit: int | None = None
    join: Join | None = None
    is_end: bool = False
    """The epoch is over when all such nodes have ended."""
    depth: int | None = None
    """How many orders a replica may hold, if that is not to be measured."""


@dataclass(frozen=True)
class Plan:
    specs: tuple[Spec, ...]
    """Writers come before their readers."""
    open_ends: tuple[Inlet, ...]
    """The ends that are not sinks."""
    job: Job
    window_bytes: int
    """Each writer's share of `memory`."""
    max_errors: int | None


@dataclass
class Step:
    """The user's code for one node: the node, and the key function and port of each keyed reader."""

    node: Node[Any, Any]
    reader_keys: list[tuple[Callable[[Any], Any], int]] = field(default_factory=list)


def make_plan(
    flows: Sequence[Flow[Any]], job: Job, memory: int | None, max_errors: int | None
) -> tuple[Plan, list[Step]]:
    if not flows:
        raise GraphError("a carrier needs at least one flow")
    for flow in flows:
        if not isinstance(flow, Flow):
            raise GraphError(f"a carrier runs flows, which begin with a source; got {flow!r}")
    origins = list(_in_order(flows))
    numbers = {id(origin.vertex): number for number, origin in enumerate(origins)}
    steps = [Step(origin.node) for origin in origins]
    specs: list[Spec] = []
    for origin, name in zip(origins, _names([step.node for step in steps]), strict=True):
        node, options = origin.node, origin.node.node_options
        _check(node, f"node {name!r}", len(origin.inputs))
        inlets = []
        for source in (flow.origin() for flow in origin.inputs):
            writer = numbers[id(source.vertex)]
            if not source.node.outputs:
                raise GraphError(f"node {name!r} comes after {specs[writer].name!r}, a sink without outputs")
            keys = steps[writer].reader_keys
            inlets.append(Inlet(writer, source.port, None if options.key is None else len(keys)))
            if options.key is not None:
                keys.append((options.key, source.port))
        specs.append(
            Spec(
                name,
                tuple(inlets),
                dataclasses.replace(options, key=None),
                ports=tuple(node.outputs),
                stateful=not node.stateless,
                keyed=options.key is not None,
                finishes=defines(node, "finish"),
                commits=defines(node, "commit"),
                limit=node.input_limit,
                join=node.input_join,
                is_end=not node.outputs,
            )
        )
    ends = [flow.origin() for flow in flows]
    open_ends = tuple(Inlet(numbers[id(end.vertex)], end.port) for end in ends if end.node.outputs)
    return Plan(tuple(specs), open_ends, job, _window_bytes(specs, memory), max_errors), steps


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


def check_contract(node: Node[Any, Any], who: str) -> None:
    """Refuse a kind that breaks the contract, or options that it cannot honour."""
    options = node.node_options
    options.check(who)
    if not defines(node, "process") or (isinstance(node, Transform) and not _applies(node)):
        raise GraphError(f"{who}: {type(node).__name__} does not define process(item)")
    if options.borrow and node.keeps_items:
        raise GraphError(f"{who} keeps its items, so it cannot borrow them")
    if node.stateless:
        if defines(node, "commit"):
            raise GraphError(f"{who} defines commit(state), so it cannot be stateless")
    elif not (defines(node, "snapshot") and defines(node, "restore")):
        raise GraphError(
            f"{who} must set stateless = True or define snapshot() and restore(state): "
            "otherwise a restart would silently lose its state"
        )
    elif options.handles_errors and not node.survives_errors:
        raise GraphError(
            f"{who} is stateful, so on_error, retries and timeout need its kind to set survives_errors = True"
        )


def _applies(node: Transform[Any, Any]) -> bool:
    return type(node).apply is not Transform.apply


def _check(node: Node[Any, Any], who: str, inputs: int) -> None:
    check_contract(node, who)
    options = node.node_options
    keyed = options.key is not None
    if isinstance(node, SourceNode):
        if inputs:
            raise GraphError(f"{who} is a source, so it cannot come after another node")
        if keyed or options.buffer is not None:
            raise GraphError(f"{who} is a source: it has no input for key or buffer to apply to")
    elif inputs != 1 and (node.input_join is None or not inputs):
        raise GraphError(f"{who} cannot take {inputs} inputs")
    if keyed and (node.input_join is not None or defines(node, "commit")):
        raise GraphError(f"{who} cannot take a key")
    if node.single_worker and (options.workers > 1 or keyed):
        raise GraphError(f"{who} runs on one worker, without a key: its results would change otherwise")
    if options.workers > 1 and not node.stateless and not keyed:
        raise GraphError(f"{who} is stateful, so it needs key= to have {options.workers} workers")
    if isinstance(node.outputs, str) or len(node.outputs) >= DEAD_LETTER:
        raise GraphError(f"{who}: outputs must be a tuple of fewer than {DEAD_LETTER} names")


def _window_bytes(specs: Sequence[Spec], memory: int | None) -> int:
    if memory is None:
        return DEFAULT_WINDOW_BYTES
    writers = sum(spec.options.workers for spec in specs if spec.ports) or 1
    if memory < writers * LEAST_WINDOW_BYTES:
        raise GraphError(f"memory is in bytes, and this graph needs at least {writers * LEAST_WINDOW_BYTES}")
    return int(memory) // writers
