"""The values in modules, and the settings of the interpreter, are as in the caller."""

import pytest
from support import finished, python, script

from tests.engine.world.plain_loop import last_result

CFG = """
    import dataclasses, threading
    import numpy as np

    SCALE, NAMES, TABLE, HANDLERS, pattern, transform = 1, [], np.zeros(3), {}, None, abs
    SHARED = {"lock": threading.Lock(), "size": 1}

    @dataclasses.dataclass
    class Settings:
        rate: float = 0.1
    settings = Settings()
    class Limits:
        MOST = 1

    def configure(**values):
        global SCALE, pattern
        import string
        SCALE, pattern, Limits.MOST, settings.rate = 10, string.Template("$a!"), 7, 0.5
        NAMES.extend(map(str, range(100_000)))
        TABLE[1] = SHARED["size"] = 5
        globals().update(values)
    def register(fn):
        HANDLERS[fn.__name__] = fn
        return fn
    def read(n):
        import helper
        facts = SCALE, len(NAMES), TABLE[1].item(), SHARED["size"], Limits.MOST, settings.rate, transform(-n)
        return *facts, pattern.substitute(a=n), HANDLERS["double"](n), helper.early(), globals()["added"]
"""
HELPER = """
    import cfg
    from cfg import SCALE

    def early(default=cfg.SCALE):
        return default, SCALE
"""


def test_what_a_call_has_set_in_the_users_module(tmp_path):
    text = """
        import cfg, helper

        @cfg.register
        def double(n): return 2 * n
        cfg.configure(added="new")
        cfg.transform = lambda n: n * 100
        step = cfg.read
    """
    assert last_result(tmp_path, text, cfg=CFG, helper=HELPER) == (
        "(10, 100000, 5.0, 5, 7, 0.5, -200, '2!', 4, (1, 1), 'new')"
    )


def test_a_function_that_the_script_has_wrapped(tmp_path):
    shapes = """
        import functools
        def twice(fn):
            return functools.wraps(fn)(lambda n: 2 * fn(n))
        def area(n): return n * n
        def step(n): return area(n)
    """
    text = "import shapes\nshapes.area = shapes.twice(shapes.area)\nstep = shapes.step"
    assert last_result(tmp_path, text, shapes=shapes) == "8"


def test_modules_that_import_each_other(tmp_path):
    first = """
        import second
        class Kind: ...
        second.KINDS.append(Kind)
        def step(n): return [kind.__name__ for kind in second.KINDS], second.SIZE
    """
    text = "import first, second\nsecond.SIZE = 2\nstep = first.step"
    assert last_result(tmp_path, text, first=first, second="KINDS, SIZE = [], 1") == "(['Kind'], 2)"


def test_imports_that_register_themselves_do_so_once_and_see_earlier_settings(tmp_path):
    registry = """
        NAMES, COUNT, WORD = [], 0, "default"
        def register(name):
            global COUNT
            assert name not in NAMES
            NAMES.append(name)
            COUNT += 1
    """
    plugin = """
        import registry, string
        registry.register(__name__)
        TEMPLATE = string.Template(registry.WORD)
    """
    text = """
        import registry
        registry.WORD = "chosen"
        import early, late
        registry.register("script")

        def step(n):
            import late
            return registry.NAMES, registry.COUNT, early.TEMPLATE.template, late.TEMPLATE.template
    """
    result = last_result(tmp_path, text, registry=registry, early=plugin, late=plugin)
    assert result == "(['early', 'late', 'script'], 3, 'chosen', 'chosen')"


def test_what_a_module_sets_up_on_first_use_is_set_up_again(tmp_path):
    db = """
        import codecs, os, sqlite3

        _registered, _path, _connection, LOG_FD = False, None, None, os.open(os.devnull, os.O_WRONLY)

        def query(n):
            global _path, _connection
            if _path != ":memory:":
                _path, _connection = ":memory:", sqlite3.connect(":memory:")
            return _connection.execute("select ?", [n]).fetchone()[0]
        def encode(text):
            global _registered
            if not _registered:
                codecs.register(lambda name: codecs.lookup("ascii") if name == "ours" else None)
                _registered = True
            return text.encode("ours"), os.readlink(f"/proc/self/fd/{LOG_FD}")
    """
    text = """
        import db
        def step(n): return db.query(n), db.encode("a")
        step(0)
    """
    assert last_result(tmp_path, text, db=db) == "(2, (b'a', '/dev/null'))"


ASSIGNS = """
import json, mimetypes, sys

def main():
    from http import client as http
    http._MAXHEADERS = 7
main()
json.JSONEncoder.default = lambda self, value: "other"
mimetypes.init()

def step(n):
    loaded = "http.client" in sys.modules
    import http.client
    return http.client._MAXHEADERS, json.dumps({1}), mimetypes.guess_type("a.html")[0], loaded and n == 0
"""


@pytest.mark.parametrize("typed", [False, True])
def test_what_the_script_assigns_in_a_library_is_set_when_a_worker_imports_that(typed, tmp_path):
    text = ASSIGNS + "from headrace.nodes import Map, Source\nprint(*Source([0]) | Map(step))"
    arguments = ("-c", text) if typed else (script(tmp_path, text),)
    assert finished(python(*arguments)) == (0, """(7, '"other"', 'text/html', False)\n""", "")


