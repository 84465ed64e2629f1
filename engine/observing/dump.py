"""What every interceptor is doing at this moment: its item, and its stack."""

import os
import re
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Mapping
from dataclasses import dataclass

from ..pickling import Classes
from ..protocol.failure import brief
from ..protocol.heartbeat import POSITION
from ..protocol.messages import BEGIN, COMMIT, FINISH, SNAPSHOT, WORK
from ..protocol.selections import Selection
from ..scheduler.ranges import ItemRange
from ..scheduler.replica import Replica
from ..scheduler.router import Router
from ..transport.arena import Arena
from ..transport.decoder import Decoder
from .activity import activities
from .stats import BLOCKED, BUSY, STARTING, STARVED, Vitals

_DOING = {BLOCKED: "waits for room on its output", STARVED: "waits for input", STARTING: "is starting"}
_COMMANDS = {
    BEGIN: "is starting",
    FINISH: "is in finish()",
    SNAPSHOT: "is in snapshot()",
    COMMIT: "is in commit()",
}
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_LIBRARY = sysconfig.get_path("stdlib")
_PLUMBING = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(os.path.join(_LIBRARY, name) for name in ("threading.py", "selectors.py", "concurrent/", "asyncio/")),
)


@dataclass
class Sighting:
    stage: int
    label: str
    pid: int
    """0 for a thread of the caller."""
    doing: str
    at_work: bool
    columns: tuple[Selection, ...] = ()
    """Those of the item in hand."""
    stacks: str = ""
    """As `faulthandler` writes them."""


def is_at_work(replica: Replica) -> bool:
    return bool(replica.commands) and replica.blocked is None


def sight(
    router: Router, arena: Arena, seen: Mapping[Replica, Vitals]
) -> tuple[list[Sighting], list[ItemRange]]:
    """Also gives the ranges to hold while the caller reads the items. What is not `seen` runs in the caller."""
    sightings, held, doing = [], [], dict(activities(router))
    for replica in router.interceptors():
        if replica.dormant:
            continue
        spec, at_work = router.plan.specs[replica.stage], is_at_work(replica)
        pid, position, _, _, stacks, step = seen.get(
            replica, Vitals(0, arena.heartbeat(replica.heartbeat)[POSITION], 0, 0)
        )
        text, columns = _DOING.get(doing.get(replica, BUSY), "is idle"), []
        if at_work:
            first = replica.commands[0]
            text = _COMMANDS.get(first.kind, "is at work")
            if first.kind == WORK and first.picks is None and first.size > 1:  # one call may take them all
                text = f"is on item {first.start} to {first.start + first.size - 1}"
            elif first.kind == WORK and first.picks is None and first.size == 1 and position < 0:
                position = first.start
            for subtask in replica.commands:
                if subtask.kind == WORK and not subtask.stale and position >= 0 and subtask.covers(position):
                    index = position - subtask.start
                    index = index if subtask.picks is None else subtask.picks.tolist().index(index)
                    text = f"is on item {position}"
                    columns = [column[index : index + 1] for column in subtask.columns]
        held += columns
        selections = tuple(column.selection() for column in columns)
        chain = [router.plan.specs[twin.stage].name for twin in router.twins_of(replica)]
        label = spec.label(replica.index) + "".join(f", then {name!r}" for name in chain[1:])
        if columns and 0 < step < len(chain):
            text = f"is in {chain[step]!r}, {text.removeprefix('is ')} of {spec.name!r}"
        sightings.append(
            Sighting(replica.stage, label, pid, text, at_work, selections, stacks if at_work else "")
        )
    return sightings, held


def describe(sightings: list[Sighting], arena: Arena, classes: Classes, threads: Mapping[int, int]) -> str:
    """`threads` has the caller's thread for each node that runs in one."""
    lines = []
    for seen in sightings:
        line = f"{seen.label} ({f'pid {seen.pid}' if seen.pid else 'in the caller'}) {seen.doing}"
        if seen.columns:
            try:
                line += f": {brief(next(iter(Decoder(arena, classes).read(seen.columns))))}"
            except Exception as error:
                line += f", which cannot be loaded here: {error!r}"
        lines.append(line)
        stacks = _parse(seen.stacks)
        if seen.at_work and (frame := sys._current_frames().get(threads.get(seen.stage, 0))):
            stacks = [traceback.extract_stack(frame)]
        if seen.at_work and seen.pid and not stacks:
            lines.append("  (it did not answer)")
        texts = ["".join(traceback.format_list(own)) for stack in stacks if (own := _own_frames(stack))]
        for text in dict.fromkeys(texts):
            lines += [f"  in {texts.count(text)} of its calls:"] if len(texts) > 1 else []
            lines.append(textwrap.indent(text.rstrip(), "  " * (len(texts) > 1)))
    return "\n".join(lines)


def _parse(text: str) -> list[traceback.StackSummary]:
    return [
        traceback.StackSummary.from_list([(file, int(line), name, None) for file, line, name in frames[::-1]])
        for block in text.split("\n\n")
        if (frames := _FRAME.findall(block))
    ]


def _own_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    """From where the engine called the node."""
    start = next((n for n, frame in enumerate(stack) if frame.filename.startswith(_PLUMBING)), 0)
    for number in range(start, len(stack)):
        if not stack[number].filename.startswith(_PLUMBING):
            return stack[number:]
    return []
