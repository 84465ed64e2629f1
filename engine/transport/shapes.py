"""Items of one shape, as columns of plain values.

An item must be taken as it is when emitted, and pickling each one at once is slow. Most streams repeat one shape,
say a dict with the same keys. So we write a loop for that very shape, which checks an item and appends each of its
leaves to a column, where nothing can change it, and another that builds items from the columns. Those are pickled a
frame at a time. `{"id": 7, "tags": ["a"]}` becomes a *row* of 7 in one column and a copy of `["a"]` in the next.
A small array's cell holds its bytes; a larger one is copied to a block beside the frame, which its cell names.

Only names that we make up go into the code. Keys and classes reach it as values.
"""

import collections
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from ..graph.node import SIGNALS, SKIP
from .arena import Block
from .atoms import LARGE_BYTES, NUMBERS, is_atom, object_bytes
from .privacy import FIELD_BYTES, is_constant, private_bytes, references_to_a_variable
from .records import is_record_class

Shape = tuple[str, Any, tuple[Any, ...]]
"""A form, its detail, and the shapes of its parts:

    atom     likely type       a number, string, date or the like; see `atoms`
    flat     container type    a list, tuple or dict of any number of atoms, with atoms for keys
    array    dtype             an array of numbers, of any dimensions
    dict     keys              a part for each key
    tuple    class             a part for each place
    object   dataclass         one part, its `__dict__`
    private  None              any whole item that nothing else refers to; see `privacy`
"""
ATOM: Shape = ("atom", int, ())
PRIVATE: Shape = ("private", None, ())
BYTES: Shape = ("atom", bytes, ())

_LARGE_CELL_BYTES = 4 << 10
"""An array in a row gets a block from this size, less than `LARGE_BYTES`, because such a block costs less to make."""
EXHAUSTED: Any = object()

_MOST_PARTS = 256
_MOST_DEPTH = 6
_MOST_ATOMS = 64
"""A longer list is pickled faster than it is checked."""


class Rooms(Protocol):
    """How many more bytes a frame may take: in its pickle, and in blocks beside it."""

    room: int
    block_room: int


class _Shapeless(Exception):
    pass


def shape_for(item: Any, before: Shape) -> Shape:
    """The shape to expect after an item that did not fit the one `before`."""
    try:
        shape = _describe(item, itertools.count(), 0)
    except _Shapeless:
        return PRIVATE if private_bytes(item) else before
    return _covering(shape, before)


def _covering(shape: Shape, before: Shape) -> Shape:
    """The shape, with a flat container wherever the one `before` had atoms too, but others."""
    form, detail, parts = shape
    if (form, detail, len(parts)) == (*before[:2], len(before[2])):
        return form, detail, tuple(map(_covering, parts, before[2], strict=True))
    kind = _container_of_atoms(shape)
    return ("flat", kind, ()) if kind and kind is _container_of_atoms(before) else shape


def _container_of_atoms(shape: Shape) -> type | None:
    form, detail, parts = shape
    kind = (
        dict if form == "dict" else detail if form == "flat" or (form, detail) == ("tuple", tuple) else None
    )
    return kind if all(part[0] == "atom" for part in parts) else None


def _describe(value: Any, counter: Iterator[int], depth: int) -> Shape:
    def parts(values: Iterable[Any]) -> tuple[Shape, ...]:
        return tuple([_describe(part, counter, depth + 1) for part in values])

    kind: type = type(value)
    if next(counter) > _MOST_PARTS or depth > _MOST_DEPTH:
        raise _Shapeless
    if is_atom(value):
        return "atom", kind, ()
    if kind is np.ndarray and value.dtype.kind in "biufc":
        return "array", value.dtype.str, ()
    if kind is dict and value and all(type(key) is str for key in value):
        return "dict", tuple(value), parts(value.values())
    if kind in (list, dict) and len(value) <= _MOST_ATOMS:
        if all(map(is_atom, value if kind is list else [*value, *value.values()])):
            return "flat", kind, ()
    elif kind is tuple or (issubclass(kind, tuple) and is_record_class(kind)):
        return "tuple", kind, parts(value)
    elif is_record_class(kind) and getattr(value, "__dict__", None):
        return "object", kind, parts([vars(value)])
    raise _Shapeless


