import gzip

import pytest
from support import collect, under_kills

from headrace.engine import StatusError
from headrace.nodes import ReadSlots, Take, TreeSample
from headrace.nodes.trees import Slot
from tests.nodes.trees.model import fixture


@pytest.fixture
def path(tmp_path):
    return tmp_path / "slots.txt"


def read(path, text, *args, **options):
    path.write_text(text)
    return collect(ReadSlots(path, *args, **options), inline=True)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_paddles_own_scenario_gives_eight_records(path, batch_size):
    path.write_text("1 1 1 15 15 15\n" * 2)
    lines = ReadSlots(path, ["slot1", "slot2", "slot3"], "cat", pad_short=True, batch_size=batch_size)
    samples = collect(lines | TreeSample(fixture("mini_tree"), [0] * 5, 1, False, 0, 2), inline=True)
    samples = samples[0].rows() if batch_size else samples
    assert [list(sample["slot3"]) for sample in samples] == [[id] + [0] * 14 for id in (15, 7, 3, 1)] * 2
    assert [sample["label"] for sample in samples] == [1] * 8


def test_kinds_of_slots(path):
    slots = {"id": str, "dense": int, "sparse": Slot(sparse=True), "none": Slot(float, True), "price": float}
    line = f"1 x7\t3 0 -3 {2**64 - 1}  3 0 5 0 2 0 1e-7 2 0 .5 more words\r\n\n"
    assert read(path, line, slots) == [
        {"id": ["x7"], "dense": [0, -3, -1], "sparse": [5], "none": [0.0], "price": [0.0, 0.5]}
    ]


def test_a_batch_is_padded(path):
    batches = read(path, "1 7 1 .5\n3 1 2 3 1 2", {"a": int, "b": float}, batch_size=5)
    assert batches == [{"a": [[7, 0, 0], [1, 2, 3]], "b": [[0.5], [2]]}]


@pytest.mark.parametrize(
    ("line", "pad_short", "words"),
    [
        ("1 1 15 15", False, "slot 'b' announces 15 values, but has 1"),
        ("1 1 99999999999 15", True, "slot 'b' announces"),
        ("1 1", True, "ends before the slot 'b'"),
        ("0 1 1", True, "slot 'a' must begin with a count"),
        ("1 1 1 12_34", False, "slot 'b' holds a bad value"),
        ("1 1 1 1.5", False, "slot 'b' holds a bad value"),
        (f"1 {2**64} 1 1", False, "slot 'a'.*64 bits"),
    ],
)
def test_a_bad_line_is_named_or_skipped(path, line, pad_short, words):
    text = f"1 1 1 2\n{line}\n1 3 1 4\n"
    with pytest.raises(StatusError, match=f"slots.txt, line 2: .*{words}"):
        read(path, text, ["a", "b"], pad_short=pad_short)
    assert [row["a"] for row in read(path, text, ["a", "b"], None, pad_short, on_error="skip")] == [[1], [3]]


def test_a_command_filters_the_unpacked_text_under_kills(tmp_path):
    (path := tmp_path / "numbers.gz").write_bytes(gzip.compress(b"".join(b"%d\n" % n for n in range(90_000))))
    records = under_kills(ReadSlots(path, ["n"], "sed 's/^/1 /'", workers=2), at=(0, 1, 2))
    assert records == [{"n": [n]} for n in range(90_000)]


def test_a_command_that_fails_anywhere_is_an_error_but_head_is_not(path):
    with pytest.raises(StatusError, match=r"slots.txt: pipe_command .* status 3: no luck"):
        read(path, "1 1\n", ["a"], "(cat; echo no luck >&2; exit 3) | cat")
    assert read(path, "1 1\n" * 500_000, ["a"], "cat | head -n 1") == [{"a": [1]}]


def test_a_command_is_ended_when_nobody_reads_on(path):
    path.write_text("1 1\n" * 500_000)
    flow = ReadSlots(path, ["a"], "yes '1 5'; sleep 600") | Take(2)
    assert collect(flow, inline=True) == [{"a": [5]}] * 2


def test_only_blanks_separate_words(path):
    line = "1 a_\N{NO-BREAK SPACE}1 1 5\n"
    assert read(path, line, {"id": str, "n": int}) == [{"id": ["a_\N{NO-BREAK SPACE}1"], "n": [5]}]


def test_slots_need_an_order(path):
    with pytest.raises(ValueError, match="in the order"):
        read(path, "1 1 1 2\n", {"a", "b"})
