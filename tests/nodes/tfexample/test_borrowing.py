import numpy as np

from headrace.nodes import FixedLen, FixedLenSequence, ParseExample, Ragged, VarLen, encode_examples


def test_no_result_is_a_view_of_the_borrowed_records():
    columns = {"n": np.arange(4), "x": np.ones((4, 2), np.float32), "s": np.array([b"ab"] * 4, object)}
    records = encode_examples(columns)
    for form in Ragged, VarLen, lambda dtype: FixedLenSequence((), dtype, allow_missing=True):
        spec = {"n": FixedLen((), "int64"), "x": form("float32"), "s": form("bytes")}
        lent = type(records)(records.data.copy(), records.offsets.copy())
        (batch,) = ParseExample(spec).process(lent)
        before = repr(batch)
        lent.data[:] = lent.offsets[:] = 0
        assert repr(batch) == before
