"""A check, for the author of a node kind, that it survives a crash at each step."""

import itertools
import pickle
import random
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from .carrier import Carrier
from .checkpoints.checkpoint import Checkpoint
from .graph.flow import Flow
from .graph.wiring import Graph
from .runtimes.session import Session
from .runtimes.simulation import Simulation


class SimulatedCarrier[Out](Carrier[Out]):
    """A carrier whose router and interceptors run in the calling thread, under a `Simulation`."""

    _chains_inline = True

    def __init__(
        self,
        *flows: Flow[Out] | Graph,
        draw: random.Random,
        crashes: int = 0,
        crash_at: int | None = None,
        kill_after: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*flows, inline=True, **options)
        self._schedule: dict[str, Any] = {
            "draw": draw,
            "crashes": crashes,
            "crash_at": crash_at,
            "kill_after": kill_after,
        }
        self.takes_messages = any(spec.policy.is_conversing for spec in self._plan.specs)
        self.simulation: Simulation | None = None

    def _open_session(self, checkpoint: Checkpoint | None) -> Session:
        arguments = self._plan, self._steps, self._classes, self._next_epoch, self._seed
        self.simulation = Simulation(*arguments, checkpoint=checkpoint, **self._schedule)
        return self.simulation


def check_kind(
    build: Callable[[], Flow[Any] | Graph], result: Callable[[], object] | None = None, schedules: int = 2
) -> int:
    """Raise AssertionError unless the graph that `build` makes gives one result whatever happens to it.

    The graph runs once calmly. Then, for each step of a run, it runs again with every node crashing at that step.
    A graph that is iterated must also give the same in a second carrier after `state_dict()` at each item. Keep
    it to a few dozen items. If it ends in a sink, `result` reads what the last run wrote; `build` is called for
    each run, so it can choose a new folder. Returns the number of runs.
    """

    def carrier(schedule: int, crash_at: int | None = None) -> SimulatedCarrier[Any]:
        return SimulatedCarrier(
            build(), draw=random.Random(schedule), crash_at=crash_at, seed=0, max_errors=None
        )

    def run(each: SimulatedCarrier[Any]) -> object:
        with each:
            items = list(each) if result is None else each.run()
        return items if result is None else result()

    expected, runs = run(carrier(0)), 1
    for schedule in range(schedules):
        for step in itertools.count():
            crashed = carrier(schedule, step)
            _compare(lambda: run(crashed), expected, f"after a crash at step {step}")  # noqa: B023
            runs += 1
            if crashed.simulation is None or crashed.simulation.turns <= step:
                break
    if isinstance(expected, list) and result is None and not carrier(0).takes_messages:
        for position in range(1, len(expected)):
            with carrier(position) as first:
                head = list(itertools.islice(first, position))
                second = carrier(position)
                second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
            _compare(lambda: [*head, *run(second)], expected, f"after a resume at item {position}")  # type: ignore[misc]  # noqa: B023
            runs += 1
    return runs


def _compare(run: Callable[[], object], expected: object, when: str) -> None:
    advice = "does snapshot() cover all the state, and does the kind repeat its outputs?"
    try:
        got = run()
    except Exception as error:
        raise AssertionError(f"{when} the run failed with {error!r}; {advice}") from error
    if _comparable(got) != _comparable(expected):
        raise AssertionError(f"{when} the result was {got!r} instead of {expected!r}; {advice}")


def _comparable(value: object) -> object:
    """The value with what `==` cannot compare, such as arrays and NaN, spelled out."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, _comparable(value.tolist())
    if isinstance(value, float):
        return repr(value)
    if hasattr(value, "items"):
        return {key: _comparable(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(part) for part in value]
    if hasattr(value, "__dict__"):
        return type(value).__name__, _comparable(vars(value))
    return value if type(value).__eq__ is not object.__eq__ else cloudpickle.dumps(value)
