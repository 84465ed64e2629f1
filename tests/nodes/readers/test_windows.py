"""What is done to save memory on long input gives the same as what is done on short input."""

from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.engine import Carrier, StatusError
from headrace.nodes import ReadCsv, ReadJsonl, ReadLines
from headrace.nodes.readers import csv_cells, cutting, line_ends, text


def outcome(make):
    """The items and the errors of the rows that were skipped, or else the error."""
    try:
        with Carrier(make(), inline=True, max_errors=None) as carrier:
            items = repr(list(carrier))
        with Carrier(make(), inline=True, max_errors=None) as carrier:
            return items, [str(letter.error) for letter in carrier.run().dead_letters]
    except StatusError as error:
        return str(error)


@settings(max_examples=max(300, settings().max_examples))
@given(
    st.sampled_from(
        [
            (ReadCsv, "a,b\n", {"skip_lines": 0, "delimiter": ","}),
            (ReadCsv, "a, b\n", {"skip_lines": 0, "delimiter": ","}),
            (ReadCsv, "a,b\n", {"skip_lines": 0, "delimiter": ",", "quoted": False}),
            (ReadJsonl, "", {"columns": ["a"]}),
            (ReadLines, "", {}),
        ]
    ),
    st.lists(st.sampled_from([*'",, \r\n\né1', '"x"', '""', "1,2\n", '{"a": 1}\n']), max_size=25).map(
        "".join
    ),
    st.sampled_from([{}, {"batch_size": 2}, {"batch_size": 2, "shard": (1, 2)}]),
    st.integers(1, 9),
)
def test_tiny_limits_change_nothing(tmp_path_factory, reader, body, options, size):
    kind, header, own = reader
    (path := tmp_path_factory.getbasetemp() / "windows").write_bytes((header + body).encode())

    def make():
        return kind(path, on_error="skip", **own, **options)

    usual = outcome(make)
    with (
        mock.patch.multiple(text, _WINDOW_BYTES=size, _MOST_RECORDS=0, ROWS_AT_ONCE=size),
        mock.patch.object(line_ends, "_STEP_BYTES", size),
        mock.patch.object(csv_cells, "_LONG_BYTES", size - 1),
        mock.patch.object(cutting, "_MOST_BLANK_BYTES", size),
    ):
        assert outcome(make) == usual
