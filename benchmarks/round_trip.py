"""One message going back and forth between two interceptors, beside two processes with a `Queue` each."""

import multiprocessing
import time
from typing import Any

from headrace.engine import Carrier, Graph, MessageType
from headrace.nodes import Compute, Message, MessageNode

from .timing import Measurement, alternate, show

_TRIPS = 5000


class Serve(MessageNode):
    stateless = True

    def start(self) -> None:
        self.send(1, to="return")

    def handle(self, message: Message) -> None:
        if message.type is MessageType.DATA_IS_READY and message.payload < _TRIPS:
            self.send(message.payload + 1, to="return")


def _headrace() -> Measurement:
    graph = Graph()
    players = graph.add(Serve()), graph.add(Compute(name="return"))
    graph.connect(*players)
    graph.connect(*reversed(players))
    with Carrier(graph) as carrier:
        carrier.run()
        report = carrier.run()
    return report.elapsed_s / _TRIPS * 1e6, report.nodes["return"].items_in // 2


def _echo(there: Any, back: Any) -> None:
    while number := there.get():
        back.put(number)


def _queues() -> Measurement:
    there, back = multiprocessing.Queue(), multiprocessing.Queue()
    peer = multiprocessing.Process(target=_echo, args=(there, back))
    peer.start()
    for _ in range(2):
        number, began = 0, time.perf_counter()
        while number < _TRIPS:
            there.put(number + 1)
            number = back.get()
    elapsed_s = time.perf_counter() - began
    there.put(0)
    peer.join()
    return elapsed_s / _TRIPS * 1e6, number


def main(repeats: int) -> None:
    contenders = {"Headrace": _headrace, "multiprocessing.Queue": _queues}
    show("round trip", "microseconds", alternate(contenders, repeats), lower_is_better=True)
