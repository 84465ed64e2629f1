"""Which nodes run in their writer's processes now, and how that changes.

Every node keeps its stage and its edges, so a cut is the same under any chaining. While a node is *linked*, its
writer's tasks include it: its replicas are dormant, its input edge stays empty, and the head of its chain keeps its
counts and fills the last follower's outlets. Links change only while a whole segment is empty, so every task runs,
and is replayed, under the links that it was made with.
"""

from collections.abc import Callable, Iterable, Sequence

from ..planning.plan import Plan
from ..protocol.messages import Close, Message
from .replica import Replica
from .stage import READING, Stage


class Chains:
    """Owns the links, and which replicas are dormant because of them. Both outlast an epoch."""

    def __init__(
        self,
        plan: Plan,
        replicas: Sequence[Sequence[Replica]],
        post: Callable[[Replica, Message], None],
        wake: Callable[[int], None],
    ) -> None:
        self._specs, self._replicas, self._post, self._wake = plan.specs, replicas, post, wake
        self.segments = plan.segments()
        self.links = {
            n
            for n, spec in enumerate(plan.specs)
            if spec.follows and plan.specs[spec.inlets[0].stage].may_lead_long
        }
        """The nodes that are run by their writer's interceptors. One input of a head that expands may hold minutes of
        work, which its workers could not share, so the node after it starts apart unless its inputs are many."""
        self.wanted = set(self.links)
        self.unborn: list[Replica] = []
        """The replicas for which the driver is to start an interceptor."""
        self.members: list[list[int]] = []
        """For each node, all nodes of its chain, in order."""
        self._find_members()
        for number in range(len(plan.specs)):
            self._staff(number)

    def head_of(self, stage: int) -> int:
        return self.members[stage][0]

    def want(self, segment: Iterable[int], links: Iterable[int]) -> None:
        """Ask for other links in this segment."""
        self.wanted = self.wanted.difference(segment).union(links)

    def employ(self, replica: Replica) -> None:
        """Give a dormant replica an interceptor. One that is still closing is followed by another when it exits."""
        if replica.dormant:
            replica.dormant = False
            self.unborn += [] if replica.closing else [replica]

    def begin(self, stages: Sequence[Stage]) -> None:
        """Link the stages of a new epoch. A node that a cut has left with inputs must do those itself."""
        for segment in self.segments:
            links = {number for number in self.links.intersection(segment) if stages[number].is_empty}
            self._link(segment, links, stages)
        for number in set(range(len(self._specs))).difference(*self.segments):
            self._lead(number, stages)

    def review(self, stages: Sequence[Stage]) -> None:
        """Hold back each segment whose links are to change, and change them once it is empty."""
        for segment in self.segments:
            wanted, first = self.wanted.intersection(segment), stages[segment[0]]
            is_due = wanted != self.links.intersection(segment) and all(
                stages[n].phase == READING and stages[n].error is None for n in segment
            )
            if (
                is_due
                and not (first.open or first.backlog)
                and all(self._is_idle(stages, n) for n in segment[1:])
            ):
                self._link(segment, wanted, stages)
                is_due = False
            if first.is_draining and not is_due:
                self._wake(segment[0])
            first.is_draining = is_due

    def give_up(self, stages: Sequence[Stage]) -> bool:
        """Keep the links as they are, because the graph stands still. Return whether some segment was held back."""
        self.wanted = set(self.links)
        was_draining = any(stage.is_draining for stage in stages)
        self.review(stages)
        return was_draining

    def _is_idle(self, stages: Sequence[Stage], number: int) -> bool:
        return stages[number].is_empty and all(
            replica.dormant or (replica.region is not None and not replica.commands)
            for replica in self._replicas[number]
        )

    def _link(self, segment: Sequence[int], links: set[int], stages: Sequence[Stage]) -> None:
        before = self.members
        self.links = self.links.difference(segment) | links
        self._find_members()
        for number in segment:
            self._lead(number, stages)
            if self.members[number] != before[number]:
                stages[number].sizer.start_over()
                self._staff(number)
                self._wake(number)

    def _lead(self, number: int, stages: Sequence[Stage]) -> None:
        chain = [number] if number in self.links else self.members[number]
        batcher = None
        if number not in self.links and all(self._specs[n].is_one_for_one for n in chain):
            readers = (stages[edge.reader] for edge in stages[chain[-1]].outlets)
            batcher = next((reader for reader in readers if reader.spec.lends_batching), None)
        stages[number].lead([stages[n] for n in chain[1:]], batcher)

    def _staff(self, number: int) -> None:
        replicas = self._replicas[number]
        if number not in self.links:
            for replica in replicas[:1] if self._specs[number].grows else replicas:
                self.employ(replica)
            return
        for replica in replicas:
            replica.dormant = True
            if replica.region is not None and not replica.closing:
                replica.closing = True
                self._post(replica, Close())

    def _find_members(self) -> None:
        self.members = [[number] for number in range(len(self._replicas))]
        for number in sorted(self.links):
            self.members[number] = self.members[self._specs[number].inlets[0].stage]
            self.members[number].append(number)
