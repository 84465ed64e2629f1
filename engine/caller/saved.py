"""Cuts as the caller stores them: with their items copied out of shared memory."""

import pickle
from typing import Any

from ..checkpoints.identity import Changes
from ..pickling import Classes
from ..protocol.messages import Progress
from ..protocol.selections import Selection
from ..runtimes.session import Session
from ..scheduler.cuts import map_ranges
from ..transport.codec import plain_frame
from ..transport.decoder import Decoder
from ..worker.snapshots import files_named


def take_cut(session: Session, classes: Classes, consumed: int | None) -> dict[str, Any]:
    """`consumed` is for a loop. A checkpoint's cut has none, and names under "files" the state files that it needs."""
    decoder = Decoder(session.arena, classes)

    def copy_out(selection: Selection) -> tuple[int, bytes]:
        items = list(decoder.read([selection], borrow=True))
        return len(items), plain_frame(classes, items)

    with session.cut(consumed) as cut:
        bases = [
            item_range for node in cut["nodes"].values() for item_range in node["base"] if consumed is None
        ]
        snapshots = (pickle.loads(blob) for item_range in bases for blob in decoder.read([item_range]))
        cut["files"] = sorted({name for _, _, states in snapshots for name in files_named(states)})
        map_ranges(cut, copy_out)
    return cut


def excusing(changes: Changes, cut: dict[str, Any] | None) -> dict[str, Any] | None:
    """The cut, without what would hold the changed nodes to the outputs that they gave before."""
    if cut is None or "nodes" not in cut:
        return cut
    nodes = dict(cut["nodes"])
    for name in changes.nodes:
        if changes.sources or nodes[name]["edges"]:
            tasks = [{**task, "mark": _unchecked(task), "passed": None} for task in nodes[name]["tasks"]]
            nodes[name] = {**nodes[name], "digest": None, "tasks": tasks}
    return {**cut, "nodes": nodes}


def _unchecked(task: dict[str, Any]) -> tuple[Any, ...]:
    """The task's progress. Changed code may give more outputs for an input, or fewer; a source's are counted anyway."""
    progress = Progress(*task["mark"])
    return tuple(progress._replace(total=None if task["columns"] else progress.total, digest=None))
