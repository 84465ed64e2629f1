"""A cut: the state of a whole epoch at one instant, as plain data that no worker count has shaped.

The router knows every stage's last snapshot, the input since, and how far its outputs have come, so a cut needs
no barrier and waits for nothing. For each node it holds

    phase, position, closed, intake   where the node stands in its input
    base, digest                      its last snapshots, and the digest of its outputs up to them
    tasks                             all that a resume must run again, dropping outputs up to the progress
    edges                             for each input, (range, key groups) of what was waiting there

A range leaves the router as a selection of shared memory. The caller turns it into `(count, frame bytes)` with
`map_ranges`, and that is what is stored, and what `load` takes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..protocol.messages import FINISH, WORK, Progress
from ..transport.arena import Arena
from .ranges import Frame, ItemRange, Region
from .stage import CANCELLED, ENDED, Stage
from .tasks import Task


def save(stage: Stage, held: list[ItemRange], consumed: int | None) -> dict[str, Any]:
    """`consumed` is for the caller's stage: the number of items that its loop has been given."""

    def hold(item_range: ItemRange) -> object:
        held.append(item_range)
        return item_range.selection()

    tasks = []
    for task in (*stage.kept, *stage.open, *stage.backlog):
        start, size, columns = task.start, task.size, task.columns
        if consumed is not None and task.kind == WORK:
            skipped = min(size, max(0, consumed - start))
            start, size, columns = start + skipped, size - skipped, [column[skipped:] for column in columns]
        if size and task.kind in (WORK, FINISH):
            # The digest in a subtask's progress covers outputs that depend on how the keys were shared out.
            by_key = stage.spec.keyed and stage.spec.stateful
            progress, passed = (
                task.progress._replace(digest=None) if by_key else task.progress,
                task.passed_in_order(),
            )
            tasks.append(
                {
                    "kind": task.kind,
                    "start": start,
                    "size": size,
                    "columns": [hold(column) for column in columns],
                    "groups": None if task.groups is None else task.groups.tobytes(),
                    "mark": tuple(progress if consumed is None else Progress()),
                    "passed": None if passed is None else passed.tobytes(),
                    "event": task.event,
                    "skipped": task.skipped(),
                }
            )
    return {
        "phase": stage.phase,
        "position": stage.inputs.position,
        "closed": stage.inputs.closed,
        "intake": stage.inputs.policy.state,
        "base": [hold(item_range) for item_range in stage.base],
        "digest": stage.base_digest,
        "tasks": tasks,
        "edges": [
            [
                (
                    hold(item_range),
                    None if edge.key_slot is None else item_range.groups(edge.key_slot).tobytes(),
                )
                for item_range in edge.ranges
            ]
            for edge in stage.inputs.edges
        ],
    }


def map_ranges(cut: dict[str, Any], change: Callable[[Any], Any]) -> None:
    for saved in filter(None, (*cut["nodes"].values(), cut["caller"])):
        saved["base"] = [change(item_range) for item_range in saved["base"]]
        for task in saved["tasks"]:
            task["columns"] = [change(item_range) for item_range in task["columns"]]
        saved["edges"] = [
            [(change(item_range), groups) for item_range, groups in edge] for edge in saved["edges"]
        ]


def load(stage: Stage, saved: dict[str, Any], region: Region, arena: Arena) -> None:
    def place(item_range: tuple[int, bytes], groups: tuple[bytes, ...] = ()) -> ItemRange:
        count, data = item_range
        offset = region.live_bytes  # only the last frames of a new region can have been freed
        arena.view(region.number, offset, len(data))[:] = data
        return ItemRange.of(Frame(region, offset, len(data), len(data), count, groups))

    stage.phase, stage.inputs.position = saved["phase"], saved["position"]
    stage.inputs.closed, stage.inputs.policy.state = saved["closed"], saved["intake"]
    stage.base = [place(item_range) for item_range in saved["base"]]
    stage.base_digest = saved.get("digest")
    for entry in saved["tasks"]:
        task = Task(
            entry["kind"],
            entry["start"],
            entry["size"],
            [place(item_range) for item_range in entry["columns"]],
        )
        task.groups = None if entry["groups"] is None else np.frombuffer(entry["groups"], np.uint8)
        task.progress, task.event, task.skipped_before = (
            Progress(*entry["mark"]),
            entry["event"],
            entry["skipped"],
        )
        if passed := entry.get("passed"):
            origins, checksums = np.frombuffer(passed, "<u4").reshape(2, -1)
            task.passed = [(origins, checksums)]
        elif task.progress.done or task.progress.extra:
            task.passed = None
        stage.backlog.append(task)
    for edge, ranges in zip(stage.inputs.edges, saved["edges"], strict=True):
        for item_range, groups in ranges:
            edge.put(
                placed := place(item_range, () if edge.key_slot is None else (groups,) * (edge.key_slot + 1))
            )
            placed.release()
        if stage.inputs.closed or stage.phase == CANCELLED:
            edge.cancel()
    if stage.phase == ENDED:
        stage.end_outlets()
