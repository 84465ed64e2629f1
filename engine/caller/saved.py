"""Saved state: a cut with its items, and enough about the graph to refuse the wrong one."""

import functools
import hashlib
import logging
import types
from collections.abc import Iterator
from typing import Any

from headrace.storage import Code, StatusError

from ..memory.codec import plain_frame
from ..memory.decoder import Decoder
from ..node import Chain, Node
from ..pickling import Classes
from ..plan import Plan, Step
from ..routing.cuts import map_runs
from ..routing.runs import Selection
from .session import Session

FORMAT = 1
log = logging.getLogger("headrace")


def take_cut(session: Session, classes: Classes, consumed: int | None) -> dict[str, Any]:
    decoder = Decoder(session.arena, classes)

    def copy_out(selection: Selection) -> tuple[int, bytes]:
        items = list(decoder.read([selection], borrow=True))
        return len(items), plain_frame(classes, items)

    with session.cut(consumed) as cut:
        map_runs(cut, copy_out)
    return cut


class Identity:
    """What a graph is, for the purpose of resuming it. Worker counts and the like are no part of it."""

    def __init__(self, plan: Plan, steps: list[Step]) -> None:
        self._plan = plan
        self._steps = steps

    @functools.cached_property
    def graph(self) -> dict[str, dict[str, object]]:
        specs = self._plan.specs
        return {
            spec.name: {
                "kind": type(step.node).__name__,
                "inputs": [f"{specs[i.stage].name}[{specs[i.stage].ports[i.port]}]" for i in spec.inlets],
                "keyed": spec.keyed,
                "stateful": spec.stateful,
                **step.node.settings(),
            }
            for spec, step in zip(specs, self._steps, strict=True)
        }

    @functools.cached_property
    def code(self) -> dict[str, str]:
        return {
            spec.name: hashlib.sha256(repr(list(_code_of(step.node, 4))).encode()).hexdigest()[:16]
            for spec, step in zip(self._plan.specs, self._steps, strict=True)
        }

    def state(self, seed: int, epoch: int, cut: dict[str, Any] | None) -> dict[str, Any]:
        job = self._plan.job
        return {
            "format": FORMAT,
            "graph": self.graph,
            "code": self.code,
            "seed": seed,
            "epoch": epoch,
            "cut": cut,
            "job": job.id,
            "pinned": {} if job.finished else dict(job.pinned),
        }

    def check(self, state: dict[str, Any], seed: int | None, what: str) -> None:
        """Refuse state that this graph cannot go on from. `seed` is the one that the user gave, if any."""
        if not isinstance(state, dict) or "format" not in state:
            raise StatusError(Code.INVALID_ARGUMENT, f"{what} did not come from a carrier")
        if state["format"] > FORMAT:
            raise StatusError(Code.FAILED_PRECONDITION, f"{what} was written by a newer version of Headrace")
        differences = list(_differences(state["graph"], self.graph))
        if seed is not None and seed != state["seed"]:
            differences.append(f"the seed was {state['seed']} and is now {seed}")
        if differences:
            raise StatusError(
                Code.FAILED_PRECONDITION, f"{what} belongs to another job: " + "; ".join(differences)
            )
        for name, digest in self.code.items():
            if digest != state["code"][name]:
                log.warning("the code of node %r has changed since %s was saved; resuming anyway", name, what)


def _differences(then: dict[str, dict[str, object]], now: dict[str, dict[str, object]]) -> Iterator[str]:
    yield from (f"node {name!r} is gone" for name in then if name not in now)
    for name, facts in now.items():
        if name not in then:
            yield f"node {name!r} is new"
            continue
        # A setting that a later version adds to a kind does not make older state foreign.
        for fact, old in then[name].items():
            if (new := facts.get(fact)) != old:
                yield f"{fact} of node {name!r} " + _change(old, new)


def _change(old: object, new: object) -> str:
    if isinstance(old, dict) and isinstance(new, dict):
        keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
        return "differs in " + ", ".join(
            f"{key!r} ({_change(old.get(key), new.get(key))})" for key in keys[:5]
        )
    return f"was {'absent' if old is None else repr(old)} and is now {'absent' if new is None else repr(new)}"


def _code_of(value: object, depth: int) -> Iterator[object]:
    """The bytecode that a node holds, without line numbers. It does not follow calls."""
    if isinstance(value, types.CodeType):
        yield value.co_code, value.co_names
        for constant in value.co_consts:
            if isinstance(constant, types.CodeType):
                yield from _code_of(constant, depth)
            else:
                yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
    elif isinstance(value, types.FunctionType):
        if not value.__module__.startswith("headrace."):
            yield from _code_of(value.__code__, depth)
    elif depth:
        for part in _parts(value):
            yield from _code_of(part, depth - 1)


def _parts(value: object) -> list[object]:
    match value:
        case types.MethodType():
            return [value.__func__]
        case functools.partial():
            return [value.func]
        case type():
            return [member for member in vars(value).values() if isinstance(member, types.FunctionType)]
        case Chain():
            return list(value.nodes)
    if isinstance(value, Node) or callable(value):
        held = [
            part
            for part in getattr(value, "__dict__", {}).values()
            if callable(part) or isinstance(part, Chain)
        ]
        return [type(value), *held, *([value.node_options.key] if isinstance(value, Node) else [])]
    return []
