"""How many processes each node gets: the one policy behind chains and `workers="auto"`.

A link saves an edge and gives up running two steps at once. So for each segment we predict the time that one of its
inputs takes under given links, which is the longest of three: the busiest chain's time for each worker, all the
graph's CPU time for each core, and the time of the busiest other node. A link is made wherever that is no longer,
so steps share a process when the cores are full or something else is slower, and steps that wait stay apart.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..planning.plan import Plan
from ..protocol.messages import Cost
from .chains import Chains
from .replica import Replica
from .sizing import TaskSizer
from .stage import Counts

_GROWTH_S = 0.05
"""Less work than this is not worth a process."""
_HEADROOM = 1.2

_EDGE_S = 1e-6
_EDGE_BYTES_PER_S = 2e9
"""An edge costs about this for each item and each byte, half at either end."""
_REVIEW_S = 0.05
_MEMORY = 0.5
_NO_WORSE = 1.02
_CLEARLY_BETTER = 1.2
_WORTH_A_MOVE = 0.002
_LONG_INPUT_S = 0.2
"""Workers cannot share the outputs of one input, which matters if a head leads more work than this with each."""


@dataclass
class _Measured:
    """A node's recent timed work, without the edges inside its segment."""

    items: float = 0.0
    active_s: float = 0.0
    cpu_s: float = 0.0
    output_bytes: float = 0.0
    """For each output, when it last had an edge to write to."""
    hand_over_s: float = 0.0
    """For each output, when it last had a follower. An edge would have to copy no less."""

    @property
    def edge_s(self) -> float:
        return max(self.hand_over_s, _EDGE_S + self.output_bytes / _EDGE_BYTES_PER_S)


class Balance:
    """Owns the measured costs of the nodes, and from them asks `Chains` for links and for more workers."""

    def __init__(
        self,
        plan: Plan,
        chains: Chains,
        replicas: Sequence[Sequence[Replica]],
        counts: Sequence[Counts],
        sizers: Sequence[TaskSizer],
    ) -> None:
        self._plan, self._chains, self._replicas, self._counts, self._sizers = (
            plan,
            chains,
            replicas,
            counts,
            sizers,
        )
        self._measured = [_Measured() for _ in plan.specs]
        self._leaders = {number for segment in chains.segments for number in segment[:-1]}
        self._unreviewed_s, self._patience_s = 0.0, _REVIEW_S

    def grow(self, stage: int, unfinished_s: float) -> None:
        """Give a chain with `workers="auto"` as large a share of the CPUs as it has of all the work so far."""
        busy_s = sum(self._counts[number].busy_s for number in self._chains.members[stage]) + unfinished_s
        if self._plan.specs[stage].grows and busy_s > _GROWTH_S:
            share = busy_s / (sum(counts.busy_s for counts in self._counts) + unfinished_s)
            for replica in self._replicas[stage][: math.ceil(len(self._replicas[stage]) * share * _HEADROOM)]:
                self._chains.employ(replica)

    def note(self, head: int, costs: Sequence[Cost]) -> None:
        """Take the costs of one task, and now and then review the links."""
        chain = self._chains.members[head]
        for number, (items, active_s, cpu_s, hand_over_s) in zip(chain, costs, strict=True):
            measured = self._measured[number]
            measured.items += items
            measured.active_s += active_s
            measured.cpu_s += cpu_s
            if number != head and items:
                writer = self._measured[self._plan.specs[number].inlets[0].stage]
                writer.hand_over_s += (hand_over_s / items - writer.hand_over_s) * _MEMORY
            self._unreviewed_s += (active_s + hand_over_s) / len(self._replicas[head])
        self._forget_edges(chain, costs[0].items, costs[-1].items * self._yield(chain[-1]))
        if self._unreviewed_s > self._patience_s and self._chains.wanted == self._chains.links:
            self._review()

    def _forget_edges(self, chain: Sequence[int], inputs: float, outputs: float) -> None:
        head, tail, spec = self._measured[chain[0]], self._measured[chain[-1]], self._plan.specs[chain[0]]
        edges_s = inputs * self._measured[spec.inlets[0].stage].edge_s if spec.follows else 0.0
        if chain[-1] in self._leaders and outputs:
            tail.output_bytes = self._sizers[chain[0]].output_bytes * inputs / outputs
            edges_s += outputs * tail.edge_s
        head.active_s, head.cpu_s = max(0.0, head.active_s - edges_s / 2), max(0.0, head.cpu_s - edges_s / 2)

    def _yield(self, number: int) -> float:
        counts = self._counts[number]
        return counts.items_out / counts.items_in if counts.items_in else 1.0

    def _review(self) -> None:
        for segment in self._chains.segments:
            weights = list(
                itertools.accumulate(map(self._yield, segment[:-1]), lambda a, b: a * b, initial=1.0)
            )
            if all(self._measured[n].items or not weight for n, weight in zip(segment, weights, strict=True)):
                model = self._model(segment, weights)
                linked = {place for place, number in enumerate(segment) if number in self._chains.links}
                fresh, kept = model.joined(set()), model.joined(linked, _WORTH_A_MOVE)
                best = fresh if model.time_s(fresh) * _CLEARLY_BETTER < model.time_s(kept) else kept
                self._chains.want(segment, [segment[place] for place in best])
        self._unreviewed_s = 0.0
        self._patience_s *= 1 if self._chains.wanted >= self._chains.links else 2  # so that it settles
        for measured in self._measured:
            measured.items *= _MEMORY
            measured.active_s *= _MEMORY
            measured.cpu_s *= _MEMORY

    def _model(self, segment: Sequence[int], weights: Sequence[float]) -> Model:
        inputs = max(1, self._counts[segment[0]].items_in)
        weight_of = {n: counts.items_in / inputs for n, counts in enumerate(self._counts)}
        weight_of |= zip(segment, weights, strict=True)
        active_s, cpu_s = [], 0.0
        for number, measured in enumerate(self._measured):
            scale = weight_of[number] / (measured.items or 1.0)
            active_s.append(measured.active_s * scale)
            cpu_s += measured.cpu_s * scale
        others = [
            sum(active_s[member] for member in chain) / len(self._replicas[number])
            for number, chain in enumerate(self._chains.members[: len(active_s)])
            if number not in segment
        ]
        edges_s = [self._measured[n].edge_s * weight for n, weight in zip(segment, weights[1:], strict=False)]
        links_s = [
            self._measured[n].hand_over_s * weight for n, weight in zip(segment, weights[1:], strict=False)
        ]
        workers = self._plan.specs[segment[0]].options.replicas
        return Model(
            [active_s[number] for number in segment],
            [0.0, *edges_s, 0.0],
            [0.0, *links_s],
            workers,
            cpu_s,
            self._plan.cpus,
            max(others, default=0.0),
            self._long_lead_cost(segment[0]),
        )

    def _long_lead_cost(self, head: int) -> float:
        """Only one worker's outputs are passed on at a time, so those of a long input must fit its window."""
        spec = self._plan.specs[head]
        if not spec.expands or spec.options.replicas == 1:
            return 1.0
        fits = self._sizers[head].output_bytes < self._plan.window_bytes or not spec.options.ordered
        return 1 + spec.idle_share / 2 if spec.may_lead_long and fits else math.inf


