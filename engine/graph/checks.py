"""What a node must be like to enter a graph."""

from typing import Any

from ..errors import GraphError
from .flow import SourceNode
from .given import state_holders
from .inputs import InputPolicy
from .node import MOST_PORTS, Node, Transform, defines, is_plain_transform


def check_contract(node: Node[Any, Any], who: str) -> None:
    """Refuse a kind that breaks the contract, or options that it cannot honour."""
    options = node.node_options
    options.check(who)
    if not defines(node, "process") or (isinstance(node, Transform) and not _applies(node)):
        raise GraphError(f"{who}: {type(node).__name__} does not define process(item)")
    concurrent = options.concurrency > 1 or node.is_async
    if concurrent and not (is_plain_transform(node) and node.stateless and options.key is None):
        raise GraphError(
            f"{who} cannot run calls concurrently: that takes a stateless Map or Filter without a key"
        )
    for function in (options.key, *(filter(callable, vars(node).values()) if node.stateless else ())):
        refuse_state(who, function)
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


def refuse_state(who: str, function: object) -> None:
    """For a function whose state its node does not save."""
    for holder in state_holders(function):
        raise GraphError(
            f"{who} cannot save the state of the {type(holder).__name__} that its function uses, so a restart "
            "would lose it; give that object to a Map, or use it there"
        )


def _refuse_shared_state(who: str, function: object) -> None:
    """Each key group gets a deep copy of its node, and that does not copy what a function closes over or names."""
    for holder in state_holders(function, only_uncopied=True):
        raise GraphError(
            f"{who} needs a {type(holder).__name__} for each group of keys, but its function names a single one; "
            "give it the object itself, a method of it, or a partial"
        )


def _applies(node: Transform[Any, Any]) -> bool:
    return type(node).apply is not Transform.apply


def check_placed(node: Node[Any, Any], who: str, inputs: int) -> None:
    check_contract(node, who)
    options = node.node_options
    keyed, policy = options.key is not None, node.input_policy or InputPolicy()
    if isinstance(node, SourceNode):
        if inputs:
            raise GraphError(f"{who} is a source, so it cannot come after another node")
        if keyed or options.buffer is not None:
            raise GraphError(f"{who} is a source: it has no input for key or buffer to apply to")
    elif inputs > 1 and not policy.joins:
        raise GraphError(f"{who} cannot take {inputs} inputs")
    elif not inputs and not (policy.is_conversing or (policy.joins and node.input_limit is not None)):
        raise GraphError(f"{who} has no input")
    if keyed and (node.input_policy is not None or defines(node, "commit")):
        raise GraphError(f"{who} cannot take a key")
    if keyed and not node.stateless:
        for function in filter(callable, vars(node).values()):
            _refuse_shared_state(who, function)
    if node.runs_in_caller == "always" and options.needs_process:
        raise GraphError(f"{who} is fed from the caller, so it cannot be recycled or timed out")
    if node.single_worker and (options.workers != 1 or keyed):
        raise GraphError(f"{who} runs on one worker, without a key: its results would change otherwise")
    if options.workers != 1 and not node.stateless and not keyed:
        raise GraphError(f"{who} is stateful, so it needs key= to have {options.workers} workers")
    if isinstance(node.outputs, str) or len(node.outputs) >= MOST_PORTS:
        raise GraphError(f"{who}: outputs must be a tuple of fewer than {MOST_PORTS} names")