_TAKE = """
def take(outputs, columns, rooms, place):
    {columns} = columns
    room, beside = rooms.room, 0
    for item in outputs:
        if item is SKIP: continue
        left = room - {size}
        {checks}
        if left <= 0: {misfit}
        {adding}
        room = left
    rooms.room = room
    return EXHAUSTED
"""
_ADD_WITH_ARRAYS = """
        if beside:
            if beside > rooms.block_room: {misfit}
            rooms.block_room -= beside
        {cells}
        {appends}
        if beside: beside = item = {variables} = 0  # the next item can then use the same memory, which is in the cache
"""
_MISFIT = "rooms.room = room; return item"


class Compiled:
    """The loops for one shape."""

    take: Callable[[Iterator[Any], list[list[Any]], Rooms, Callable[[Any], Block]], Any]
    """`take(outputs, columns, rooms, place)` adds a row for each output, while they fit the shape and the rooms. It
    returns the first that does not, or else `EXHAUSTED`. `place` copies a large array. The first column grows last."""
    build: Callable[..., Iterator[Any]]
    """`build(load, *columns)` makes the items in turn, with `load(block, dimensions, dtype)` for a large array."""

    def __init__(self, shape: Shape) -> None:
        code = _Code(shape)
        leaves = code.leaves or ["None"]
        self.width = len(leaves)
        columns, cells = ([f"{name}{n}" for n in range(self.width)] for name in ("column", "cell"))
        adding = (_ADD_WITH_ARRAYS if code.cells else "{appends}").format(
            cells="; ".join(code.cells),
            appends="; ".join(map("{}.append({})".format, reversed(columns), reversed(leaves), strict=True)),
            variables=" = ".join(code.variables),
            misfit=_MISFIT,
        )
        text = _TAKE.format(
            columns=_display(columns),
            size=FIELD_BYTES * (self.width + 1),
            checks="\n        ".join(code.checks),
            adding=adding,
            misfit=_MISFIT,
        )
        rows = (
            "iter(*columns)"
            if code.item == "cell0"
            else f"({code.item} for {_display(cells)} in zip(*columns, strict=True))"
        )
        text += f"build = lambda load, *columns: {rows}"
        exec(compile(text, f"{__file__}<compiled>", "exec"), code.names)
        self.take, self.build = code.names["take"], code.names["build"]


compiled = functools.lru_cache(maxsize=256)(Compiled)


def _instance(kind: type, fields: dict[str, Any]) -> object:
    instance: object = object.__new__(kind)
    object.__setattr__(instance, "__dict__", fields)
    return instance


