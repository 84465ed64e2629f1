import numpy as np
import pytest

from headrace.engine import StatusError
from headrace.nodes.tfexample import (
    FixedLen,
    ParseExample,
    Ragged,
    encode_example,
    encode_examples,
    encode_sequence_example,
)


def test_known_bytes():
    assert encode_example({"val": 123}).hex(" ") == "0a 0e 0a 0c 0a 03 76 61 6c 12 05 1a 03 0a 01 7b"
    assert encode_example({"f": [1.5]}).hex(" ") == "0a 0f 0a 0d 0a 01 66 12 08 12 06 0a 04 00 00 c0 3f"


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        (True, "int64", [1]),
        (np.uint8(200), "int64", [200]),
        (-(2**63), "int64", [-(2**63)]),
        (np.arange(80).reshape(2, 40).T, "int64", np.arange(80).reshape(2, 40).T.ravel().tolist()),
        (np.array([1, 2], ">i4"), "int64", [1, 2]),
        ([1, 2.5], "float32", [1, 2.5]),
        (np.array([[1, 2], [3, 4]], "f8", order="F"), "float32", [1, 2, 3, 4]),
        (float("-inf"), "float32", [float("-inf")]),
        (["é", b"x\0"], "bytes", [b"\xc3\xa9", b"x\0"]),
        (np.array(["a", "bc"]), "bytes", [b"a", b"bc"]),
        (bytearray(b"ab"), "bytes", [b"ab"]),
        (None, "bytes", []),
    ],
)
def test_values_give_the_type(value, dtype, expected):
    assert ParseExample({"x": Ragged(dtype)})(encode_example({"x": value}))["x"].tolist() == expected


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (2**63, None, "too large"),
        (np.array([2**63], np.uint64), None, "too large"),
        (1e39, None, "too large"),
        (np.array([1e39]), None, "too large"),
        (1.5, "int64", "float cannot be held as int64"),
        ("1", "int64", "cannot be held as int64"),
        ([1, "a"], None, "int and str"),
        ([1, None], None, "NoneType"),
        ([[1], [2, 3]], None, "list"),
        ({"nested": 1}, None, "dict"),
        (np.datetime64(1, "ns"), None, "datetime64"),
        (np.array([1], "m8[ns]"), None, "timedelta64"),
        (np.ma.array([1, 2], mask=[0, 1]), None, "masked"),
    ],
)
def test_what_would_change_a_value_is_refused(value, dtype, message):
    dtypes = dtype and {"x": dtype}
    for encode in (
        lambda: encode_example({"x": value}, dtypes),
        lambda: encode_examples({"x": [value]}, dtypes),
        lambda: encode_sequence_example({}, {"x": [value]}, dtypes),
    ):
        with pytest.raises(StatusError, match=f"INVALID_ARGUMENT: cannot encode feature 'x': .*{message}"):
            encode()


def test_a_batch_gives_the_bytes_of_its_rows():
    columns = {
        "strided": np.arange(-3, 3)[::2],
        "grid": np.arange(12, dtype=np.float32).reshape(2, 2, 3).T,
        "every other": np.arange(6, dtype=np.float32)[::2],
        "none": np.empty((3, 0), np.int64),
        "flag": np.array([True, False, True]),
        "text": np.array(["a", "", "é" * 100]),
        "blob": np.array([b"\0", b"", "b"], object),
        "holes": np.ma.array([1, 2, 3], mask=[0, 1, 0]),
        "lists": np.array([[1], None, [2, 3]], object),
        "whole": np.arange(3),
    }
    rows = [{name: column[i] for name, column in columns.items()} for i in range(3)]
    records = encode_examples(columns, {"whole": "float32"})
    assert records == [encode_example(row, {"whole": "float32"}) for row in rows]
    parsed = ParseExample({"holes": FixedLen((), "int64", -1), "whole": FixedLen((), "float32")})(records)
    assert (parsed["holes"].tolist(), parsed["whole"].tolist()) == ([1, -1, 3], [0, 1, 2])
    assert encode_examples({name: column[:0] for name, column in columns.items()}) == []


def test_what_is_not_a_batch_is_refused():
    with pytest.raises(StatusError, match="unequal lengths"):
        encode_examples({"a": [1], "b": np.arange(2)})
    for column in ("text", 3, np.array(3)):
        with pytest.raises(StatusError, match="feature 'a': a batch holds"):
            encode_examples({"a": column})
    with pytest.raises(StatusError, match="sequence of steps"):
        encode_sequence_example({}, {"a": "text"})
