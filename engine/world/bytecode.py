"""Which names a piece of code uses."""

import dis
import functools
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_GLOBAL_READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_GLOBAL_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL"}
_NAMED_READS = {*_GLOBAL_READS, "LOAD_DEREF", "LOAD_ATTR"}
_LOOKING_METHODS = {"get", "items", "keys", "values", "index", "count"}


class Uses(NamedTuple):
    """The names in some code, and in all the code that it defines."""

    globals: tuple[str, ...]
    reads: frozenset[str]
    """The globals and attributes that it reads."""
    writes: frozenset[str]
    """The globals and attributes that it assigns."""
    updates: frozenset[str]
    """Those that it reads before it first assigns them."""
    imports: frozenset[str]
    sets_true: bool
    """It has the constant True."""


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=4096)
def uses(code: types.CodeType) -> Uses:
    steps = [(step.opname, step.argval) for each in nested(code) for step in dis.get_instructions(each)]
    reads, writes, updates = set[str](), set[str](), set[str]()
    for op, name in steps:
        if op in _GLOBAL_READS or op in ("LOAD_ATTR", "IMPORT_FROM"):
            reads.add(name)
        elif (op in _GLOBAL_WRITES or op == "STORE_ATTR") and name not in writes:
            writes.add(name)
            updates |= reads & {name}
    names = {name: None for op, name in steps if op in _GLOBAL_READS or op in _GLOBAL_WRITES}
    imports = frozenset(name for op, name in steps if op == "IMPORT_NAME")
    return Uses(
        tuple(names),
        frozenset(reads),
        frozenset(writes),
        frozenset(updates),
        imports,
        any(value is True for _, value in steps),
    )


def assigned_globals(namespace: dict[str, object]) -> set[str]:
    """The names that the functions of a module assign, by a `global` statement or as attributes beside one."""
    codes = (value.__code__ for value in list(namespace.values()) if type(value) is types.FunctionType)
    return {
        name for code in codes if dis.opmap["STORE_GLOBAL"] in code.co_code[::2] for name in uses(code).writes
    }


def rebinds(code: types.CodeType) -> bool:
    """Whether it assigns a global, or a variable of an outer function."""
    return any(
        step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for each in nested(code)
        for step in dis.get_instructions(each)
    )


def assigns_attributes(code: types.CodeType) -> bool:
    """Whether it assigns an attribute of anything but the object that it is the constructor of."""
    own = code.co_varnames[:1] if code.co_name in ("__init__", "__post_init__") else ()
    return (not own and "__setattr__" in code.co_names and code.co_name != "__setattr__") or any(
        step.opname == "STORE_ATTR" and not (each is code and _last_local(before) in own)
        for each in nested(code)
        for before, step in itertools.pairwise(dis.get_instructions(each))
    )


def _last_local(step: dis.Instruction) -> str | None:
    if "LOAD_FAST" not in step.opname:
        return None
    return step.argval[-1] if isinstance(step.argval, tuple) else step.argval  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=4096)
def handled_names(code: types.CodeType) -> frozenset[str]:
    """The names with which it does more than look something up, loop over them, or compute a new value."""
    names = set()
    for each in nested(code):
        steps = list(dis.get_instructions(each))
        for number, step in enumerate(steps):
            if step.opname in _NAMED_READS and not _only_looks(itertools.islice(steps, number + 1, None)):
                names.add(step.argval)
    return frozenset(names)


def _only_looks(steps: Iterable[dis.Instruction]) -> bool:
    """Whether the first of these instructions that uses the value on top of the stack only looks at it."""
    above = 0
    for step in steps:
        if not above and step.opname == "LOAD_ATTR":
            return step.argval in _LOOKING_METHODS
        if not above and step.opname == "LOAD_FAST_AND_CLEAR":  # from Python 3.15, a comprehension begins so
            return True
        if step.opcode in dis.hasjump or step.opname in ("COPY", "SWAP"):
            return False
        before, above = above, above + dis.stack_effect(step.opcode, step.arg)
        if above <= 0 or not (before or step.opname.startswith("LOAD_")):
            is_operand = step.opname == "BINARY_OP" and not (before and step.argrepr.endswith("="))
            return is_operand or (not before and step.opname in ("CONTAINS_OP", "GET_ITER"))
    return False
