"""Each form of specification, as calls."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.engine import Code, StatusError
from headrace.nodes.tfexample import (
    FixedLen,
    FixedLenSequence,
    ParseExample,
    ParseSequenceExample,
    Ragged,
    RowLengths,
    RowLimits,
    RowSplits,
    RowStarts,
    Sparse,
    UniformRowLength,
    ValueRowIds,
    VarLen,
    encode_example,
    encode_sequence_example,
)

EMPTY, KINDLESS = np.array([], np.int64), []
BATCH = [encode_example(features) for features in ({"x": [1, 2]}, {}, {"x": [3]})]


def parse(form, *examples):
    return ParseExample({"x": form})([encode_example(example) for example in examples])["x"]


def invalid(match):
    return pytest.raises(StatusError, match=f"{Code.INVALID_ARGUMENT.name}.*{match}")


def parts(sparse):
    return sparse.indices.tolist(), sparse.values.tolist(), sparse.dense_shape.tolist()


def test_one_batch_in_every_form():
    ragged = ParseExample({"x": Ragged("int64")})(BATCH)["x"]
    assert (ragged.values.tolist(), ragged.row_splits.tolist()) == ([1, 2, 3], [0, 2, 2, 3])
    assert ragged.row_splits.dtype == np.int32
    assert parse(Ragged("int64", row_splits_dtype="int64"), {}).row_splits.dtype == np.int64
    sparse = ParseExample({"x": VarLen("int64")})(BATCH)["x"]
    assert parts(sparse) == ([[0, 0], [0, 1], [2, 0]], [1, 2, 3], [3, 2])
    padded = ParseExample({"x": FixedLenSequence((), "int64", allow_missing=True, pad=-1)})(BATCH)["x"]
    assert (
        padded.tolist()
        == ragged.to_dense(-1).tolist()
        == sparse.to_dense(-1).tolist()
        == [[1, 2], [-1, -1], [3, -1]]
    )
    with invalid("record 1 of the batch: feature 'x' is missing"):
        ParseExample({"x": FixedLen([2], "int64")})(BATCH)


def test_a_single_record_has_no_batch_dimension():
    record = encode_example(
        {"n": 7, "text": b"a\0", "grid": [1.0, 2, 3, 4], "r": [1, 2], "v": [5], "s": [1, 2]}
    )
    spec = {
        "r": Ragged("int64"),
        "n": FixedLen((), "int64"),
        "text": FixedLen((), "bytes"),
        "grid": FixedLen((2, 2), "float32"),
        "v": VarLen("int64"),
        "s": FixedLenSequence([2], "int64", allow_missing=True),
    }
    row = ParseExample(spec)(record)
    assert list(row) == list(spec)
    assert (type(row["n"]), row["n"], row["text"], row["grid"].dtype) == (np.int64, 7, b"a\0", np.float32)
    assert [row[name].tolist() for name in ("grid", "r", "s")] == [[[1, 2], [3, 4]], [1, 2], [[1, 2]]]
    assert parts(row["v"]) == ([[0]], [5], [1])
    nothing = ParseExample(spec)([])
    assert (nothing["grid"].shape, nothing["s"].shape, nothing["r"].tolist()) == ((0, 2, 2), (0, 0, 2), [])


def test_each_feature_has_its_own_default():
    spec = {
        "a": FixedLen([2], "int64", [1, 2]),
        "b": FixedLen([2], "int64"),
        "c": FixedLen([2], "int64", 9),
        "d": FixedLen((), "bytes", b"\0"),
    }
    examples = [{"b": [3, 4], "c": KINDLESS}, {"a": [5, 6], "b": [7, 8], "d": "é"}]
    batch = ParseExample(spec)(map(encode_example, examples))
    assert {name: column.tolist() for name, column in batch.items()} == {
        "a": [[1, 2], [5, 6]],
        "b": [[3, 4], [7, 8]],
        "c": [[9, 9], [9, 9]],
        "d": [b"\0", "é".encode()],
    }


@pytest.mark.parametrize(
    ("form", "value", "message"),
    [
        (FixedLen([2], "int64", 0), EMPTY, r"has 0 values, but the shape \(2,\) takes 2"),
        (FixedLen([2], "int64"), list(range(500)), "has 500 values"),
        (FixedLen([2], "int64"), [1.0, 2.0], "holds float32, not int64"),
        (Ragged("int64"), np.array([], np.float32), "holds float32, not int64"),
        (VarLen("int64"), b"", "holds bytes, not int64"),
        (FixedLenSequence([2], "int64", True), [1, 2, 3], "has 3 values, not a multiple of 2"),
        (Ragged("int64", partitions=[UniformRowLength(2)]), [1], "has 1 values, which do not make rows of 2"),
    ],
)
def test_errors_name_the_record_and_the_feature(form, value, message):
    with invalid(f"record 1 of the batch: feature 'x' {message}"):
        parse(form, {"x": [1, 2]}, {"x": value})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: FixedLen((), "float64"), "dtype"),
        (lambda: FixedLen([-1], "int64"), "unknown sizes"),
        (lambda: FixedLen([3], "int64", [1, 2]), "does not fill"),
        (lambda: FixedLen((), "int64", 1.5), "float cannot be held as int64"),
        (lambda: FixedLenSequence((), "bytes", pad=0), "int cannot be held as bytes"),
        (lambda: Sparse(["i", "j"], "v", "int64", 3), "one size for each"),
        (lambda: Ragged("int64", partitions=["lengths"]), "partitions are"),
        (lambda: ParseExample({"x": "int64"}), "forms such as"),
        (lambda: ParseExample({"x": FixedLenSequence((), "int64")}), "allow_missing"),
        (lambda: ParseSequenceExample({}, {"x": FixedLen((), "int64")}), "must be FixedLenSequence"),
    ],
)
def test_bad_specifications_are_refused_at_once(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_concatenated_examples_merge_and_the_last_entry_wins():
    record = encode_example({"a": 1.5, "b": 2}) + encode_example({"a": 3})
    assert ParseExample(dict.fromkeys("ab", FixedLen((), "int64")))(record) == {"a": 3, "b": 2}


MARKS = {
    RowLengths: lambda lengths: lengths,
    RowLimits: lambda lengths: [*itertools.accumulate(lengths)],
    RowSplits: lambda lengths: [0, *itertools.accumulate(lengths)],
    RowStarts: lambda lengths: [0, *itertools.accumulate(lengths)][:-1],
    ValueRowIds: lambda lengths: [row for row, length in enumerate(lengths) for _ in range(length)],
}


def cut(kind, marks, values):
    """The rows for which `kind` would hold `marks`, found by trying all; None if there are none."""
    for count in range(6):
        for ends in itertools.combinations_with_replacement(range(len(values) + 1), count):
            rows = [values[start:end] for start, end in itertools.pairwise([0, *ends])]
            if sum(map(len, rows)) == len(values) and MARKS[kind]([len(row) for row in rows]) == marks:
                return rows
    return [] if not marks and not values else None


@pytest.mark.parametrize("kind", MARKS)
def test_a_partition_is_accepted_exactly_when_it_fits(kind):
    form = Ragged("int64", value_key="v", partitions=[kind("p")])
    neighbour = {"v": [7, 8, 9], "p": MARKS[kind]([2, 0, 1])}
    for size, count in itertools.product(range(3), range(4)):
        for marks in map(list, itertools.product(range(-1, 4), repeat=count)):
            values = list(range(size))
            examples = neighbour, {"v": values, "p": marks}, neighbour
            if (rows := cut(kind, marks, values)) is None:
                with invalid(f"record 1 of the batch: feature 'v' has {size} values, which {kind.__name__}"):
                    parse(form, *examples)
            else:
                assert parse(form, *examples).tolist() == [[[7, 8], [], [9]], rows, [[7, 8], [], [9]]]


@pytest.mark.parametrize("kind", MARKS)
def test_huge_marks_neither_wrap_round_nor_take_memory(kind):
    with invalid("does not fit"):
        parse(Ragged("int64", partitions=[kind("p")]), {"x": [1, 2, 3, 4], "p": [2**62] * 3 + [2**62 + 4]})


def test_partitions_nest_outermost_first():
    example = {"x": range(8), "outer": [2, 0, 1], "inner": [0, 1, 1, 4]}
    form = Ragged("int64", partitions=[RowLengths("outer"), RowSplits("inner"), UniformRowLength(2)])
    expected = [[[[0, 1]], []], [], [[[2, 3], [4, 5], [6, 7]]]]
    assert parse(form, example, {}, example).tolist() == [expected, [], expected]
    assert ParseExample({"x": form})(encode_example(example))["x"].tolist() == expected
    form = Ragged("int64", partitions=[UniformRowLength(2), RowLengths("n")])
    assert parse(form, {"x": [1, 2, 3], "n": [1, 0, 2, 0]}).tolist() == [[[[1], []], [[2, 3], []]]]


def test_sparse_sorts_and_checks_its_indices():
    form, example = (
        Sparse(["i", "j"], "v", "float32", [3, 5]),
        {"i": [2, 0, 0], "j": [0, 4, 1], "v": [1.0, 2, 3]},
    )
    assert parts(parse(form, {}, example)) == ([[1, 0, 1], [1, 0, 4], [1, 2, 0]], [3, 2, 1], [2, 3, 5])
    assert parts(ParseExample({"x": form})(encode_example(example))["x"]) == (
        [[0, 1], [0, 4], [2, 0]],
        [3, 2, 1],
        [3, 5],
    )
    assert parse(Sparse("j", "v", "float32", 5, already_sorted=True), example).values.tolist() == [1, 2, 3]
    with invalid("record 1 of the batch: feature 'j' has the index 5, but the size is 5"):
        parse(form, example, example | {"j": [0, 5, 1]})
    with invalid("record 1 of the batch: feature 'i' is not as long as 'v'"):
        parse(form, example, example | {"i": [0]})


SEQUENCES = [
    encode_sequence_example(
        {"id": 1}, {"xy": [[1, 2], [3, 4]], "words": [["a", "b"], [], ["c"]], "tag": ["t"]}
    ),
    encode_sequence_example({}, {"xy": [[5, 6]]}),
]


def test_sequence_examples():
    lists = {
        "xy": FixedLenSequence([2], "int64"),
        "tag": FixedLenSequence((), "bytes", allow_missing=True),
        "words": Ragged("bytes"),
    }
    parser = ParseSequenceExample({"id": FixedLen((), "int64", -1)}, lists)
    context, found, lengths = parser(SEQUENCES)
    assert context["id"].tolist() == [1, -1]
    assert found["xy"].tolist() == [[[1, 2], [3, 4]], [[5, 6], [0, 0]]]
    assert found["tag"].tolist() == [[b"t"], [b""]]
    assert {name: length.tolist() for name, length in lengths.items()} == {"xy": [2, 1], "tag": [1, 0]}
    assert (found["words"].row_splits.tolist(), found["words"].values.row_splits.tolist()) == (
        [0, 3, 3],
        [0, 2, 2, 3],
    )
    one = parser(SEQUENCES[1])
    assert (one.context, one.feature_lists["xy"].tolist(), one.lengths) == (
        {"id": -1},
        [[5, 6]],
        {"xy": 1, "tag": 0},
    )
    sparse = ParseSequenceExample({}, {"words": VarLen("bytes")})(SEQUENCES).feature_lists["words"]
    assert parts(sparse) == ([[0, 0, 0], [0, 0, 1], [0, 2, 0]], [b"a", b"b", b"c"], [2, 3, 2])


def test_sequence_errors():
    with invalid("record 1 of the batch: feature list 'tag' is missing"):
        ParseSequenceExample({}, {"tag": FixedLenSequence((), "bytes")})(SEQUENCES)
    with invalid("record 1 of the batch: step 1 of feature list 'words' has 0 values"):
        ParseSequenceExample({}, {"words": FixedLenSequence([2], "bytes", True)})(SEQUENCES[::-1])
    with invalid("the record: feature 'id' has 0 values"):
        ParseSequenceExample({"id": FixedLen((), "int64", 0)})(encode_sequence_example({"id": KINDLESS}, {}))


def test_partitions_of_feature_lists_apply_to_each_step():
    parser = ParseSequenceExample({}, {"v": Ragged("int64", partitions=[RowLengths("n")])})
    record = encode_sequence_example({}, {"v": [[1, 2, 3], [4]], "n": [[2, 1], [0, 1]]})
    assert parser([record, b""]).feature_lists["v"].tolist() == [[[[1, 2], [3]], [[], [4]]], []]
    with invalid("record 1 of the batch: feature 'v' and its partition 'n' differ in their steps"):
        parser([record, encode_sequence_example({}, {"v": [[1]]})])


@given(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=5), st.integers(-6, 6), st.integers(-6, 6))
def test_a_ragged_array_slices_as_a_list(rows, start, stop):
    ragged = parse(Ragged("int64"), *({"x": row} for row in rows))
    assert ragged[start:stop].tolist() == rows[start:stop]
    assert [row.tolist() for row in ragged] == [ragged[i].tolist() for i in range(-len(rows), 0)] == rows
