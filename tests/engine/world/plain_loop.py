"""Scripts whose `step` must give in processes what it gives in a plain loop."""

import textwrap

from support import finished, python, script

COMPARE = """
from headrace.engine import Carrier
from headrace.nodes import Map, Source

def attempt(items):
    try:
        return list(items())
    except Exception as error:
        return type(error).__name__

flow = Source(range(3)) | Map(step) | Map(globals().get("then", lambda item: item))
got = attempt(lambda: flow)  # first, since reading annotations here would fill their cache
expected = attempt(lambda: map(globals().get("then", lambda item: item), map(step, range(3))))
assert got == expected, (got, expected, isinstance(got, str) and list(flow))
print(got if isinstance(got, str) else got[-1])
"""


def last_result(folder, text, *flags, **modules):
    """Run the script beside the modules. Returns the last result, or the name of the error, as text."""
    for name, source in modules.items():
        script(folder, source, f"{name}.py")
    status, out, err = finished(python(*flags, script(folder, textwrap.dedent(text) + COMPARE), cwd=folder))
    assert (status, err) == (0, ""), err
    return out.strip()
