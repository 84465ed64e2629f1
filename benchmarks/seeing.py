"""What watching costs, on the tiny workload."""

import contextlib
import io
import tempfile
import time
from typing import Any

from rich.console import Console

from headrace.engine import Carrier
from headrace.nodes import Map, Source

from .timing import Measurement, alternate, show
from .workloads import WORKLOADS

_TINY = WORKLOADS["tiny"]
_COUNT = 2_000_000
_LINES = 30_000


class _Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


def _rate(**options: Any) -> Measurement:
    with (
        contextlib.redirect_stderr(_Terminal()),
        Carrier(Source(range(_COUNT)) | Map(_TINY.make, workers=2), **options) as carrier,
    ):
        assert Console(stderr=True).is_interactive, "set TERM, or the live table is not drawn"
        next(iter(carrier))
        began = time.perf_counter()
        digest = _TINY.consume(carrier)
        return _COUNT / (time.perf_counter() - began), digest


def _lines() -> Measurement:
    with (
        contextlib.redirect_stdout(io.StringIO()),
        Carrier(Source(range(_LINES)) | Map(print, workers=2)) as carrier,
    ):
        carrier.pids()
        return _LINES / carrier.run().elapsed_s, None


def main(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "unwatched": _rate,
            "progress=True": lambda: _rate(progress=True),
            "report=": lambda: _rate(report=f"{folder}/report.html"),
            "trace=": lambda: _rate(trace=f"{folder}/trace.json"),
        }
        show("tiny", "items/s", alternate(contenders, repeats))
    show("steps' prints", "lines/s", alternate({"two workers": _lines}, min(3, repeats)))


if __name__ == "__main__":
    main(5)
