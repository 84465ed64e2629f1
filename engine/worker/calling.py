"""Calling a node on the inputs of a command. Whatever methods its kind has, what comes of it is one iterator."""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import GeneratorType
from typing import Any

from ..errors import GraphError
from ..graph.node import Node, is_plain_transform, outputs_of
from ..graph.options import Options
from ..protocol.heartbeat import BEATS, NO_ITEM, POSITION, Heartbeat
from ..protocol.messages import FINISH, WORK, Command
from ..transport.decoder import Decoder
from ..transport.keys import NO_GROUP, group_of
from .concurrency import ConcurrentCalls, Pacer
from .instances import Instances
from .outbox import Outbox


def positions_of(command: Command) -> Sequence[int]:
    return range(*command.positions) if isinstance(command.positions, tuple) else command.positions.tolist()


class NodeCalls:
    """Owns the choice of the node's method and instance for each input, and tells the outbox where inputs end."""

    def __init__(
        self,
        options: Options,
        instances: Instances,
        decoder: Decoder,
        outbox: Outbox,
        heartbeat: Heartbeat,
        pacer: Pacer,
        concurrent: ConcurrentCalls | None,
    ) -> None:
        self._options, self._instances, self._decoder = options, instances, decoder
        self._outbox, self._heartbeat, self._pacer, self.concurrent = outbox, heartbeat, pacer, concurrent
        self.is_transform = is_plain_transform(instances.template)

    def inputs(self, command: Command, first: int, own: bool = False) -> Iterator[Any]:
        """Decode the command's inputs from number `first` on. If `own`, none is borrowed."""
        if not command.columns:
            return iter(positions_of(command)[first:])
        return self._decoder.read(command.columns, self._options.borrow and not own, first)

    def expect(self, command: Command) -> None:
        """Start the concurrent calls of a command that has just arrived, so that none waits for the one before."""
        if self.concurrent is not None:
            first = command.replay.done if command.replay else 0
            self.concurrent.expect(
                command, positions_of(command)[first:], self.inputs(command, first, own=True)
            )

    def whole(self, command: Command) -> Iterator[Any]:
        """Yield the outputs for all the inputs, from one call of `process_frame`."""
        columns, borrow = command.columns, self._options.borrow
        items = self._decoder.read_all(columns, borrow) if columns else positions_of(command)
        yield from outputs_of(self._instances[0].process_frame(items))
        self._outbox.end_inputs(len(items))

    def each(self, command: Command, positions: Iterator[int]) -> Iterator[Any]:
        """Yield the outputs for the next inputs that are not done, which have these positions."""
        heartbeat, first = self._heartbeat, self._outbox.tally.done
        ends, outputs = self._outbox.tally.ends, self._outbox.builder.items
        if self.concurrent is not None and command.kind == WORK:
            for index, position in enumerate(positions, first):
                inputs_again = functools.partial(self.inputs, command, index, True)
                yield from self.concurrent.result(command, position, inputs_again)
                ends.append(len(outputs))
            return
        inputs, calls = self.inputs(command, first), self._calls(command)
        if self.is_transform and command.kind == WORK:
            for heartbeat[POSITION] in positions:
                yield next(calls)(next(inputs))
                ends.append(len(outputs))
        else:
            for heartbeat[POSITION] in positions:
                if (result := next(calls)(next(inputs))) is not None:
                    yield from result if type(result) is GeneratorType else outputs_of(result)
                ends.append(len(outputs))

    def sleep(self, delay_s: float) -> None:
        """This does not count against `timeout`."""
        position, self._heartbeat[POSITION] = self._heartbeat[POSITION], NO_ITEM
        time.sleep(delay_s)
        self._heartbeat[BEATS] += 1
        self._heartbeat[POSITION] = position

    def _calls(self, command: Command) -> Iterator[Callable[[Any], Any]]:
        """What to call for each of the command's remaining inputs."""
        instances, heartbeat, condemned = self._instances, self._heartbeat, command.condemned or {}
        method = "apply" if self.is_transform else "process"
        if command.kind == FINISH:
            return itertools.repeat(self._finish)
        calls: Iterator[Callable[[Any], Any]]
        if command.groups is None:
            calls = itertools.repeat(getattr(instances[0], method))
        else:
            methods = _Methods(instances, method, instances.template)
            calls = map(methods.__getitem__, command.groups[self._outbox.tally.done :])

        def guarded(item: Any) -> Any:
            if heartbeat[POSITION] in condemned:
                raise condemned[heartbeat[POSITION]]
            if seeds_each:
                instances.seed(command.kind, heartbeat[POSITION])
            if self._options.rate:
                self.sleep(self._pacer.reserve())
            return next(calls)(item)

        # A generator that is tried again must repeat what it has yielded, and so draw the same numbers.
        seeds_each = instances.owns_generators and self._options.retries and not self.is_transform
        return itertools.repeat(guarded) if condemned or seeds_each or self._options.rate else calls

    def _finish(self, group: int) -> Iterable[Any] | None:
        self._heartbeat[POSITION] = NO_ITEM
        return self._instances[group].finish() if group in self._instances else None


class _Methods(dict[int, Callable[[Any], Any]]):
    """For each key group, the method of its instance."""

    def __init__(self, instances: Instances, method: str, node: Node[Any, Any]) -> None:
        self._instances = instances
        self._method = method
        self._key = node.node_options.key

    def __missing__(self, group: int) -> Callable[[Any], Any]:
        if group == NO_GROUP:
            return self._without_group
        self[group] = getattr(self._instances[group if self._instances.grouped else 0], self._method)
        return self[group]

    def _without_group(self, item: Any) -> None:
        assert self._key is not None
        group_of(self._key(item))
        raise GraphError("the key function failed on this item once, and then succeeded")
