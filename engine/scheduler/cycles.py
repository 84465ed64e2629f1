"""Cycles: how many items may enter one, and when it has ended."""

from collections.abc import Callable

from ..protocol.messages import WORK
from .stage import Stage

_MOST_ITEMS = 4096


class Cycle:
    """Owns the admission and the end of nodes that can all reach each other."""

    def __init__(self, members: dict[int, Stage], wake: Callable[[int], None]) -> None:
        self._members = list(members)
        self._wake = wake
        self._tasks = [tasks for stage in members.values() for tasks in (stage.open, stage.backlog)]
        self._replicas = [replica for stage in members.values() for replica in stage.replicas]
        self._sizers = [stage.sizer for stage in members.values()]
        inlets = [edge for stage in members.values() for edge in stage.inputs.edges]
        self._inner = [edge for edge in inlets if edge.in_cycle]
        self._entries = [edge for edge in inlets if not edge.in_cycle]
        # While any one edge could hold all the items, some node can always go on.
        self._capacity = min(edge.buffer or _MOST_ITEMS for edge in self._inner)
        self._last_room = 0
        self._ended = False

    def room(self) -> int:
        inside = sum(edge.queued for edge in self._inner)
        inside += sum(task.size for tasks in self._tasks for task in tasks if task.kind == WORK)
        unread = sum(replica.unread_bytes for replica in self._replicas)
        share_bytes = self._replicas[0].window_bytes // 4
        if inside and unread > share_bytes:
            return 0
        # The body may make items larger, so admit few until some have come round and been measured.
        have_turned = min(edge.finished for edge in self._inner)
        fitting = min(share_bytes / sizer.output_bytes for sizer in self._sizers)
        return max(1, min(self._capacity, 2 * have_turned, int(fitting))) - inside

    def review(self, stages: list[Stage]) -> None:
        """After a member has advanced: let waiting items in, or end the cycle if none is left or can come."""
        if any(edge.ranges or not (edge.ended or edge.cancelled) for edge in self._entries):
            room = self.room()
            if room > self._last_room:
                for edge in self._entries:
                    self._wake(edge.reader)
            self._last_room = room
        elif not (self._ended or any(self._tasks) or any(edge.ranges for edge in self._inner)):
            members = [stages[number] for number in self._members]
            if not any(
                stage.inputs.policy.has_news() or stage.inputs.policy.awaits_alarm() for stage in members
            ):
                self._ended = True
                for edge in self._inner:
                    edge.ended = True
                    self._wake(edge.reader)


def find_cycles(stages: list[Stage], wake: Callable[[int], None]) -> dict[int, Cycle]:
    cycles = {}
    for number in {stage.spec.cycle for stage in stages if stage.spec.cycle is not None}:
        members = {n: stage for n, stage in enumerate(stages) if stage.spec.cycle == number}
        cycles[number] = cycle = Cycle(members, wake)
        in_loop = any(stage.spec.policy.closes_loop for stage in members.values())
        for stage in members.values():
            stage.inputs.admits, stage.inputs.in_loop = cycle.room, in_loop
    return cycles
