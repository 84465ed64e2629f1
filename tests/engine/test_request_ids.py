import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from headrace.engine import Code, RecentRequestIds, StatusError, unique_request_id


def passes(window, request_id):
    try:
        window.track_unique(request_id)
    except StatusError as error:
        assert error.code is Code.ABORTED
        return False
    return True


@pytest.mark.parametrize(
    ("capacity", "ids", "results"),
    [
        (1, [0, 0, 0], "yyy"),
        (2, [1, 2, 1, 3, 2, 1], "yynyny"),
        (1, [5, 0, 5, 6, 5], "yynyy"),
        (6, [53754, 23351, 164101, 7476, 162432, 130761, 53754, 164102, 23351, 53754], "yyyyyynyny"),
    ],
)
def test_scenarios(capacity, ids, results):
    window = RecentRequestIds(capacity)
    assert "".join("ny"[passes(window, each)] for each in ids) == results


@pytest.mark.parametrize("capacity", [2, 3, 4, 5])
def test_ordered_ids(capacity):
    window = RecentRequestIds(capacity)
    for new in range(1, 101):
        assert passes(window, new)
        assert not any(passes(window, old) for old in range(max(1, new - capacity + 1), new + 1))


def test_no_capacity_is_refused():
    with pytest.raises(ValueError, match="capacity"):
        RecentRequestIds(0)


def test_generated_ids_are_signed_64_bit_and_not_zero():
    ids = {unique_request_id() for _ in range(20_000)}
    assert len(ids) == 20_000 and 0 not in ids
    assert -(2**63) <= min(ids) < -(2**62) and 2**62 < max(ids) < 2**63


def test_of_simultaneous_calls_exactly_one_passes():
    class Slow(int):
        def __hash__(self):  # Python code, during which threads may switch
            return int(self)

    window, interval = RecentRequestIds(10_000), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            counts = threads.map(lambda _: sum(passes(window, Slow(n)) for n in range(1, 5001)), range(4))
    finally:
        sys.setswitchinterval(interval)
    assert sum(counts) == 5000


class Window(RuleBasedStateMachine):
    @initialize(capacity=st.integers(1, 5))
    def create(self, capacity):
        self.window, self.accepted = RecentRequestIds(capacity), []

    def model(self):
        return self.accepted[-self.window.capacity :]

    @rule(request_id=st.integers(-3, 4))
    def track(self, request_id):
        is_new = request_id not in self.model()
        assert passes(self.window, request_id) == is_new
        if is_new and request_id:
            self.accepted.append(request_id)

    @rule()
    def restore(self):
        state, self.window = self.window.snapshot(), RecentRequestIds(self.window.capacity)
        self.window.restore(state)

    @rule()
    def send(self):
        self.window = pickle.loads(pickle.dumps(self.window))

    @invariant()
    def holds_the_latest_in_order(self):
        assert self.window.snapshot() == self.model()


def test_the_window_against_a_model():
    run_state_machine_as_test(Window)


def test_the_machine_finds_a_repeat_that_refreshes_its_id(monkeypatch):
    add = RecentRequestIds.add

    def refreshing(self, value):
        if value in self._members:
            self._order.remove(value)
            self._order.append(value)
        return add(self, value)

    monkeypatch.setattr(RecentRequestIds, "add", refreshing)
    with pytest.raises(AssertionError):
        run_state_machine_as_test(Window)
