"""What many tests share."""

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
    for name in names:
        for pid in pids[name]:
            os.kill(pid, signal.SIGKILL)
    wait_until(
        lambda: all(carrier.stats()[n].restarts >= before[n].restarts + len(pids[n]) for n in names),
        "the restarts",
    )


def _all_up(carrier, names):
    pids, stats = carrier.pids(), carrier.stats()
    return pids if all(len(pids[name]) == stats[name].workers for name in names) else None


def under_kills(flow, *others, at, in_caller=(), **options):
    """Run the flows, and SIGKILL every interceptor each time that `flow` reaches one of the positions `at`.

    The positions count the items of `flow`, or those that enter its sink. Returns the items, or the report if
    `flow` ends in a sink. `in_caller` names the nodes that have no process.
    """
    assert len(set(at)) >= 3
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        carrier = Carrier(gated(flow, Gate(folder, at)), *others, **options)
        names = [name for name in carrier.stats() if name != "gate" and name not in in_caller]
        over = threading.Event()

        def kill():
            try:
                for position in sorted(set(at)):
                    wait_until(
                        lambda p=position: over.is_set() or Path(folder, str(p)).exists(), patience_s=600
                    )
                    if over.is_set():
                        return
                    kill_and_await_restarts(carrier, names)
                    kill_and_await_restarts(carrier, ["gate"])
            except BaseException as error:
                failures.append(error)

        killer = threading.Thread(target=kill)
        with carrier:
            killer.start()
            try:
                result = list(carrier) if flow.origin().node.outputs else carrier.run()
            finally:
                over.set()
                killer.join()
        assert not failures, failures
        for name in names:
            stats = carrier.stats()[name]
            assert stats.restarts == len(set(at)) * stats.workers, (name, stats)
    return result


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