class _Code:
    """The pieces of source text for one shape."""

    def __init__(self, shape: Shape) -> None:
        self.names: dict[str, Any] = {"SKIP": SKIP, "EXHAUSTED": EXHAUSTED}
        self.names |= {"NUMBERS": NUMBERS, "object_bytes": object_bytes}
        self.checks: list[str] = []
        self.leaves: list[str] = []
        self.cells: list[str] = []
        """Statements that copy the arrays, once all checks have passed."""
        self.variables: list[str] = []
        self._mutable = collections.defaultdict[type, list[str]](list)
        self.item = self._visit(shape, "item")
        for alike in self._mutable.values():  # a pickle keeps shared parts shared, and rows would not
            if len(alike) == 2:
                self._require(" is not ".join(alike))
            elif len(alike) > 2:
                self._require(f"len({{{', '.join(f'id({each})' for each in alike)}}}) == {len(alike)}")

    def _visit(self, shape: Shape, value: str) -> str:
        """Add the checks and leaves for the variable `value`. Return the expression that builds it again."""
        form, detail, parts = shape
        if form == "atom":
            self._check_atom(value, detail)
            return self._leaf(value)
        if form == "private":
            is_alone = f"{self._name(sys.getrefcount)}({value}) == {references_to_a_variable()}"
            self._require(f"type({value}) not in {self._name(SIGNALS)}")
            self._require(
                f"({is_alone} or {self._name(is_constant)}({value})) and (size := {self._name(private_bytes)}({value}))"
            )
            self.checks.append("left -= size")
            return self._leaf(value)
        kind: Any = {"array": np.ndarray, "dict": dict}.get(form, detail)
        self._require(f"type({value}) is {self._name(kind)}")
        if not issubclass(kind, tuple):
            self._mutable[kind].append(value)
        if form == "flat":
            self.checks.append(f"left -= {FIELD_BYTES} * len({value})")
            if kind is dict:
                self.checks.append(f"for key, atom in {value}.items():")
                self._check_atom("key", str, indent="    ")
            else:
                self.checks.append(f"for atom in {value}:")
            self._check_atom("atom", int, indent="    ")
            if kind is tuple:
                return self._leaf(value)
            return self._leaf(f"{value}.copy()") + ".copy()"  # so that nothing but the item refers to it
        if form == "array":
            return self._visit_array(value, self._name(np.dtype(detail)))
        if form == "object":
            fields = self._visit(parts[0], self._assign(f"{value}.__dict__"))
            return f"{self._name(_instance)}({self._name(kind)}, {fields})"
        self._require(f"len({value}) == {len(parts)}")
        members = [self._variable() for _ in parts]
        self.checks.append(f"{_display(members)} = {value}")
        if form == "tuple":
            fields = _display(map(self._visit, parts, members, strict=True))
            return fields if kind is tuple else f"{self._name(tuple.__new__)}({self._name(kind)}, {fields})"
        pairs = []
        for found, key, part in zip(members, map(self._name, detail), parts, strict=True):
            self._require(f"{found} is {key} or (type({found}) is str and {found} == {key})")
            pairs.append(f"{key}: {self._visit(part, self._assign(f'{value}[{found}]'))}")
        return f"{{{', '.join(pairs)}}}"

    def _visit_array(self, value: str, dtype: str) -> str:
        self._require(
            f"{value}.dtype is {dtype} or ({value}.dtype == {dtype} and not {value}.dtype.metadata)"
        )
        self._require(f"{value}.ndim < 2 or not {value}.flags.fnc")
        size, data = self._assign(f"{value}.nbytes"), self._variable()
        is_small = f"{size} < {_LARGE_CELL_BYTES}"
        self.checks += f"if {is_small}: left -= {size}", f"else: beside += {size}"
        self.cells.append(f"{data} = {value}.tobytes() if {is_small} else place({value})")
        dimensions, cell = self._leaf(f"{value}.shape"), self._leaf(data)
        small = f"{self._name(np.ndarray)}({dimensions}, {dtype}, bytearray({cell}))"
        return f"({small} if type({cell}) is bytes else load({cell}, {dimensions}, {dtype}))"

    def _check_atom(self, value: str, likely: type, indent: str = "") -> None:
        texts = f"type({value}) is str", f"(type({value}) is bytes and len({value}) < {LARGE_BYTES})"
        is_text = " or ".join(reversed(texts) if likely is bytes else texts)
        is_number = f"type({value}) in NUMBERS"
        if likely in NUMBERS:
            is_number = f"type({value}) is {self._name(likely)} or {is_number}"
            lines = f"if {is_number}: pass", f"elif {is_text}: left -= len({value})"
        else:
            lines = f"if {is_text}: left -= len({value})", f"elif {is_number}: pass"
        is_object = f"elif size := object_bytes({value}): left -= size"
        self.checks += [indent + line for line in (*lines, is_object, f"else: {_MISFIT}")]

    def _require(self, condition: str) -> None:
        self.checks.append(f"if not ({condition}): {_MISFIT}")

    def _assign(self, expression: str) -> str:
        self.checks.append(f"{(variable := self._variable())} = {expression}")
        return variable

    def _variable(self) -> str:
        self.variables.append(f"v{len(self.variables)}")
        return self.variables[-1]

    def _leaf(self, expression: str) -> str:
        self.leaves.append(expression)
        return f"cell{len(self.leaves) - 1}"

    def _name(self, value: object) -> str:
        self.names[name := f"given{len(self.names)}"] = value
        return name


def _display(expressions: Iterable[str]) -> str:
    return f"({''.join(f'{expression}, ' for expression in expressions)})"
