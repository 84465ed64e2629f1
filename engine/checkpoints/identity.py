"""What a job is, for the purpose of resuming it. Worker counts and the like are no part of it.

For each node there are three tables. Its *facts* are its place in the graph and its kind's `settings`. Its *values*
are what it was given. If either differs, saved state is refused. If its *code* differs, that is only said.
"""

import dataclasses
import logging
import os
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace.storage import Code, StatusError

from ..graph.given import given_values
from ..pickling.content import checksum_of_given, scheme
from ..planning.plan import Plan, Step
from ..world.modules import is_own, unloaded_sources
from ..world.plain import is_plain
from ..world.reach import Reach

FORMAT = 2
log = logging.getLogger("headrace")

_JOINS_KEYS = "the use of hash() in keys of the readers"
_GLOBAL = "the global "
_OPAQUE = "checksum "
_ADVICE = (
    "To discard a checkpoint and its output, pass restart=True (--restart on the command line). To go on all the same, "
    "pass allow_changes=True (--allow-changes); sources then keep their positions, so if their input has moved, "
    "items are lost or repeated"
)

Tables = dict[str, dict[str, Any]]


class Changes(NamedTuple):
    """Where a job that resumes need not repeat the outputs that it gave before."""

    nodes: frozenset[str]
    sources: bool


class Identity:
    """Owns the record of what a job is, and compares saved state with it."""

    def __init__(self, plan: Plan, steps: list[Step], initializer: object, inline: bool) -> None:
        self._plan, self._steps, self._initializer, self._inline = plan, steps, initializer, inline
        self._facts: Tables | None = None
        self._values: Tables = {}
        self._code: Tables = {}
        self._encoders: dict[str, int] = {}
        """For each node that encodes its outputs for its reader, a checksum of how. Its digests are of those bytes."""

    def take(self) -> None:
        """Read the values and the code now, before the steps or the caller can change them."""
        for spec, step in zip(self._plan.specs, self._steps, strict=True):
            values, definitions = given_values(step.node, self._initializer)
            reach = Reach(definitions)
            self._code[spec.name] = code = dict(_code_of(reach))
            self._values[spec.name] = shown = {}
            for label, value in (values | _from_the_command_line(reach)).items():
                for field_label, field, counts in _fields(label, value, reach):
                    if counts:
                        shown[field_label] = _shown(field)
                    elif not _is_parsed_arguments(value):
                        code[field_label] = checksum_of_given(field)
            if spec.stateful and reach.uses_hash:
                seed = hash("seed") if self._inline else os.environ.get("PYTHONHASHSEED", "random")
                self._values[spec.name]["the seed of hash()"] = str(seed)
            if step.encoder is not None:
                code = dict(_code_of(Reach([step.encoder])))
                self._encoders[spec.name] = checksum_of_given((step.encoder, code))

    def state(self, seed: int, epoch: int, cut: dict[str, Any] | None) -> dict[str, Any]:
        job = self._plan.job
        return {
            "format": FORMAT,
            "graph": self._graph(),
            "values": self._values,
            "code": self._code,
            "encoders": self._encoders,
            "scheme": scheme(),
            "seed": seed,
            "epoch": epoch,
            "cut": cut,
            "job": job.id,
            "pinned": {} if job.finished else dict(job.pinned),
        }

    def check(self, state: dict[str, Any], seed: int | None, what: str, allow_changes: bool) -> Changes:
        """Refuse state that this graph cannot go on from. `seed` is the one that the user gave, if any."""
        if not isinstance(state, dict) or "format" not in state:
            raise StatusError(Code.INVALID_ARGUMENT, f"{what} did not come from a carrier")
        if state["format"] > FORMAT:
            raise StatusError(Code.FAILED_PRECONDITION, f"{what} was written by a newer version of Headrace")
        then, now = state["graph"], self._graph()
        if rewired := list(_rewirings(then, now)):
            raise StatusError(
                Code.FAILED_PRECONDITION,
                f"{'; '.join(rewired)}, so {what} belongs to another job. To discard a checkpoint and its "
                "output, pass restart=True (--restart on the command line)",
            )
        comparable = state.get("scheme") == scheme()
        edits = {name: _unequal(state["code"][name], self._code[name]) for name in now} if comparable else {}
        differences = [text for name in now for text in _setting_changes(name, then[name], now[name])]
        for name, old in state.get("values", {}).items():
            differences += _value_changes(name, old, self._values[name], comparable, bool(edits.get(name)))
        if seed is not None and seed != state["seed"]:
            differences.append(f"the seed was {state['seed']} and is now {seed}")
        if differences and not allow_changes:
            raise StatusError(
                Code.FAILED_PRECONDITION,
                f"{'; '.join(differences)}, so {what} belongs to another job. {_ADVICE}",
            )
        if differences:
            log.warning("%s; resuming from %s as allowed", "; ".join(differences), what)
        elif allow_changes and (state["cut"] or {}).get("nodes"):
            log.warning("changes are allowed, so what is repeated from %s is not compared", what)
        if not comparable:
            log.warning(
                "%s is from another version of Python or Headrace, so changed code cannot be noticed", what
            )
        for name, labels in edits.items():
            if labels:
                edited = ", ".join(labels[:5])
                log.warning(
                    "the code of node %r has changed since %s was saved (%s); resuming", name, what, edited
                )
        anything = allow_changes or not comparable
        recoded = _unequal(state.get("encoders", {}), self._encoders)
        return Changes(
            frozenset(name for name in now if anything or edits[name] or name in recoded), anything
        )

    def _graph(self) -> Tables:
        """A kind's settings may take long to find, so they wait until they are needed."""
        specs = self._plan.specs
        self._facts = self._facts or {
            spec.name: {
                "kind": type(step.node).__name__,
                "inputs": [f"{specs[i.stage].name}[{specs[i.stage].ports[i.port]}]" for i in spec.inlets],
                "keyed": spec.keyed,
                "stateful": spec.stateful,
                _JOINS_KEYS: step.joins_keys,
                **step.node.settings(),
            }
            for spec, step in zip(specs, self._steps, strict=True)
        }
        return self._facts


