"""What limits a graph's speed, and what might help, in words."""

from typing import NamedTuple

from ..planning.plan import CALLER, Plan, Spec
from ..system import usable_cpus
from .stats import BUSY, STARTING, Sample, shares

_LEAST_S = 0.1
_SATURATED = 0.6
"""A node that is busy for less of the time is not what holds the others up."""


class Verdict(NamedTuple):
    node: str | None
    words: str


def explain(plan: Plan, now: Sample, then: Sample | None = None) -> Verdict:
    """For the time between two samples, or since the start."""
    earlier = then.times if then else {}
    elapsed_s = now.running_s - (then.running_s if then else 0.0)
    if elapsed_s < _LEAST_S:
        return Verdict(None, "Nothing is running." if then else "The run was too short to show a bottleneck.")
    spent = {name: shares(times, earlier.get(name, ())) for name, times in now.times.items()}
    name = max(spent, key=lambda name: spent[name][BUSY])
    busy, starting = spent[name][BUSY], max(spent, key=lambda name: spent[name][STARTING])
    if spent[starting][STARTING] > busy and starting != CALLER:
        return Verdict(starting, f"Most of the time goes into starting {starting!r}.")
    if busy < _SATURATED:
        for spec in plan.specs:
            before = earlier.get(spec.name, ())
            each = [shares([t], before[n : n + 1])[BUSY] for n, t in enumerate(now.times[spec.name])]
            if spec.keyed and max(each) >= _SATURATED:
                words = f"one worker of {spec.name!r}, busy {max(each):.0%} of the time"
                return Verdict(spec.name, f"The bottleneck is {words}. Its keys are spread unevenly.")
        who = "your loop" if name == CALLER else repr(name)
        return Verdict(None, f"No one node is the bottleneck: the busiest is {who}, at {busy:.0%}.")
    if name == CALLER:
        words = f"The bottleneck is your loop, busy {busy:.0%} of the time. The graph waits for it."
        return Verdict(CALLER, words)
    cpus = {
        n: (node.cpu_s - (then.nodes[n].cpu_s if then else 0)) / elapsed_s for n, node in now.nodes.items()
    }
    chain = now.nodes[name].chain or (name,)
    in_process = now.nodes[chain[0]].private_bytes > 0
    computing = sum(map(cpus.__getitem__, chain)) / (busy * now.nodes[name].workers) if in_process else 1.0
    name = max(chain, key=lambda n: now.nodes[n].busy_s - (then.nodes[n].busy_s if then else 0))
    advice = _advice(next(spec for spec in plan.specs if spec.name == name), computing, sum(cpus.values()))
    return Verdict(name, f"The bottleneck is {name!r}, busy {busy:.0%} of the time. {advice}".strip())


def _advice(spec: Spec, computing: float, cpus_in_use: float) -> str:
    options, cpus = spec.options, usable_cpus()
    if options.rate:
        return f"It is held to rate={options.rate:g}."
    if cpus_in_use > 0.85 * cpus:
        return "The CPUs are all in use, so more workers would not help."
    if spec.stateful and not spec.keyed:
        return "It keeps state, so it has one worker."
    if computing < 0.15:
        return "It mostly waits, so more workers or concurrency may help."
    return "More workers may help." if options.replicas < cpus else ""
