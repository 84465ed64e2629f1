"""The live copies of a node inside one interceptor: one, or one for each key group that has had an item."""

import contextlib
import pickle
import types
from collections.abc import Iterable
from typing import Any

from headrace.storage.state_files import StateFiles

from ..graph.node import Context, Node, defines
from ..pickling import Classes
from ..transport.keys import KEY_GROUPS
from ..world.sentinels import duplicate
from .generators import load_generators, part_ways, save_generators, seed_from
from .snapshots import StateWriter, load_state


class Instances(dict[int, Node[Any, Any]]):
    """The instances that are part of this epoch, by key group. Without groups there is only number 0."""

    def __init__(
        self,
        node: Node[Any, Any],
        ctx: Context,
        classes: Classes,
        owns_generators: bool,
        files: StateFiles | None,
    ) -> None:
        """`files` takes the large states. A node that commits keeps its own in memory, for it is sent them again."""
        self.template = node
        self._ctx = ctx
        self._classes = classes
        self._files = None if defines(node, "commit") else files
        self.owns_generators = owns_generators
        self.grouped = node.node_options.key is not None and not node.stateless
        self._opened: dict[int, Node[Any, Any]] = {}
        self._fresh_states: dict[int, bytes] = {}

    def __missing__(self, group: int) -> Node[Any, Any]:
        if group not in self._opened:
            node = self._opened[group] = duplicate(self.template) if self.grouped else self.template
            try:
                node.open(self._ctx)
            except BaseException:
                del self._opened[group]
                raise
            if not node.stateless:
                self._fresh_states[group] = self._classes.dumps(node.snapshot())
        elif not self.template.stateless:
            self._opened[group].restore(self._classes.loads(self._fresh_states[group]))
        self[group] = self._opened[group]
        return self[group]

    def seed(self, *path: int) -> None:
        if self.owns_generators:
            seed_from(self._ctx.rng(1, *path))

    def open(self) -> None:
        """Open one instance now, so that a fault in the set-up shows at once and counts against no item."""
        self.seed(self._ctx.replica, 0)
        self.__missing__(self._ctx.replica % KEY_GROUPS if self.grouped else 0)

    def part_from_other_copies(self, life: int, resumed_at: int) -> None:
        """Each process gets the step's own generators in the same state, so all but the first must leave it.

        A stateful node keeps its stream in a later `life` and after a resume, since it must repeat itself, and what
        its objects hold is its state.
        """
        node, replica = self.template, self._ctx.replica
        if self.owns_generators and node.stateless and (replica or life or resumed_at):
            part_ways([node], replica, life, resumed_at)
        elif self.owns_generators and replica and not resumed_at:
            part_ways([part for part in vars(node).values() if isinstance(part, types.FunctionType)], replica)

    def begin(self, snapshots: Iterable[bytes]) -> None:
        """Start an epoch, or go on with one from the snapshots of any number of replicas."""
        ctx = self._ctx
        self.seed(ctx.replica)
        self.clear()
        generators = None
        for replica, saved_generators, states in map(pickle.loads, snapshots):
            if replica == ctx.replica:
                generators = saved_generators
            for group, state in states.items():
                if group % ctx.workers == ctx.replica:
                    instance = self._opened.get(group) or self[group]
                    instance.restore(load_state(state, self._classes, self._files))
                    self[group] = instance
        if not self.grouped:
            _ = self[0]
        if generators is not None and self.owns_generators:
            load_generators(generators)

    def snapshot(self, writer: str, number: int) -> tuple[bytes, int]:
        """The snapshot and the size of its states. `writer` and `number` tell it from all others of the job."""
        with StateWriter(self._classes, self._files, writer, number) as stream:
            states = {group: stream.store(node.snapshot()) for group, node in self.items()}
        generators = save_generators() if self.owns_generators else None
        if self.template.node_options.borrow and not defines(self.template, "commit"):
            # The frames that it has borrowed from are about to be freed, and only a pickle is sure to be a copy.
            for group, node in self.items():
                node.restore(load_state(states[group], self._classes, self._files))
        return pickle.dumps((self._ctx.replica, generators, states), 5), stream.size

    def commit(self, snapshots: Iterable[bytes]) -> None:
        for _, _, states in map(pickle.loads, snapshots):
            self[0].commit(self._classes.loads(states[0]))

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for node in self._opened.values():
                stack.callback(node.close)
            self._opened.clear()
            self.clear()
