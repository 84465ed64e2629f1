"""Which steps may share a process. Whether they do is decided while they run, by `scheduler.balance`.

A *chain* is a head and the followers that its interceptors run too. A *segment* is the longest run of nodes that
could be one chain. A follower may move between its own processes and its head's whenever the segment is empty, so
it must hold nothing that a move would lose, and have no option that needs a process or a task of its own.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from ..graph.inputs import InputPolicy
from ..graph.node import (
    SKIP,
    Chaining,
    EndOfStream,
    Many,
    Reject,
    To,
    current_context,
    is_plain_transform,
    item_id,
)
from ..graph.options import Options
from ..graph.resources import resource
from ..world.effects import Effects
from .plan import Inlet, Spec, Step

_OF_ANY_NODE = ("name", "workers", "ordered")
_OF_A_HEAD = (*_OF_ANY_NODE, "borrow", "on_error", "retries", "retry_on", "backoff")


def plan_chains(
    specs: Sequence[Spec], steps: Sequence[Step], open_ends: Sequence[Inlet], initializer: object
) -> tuple[Spec, ...]:
    """Mark the nodes that may follow their writer, and hand each sink's encoder to the step before it."""
    specs = list(specs)
    inlets = [*(inlet for spec in specs for inlet in spec.inlets), *open_ends]
    unsettled = Effects([initializer]).unsettles

    @functools.cache
    def effects_of(number: int) -> Effects:
        return Effects(filter(callable, vars(steps[number].node).values()), unsettled)

    segments: dict[int, list[Effects]] = {}
    for number, (spec, step) in enumerate(zip(specs, steps, strict=True)):
        if len(spec.inlets) != 1:
            continue
        writer = spec.inlets[0].stage
        outlets = [inlet for inlet in inlets if inlet.stage in (writer, number)]
        has_one_reader = sum(inlet.stage == writer for inlet in outlets) == 1
        if has_one_reader and not spec.keyed and _can_encode(specs[writer], steps[writer]):
            steps[writer].encoder = step.node.input_encoder
        if not (has_one_reader and _can_lead(specs[writer], steps[writer])) or any(i.buffer for i in outlets):
            specs[number] = dataclasses.replace(spec, apart=f"{specs[writer].name!r} cannot lead it")
            continue
        if step.node.make_batch is not None and _sets_only(step.node.node_options, ("name", "borrow")):
            specs[number] = spec = dataclasses.replace(spec, lends_batching=spec.cycle is None)
            for earlier_one in [writer, *_leaders(specs, writer)]:
                is_one_for_one = _is_one_for_one(
                    specs[earlier_one], steps[earlier_one], effects_of(earlier_one)
                )
                specs[earlier_one] = dataclasses.replace(specs[earlier_one], is_one_for_one=is_one_for_one)
        if Chaining.FOLLOWS not in step.node.chaining or spec.stateful or spec.concurrent:
            specs[number] = dataclasses.replace(spec, apart="it is no plain Map or Filter")
            continue
        earlier = segments.get(writer) or [effects_of(writer)]
        lead, follower = _link(specs[writer], steps[writer], earlier[-1], spec, step, effects_of(number))
        if obstacle := _obstacle(lead, earlier, follower, step, effects_of(number)):
            specs[number] = dataclasses.replace(spec, apart=obstacle)
        else:
            specs[writer], specs[number], segments[number] = lead, follower, [*earlier, effects_of(number)]
    return tuple(specs)


def _leaders(specs: Sequence[Spec], number: int) -> Iterator[int]:
    """The nodes before this one in its segment."""
    while specs[number].follows:
        yield (number := specs[number].inlets[0].stage)


def _is_one_for_one(spec: Spec, step: Step, effects: Effects) -> bool:
    return (
        Chaining.ONE_FOR_ONE in step.node.chaining
        and not effects.reaches(SKIP, To, Many, Reject, EndOfStream)
        and (spec.options.on_error, spec.options.retries, len(spec.inlets)) == ("raise", 0, 1)
        and type(spec.policy) is InputPolicy
    )


def _can_encode(spec: Spec, step: Step) -> bool:
    """One worker had better overlap with its reader. A source's outputs are checked even if the encoder has changed."""
    is_one_stream = len(spec.ports) == 1 and not spec.policy.is_conversing
    return is_one_stream and spec.options.replicas > 1 and (bool(spec.inlets) or step.node.deterministic)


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
    """Return the two specs as they would be if the second node followed the first."""
    if Chaining.ANY_WORKERS in writer.node.chaining:
        options = dataclasses.replace(before.options, workers=spec.options.workers)
        before = dataclasses.replace(before, options=options, grows=spec.grows)
    if (share := writer.node.input_share) is not None:
        before = dataclasses.replace(before, idle_share=share * (before.options.replicas - 1))
    keeps_positions = (
        Chaining.ONE_FOR_ONE in writer.node.chaining
        and not its_effects.reaches(SKIP)
        and before.options.on_error != "skip"
        and (before.keeps_positions or not before.follows)
    )
    return dataclasses.replace(before, expands=not is_plain_transform(writer.node)), dataclasses.replace(
        spec,
        follows=True,
        keeps_positions=keeps_positions,
        is_closed=effects.is_closed and Chaining.NEEDS_POSITION not in step.node.chaining,
    )


def _obstacle(lead: Spec, earlier: Sequence[Effects], spec: Spec, step: Step, effects: Effects) -> str:
    """Say why the step cannot share the processes of the earlier ones in its segment, if it cannot."""
    both = earlier[-1], effects
    # With several workers a step cannot count on seeing every item, or on one stream of random numbers.
    is_alone = spec.options.replicas == 1
    needs_position = Chaining.NEEDS_POSITION in step.node.chaining or effects.reaches(item_id)
    obstacles = {
        f"its workers or its order are not those of {lead.name!r}": _shape_of(lead) != _shape_of(spec),
        "it has an option that needs a process of its own": not _sets_only(
            step.node.node_options, _OF_ANY_NODE
        ),
        "it needs its positions, and a step before it may drop items": needs_position
        and not spec.keeps_positions,
        "it uses the contract for kinds": effects.reaches(To, Many, Reject, resource, current_context),
        "it may remember something, which a move would lose": effects.remembers
        or (is_alone and effects.may_remember),
        f"{lead.name!r} may remember something, which a crash here would lose": is_alone
        and (earlier[-1].remembers or earlier[-1].collects),
        f"it or {lead.name!r} waits": any(each.may_wait for each in both),
        f"it or {lead.name!r} changes a setting of its process": any(
            each.changes_its_process for each in both
        ),
        "it shares a variable with an earlier step, and one may change it": any(
            each.disturbs(effects) or effects.disturbs(each) for each in earlier
        ),
    }
    return next((reason for reason, holds in obstacles.items() if holds), "")


def _shape_of(spec: Spec) -> tuple[object, ...]:
    return spec.options.workers, spec.grows, spec.options.ordered


def _sets_only(options: Options, allowed: Sequence[str]) -> bool:
    return dataclasses.replace(options, **{name: getattr(Options, name) for name in allowed}) == Options()
