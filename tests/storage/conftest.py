"""A disk that fails and forgets, and a way to plant bugs, for the state machines of this folder."""

import errno
import inspect
import itertools
import random
import sys
import textwrap

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test


class Crash(BaseException):
    pass


class File:
    def __init__(self):
        self.data = bytearray()
        self.durable = b""
        self.unsynced = []

    def read(self, start, end=None):
        return bytes(self.data[start:end])


def put(data, offset, written):
    """A write or, for None, a truncation."""
    if written is None:
        del data[offset:]
    data += bytes(max(0, offset - len(data)))
    if written is not None:
        data[offset : offset + len(written)] = written


class FakeDisk:
    """One folder. Every call that changes it can be made to fail, or to be the process's last."""

    Crash = Crash

    def __init__(self):
        self.names = {}
        self.earlier_names = []
        """What the folder may turn out to hold, until it is synced."""
        self.descriptors = {}
        self.numbers = itertools.count()
        self.fault = None
        self.dead = False

    def fail(self, after_calls, how, written=0):
        """`how` is "crash" or "full". If the failing call is a write, `written` bytes get through."""
        self.fault = [after_calls, how, written]

    def kill(self):
        self.descriptors.clear()
        self.fault, self.dead = None, False

    def cut_power(self, draw):
        """Each write since the last sync loses any stretch of its bytes, or all, or none."""
        self.kill()
        self.names = draw(st.sampled_from([*self.earlier_names, self.names]))
        self.earlier_names = []
        for file in self.names.values():
            file.data = bytearray(file.durable)
            for offset, written in file.unsynced:
                fate = draw(st.sampled_from(["lost", "kept", "cut", "holed"]))
                if fate == "kept":
                    put(file.data, offset, written)
                elif fate != "lost" and written:
                    begin = draw(st.integers(0, len(written.rstrip(b"\0"))))
                    put(file.data, offset, written[:begin])
                    if fate == "holed":
                        end = begin + draw(st.integers(1, 40))
                        put(file.data, offset + end, written[end:])
            file.durable, file.unsynced = bytes(file.data), []

    def step(self, partly=lambda count: None):
        if self.dead:
            raise Crash
        if self.fault:
            self.fault[0] -= 1
            if self.fault[0] < 0:
                (_, how, written), self.fault = self.fault, None
                partly(written)
                self.dead = how == "crash"
                raise Crash if self.dead else OSError(errno.ENOSPC, "No space left on device")

    def change(self, fd, offset, written):
        put(self.descriptors[fd].data, offset, written)
        self.descriptors[fd].unsynced.append((offset, written))

    def change_names(self):
        self.step()
        self.earlier_names.append(dict(self.names))

    def hold(self, thing):
        self.descriptors[fd := next(self.numbers)] = thing
        return fd

    def random(self, size):
        return random.Random(next(self.numbers)).randbytes(size)

    def reading(self, path):
        return self.names.get(path)

    def open(self, path):
        return self.hold(self.names[path])

    def create(self, path, mode, like):
        self.change_names()
        self.names[path] = File()
        return self.open(path)

    def write(self, fd, data, offset):
        self.step(lambda count: self.change(fd, offset, data[:count]))
        self.change(fd, offset, data)

    def truncate(self, fd, size):
        self.step()
        self.change(fd, size, None)

    def sync(self, fd):
        self.step()
        file = self.descriptors[fd]
        file.durable, file.unsynced = bytes(file.data), []

    def close(self, fd):
        del self.descriptors[fd]

    def rename(self, source, target):
        self.change_names()
        self.names[target] = self.names.pop(source)

    def remove(self, path):
        if path in self.names:
            self.change_names()
            del self.names[path]

    def sync_folder(self, path):
        self.step()
        self.earlier_names = []

    def make_folder(self, path):
        pass

    def lock(self, path, mode, wait_s):
        return None if path in self.descriptors.values() else self.hold(path)

    def unlock(self, fd):
        pass


@pytest.fixture
def run_machine():
    """Runs a state machine whose constructor takes a disk."""

    def run(machine, **changes):
        chosen = settings(settings.default, stateful_step_count=30, **changes)
        run_state_machine_as_test(lambda: machine(FakeDisk()), settings=chosen)

    return run


@pytest.fixture
def catches(run_machine, monkeypatch):
    """Edits the source of a production function, and asserts that a machine then fails."""

    def check(machine, owner, name, right, wrong):
        function = getattr(owner, name)
        source = inspect.getsource(function)
        assert right in source
        scope = {}
        exec(textwrap.dedent(source.replace(right, wrong)), vars(sys.modules[function.__module__]), scope)
        monkeypatch.setattr(owner, name, scope[name])
        with pytest.raises(AssertionError):
            run_machine(machine, max_examples=2000, phases=[Phase.generate], report_multiple_bugs=False)

    return check
