"""What kills and checkpoints cost, and the speed of the id window."""

import collections
import functools
import logging
import os
import random
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

from headrace.engine import Carrier, Node, RecentRequestIds, unique_request_id
from headrace.nodes import Map, Source

from . import workloads
from .timing import Measurement, alternate, show

_RUN_S = 10
_KILLS = 10


class Count(Node[Any, None]):
    """A sink with state, and without a disk that would hide the cost of checkpoints."""

    outputs = ()
    count = 0

    def process(self, item: Any) -> None:
        self.count += 1

    def process_frame(self, items: Sequence[Any]) -> None:
        self.count += len(items)

    def snapshot(self) -> int:
        return self.count

    def restore(self, state: int) -> None:
        self.count = state


def kills(repeats: int) -> None:
    logging.getLogger("headrace").setLevel(logging.ERROR)
    count = 1500 * _RUN_S

    def results(carrier: Carrier[int], kills: int) -> Iterator[int]:
        for position, result in enumerate(carrier):
            if kills and position % (count // kills) == count // kills // 2:
                os.kill(random.choice(carrier.pids()["work"]), signal.SIGKILL)
            yield result

    def measure(kills: int) -> Measurement:
        with Carrier(Source(range(count)) | Map(workloads.cpu, workers=2, name="work")) as carrier:
            next(iter(carrier))
            began = time.perf_counter()
            total = sum(results(carrier, kills))
            rate = count / (time.perf_counter() - began)
            assert carrier.stats()["work"].restarts == kills
        return rate, total

    contenders = {f"{_KILLS} workers killed": lambda: measure(_KILLS), "calm": lambda: measure(0)}
    show("kills", "items/s", alternate(contenders, repeats))


def checkpoints(repeats: int) -> None:
    def measure(make: Any, count: int, checkpointed: bool) -> Measurement:
        with tempfile.TemporaryDirectory() as folder:
            flow = Source(range(count)) | Map(make, workers=2) | Count(borrow=True)
            report = Carrier(flow, checkpoint=folder if checkpointed else None).run()
        return count / report.elapsed_s, report.nodes["Count"].items_in

    for make, count in ((workloads.image, 250_000), (workloads.tiny, 25_000_000)):
        run = functools.partial(measure, make, count)
        contenders = {"every 5 s": functools.partial(run, True), "none": functools.partial(run, False)}
        show(f"checkpoints, {make.__name__}", "items/s", alternate(contenders, repeats))


def request_ids(repeats: int) -> None:
    window = 100_000
    ids = [unique_request_id() for _ in range(1_000_000)]

    def ours() -> Measurement:
        recent = RecentRequestIds(window)
        began = time.perf_counter()
        for request_id in ids:
            recent.track_unique(request_id)
        return len(ids) / (time.perf_counter() - began), recent.snapshot()

    def bare() -> Measurement:
        members: set[int] = set()
        order: collections.deque[int] = collections.deque()
        began = time.perf_counter()
        for request_id in ids:
            if request_id not in members:
                members.add(request_id)
                order.append(request_id)
                if len(order) > window:
                    members.remove(order.popleft())
        return len(ids) / (time.perf_counter() - began), list(order)

    show("request ids", "ids/s", alternate({"RecentRequestIds": ours, "a bare set and deque": bare}, repeats))
