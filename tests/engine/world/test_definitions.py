"""Whatever a script can define reaches the workers whole."""

import sys

import pytest
from support import finished, python, script

from tests.engine.world.plain_loop import last_result

needs_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")


@pytest.mark.parametrize("future", ["", "from __future__ import annotations"])
def test_annotations(future, tmp_path):
    text = f"""
        {future}
        import dataclasses
        from datetime import date
        from typing import NamedTuple, NotRequired, TypedDict, get_type_hints

        class Base(TypedDict):
            day: date
        class Row(Base):
            tags: NotRequired[list["Plain"]]
        class Plain:
            size: int
        class Pair(NamedTuple):
            left: Plain
        @dataclasses.dataclass
        class Tree:
            parent: Tree | None = None
        def typed(tree: Tree) -> Row: ...

        def step(n):
            class Local(Row):
                more: Plain
            owners = Row, Local, Pair, Tree, typed
            return Tree(Tree()), [(list(each.__annotations__), get_type_hints(each)) for each in owners]
        then = lambda item: (item[0], [str(hints) for hints in item[1]])
    """
    assert "'tags': list[__main__.Plain]" in last_result(tmp_path, text)


def test_names_that_only_a_type_checker_has(tmp_path):
    text = """
        import dataclasses
        from annotationlib import Format, get_annotations
        from typing import TYPE_CHECKING, NamedTuple, TypedDict
        if TYPE_CHECKING:
            from absent import Frame, np

        class Row(TypedDict):
            frame: Frame
        class Pair(NamedTuple):
            frame: Frame | None
        @dataclasses.dataclass
        class Box[T: Frame]:
            frames: list[np.ndarray]
        type Frames = list[Frame]

        def step(n: Frame) -> Frames:
            texts = [get_annotations(each, format=Format.STRING) for each in (Row, Pair, Box, step)]
            return Pair(n), Box([n]), texts[2], lambda_of(n)
        def lambda_of(n):
            def inner(frame: Frame): return n
            return inner
        then = lambda item: (*item[:3], item[3](0))
    """
    assert (
        last_result(tmp_path, text) == "(Pair(frame=2), Box(frames=[2]), {'frames': 'list[np.ndarray]'}, 2)"
    )


def test_aliases_and_type_parameters(tmp_path):
    text = """
        from collections.abc import Callable
        from typing import NewType, ParamSpec, TypeVar

        type Row = dict[str, int]
        type Json = int | list[Json]
        type Tree[T: int = bool] = T | list[Tree[T]]
        Id, P, Old = NewType("Id", int), ParamSpec("P"), TypeVar("Old", covariant=True)

        class Node[T: Node, *Rest, **Q]:
            def call(self, *args: Q.args, **kwargs: Q.kwargs) -> T: ...
        def wrap(fn: Callable[P, Old]): ...

        def step[T: (int, str)](row: Row) -> Json:
            [bounded] = Tree.__type_params__
            facts = Row.__value__, Json.__value__, Tree.__value__, bounded.__bound__, bounded.__default__
            facts += Node.__type_params__, Node.__type_params__[0].__bound__, wrap.__annotations__, Id
            return Id(row), str(facts), step.__type_params__[0].__constraints__, Tree.__value__.__args__[0] is bounded
    """
    assert "T | list[Tree[T]]" in last_result(tmp_path, text).replace("__main__.", "")


def test_classes(tmp_path):
    text = """
        import abc, dataclasses, enum, functools, pickle

        class Planet(enum.Enum):
            EARTH = 6, 2
            HOME = 6, 2
            def __init__(self, mass, radius):
                self.density = mass / radius
        class Mode(enum.Flag):
            READ, WRITE, BOTH = 1, 2, 3
        class Plugin(abc.ABC):
            known = {}
            def __init_subclass__(cls, *, name):
                cls.known[name] = cls
            @abc.abstractmethod
            def run(self): ...
        class Twice(Plugin, name="twice"):
            @functools.cached_property
            def factor(self): return 2
            def run(self): return super().run() or self.factor
            class Inner: ...
        class Slotted:
            __slots__ = ("a", "__b")
            def __init__(self): self.a = self.__b = 1
        @dataclasses.dataclass(slots=True, frozen=True)
        class Point:
            x: int = 0

        def step(n):
            facts = Twice().run(), list(Plugin.known), Twice.Inner.__qualname__, hasattr(Slotted(), "__dict__")
            assert dataclasses.fields(Point)[0].default_factory is dataclasses.MISSING
            return Planet.HOME, Planet.HOME.density, Mode.BOTH, pickle.loads(pickle.dumps(Point(n))), *facts
    """
    assert last_result(tmp_path, text).endswith("Point(x=2), 2, ['twice'], 'Twice.Inner', False)")


