"""The journal against a list, on a disk that fails at any call and loses unsynced bytes."""

from pathlib import Path

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from headrace.storage import Code, StatusError, journal, records
from headrace.storage.journal import Journal, follow_journal, read_journal

PATH = Path("/folder/test.journal")
payloads = st.binary(max_size=40)
faults = st.none() | st.tuples(st.integers(0, 7), st.sampled_from(["crash", "full"]), st.integers(0, 60))


@pytest.fixture(autouse=True)
def small_reserve(monkeypatch):
    monkeypatch.setattr(journal, "_RESERVE", bytes(100))
    monkeypatch.setattr(records, "_BLOCK_BYTES", 16)


def listed(contents, before=()):
    if contents is None:
        return []
    return [
        *(before if contents.mirror is None else [bytes(contents.mirror[:])]),
        *map(bytes, contents.edits),
    ]


class JournalMachine(RuleBasedStateMachine):
    def __init__(self, disk):
        super().__init__()
        self.disk = disk
        self.possible = [[]]
        """What the journal may hold: what was acknowledged, or that and one change in doubt."""
        self.known, self.followed = None, []
        self.recover()

    def recover(self):
        self.journal = Journal(PATH, disk=self.disk)
        found = listed(self.journal.recover())
        assert found in self.possible
        self.possible = [found]

    def restart(self, data):
        if data.draw(st.booleans(), label="power cut"):
            self.disk.cut_power(data.draw)
        self.disk.kill()
        if (fault := data.draw(faults, label="fault in recovery")) is not None:
            self.disk.fail(*fault)
        try:
            self.recover()
        except (self.disk.Crash, StatusError) as error:
            assert getattr(error, "code", None) != Code.DATA_LOSS
            self.restart(data)
        self.disk.fault = None

    def attempt(self, action, payload, outcome, fault, data):
        if fault is not None:
            self.disk.fail(*fault)
        try:
            action(payload)
        except self.disk.Crash:
            self.possible.append(outcome)
            self.restart(data)
        except StatusError as error:
            assert error.code == Code.RESOURCE_EXHAUSTED
            if action == self.journal.rewrite:  # it may have come as far as the rename
                self.possible.append(outcome)
                self.journal.close()
                self.recover()
        else:
            self.possible = [outcome]
        self.disk.fault = None

    @rule(mirror=payloads, fault=faults, data=st.data())
    def rewrite(self, mirror, fault, data):
        self.attempt(self.journal.rewrite, mirror, [mirror], fault, data)

    @precondition(lambda self: self.possible[0])
    @rule(edit=payloads, fault=faults, data=st.data())
    def append(self, edit, fault, data):
        self.attempt(self.journal.append, edit, [*self.possible[0], edit], fault, data)

    @rule(data=st.data())
    def crash(self, data):
        self.restart(data)

    @rule()
    def reopen(self):
        self.journal.close()
        self.recover()

    @precondition(lambda self: self.possible[0])
    @rule(data=st.data())
    def damage_is_refused(self, data):
        """Unless it hits bytes that carry nothing."""
        raw = self.disk.names[PATH].data
        at = data.draw(st.integers(0, len(raw) - 1))
        raw[at] ^= 0x10
        try:
            assert listed(read_journal(PATH, self.disk)) == self.possible[0]
        except StatusError as error:
            assert error.code in (Code.DATA_LOSS, Code.FAILED_PRECONDITION)
        raw[at] ^= 0x10

    @invariant()
    def a_reader_follows(self):
        self.known = follow_journal(PATH, self.disk, self.known)
        self.followed = listed(self.known, self.followed)
        assert [self.followed] == self.possible


def test_what_was_acknowledged_survives(run_machine):
    run_machine(JournalMachine)


@pytest.mark.parametrize(
    "bug",
    [
        (Journal, "append", "disk.sync(fd)", "pass"),
        (Journal, "append", "disk.write(fd, self._seal, end - SEAL_BYTES)", "pass"),
        (Journal, "rewrite", "disk.sync(fd)", "pass"),
        (Journal, "rewrite", "disk.sync_folder(self.path.parent)", "pass"),
        (Journal, "_settle", "self._disk.truncate(self._fd, self._end)", "pass"),
        (records, "_records", "_checksum(payload, known.seal) != checksum", "not checksum"),
    ],
    ids=[
        "edit unsynced",
        "edit unsealed",
        "mirror unsynced",
        "rename unsynced",
        "no rollback",
        "no checksum",
    ],
)
def test_the_machine_finds_a_planted_bug(catches, bug):
    catches(JournalMachine, *bug)
