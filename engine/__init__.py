"""The engine: flows, the node contract, and the carrier that runs them."""

import importlib
import sys
from typing import TYPE_CHECKING

from headrace.storage import Code, HeadraceError, StatusError

from .checkpoints.letters import DeadLetter, letter_files, read_letter
from .errors import (
    GraphError,
    HostLost,
    ItemTimeout,
    NodeError,
    ReplayError,
    StuckError,
    TooManyErrors,
    WorkerDied,
)
from .graph.checks import check_contract, refuse_state
from .graph.flow import Flow, SourceNode
from .graph.given import state_holders, values_read
from .graph.inputs import CARRIER, End, InputPolicy, MessageType, NodeState, Pick
from .graph.node import (
    SKIP,
    Chain,
    Chaining,
    Context,
    EndOfStream,
    Event,
    Job,
    Many,
    Node,
    Reject,
    To,
    Transform,
    current_context,
    divide,
    is_plain_transform,
    item_id,
    items_of,
    outputs_of,
)
from .graph.operators import compose
from .graph.options import NodeOptions, Options, check_count
from .graph.resources import resource
from .graph.wiring import Graph
from .observing.stats import NodeStats, Report
from .pickling.content import checksum
from .pickling.encoded import EncodedRow, EncodedRows
from .request_ids import RecentRequestIds, unique_request_id
from .system import usable_cpus
from .transport.codec import share
from .transport.lending import empty
from .worker.generators import seed_generators, set_generators_aside
from .world.sentinels import duplicate

__all__ = [
    "CARRIER",
    "SKIP",
    "Carrier",
    "Chain",
    "Chaining",
    "Code",
    "Context",
    "DeadLetter",
    "EncodedRow",
    "EncodedRows",
    "End",
    "EndOfStream",
    "Event",
    "Flow",
    "Graph",
    "GraphError",
    "HeadraceError",
    "HostLost",
    "InputPolicy",
    "ItemTimeout",
    "Job",
    "Many",
    "MessageType",
    "Node",
    "NodeError",
    "NodeOptions",
    "NodeState",
    "NodeStats",
    "Options",
    "Pick",
    "RecentRequestIds",
    "Reject",
    "ReplayError",
    "Report",
    "SavedJob",
    "SourceNode",
    "StatusError",
    "StuckError",
    "To",
    "TooManyErrors",
    "Transform",
    "WorkerDied",
    "check_contract",
    "check_count",
    "checksum",
    "compose",
    "current_context",
    "divide",
    "draw",
    "duplicate",
    "empty",
    "is_plain_transform",
    "item_id",
    "items_of",
    "letter_files",
    "outputs_of",
    "read_checkpoint",
    "read_letter",
    "refuse_state",
    "resource",
    "seed_generators",
    "set_generators_aside",
    "share",
    "state_holders",
    "unique_request_id",
    "usable_cpus",
    "values_read",
]

# Saved state may hold pickles, say of a node's own attributes, that name classes by their former modules.
for _former, _class in {
    "flow": Flow,
    "letters": DeadLetter,
    "node": Node,
    "options": Options,
    "stats": Report,
}.items():
    sys.modules[f"{__name__}.{_former}"] = sys.modules[_class.__module__]

if TYPE_CHECKING:
    from .carrier import Carrier
    from .checkpoints.inspection import SavedJob, read_checkpoint
    from .observing.drawing import draw
else:

    def __getattr__(name):
        """Every carrier's process imports this package, and needs none of these."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = {"Carrier": ".carrier", "draw": ".observing.drawing"}.get(name, ".checkpoints.inspection")
        return getattr(importlib.import_module(module, __name__), name)