def test_functions(tmp_path):
    text = """
        import contextlib, functools, xml.dom.minidom

        SCALE = 10
        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        @functools.singledispatch
        def kind(value): return "other"
        @kind.register
        def _(value: int): return "int"
        @contextlib.contextmanager
        def given(value): yield value
        def cell():
            value = None
            def put(new):
                nonlocal value
                value = new
            return put, lambda: value
        put, get = cell()

        def step(n):
            class Local:
                scale = SCALE
            put(n)
            with given(t"{n}") as template:
                tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
                return fibonacci(90 + n) % 10, kind(n), get(), Local.scale, template.values, tag
    """
    assert last_result(tmp_path, text) == "(9, 'int', 2, 10, (2,), 'a')"


def test_a_sentinel_is_the_same_object_everywhere(tmp_path):
    text = """
        import dataclasses, marks
        from marks import IMPORTED

        class Unset:
            def __repr__(self): return "unset"
        MISSING, UNSET = object(), Unset()
        def closed_over(hidden=object()):
            return lambda: hidden
        hidden = closed_over()

        def all_of_them():
            return MISSING, UNSET, IMPORTED, marks.OWN, marks.Field.EMPTY, hidden()
        def step(n):
            return all_of_them()
        def then(item):
            return [ours is theirs for ours, theirs in zip(item, all_of_them())], item
    """
    marks = """
        class Field:
            EMPTY = object()
        class Own: ...
        IMPORTED, OWN = object(), Own()
    """
    assert last_result(tmp_path, text, marks=marks).startswith("([True, True, True, True, True, True]")


def test_a_sentinel_in_state_in_concurrent_calls_and_after_a_resume(tmp_path):
    text = """
        import pickle, sys
        from headrace.engine import Carrier
        from headrace.nodes import Map, Scan, Shuffle, Source

        MISSING = object()
        async def fetch(item): return item
        before = Scan(lambda last, n: (n, last), MISSING, key=lambda n: n % 5)
        with Carrier(Source(range(10)) | before | Map(fetch) | Shuffle(10), seed=1) as carrier:
            if sys.argv[1:]:
                carrier.load_state_dict(pickle.load(open("state", "rb")))
                print(sum(item is MISSING for item in carrier))
            else:
                print(int(next(iter(carrier)) is MISSING))
                pickle.dump(carrier.state_dict(), open("state", "wb"))
    """
    job = script(tmp_path, text)
    counts = [finished(python(job, *arguments, cwd=tmp_path))[1] for arguments in ((), ("again",))]
    assert sum(map(int, counts)) == 5


def test_a_job_file_with_late_annotations(tmp_path):
    text = """
        from typing import TYPE_CHECKING, get_type_hints
        from headrace.nodes import Map, Source, WriteJsonl
        if TYPE_CHECKING:
            from pathlib import Path
            from headrace.engine import Flow

        class Row:
            inner: "Row"
        def prepare():
            global BASE
            BASE = 10
        def step(n):
            return BASE + n, get_type_hints(Row)["inner"] is Row

        def flow(out: Path, count: int) -> Flow:
            return Source([count]) | Map(step) | WriteJsonl(out / "inner")
    """
    launch = "-c", "from headrace.scripts.cli import main; main()", "run", script(tmp_path, text)
    assert finished(python(*launch, tmp_path, 3, "--initializer", "prepare", "--quiet")) == (0, "", "")
    assert [file.read_text() for file in tmp_path.glob("inner/*.jsonl")] == ["[13,true]\n"]


@needs_3_15
def test_what_python_3_15_adds(tmp_path):
    text = """
        lazy import absent, json, xml.dom.minidom
        lazy from fractions import Fraction
        from headrace.nodes import Reduce, Source

        GONE = sentinel("GONE")
        def step(n):
            try:
                absent.call()
            except ImportError:
                return json.dumps(n), Fraction(n, 4), xml.dom.minidom.parseString("<a/>").toxml()[-4:], GONE
        then = lambda item: (*item, item[-1] is GONE)

        keys = [frozendict(a=1, b=2), frozendict(b=2, a=1.0), frozendict(a=2)]
        counts = Source(keys) | Reduce(lambda n, _: n + 1, 0, key=lambda key: key, workers=2)
        assert dict(iter(counts)) == {keys[0]: 2, keys[2]: 1}
    """
    assert last_result(tmp_path, text) == "('2', Fraction(1, 2), '<a/>', GONE, True)"
