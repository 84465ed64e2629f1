"""What many tests share."""

import copy
import functools
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import psutil

from headrace.engine import Carrier, Flow, Transform

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
_KILLS = 3
_one_thread = threading.Lock()


def wait_until(condition, what="the condition", patience_s=60):
    """For what only another process can tell. The patience is a guard against hanging, not a timing."""
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.002)
    return result


def collect(*flows, **options):
    with Carrier(*flows, **options) as carrier:
        return list(carrier)


def first_time(marker):
    """True once, across processes and restarts."""
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


class Gate(Transform):
    """Passes items on, but on first reaching each of some positions it leaves a file and waits to be killed."""

    stateless = True

    def __init__(self, folder, positions):
        super().__init__(name="gate")
        self.folder, self.positions = folder, frozenset(positions)

    def open(self, ctx):
        self.ctx = ctx

    def apply(self, item):
        if self.ctx.position in self.positions and first_time(f"{self.folder}/{self.ctx.position}"):
            forever()
        return item


def gated(flow, gate):
    """The flow with a gate at its end or, if it ends in a sink, just before that."""
    end = flow.origin()
    return flow | gate if end.node.outputs else Flow(end.node, [end.inputs[0] | gate])


def kill_and_await_restarts(carrier, names):
    before = carrier.stats()
    pids = wait_until(lambda: _all_up(carrier, names), "all interceptors to be up")
    for pid in {pid for name in names for pid in pids[name]}:
        os.kill(pid, signal.SIGKILL)
    wait_until(
        lambda: all(carrier.stats()[n].restarts >= before[n].restarts + len(pids[n]) for n in names),
        "the restarts",
    )


def _all_up(carrier, names):
    pids, stats = carrier.pids(), carrier.stats()
    return pids if all(len(pids[name]) == stats[name].workers for name in names) else None


def script(folder, text, name="job.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(text))
    return path


def python(*arguments, **options):
    """Start Python in a session of its own, with its output piped."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True, **options
    )


def finished(process):
    """Exit status, output and error output."""
    out, err = process.communicate()
    return process.returncode, out, err


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def forever():
    threading.Event().wait()


def edge_memory_bytes():
    """The pages that this process's carriers have in use."""
    paths = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return sum(path.stat().st_blocks * 512 for path in paths if "memfd:headrace " in os.readlink(path))


def under_kills(flow, *others, at, at_for=None, in_caller=(), **options):
    """Run the flows, and assert that every worker was killed at least three times and restarted each time.

    A worker dies inside a call, so it holds unfinished work: once its count of inputs passes a mark, it lets the node
    do all that it does for that input, and sends itself SIGKILL before the call returns.

    The marks `at` count each node's own inputs, replays included, and are divided among its workers. `at_for` gives
    other marks by node name, for nodes that have fewer inputs, such as those of a reader. `in_caller` names the
    nodes that have no process. Returns the items, or the report if `flow` ends in a sink.

    Workers without a key take work as it comes, so one of them might get none. They therefore wait for each other at
    the first mark, which must leave an input for each, and all die there three times. A later mark kills one of them.
    """
    with tempfile.TemporaryDirectory() as folder:
        hunter = _Hunter(Path(folder), at, at_for or {})
        with Carrier(*(_Hunted(each, hunter) for each in (flow, *others)), **options) as carrier:
            assert hunter.at_for.keys() <= carrier.stats().keys(), f"the nodes are {list(carrier.stats())}"
            result = list(carrier) if flow.origin().node.outputs else carrier.run()
        for name, stats in carrier.stats().items():
            deaths = [len(hunter.deaths(name, worker)) for worker in range(stats.workers)]
            assert name in in_caller or min(deaths) >= _KILLS, (
                f"the workers of {name!r} were killed {deaths} times; it had only {stats.items_in} inputs"
            )
            assert stats.restarts == sum(deaths), (
                f"{name!r} had {stats.restarts} restarts after {deaths} kills"
            )
    return result


class _Hunter:
    """Keeps the marks, and a file for each worker with the marks at which it has died."""

    def __init__(self, folder, at, at_for):
        self._folder, self._at, self.at_for = folder, at, at_for
        self._caller = os.getpid()
        self._ctx = None

    def __deepcopy__(self, memo):
        return self  # the key groups of a worker count together

    def deaths(self, name, worker):
        log = self._log(name, worker)
        return list(map(int, log.read_text().split())) if log.exists() else []

    def watch(self, node, ctx):
        """Hook the methods by which an opened node gets its inputs."""
        if os.getpid() == self._caller:
            return
        if self._ctx is None:
            self._begin(ctx, shares_work=ctx.workers > 1 and node.node_options.key is None)
        if isinstance(node, Transform):
            node.apply = functools.partial(self._apply, node.apply)
        node.process = functools.partial(self._process, node.process, lambda _: 1)
        node.process_frame = functools.partial(self._process, node.process_frame, len)

    def _begin(self, ctx, shares_work):
        marks = [mark // ctx.workers for mark in sorted(self.at_for.get(ctx.name, self._at))]
        own, self._shared = (marks[:1] * _KILLS, marks[1:]) if shares_work else (marks, [])
        deaths = self.deaths(ctx.name, ctx.replica)
        self._ctx, self._own, self._meets = ctx, own[len(deaths) :], shares_work and not deaths
        self._count = deaths[-1] + 1 if deaths else 0
        self._inside = False

    def _apply(self, apply, item):
        output = apply(item)
        if not self._inside:
            self._worked(1)
        return output

    def _process(self, process, count, inputs):
        if self._inside:  # one of a node's methods has called another
            return process(inputs)
        return self._outputs(process, inputs, count(inputs))

    def _outputs(self, process, inputs, count):
        self._inside = True
        try:
            yield from process(inputs) or ()
        except Exception:  # this is also how a source ends
            self._worked(count)
            raise
        finally:
            self._inside = False
        self._worked(count)

    def _worked(self, count):
        with _one_thread:
            self._count += count
            if self._own and (self._count > self._own[0] or (self._meets and any(self._arrivals()))):
                self._die(self._own[0])
            while self._shared and self._count > (mark := self._shared[0]):
                if first_time(self._log(self._ctx.name, f"mark {len(self._shared)}")):
                    self._die(mark)
                del self._shared[0]

    def _die(self, mark):
        with self._log(self._ctx.name, self._ctx.replica).open("a") as log:
            print(mark, file=log)
        if self._meets:
            wait_until(lambda: all(self._arrivals()), f"every worker of {self._ctx.name!r} to get an input")
        os.kill(os.getpid(), signal.SIGKILL)

    def _arrivals(self):
        return [self._log(self._ctx.name, worker).exists() for worker in range(self._ctx.workers)]

    def _log(self, name, worker):
        return self._folder / f"{name} {worker}"


class _Hunted(Flow):
    """The same flow, with every node that feeds it watched by a hunter."""

    def __init__(self, flow, hunter):
        self._flow, self._hunter = flow, hunter

    def origin(self):
        origin = self._flow.origin()
        node = copy.copy(origin.node)
        node.__class__, node.hunter = _watched(type(node)), copy.copy(self._hunter)
        return origin._replace(node=node, inputs=tuple(_Hunted(each, self._hunter) for each in origin.inputs))


@functools.cache
def _watched(kind):
    def open(self, ctx):
        kind.open(self, ctx)
        self.hunter.watch(self, ctx)

    return type(kind.__name__, (kind,), {"open": open})