@pytest.mark.parametrize(
    ("flags", "setting", "expression", "result"),
    [
        ("", "warnings.simplefilter('error', Old)", "warnings.warn('x', Old)", "Old"),
        ("-Werror", "", "np.float64(1) / 0", "RuntimeWarning"),
        ("", "warnings.filterwarnings('ignore', 'div')", "np.float64(1) / 0", "inf"),
        ("", "decimal.getcontext().prec = 3", "decimal.Decimal(n) / 3", "0.667"),
        ("", "np.seterr(divide='raise')", "np.float64(1) / 0", "FloatingPointError"),
        ("", "np.set_printoptions(precision=2)", "str(np.array([n / 3]))", "[0.67]"),
        ("", "sys.setrecursionlimit(5000)", "sys.getrecursionlimit()", "5000"),
        ("-OO", "", "sys.flags.optimize", "2"),
        ("-bb", "", "str(b'')", "BytesWarning"),
        ("-Xdev", "", "sys.flags.dev_mode", "True"),
        ("-Xint_max_str_digits=0", "", "len(str(10**5000))", "5001"),
    ],
)
def test_settings(flags, setting, expression, result, tmp_path):
    text = f"""
        import decimal, sys, warnings
        import numpy as np
        class Old(DeprecationWarning): ...
        {setting}
        step = lambda n: {expression}
    """
    assert last_result(tmp_path, text, *flags.split()) == result


def test_a_source_in_the_caller_has_the_callers_numeric_settings(tmp_path):
    text = """
        import decimal
        from headrace.nodes import Source
        decimal.getcontext().prec = 3
        print(*Source(decimal.Decimal(n) / 3 for n in [2]))
    """
    assert finished(python(script(tmp_path, text))) == (0, "0.667\n", "")


@pytest.mark.torch
def test_the_settings_of_torch_and_pillow(tmp_path):
    text = """
        import io, sys, torch
        from PIL import Image, ImageFile
        from torch.utils.data import default_collate
        from torch.utils.data._utils.collate import default_collate_fn_map
        from headrace.nodes import Loader, Map, Source

        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = ImageFile.LOAD_TRUNCATED_IMAGES = True
        default_collate_fn_map.update({range: lambda batch, **_: sum(map(len, batch))})
        Image.effect_noise((64, 64), 50).save(jpeg := io.BytesIO(), "JPEG")

        def step(n):
            cut = Image.open(io.BytesIO(jpeg.getvalue()[:1000])).convert("RGB")
            return torch.ones(1).dtype, torch.is_grad_enabled(), torch.backends.cudnn.benchmark, cut.size

        assert list(Loader([range(2), range(3)], 2, collate_fn=default_collate, num_workers=1)) == [5]
        assert list(Source([0]) | Map(lambda _: "torch" in sys.modules)) == [False]
    """
    assert last_result(tmp_path, text) == "(torch.float64, False, True, (64, 64))"


def test_names_that_share_a_table_still_do(tmp_path):
    modules = {
        "registry": "KNOWN = {'a', 'b', 'c'}",
        "user": "from registry import KNOWN\nadd = lambda n: KNOWN.add(n)",
    }
    text = """
        import registry, user
        from registry import KNOWN
        KNOWN.add("script")

        def step(n):
            user.KNOWN.add(n)
            return n in KNOWN, n in registry.KNOWN, "script" in user.KNOWN
    """
    assert last_result(tmp_path, text, **modules) == "(True, True, True)"


def test_data_that_is_loaded_on_first_use_travels_with_its_flag(tmp_path):
    data = """
        import mimetypes
        ROWS, _loaded, _known = [], False, set()
        def total():
            global _loaded
            if not _loaded:
                ROWS.extend([1, 2, 3])
                _loaded = True
            return sum(ROWS)
        def kind(suffix):
            if suffix not in _known:
                mimetypes.add_type("text/x-rows", suffix)
                _known.add(suffix)
            return mimetypes.guess_type("a" + suffix)[0]
    """
    text = """
        import data
        def step(n): return data.total(), data.kind(".rows")
        step(0), data.ROWS.append(4)
    """
    assert last_result(tmp_path, text, data=data) == "(10, 'text/x-rows')"


def test_an_import_in_one_concurrent_call_does_not_disturb_the_others(tmp_path):
    text = """
        import cfg, late
        from headrace.nodes import Map, Source
        cfg.TABLE["scale"] = 10
        cfg.TABLE.update(more=1)

        def step(n):
            if n == 0:
                import late
                return late.seen
            cfg.importing.wait()
            seen = dict(cfg.TABLE)
            cfg.looked.set()
            return seen
        print(*Source(range(2)) | Map(step, concurrency=2))
    """
    script(
        tmp_path,
        "import threading\nTABLE, importing, looked = {}, threading.Event(), threading.Event()",
        "cfg.py",
    )
    late = """
        import cfg, threading
        seen = 0
        if threading.current_thread() is not threading.main_thread():
            cfg.importing.set(), cfg.looked.wait()
    """
    script(tmp_path, late, "late.py")
    assert finished(python(script(tmp_path, text))) == (0, "0 {'scale': 10, 'more': 1}\n", "")


def test_a_relative_import_in_a_step_and_a_name_with_the_process_id(tmp_path):
    (tmp_path / "app").mkdir()
    script(tmp_path, "import os\nPART = f'part-{os.getpid()}'", "app/names.py")
    text = """
        from headrace.nodes import Map, Source
        from . import names

        def step(n):
            from .names import PART
            return PART
        print(names.PART in list(Source([0]) | Map(step)))
    """
    script(tmp_path, text, "app/job.py")
    assert finished(python("-m", "app.job", cwd=tmp_path)) == (0, "False\n", "")