def _from_the_command_line(reach: Reach) -> dict[str, object]:
    """The globals that look like arguments of this run, and not like constants of its code."""
    words = {word.rpartition("=")[2] for word in sys.argv[1:]}

    def is_argument(value: object) -> bool:
        if type(value) is float:
            return not words.isdisjoint((repr(value), f"{value:g}"))
        return _is_parsed_arguments(value) or (
            isinstance(value, str | int | os.PathLike) and str(value) in words
        )

    return {f"{_GLOBAL}{name!r}": value for (_, name), value in reach.globals.items() if is_argument(value)}


def _is_parsed_arguments(value: object) -> bool:
    return type(value).__module__ == "argparse" and type(value).__name__ == "Namespace"


def _fields(label: str, value: object, reach: Reach) -> Iterator[tuple[str, object, bool]]:
    """A value, or each field of an object of settings, and whether it counts.

    Such an object may hold the worker count too, so if the code picks fields by name, only those count.
    """
    is_settings = (
        _is_parsed_arguments(value)
        or isinstance(value, types.SimpleNamespace)
        or (dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__"))
    )
    fields = vars(value) if is_settings else {}
    if reach.reads.isdisjoint(fields):
        yield label, value, True
        return
    takes_all = not reach.reads.isdisjoint(("vars", "getattr", "asdict", "astuple", "__dict__"))
    for name, field in fields.items():
        yield f"the field {name!r} of {label}", field, takes_all or name in reach.reads


def _shown(value: object) -> str:
    """Text may be a password, so only numbers and paths are kept as they are."""
    if value is None or type(value) in (bool, float) or (type(value) is int and value.bit_length() <= 64):
        return repr(value)
    return (
        repr(os.fspath(value))
        if isinstance(value, os.PathLike)
        else f"{_OPAQUE}{checksum_of_given(value):08x}"
    )


def _code_of(reach: Reach) -> Iterator[tuple[str, int]]:
    """A checksum of each function and each constant that the user's code can come to."""
    functions: dict[str, list[object]] = {}
    for function in reach.functions:
        parts = _instructions(function.__code__), function.__defaults__, function.__kwdefaults__
        functions.setdefault(function.__qualname__, []).append(checksum_of_given(parts))
    yield from ((name, checksum_of_given(set(each))) for name, each in functions.items())
    called = (
        each for each in reach.objects if isinstance(each, types.BuiltinFunctionType | types.FunctionType)
    )
    of_libraries = {
        f"{each.__module__}.{each.__name__}" for each in called if _is_of_a_library(each.__module__)
    }
    yield "the library functions that it holds", checksum_of_given(of_libraries)
    yield from ((name, checksum_of_given(text)) for name, text in unloaded_sources(reach.imports))
    constants = {
        f"{cls.__qualname__}.{name}": value for cls in reach.classes for name, value in vars(cls).items()
    }
    constants |= {
        name if module.startswith("__") else f"{module}.{name}": v
        for (module, name), v in reach.globals.items()
    }
    for label, value in constants.items():
        is_special = label.rpartition(".")[2].startswith(("__", "_abc_")) or hasattr(type(value), "__get__")
        if (
            not is_special
            and not isinstance(value, type)
            and not _is_parsed_arguments(value)
            and is_plain(value)
        ):
            yield label, checksum_of_given(value)


def _is_of_a_library(module: str | None) -> bool:
    return module is not None and not is_own(module) and not module.startswith("headrace.")


def _instructions(code: types.CodeType) -> object:
    """The bytecode without line numbers. Types are named, since JSON does not tell None from NaN."""
    constants = [_instructions(c) if isinstance(c, types.CodeType) else (type(c), c) for c in code.co_consts]
    return code.co_code, code.co_names, constants


def _rewirings(then: Tables, now: Tables) -> Iterator[str]:
    """The differences that saved state cannot be fitted to."""
    yield from (f"node {name!r} is gone" for name in then if name not in now)
    for name, facts in now.items():
        if name not in then:
            yield f"node {name!r} is new"
            continue
        for fact in ("kind", "inputs", "keyed", "stateful", _JOINS_KEYS):
            if (old := then[name].get(fact, False)) != facts[fact]:
                yield f"{fact} of node {name!r} " + _change(old, facts[fact])


def _setting_changes(node: str, then: dict[str, object], now: dict[str, object]) -> Iterator[str]:
    """A setting that a later version adds to a kind does not make older state foreign."""
    for fact, old in then.items():
        if (new := now.get(fact)) != old:
            yield f"{fact} of node {node!r} " + _change(old, new)


def _value_changes(
    node: str, then: dict[str, str], now: dict[str, str], comparable: bool, edited: bool
) -> Iterator[str]:
    """Code that has been edited may take more values, or fewer."""
    for label in _unequal(then, now):
        old, new = then.get(label, "absent"), now.get(label, "absent")
        is_opaque = old.startswith(_OPAQUE) and new.startswith(_OPAQUE)
        if (is_opaque and not comparable) or (
            "absent" in (old, new) and (edited or not comparable or label.startswith(_GLOBAL))
        ):
            continue
        old, new = ("given" if each.startswith(_OPAQUE) else each for each in (old, new))
        yield f"{label} of node {node!r} " + ("has changed" if is_opaque else f"was {old} and is now {new}")


def _unequal(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [key for key in {**then, **now} if then.get(key) != now.get(key)]


def _change(old: object, new: object) -> str:
    if isinstance(old, dict) and isinstance(new, dict):
        return "differs in " + ", ".join(
            f"{key!r} ({_change(old.get(key), new.get(key))})" for key in _unequal(old, new)[:5]
        )
    return f"was {'absent' if old is None else repr(old)} and is now {'absent' if new is None else repr(new)}"
