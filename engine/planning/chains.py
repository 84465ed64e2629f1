"""Which steps may share a process. Whether they do is decided while they run, by `scheduler.balance`.

A *chain* is a head and the followers that its interceptors run too. A *segment* is the longest run of nodes that
could be one chain. A follower may move between its own processes and its head's whenever the segment is empty, so
it must hold nothing that a move would lose, and have no option that needs a process or a task of its own.
"""

import dataclasses
from collections.abc import Sequence

from ..graph.node import Chaining, Many, Reject, To, is_plain_transform, item_id
from ..graph.options import Options
from ..graph.resources import resource
from ..world.effects import Effects
from .plan import Inlet, Spec, Step

_OF_ANY_NODE = ("name", "workers", "ordered")
_OF_A_HEAD = (*_OF_ANY_NODE, "borrow", "on_error", "retries", "retry_on", "backoff")


def plan_chains(specs: Sequence[Spec], steps: Sequence[Step], open_ends: Sequence[Inlet]) -> tuple[Spec, ...]:
    """Mark the nodes that may follow their writer, and hand each sink's encoder to the step before it."""
    specs = list(specs)
    inlets = [*(inlet for spec in specs for inlet in spec.inlets), *open_ends]
    effects: dict[int, Effects] = {}
    for number, (spec, step) in enumerate(zip(specs, steps, strict=True)):
        if len(spec.inlets) != 1 or spec.cycle is not None:
            continue
        writer = spec.inlets[0].stage
        outlets = [inlet for inlet in inlets if inlet.stage in (writer, number)]
        has_one_reader = sum(inlet.stage == writer for inlet in outlets) == 1
        if not (has_one_reader and _can_lead(specs[writer], steps[writer])) or any(i.buffer for i in outlets):
            continue
        steps[writer].encoder = step.node.input_encoder
        if Chaining.FOLLOWS in step.node.chaining:
            for each in {writer, number} - effects.keys():
                effects[each] = Effects(filter(callable, vars(steps[each].node).values()))
            specs[writer], specs[number] = _link(
                specs[writer], steps[writer], effects[writer], spec, step, effects[number]
            )
    return tuple(specs)


def _can_lead(spec: Spec, step: Step) -> bool:
    """After a crash a head's outputs are counted and not compared, so it gives one at most or is deterministic."""
    node = step.node
    return (
        bool(spec.inlets)
        and len(spec.ports) == 1
        and not (spec.stateful or spec.finishes or spec.concurrent or spec.has_frame_hook)
        and (spec.limit, spec.cycle, node.runs_in_caller) == (None, None, "never")
        and not (spec.policy.is_conversing or any(inlet.buffer for inlet in spec.inlets))
        and _sets_only(node.node_options, _OF_A_HEAD)
        and (is_plain_transform(node) or (node.deterministic and not node.draws_random))
    )


def _link(
    before: Spec, writer: Step, its_effects: Effects, spec: Spec, step: Step, effects: Effects
) -> tuple[Spec, Spec]:
    """Return the two specs, changed if the second node may follow the first."""
    lead = before
    if Chaining.ANY_WORKERS in writer.node.chaining:
        options = dataclasses.replace(before.options, workers=spec.options.workers)
        lead = dataclasses.replace(before, options=options, grows=spec.grows)
    expands = not is_plain_transform(writer.node)
    keeps_positions = (
        Chaining.ONE_FOR_ONE in writer.node.chaining
        and not its_effects.names("SKIP")
        and before.options.on_error != "skip"
        and (before.keeps_positions or not before.follows)
    )
    needs_position = Chaining.NEEDS_POSITION in step.node.chaining or effects.reaches(item_id)
    if (
        _shape_of(lead) != _shape_of(spec)
        or spec.stateful
        or spec.concurrent
        or not _sets_only(step.node.node_options, _OF_ANY_NODE)
        or (needs_position and not keeps_positions)
        or effects.reaches(To, Many, Reject, resource)
        or effects.names("current_context")
        or effects.remembers
        # With several workers a step cannot count on seeing every item, or on one stream of random numbers.
        or (spec.options.replicas == 1 and effects.may_remember)
    ):
        return before, spec
    starts_chained = not (expands or effects.may_wait or its_effects.may_wait)
    return dataclasses.replace(lead, expands=expands), dataclasses.replace(
        spec,
        follows=True,
        starts_chained=starts_chained,
        keeps_positions=keeps_positions,
        is_closed=effects.is_closed and Chaining.NEEDS_POSITION not in step.node.chaining,
    )


def _shape_of(spec: Spec) -> tuple[object, ...]:
    return spec.options.workers, spec.grows, spec.options.ordered


def _sets_only(options: Options, allowed: Sequence[str]) -> bool:
    return dataclasses.replace(options, **{name: getattr(Options, name) for name in allowed}) == Options()
