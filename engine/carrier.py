"""The public face of the engine."""

import contextlib
import dataclasses
import itertools
import logging
import os
import secrets
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any, Literal, Self

from headrace.storage import HeadraceError
from headrace.storage.disk import explained

from .caller.epoch import Epoch, exception_of
from .caller.live import Live
from .caller.saved import excusing
from .checkpoints.checkpoint import Checkpoint
from .checkpoints.identity import Changes, Identity
from .checkpoints.letter_log import DeadLetterLog
from .checkpoints.letters import DeadLetter
from .errors import GraphError, HostLost, WorkerDied
from .graph.flow import Flow
from .graph.node import Job
from .graph.options import check_count
from .graph.wiring import Graph
from .observing.stats import NodeStats, Report, Sample
from .pickling import Classes
from .planning.planner import make_plan
from .protocol.messages import Begin, Closed
from .runtimes.executors import Executor
from .runtimes.session import Session
from .system import reserve_standard_descriptors
from .transport.loans import Loans

log = logging.getLogger("headrace")

_MOST_FRUITLESS_LOSSES = 5
"""Hosts lost in a row with no checkpoint between them."""

Folder = str | os.PathLike[str]


class Carrier[Out]:
    """Runs flows. Iterate over it or call `run`; each pass is an epoch.

    The interceptors start with the first pass, and stay up until `close` or the end of the `with` block.
    """

    _may_save = True
    _chains_inline = False

    def __init__(
        self,
        *flows: Flow[Out] | Graph,
        seed: int | None = None,
        memory: int | None = None,
        initializer: Callable[[], object] | None = None,
        inline: bool = False,
        chain: bool = True,
        progress: bool = False,
        trace: str | os.PathLike[str] | None = None,
        report: str | os.PathLike[str] | None = None,
        checkpoint: Folder | None = None,
        checkpoint_every: float = 5.0,
        allow_changes: bool = False,
        restart: bool = False,
        max_errors: int | None = 100,
        dead_letters: Folder | None = None,
        attributes: Folder | None = None,
        executor: Literal["local", "ray"] = "local",
        address: str | None = None,
    ) -> None:
        self._given_seed = None if seed is None else check_count("Carrier", "seed", seed, least=0)
        self._seed = secrets.randbits(63) if self._given_seed is None else self._given_seed
        if max_errors is not None:
            check_count("Carrier", "max_errors", max_errors, least=0)
        self._job = Job(secrets.token_hex(8), checkpointed=checkpoint is not None)
        chain = chain and executor == "local" and (self._chains_inline or not inline)
        self._plan, self._steps = make_plan(flows, self._job, memory, max_errors, chain, initializer)
        if checkpoint is not None:
            self._refuse_message_nodes("checkpoint=")
        if checkpoint is not None and not all(
            self._plan.specs[end.stage].commits for end in self._plan.open_ends
        ):
            raise GraphError(
                f"checkpoint= is for jobs that end in sinks, which {self._open_end_names()} is not; "
                "to resume a loop over a flow, use state_dict() and load_state_dict()"
            )
        self._classes = Classes()
        checkpoint, dead_letters, attributes = (
            None if folder is None else Path(folder).expanduser().absolute()
            for folder in (checkpoint, dead_letters, attributes)
        )
        if checkpoint is not None:
            self._plan = dataclasses.replace(self._plan, state_folder=os.fspath(checkpoint))
        elif restart:
            raise GraphError("restart discards a checkpoint, so it needs checkpoint=")
        self._allow_changes, self._restart = allow_changes, restart
        self._executor = Executor(
            self._plan, self._steps, initializer, self._classes, inline, executor, address, attributes
        )
        self._identity = Identity(self._plan, self._steps, initializer, inline)
        if checkpoint is not None or (self._may_save and not any(spec.commits for spec in self._plan.specs)):
            self._identity.take()
        self._progress = progress
        self._trace, self._report = (
            None if file is None else os.path.abspath(file) for file in (trace, report)
        )
        self._checkpoint_folder, self._checkpoint_every = checkpoint, checkpoint_every
        if dead_letters is None and checkpoint is not None:
            dead_letters = Path(checkpoint, "dead_letters")
        self._letter_log = DeadLetterLog(
            None if dead_letters is None else Path(dead_letters), self._job, self._classes
        )

        self._lock = threading.RLock()
        self._live: Live | None = None
        self._entered = self._closed = False
        self._serials = itertools.count(1)
        self._epoch: Epoch | None = None
        self._next_epoch = 0
        self._next_cut: dict[str, Any] | None = None
        unstarted = {
            spec.name: NodeStats(1 if spec.grows else spec.options.replicas, is_source=not spec.inlets)
            for spec in self._plan.specs
        }
        self._last_sample = Sample(unstarted, {})

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._closed = True
        self._stop(report=kind is None or kind is GeneratorExit)

    def close(self) -> None:
        """Close the nodes and end all processes. Raises what a node's `close` raised."""
        self.__exit__(None)

    def __iter__(self) -> Iterator[Out]:
        return self._items(borrow=False)

    async def __aiter__(self) -> AsyncIterator[Out]:
        """One epoch. Waiting happens in another thread, so the event loop stays free."""
        import asyncio

        items = await asyncio.to_thread(iter, self)
        epoch, end = self._epoch, object()
        assert epoch is not None
        try:
            while (
                item := next(items) if epoch.has_ready else await asyncio.to_thread(next, items, end)
            ) is not end:
                yield item  # type: ignore[misc]
        except asyncio.CancelledError:  # only the end of the processes frees the thread that waits for them
            await asyncio.to_thread(self._stop, report=False)
            raise

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        import asyncio

        await asyncio.to_thread(self.__exit__, kind)

    def borrowed(self) -> Iterator[Out]:
        """Iterate without copying: arrays are read-only views, each valid until the next item is taken."""
        return self._items(borrow=True)

    def run(self) -> Report:
        """Run one epoch to its end. Outside a `with` block the processes end with it."""
        began = time.monotonic()
        try:
            already_finished = not self._run_to_end()
        except BaseException:
            if not self._entered or self._job.checkpointed:
                self._stop(report=False)
            raise
        if not self._entered or self._job.checkpointed:
            self._stop(report=True)
        elapsed_s, resumed, sample = time.monotonic() - began, self._job.resumed, self._sample()
        return Report(
            sample.nodes,
            self.dead_letters,
            elapsed_s,
            resumed,
            already_finished,
            self.bottleneck(),
            sample.restarts,
        )

    @property
    def dead_letters(self) -> tuple[DeadLetter, ...]:
        return tuple(self._letter_log.letters)

    def stats(self) -> dict[str, NodeStats]:
        """By node name. Any thread may ask, also after the carrier has closed."""
        return self._sample().nodes

    def bottleneck(self) -> str:
        """What has limited the speed since the processes started, in words. Any thread may ask, at any time."""
        from .observing.bottleneck import explain

        return explain(self._plan, self._sample()).words

    def dump(self) -> str:
        """What each interceptor is doing, with its item and stack. Any thread or signal handler may ask."""
        if (session := self._session) is not None:
            with contextlib.suppress(WorkerDied, OSError):
                return session.dump()
        return "The carrier is not running."

    def pids(self) -> dict[str, list[int]]:
        """The live processes that run each node. The nodes of a chain have the same. Any thread may ask."""
        if self._entered and self._live is None and not self._job.checkpointed:
            with self._lock:
                if not self._closed:
                    self._start()
        if (session := self._session) is not None:
            with contextlib.suppress(WorkerDied, OSError):
                return session.pids()
        return {spec.name: [] for spec in self._plan.specs}

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass. Loaded state stays in force if it is of that epoch."""
        if check_count("set_epoch", "the epoch", epoch, least=0) != self._next_epoch:
            self._next_epoch, self._next_cut = int(epoch), None
        if self._epoch is not None and self._epoch.left:
            self._leave_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Where the loop stands, or stood when it was left: a resumed one gets the very next item."""
        self._check_resumable_loop()
        epoch = self._epoch
        if epoch is None or epoch.succeeded:
            return self._identity.state(self._seed, self._next_epoch, self._next_cut)
        if not epoch.began:
            return self._identity.state(self._seed, epoch.begin.epoch, epoch.begin.saved)
        if self._session is None:
            raise HeadraceError("the carrier was closed in mid-epoch; take state_dict() before closing it")
        with self._lock:
            cut = epoch.cut(epoch.consumed)
        return self._identity.state(self._seed, epoch.begin.epoch, cut)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next pass go on from `state`. It holds pickles, so load only what you trust."""
        self._check_resumable_loop()
        changes = self._identity.check(state, self._given_seed, "the state", self._allow_changes)
        self._leave_epoch()
        if (state["pinned"], state["seed"]) != (
            self._job.pinned,
            self._seed,
        ):  # both reach a process as it starts
            self._stop(report=True)
            self._job.pinned = dict(state["pinned"])
        self._job.id, self._job.resumed = state["job"], state["cut"] is not None
        self._go_to(state, changes)

    @property
    def _session(self) -> Session | None:
        live = self._live
        return (
            live.session if live is not None and live.release.alive else None
        )  # it is also released at exit

    def _sample(self) -> Sample:
        if (session := self._session) is not None:
            with contextlib.suppress(WorkerDied, OSError):  # it is closing
                self._last_sample = session.sample()
        return self._last_sample

    def _run_to_end(self) -> bool:
        """False if the checkpoint shows that there is nothing to do."""
        fruitless = 0
        while True:
            try:
                self._leave_epoch()
                if (live := self._start()).session is not None:
                    live.run(self._begin(iterated=False))
                return live.session is not None
            except HostLost as lost:
                fruitless = 1 if self._live and self._live.has_saved else fruitless + 1
                if not self._job.checkpointed or fruitless > _MOST_FRUITLESS_LOSSES:
                    raise
                log.warning("%s; carrying on from the last checkpoint", lost)
                self._stop(report=False)

    def _items(self, borrow: bool) -> Iterator[Out]:
        if self._job.checkpointed:
            raise GraphError("a job with checkpoint= is not iterated; call run()")
        if len(self._plan.open_ends) != 1:
            raise GraphError(
                f"only one flow can be iterated, but {self._open_end_names()} have no sink"
                if self._plan.open_ends
                else "every flow ends in a sink, so there is nothing to iterate; call run()"
            )
        [end] = self._plan.open_ends
        is_shared = any(
            (i.stage, i.port) == (end.stage, end.port) for spec in self._plan.specs for i in spec.inlets
        )
        return self._begin(iterated=True).items(
            borrow, 0 if is_shared else 2 * self._plan.window_bytes, owner=self
        )

    def _check_resumable_loop(self) -> None:
        if any(spec.commits for spec in self._plan.specs) or self._job.checkpointed:
            raise GraphError("a graph with sinks is resumed through checkpoint=, not state_dict()")
        self._refuse_message_nodes("state_dict()")

    def _refuse_message_nodes(self, feature: str) -> None:
        for spec in self._plan.specs:
            if spec.policy.is_conversing:
                raise GraphError(f"node {spec.name!r} takes messages, so the graph cannot use {feature}")

    def _open_end_names(self) -> str:
        return " and ".join(repr(self._plan.specs[end.stage].name) for end in self._plan.open_ends)

    def _leave_epoch(self) -> None:
        if (epoch := self._epoch) is not None:
            epoch.supersede()
            self._epoch = None
            if not epoch.left_clean:
                self._stop(report=False)

    def _begin(self, iterated: bool) -> Epoch:
        self._leave_epoch()
        session = self._start().session
        assert session is not None
        if self._next_cut is not None and (self._next_cut["caller"] is not None) != iterated:
            raise GraphError("state that was saved in a loop can only be resumed by a loop, and not by run()")
        begin = Begin(
            next(self._serials), self._job.id, self._next_epoch, self._seed, iterated, self._next_cut
        )
        try:
            self._epoch = Epoch(session, self._classes, begin, self._letter_log.notice, self._executor.fed)
        except BaseException:  # an interrupt may have cut a message in two
            self._stop(report=False)
            raise
        self._next_epoch, self._next_cut = begin.epoch + 1, None
        return self._epoch

    def _start(self) -> Live:
        with self._lock, contextlib.ExitStack() as stack:
            if self._closed:
                raise HeadraceError("the carrier is closed")
            if self._live is None:
                reserve_standard_descriptors()
                inline = self._executor.inline
                live = Live(stack, self._job, self._identity, self._letter_log, self._lock, inline)
                if self._checkpoint_folder is not None:
                    live.checkpoint = self._resume(self._checkpoint_folder, stack)
                if self._job.finished:
                    live.check_output([] if self._allow_changes else self._steps)
                else:
                    for file in filter(None, (self._trace, self._report)):
                        _check_writable(file)
                    live.claim(self._steps, self._seed, self._next_epoch, self._next_cut)
                    self._restart = False
                    live.session = session = self._open_session(live.checkpoint)
                    stack.callback(lambda: live.last_messages.extend(session.close()))
                    stack.callback(Loans.close_all, session.arena)
                    if self._progress or self._report:
                        from .observing.watcher import Watcher

                        stack.enter_context(Watcher(self._plan, session.sample, self._progress, self._report))
                live.resources = stack.pop_all()
                live.release = weakref.finalize(self, live.resources.close)
                self._live = live
            return self._live

    def _resume(self, folder: Folder, stack: contextlib.ExitStack) -> Checkpoint:
        checkpoint = Checkpoint(folder, self._checkpoint_every, self._plan, self._restart)
        stack.callback(checkpoint.close)
        if self._restart:
            self._job.replaces = (checkpoint.load() or {}).get("job")
        elif (state := checkpoint.load()) is not None:
            what = f"the checkpoint in {folder}"
            changes = self._identity.check(state, self._given_seed, what, self._allow_changes)
            checkpoint.resume(state)
            self._go_to(state, changes)
            self._letter_log.recall(
                state["cut"]["letters"] if state["cut"] else [], write=not self._job.finished
            )
        return checkpoint

    def _go_to(self, state: dict[str, Any], changes: Changes) -> None:
        self._seed, self._next_epoch = state["seed"], state["epoch"]
        self._next_cut = excusing(changes, state["cut"])

    def _open_session(self, checkpoint: Checkpoint | None) -> Session:
        fences, folders = ([checkpoint.fence], [checkpoint.folder]) if checkpoint else ([], [])
        return self._executor.open(self._next_epoch, self._seed, self._trace, fences, folders)

    def _stop(self, report: bool) -> None:
        with self._lock:
            if (live := self._live) is None:
                return
            try:
                self.stats()
            finally:
                self._live = None
                if self._epoch is not None:
                    self._epoch.supersede()
                live.release()
        error = None
        for message in live.last_messages:
            self._letter_log.notice(message)
            error = message.error if type(message) is Closed else error
        reported = self._epoch is not None and self._epoch.ended and not self._epoch.succeeded
        if error is not None and report and not reported:
            raise exception_of(error, self._classes)


class OnePass[Out](Carrier[Out]):
    """The carrier of a loop over a flow. Nobody can ask for its state, so it does not look at what the job is."""

    _may_save = False


def _check_writable(file: str) -> None:
    """Before the job, and not after it."""
    with explained(f"write {file}"):
        open(file, "ab").close()
