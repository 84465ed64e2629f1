"""The attribute store, and the writer behind `SetAttributes`, against a dict."""

import copy
import pickle
from pathlib import Path

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from headrace.storage import AttributeStore, Code, StatusError, journal, records, table, table_file
from headrace.storage.changes import Add, Remove, Replace
from headrace.storage.staging import StagedWriter
from headrace.storage.table import Table
from headrace.storage.table_file import TableFile

FOLDER = Path("/folder")
keys = st.sampled_from(["a", "b", "x/a"])
values = st.sampled_from([1, 2, 2.5, 0, "", "é", True])
mappings = st.dictionaries(
    st.sampled_from(["h0", "h1", "h2"]), st.dictionaries(keys, values, max_size=2), min_size=1, max_size=2
)
requests = st.one_of(
    st.builds(Add, mappings),
    st.builds(Remove, mappings),
    st.builds(Replace, mappings, st.sampled_from(["central", None])),
)
faults = st.none() | st.tuples(st.integers(0, 10), st.sampled_from(["crash", "full"]), st.integers(0, 200))


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(journal, "_RESERVE", bytes(500))
    monkeypatch.setattr(table_file, "MIN_LOG_BYTES", 0)
    monkeypatch.setattr(records, "_BLOCK_BYTES", 32)
    monkeypatch.setattr(table, "PAGES", 2)
    monkeypatch.setattr(table_file, "PAGES", 32)


def type_of(value):
    return "string" if isinstance(value, str) else "boolean" if isinstance(value, bool) else "number"


def types_in(*models):
    return {(key, type_of(value)) for model in models for row in model.values() for key, value in row.items()}


def after(model, *requests):
    """The model after the requests, or None if one must be refused."""
    model = copy.deepcopy(model)
    for request in requests:
        types = types_in(model, request.mapping)
        if type(request) is not Remove and len(dict(types)) < len(types):
            return None
        for host, given in request.mapping.items():
            row = model.get(host, {})
            if type(request) is Remove:
                row = {key: value for key, value in row.items() if key not in given}
            elif type(request) is Add or request.prefix is None:
                row = row | given if type(request) is Add else dict(given)
            elif "x/a" in given:
                return None
            else:
                row = {key: value for key, value in row.items() if "/" in key} | given
            if row or host in model:
                model[host] = row
    return model


def holds(store, model):
    return store.hosts_to_values() == model and set(store.cluster_attributes().items()) == types_in(model)


class Killable(AttributeStore):
    def __del__(self):
        """A killed process closes nothing."""


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, disk):
        super().__init__()
        self.disk, self.model = disk, {}
        self.store, self.reader = self.open(), self.open()

    def open(self):
        return Killable(FOLDER, disk=self.disk)

    def attempt(self, action, outcome, fault, data):
        if fault is not None:
            self.disk.fail(*fault)
        try:
            action()
        except self.disk.Crash:
            self.crash(data, in_doubt=outcome)
        except StatusError as error:
            assert error.code == Code.RESOURCE_EXHAUSTED or (
                error.code == Code.INVALID_ARGUMENT and outcome is None
            )
        else:
            assert outcome is not None
            self.model = outcome
        self.disk.fault = None

    @rule(request=requests, fault=faults, data=st.data())
    def change(self, request, fault, data):
        method = getattr(self.store, type(request).__name__.lower())
        arguments = [request.prefix] if type(request) is Replace else []
        self.attempt(lambda: method(request.mapping, *arguments), after(self.model, request), fault, data)

    @rule(fault=faults, data=st.data())
    def reopen(self, fault, data):
        self.attempt(self.store.close, self.model, fault, data)
        self.store.close()  # after a crash it is a new one
        self.store = self.open()

    @rule(data=st.data())
    def crash(self, data, in_doubt=None):
        if data.draw(st.booleans(), label="power cut"):
            self.disk.cut_power(data.draw)
        self.disk.kill()
        self.store = self.open()
        self.store.add({"h0": {}})  # a writer makes durable whatever it finds
        if in_doubt is not None and holds(self.store, in_doubt):
            self.model = in_doubt

    @invariant()
    def all_see_the_model(self):
        assert holds(self.store, self.model) and holds(self.reader, self.model)


class StagingMachine(RuleBasedStateMachine):
    """Plays the engine: after a crash it restores the last snapshot, and repeats the last commit."""

    def __init__(self, disk):
        super().__init__()
        self.disk, self.model = disk, {}
        self.writer = StagedWriter(FOLDER, "job", disk)
        self.reader = AttributeStore(FOLDER, disk=disk)
        self.fresh = pickle.dumps(self.writer.snapshot())
        self.snapshots = [(self.fresh, {})]
        """From the last one that was committed."""

    @rule(several=st.lists(requests | st.builds(Add, mappings), min_size=1, max_size=2))
    def stage(self, several):
        outcome = after(self.model, *several)
        try:
            if len(several) == 1 and type(several[0]) is Add:
                self.writer.stage_add(several[0])
            else:
                self.writer.stage(several)
        except StatusError as error:
            assert error.code == Code.INVALID_ARGUMENT and outcome is None
        else:
            assert outcome is not None
            self.model = outcome

    @rule()
    def snapshot(self):
        self.snapshots.append((pickle.dumps(self.writer.snapshot()), self.model))

    @rule(fault=faults, data=st.data())
    def commit(self, fault, data):
        del self.snapshots[: data.draw(st.integers(0, len(self.snapshots) - 1))]
        if fault is not None:
            self.disk.fail(*fault)
        try:
            self.writer.commit(pickle.loads(self.snapshots[0][0]))
        except (self.disk.Crash, StatusError) as error:
            assert getattr(error, "code", Code.RESOURCE_EXHAUSTED) == Code.RESOURCE_EXHAUSTED
            self.crash(data)
        self.disk.fault = None

    @rule(data=st.data())
    def crash(self, data):
        self.disk.cut_power(data.draw)
        del self.snapshots[data.draw(st.integers(1, len(self.snapshots))) :]
        self.writer = StagedWriter(FOLDER, "job", self.disk)
        state, self.model = self.snapshots[-1]
        self.writer.restore(pickle.loads(state))
        self.writer.commit(pickle.loads(self.snapshots[0][0]))

    def contents(self):
        return {path: bytes(file.data) for path, file in self.disk.names.items()}

    @rule()
    def a_repeated_commit_writes_nothing(self):
        before = self.contents()
        self.writer.commit(pickle.loads(self.snapshots[0][0]))
        assert self.contents() == before

    @rule()
    def next_epoch(self):
        self.writer.commit(self.writer.snapshot())
        self.writer.restore(pickle.loads(self.fresh))
        self.snapshots = [(self.fresh, self.model)]

    @invariant()
    def the_store_has_what_was_committed(self):
        assert holds(self.reader, self.snapshots[0][1])


@pytest.mark.parametrize("machine", [StoreMachine, StagingMachine])
def test_every_acknowledged_change_survives_whole(run_machine, machine):
    run_machine(machine)


@pytest.mark.parametrize(
    "bug",
    [
        (StoreMachine, TableFile, "write", "self._writer_pid, None", "self._writer_pid, self._writer_pid"),
        (StoreMachine, Table, "apply", "self.types.pop(key, None)", "pass"),
        (StagingMachine, StagedWriter, "commit", "{self._writer: number + 1}", "{}"),
        (StagingMachine, StagedWriter, "stage", "self._types |= types", "pass"),
    ],
    ids=["memory ahead of disk", "type outlives key", "no mark", "staged type forgotten"],
)
def test_the_machines_find_a_planted_bug(catches, bug):
    catches(*bug)
