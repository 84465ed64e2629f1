"""Telling that a graph cannot progress. It is a plain fact of the router's state, so it takes no timer."""

from collections.abc import Sequence

from ..errors import StuckError
from .edge import Error
from .replica import Replica
from .stage import Stage


def stands_still(replicas: Sequence[Sequence[Replica]], stages: Sequence[Stage]) -> bool:
    """Whether no message, start or alarm is still to come."""
    for each in reversed(replicas):
        for replica in each:
            if replica.commands and replica.blocked is None:
                return False
            if replica.closing or (replica.region is None and not replica.dormant):
                return False
    return not any(stage.inputs.policy.awaits_alarm() for stage in stages)


def cause_of_stall(stages: Sequence[Stage]) -> Error:
    if error := next((stage.error for stage in stages if stage.error), None):
        return error
    edges = [
        edge for stage in stages for edge in stage.inputs.edges if not edge.cancelled and not edge.drained
    ]
    full = ", ".join(f"{edge.label} holds {edge.load} items" for edge in edges if edge.load)
    empty = ", ".join(edge.label for edge in edges if not edge.load)
    facts = full + (f", while nothing comes on {empty}" if empty else "")
    return StuckError(
        f"the graph cannot progress: {facts}. Branches that meet again must "
        "yield equally many items, and `buffer` and `memory` must cover how far one runs ahead"
    )