@dataclass(frozen=True)
class Model:
    """A segment's costs for one of its inputs. Links are the places in it of the nodes that follow."""

    steps_s: Sequence[float]
    edges_s: Sequence[float]
    """The edge into each step, and last the one out of the segment. No link can spare the outer two."""
    links_s: Sequence[float]
    """What it costs instead to hand each step its input inside a chain."""
    workers: int
    cpu_s: float
    """Of the whole graph, without the segment's edges."""
    cpus: int
    others_s: float
    long_lead_cost: float = 1.0
    """How many times longer the segment takes if each input of its first node holds much of a chain's work."""

    def time_s(self, links: set[int]) -> float:
        heads = [place for place in range(len(self.steps_s) + 1) if place not in links]
        chains_s = [
            sum(self.steps_s[head:end])
            + sum(self.links_s[head + 1 : end])
            + (self.edges_s[head] + self.edges_s[end]) / 2
            for head, end in itertools.pairwise(heads)
        ]
        factor = self.long_lead_cost if 1 in links and chains_s[0] > _LONG_INPUT_S else 1.0
        cpu_s = (
            self.cpu_s
            + sum(self.edges_s[head] for head in heads)
            + sum(self.links_s[place] for place in links)
        )
        return factor * max(max(chains_s) / self.workers, cpu_s / self.cpus, self.others_s)

    def joined(self, links: set[int], least_saving: float = 0.0) -> set[int]:
        """Add every link that costs no time, and that of every step which costs less than the edge into it.

        An edge stays if it costs less than the share `least_saving` of its step.
        """
        for place in range(1, len(self.steps_s)):
            if self.edges_s[place] < self.steps_s[place] * least_saving:
                continue
            time_s, is_cheap = (
                self.time_s(links | {place}),
                self.steps_s[place] + self.links_s[place] < self.edges_s[place],
            )
            if time_s <= self.time_s(links) * _NO_WORSE or (is_cheap and time_s < math.inf):
                links = links | {place}
        return links
