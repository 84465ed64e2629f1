import csv
import dataclasses
import datetime
import decimal
import gzip
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SHARED, collect

from headrace.engine import Carrier, Code, GraphError, StatusError
from headrace.nodes import Columns, ReadCsv, Source, WriteCsv

TYPES = {"id": int, "price": float}
CLEAN = 'id,name,price\n1,007,1.5\n2,"Bö, ""Jr""",-5\n3,,2e3\n'
ROWS = [
    {"id": 1, "name": "007", "price": 1.5},
    {"id": 2, "name": 'Bö, "Jr"', "price": -5.0},
    {"id": 3, "name": "", "price": 2000.0},
]
SEMICOLONS = 'id;name;price\n1;007;1.5\n2;"Bö, ""Jr""";-5\n3;;2e3\n'


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    path = tmp_path_factory.mktemp("csv") / "table.csv"

    def save(text):
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return save


def read(path, **options):
    return collect(ReadCsv(path, **options), inline=True)


def outcome(reader):
    """The rows, and the errors of those that were skipped."""
    with Carrier(reader, inline=True, max_errors=None) as carrier:
        items = list(carrier)
    with Carrier(reader, inline=True, max_errors=None) as carrier:
        letters = carrier.run().dead_letters
    return items, [letter.error for letter in letters]


class ByArrow(ReadCsv):
    uses_arrow = True


class ByLine(ReadCsv):
    def parse_all(self, block):
        return None


class InCrumbs(ReadCsv):
    piece_bytes = 4

    def read_header(self, block, final):
        """As from a first piece of the usual size."""
        whole = dataclasses.replace(block, buffer=Path(block.name).read_bytes())
        header = super().read_header(whole, final=True)
        return header if len(block.data) >= header[1] else None


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.rstrip(),
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        SEMICOLONS.replace(";", "|"),
        "sep=;\n" + SEMICOLONS,
        "\n\n" + CLEAN.replace("\n", "\n\n  \n,,\n"),
        "Sales of 2024\n" + CLEAN,
        "Sales of 2024,,\n,,\n" + CLEAN,
        "Sales, 2024\n\n" + SEMICOLONS,
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",\n").replace("price,", "price"),
        "Price\n" + CLEAN,
        "".join("," + line for line in CLEAN.splitlines(keepends=True)),
        SEMICOLONS.replace(";", ", "),
        CLEAN.replace("id,name,price", '"id", name ,"price"'),
    ],
)
def test_files_as_people_save_them_read_like_the_clean_one(save, text):
    assert read(save(text), types=TYPES) == ROWS
    assert [batch.rows() for batch in read(save(text), types=TYPES, batch_size=2)] == [ROWS[:2], ROWS[2:]]
    assert read(save(text)) == list(csv.DictReader(io.StringIO(CLEAN)))


def test_the_names_that_the_user_gives_tell_the_header(save):
    assert read(save("Author,Ann\nMonth,May\n" + CLEAN), types=TYPES) == ROWS
    assert read(save(CLEAN.replace("id,", "ID,")), types=TYPES) == ROWS
    assert read(save("Price\n" + CLEAN), types={"price": float})[0]["price"] == 1.5


def test_one_column_is_not_taken_for_a_title(save):
    assert read(save("tags\na;b\nc\nd\n")) == [{"tags": "a;b"}, {"tags": "c"}, {"tags": "d"}]


@pytest.mark.parametrize(
    ("text", "cause", "fix", "last"),
    [
        ("name\nDoe, Jo\nRoe, Al\n", "skip_lines=1", {"delimiter": ";"}, {"name": "Roe, Al"}),
        ("By,Ann\na,b,c\nd,e,f\n", "skip_lines=1", {"skip_lines": 1}, {"a": "d", "b": "e", "c": "f"}),
        ("a;b,c\n1;2,3\n", "pass delimiter=", {"delimiter": ";"}, {"a": "1", "b,c": "2,3"}),
        ('a\tb\n"Hi" she said\t2\n', "quoted=False", {"quoted": False}, {"a": '"Hi" she said', "b": "2"}),
        ("a,a\n1,2\n", "two columns named 'a'", {"skip_lines": 1, "names": ["a", "b"]}, {"a": "1", "b": "2"}),
        (
            "a,,c\n1,2,3\n",
            "no name for column 2",
            {"skip_lines": 1, "names": list("abc")},
            {"a": "1", "b": "2", "c": "3"},
        ),
        ("a,b\né,2\n".encode("cp1252"), "line 2.*encoding=", {"encoding": "cp1252"}, {"a": "é", "b": "2"}),
        ("é,b\n1,2\n".encode("cp1252"), "line 1.*encoding=", {"encoding": "cp1252"}, {"é": "1", "b": "2"}),
        ("a\tb\né\t2\n".encode("utf-16"), "encoding='utf-16'", {"encoding": "utf-16"}, {"a": "é", "b": "2"}),
        (
            gzip.compress(b"a,b\n1,2\n", mtime=0),
            "compression='gzip'",
            {"compression": "gzip"},
            {"a": "1", "b": "2"},
        ),
    ],
)
def test_an_unclear_file_gets_a_message_and_an_option_settles_it(save, text, cause, fix, last):
    with pytest.raises(StatusError, match=rf"table\.csv.*{cause}"):
        read(save(text))
    assert read(save(text), **fix)[-1] == last


@pytest.mark.parametrize("text", ["", "\n\n", "id,price", "id,price\n", "\ufeff"])
def test_a_file_without_rows(save, text):
    assert read(save(text), types=TYPES) == []


def test_types(save):
    types = {
        "n": int | None,
        "ok": bool,
        "day": datetime.date,
        "cost": decimal.Decimal,
        "x": np.float32,
        "tags": str.split,
    }
    path = save("n;ok;day;cost;x;tags\n5.0;TRUE;2024-01-31;1,10;0,5;a b\n;0;2024-02-01;2;1;c d\n")
    first, second = read(path, types=types, decimal=",")
    day, cost = datetime.date(2024, 1, 31), decimal.Decimal("1.10")
    assert first == {"n": 5, "ok": True, "day": day, "cost": cost, "x": 0.5, "tags": ["a", "b"]}
    assert (second["n"], second["ok"]) == (None, False)
    (batch,) = read(path, types=types, decimal=",", batch_size=9)
    assert isinstance(batch, Columns)
    assert batch.rows() == [first, second]
    assert [column.dtype for column in batch.values()] == [np.int64, bool, object, object, np.float32, object]
    with pytest.raises(StatusError, match="decimal=','"):
        read(path, types={"x": float})


def test_columns_are_picked_in_the_order_given_and_must_exist(save):
    assert list(read(save(CLEAN), columns=["price", "id"])[0].items()) == [("price", "1.5"), ("id", "1")]
    with pytest.raises(StatusError, match=r"no column 'cost'.*\['id', 'name', 'price'\]"):
        read(save(CLEAN), types={"cost": float})


@pytest.mark.parametrize(
    "options",
    [{"types": {"a": "int"}}, {"columns": "id"}, {"delimiter": "::"}, {"encoding": "?"}, {"decimal": ""}],
)
def test_wrong_options_are_refused_at_once(save, options):
    with pytest.raises(GraphError, match="ReadCsv"):
        ReadCsv(save(CLEAN), **options)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("x,b,1", "column 'id': cannot read 'x' as int"),
        ("4,b,", r"column 'price': the value is missing.*float \| None"),
        ("4,b", "column 'price': the row has 2 of the header's 3 fields"),
        ("4,b,1,1", "column 4: the row has 4 fields"),
        ('4,"b"c,1', "column 'name': text follows the quote"),
    ],
)
def test_a_bad_row_names_its_place_and_follows_on_error(save, row, message):
    path = save(f'Title\n\nid,name,price\n1,"two\nlines",1\n\n{row}\n5,e,1\n')
    seen = []
    with (
        pytest.raises(StatusError, match=rf"table\.csv, line 7, {message}") as caught,
        Carrier(ReadCsv(path, types=TYPES), inline=True) as carrier,
    ):
        seen.extend(row["name"] for row in carrier)
    assert (caught.value.code, seen) == (Code.INVALID_ARGUMENT, ["two\nlines"])
    rows, errors = outcome(ReadCsv(path, types=TYPES, on_error="skip"))
    assert ([row["id"] for row in rows], len(errors)) == ([1, 5], 1)
    batches = read(path, types=TYPES, on_error="skip", batch_size=2)
    assert [batch["id"].tolist() for batch in batches] == [[1], [5]]


def test_an_int_too_large_for_a_batch_is_a_bad_row(save):
    path = save(f"id,price\n{2**63},1\n")
    assert read(path, types=TYPES)[0]["id"] == 2**63
    with pytest.raises(StatusError, match=r"line 2, column 'id'.*int64"):
        read(path, types=TYPES, batch_size=1)


@pytest.mark.parametrize(
    ("text", "offset"), [("a,b\n1,2\n3", 9), ('a,b\n1,2\n3,"x\ny', 8), ('a,"b\n1,2\n', 0)]
)
def test_a_file_cut_inside_a_row_is_data_loss(save, text, offset):
    with pytest.raises(StatusError, match=rf"table\.csv.*offset {offset}") as caught:
        read(save(text))
    assert caught.value.code == Code.DATA_LOSS


def test_a_quote_inside_a_field_is_text_and_fields_may_be_long(save):
    long, limit = "x\n" * 100_000, csv.field_size_limit()
    assert read(save(f'a,b\n5" disk,1\n"{long}",2\n')) == [{"a": '5" disk', "b": "1"}, {"a": long, "b": "2"}]
    assert csv.field_size_limit() == limit


def test_a_header_below_the_first_piece_and_rows_across_pieces(save):
    rows = [{"n": str(n), "text": f"line\n{n}"} for n in range(60_000)]
    text = (" " * 99 + "\n") * 6000 + "n,text\n" + "".join(f'{row["n"]},"{row["text"]}"\r\n' for row in rows)
    assert read(save(text)) == rows
    with pytest.raises(StatusError, match="line 126002, column 'text'"):
        read(save(text + "oops\n"))


cells = st.text(' ,;"\r\n\tab1é\0', max_size=5)


@given(st.lists(st.tuples(cells, cells, cells), max_size=8), st.sampled_from([ReadCsv, ByArrow, InCrumbs]))
def test_reads_what_the_csv_module_writes(save, rows, kind):
    text = io.StringIO()
    csv.writer(text).writerows([("a", "b", "c"), *rows])
    expected = [dict(zip("abc", row, strict=True)) for row in rows if "".join(row).strip(" \t")]
    assert collect(kind(save(text.getvalue()), delimiter=",", skip_lines=0), inline=True) == expected


numbers = st.sampled_from(
    [
        "1",
        "-0",
        "+2",
        " 3",
        "0x1F",
        "1_0",
        "1.0",
        "1e3",
        ".5",
        "nan",
        "nan(1)",
        "-inf",
        "",
        '""',
        '"4"',
        "9" * 19,
        "NA",
    ]
)
lines = st.tuples(numbers, numbers, cells).map(",".join) | st.text('",1a\r\n ', max_size=8)


@given(st.lists(lines, max_size=6), st.sampled_from([None, 2]), st.sampled_from([int, int | None]))
def test_all_ways_of_parsing_agree_on_any_text(save, lines, batch_size, kind):
    path = save("\n".join(["a,b,c", *lines]))
    options = {"types": {"a": kind, "b": float}, "batch_size": batch_size, "on_error": "skip", "name": "r"}
    results = set()
    for way in (ByLine, ReadCsv, ByArrow, InCrumbs):
        try:
            items = collect(way(path, delimiter=",", skip_lines=0, **options), inline=True)
            results.add(repr([item.rows() for item in items] if batch_size else items))
        except StatusError as error:
            results.add(str(error))
    assert len(results) == 1


def test_the_round_trip_through_write_csv(tmp_path):
    texts = ["=1+1", "-5", "'=x", "@home", "'plain", "007", "a\r\nb", "", " "]
    rows = [{"=a": text, "b": text} for text in texts]
    Carrier(Source(rows) | WriteCsv(tmp_path / "out"), inline=True).run()
    assert read(tmp_path / "out", unguard_formulas=True) == rows
    assert read(tmp_path / "out")[0] == {"'=a": "'=1+1", "b": "'=1+1"}


def test_the_public_items_read_as_the_csv_module_reads_them():
    path = SHARED / "data/interactions/items.csv.gz"
    if not path.exists():
        pytest.skip("the public data is absent")
    with gzip.open(path, "rt", newline="") as file:
        assert read(path) == list(csv.DictReader(file))


@pytest.mark.parametrize(
    "text", ["metric,value\ncount,3\nprice,5\nweight,7\n", "word\nthe\nlow\nprice\nof\n"]
)
def test_a_row_that_holds_a_wanted_name_is_not_taken_for_the_header(save, text):
    with pytest.raises(StatusError, match=r"no column 'price'; the header in line 1.*skip_lines"):
        read(save(text), columns=["price"])


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_number_too_large_for_a_narrow_float_is_a_bad_row(save, batch_size):
    with pytest.raises(StatusError, match=r"line 3, column 'x'.*70000.*float16"):
        read(save("x\ninf\n70000\n"), types={"x": np.float16}, batch_size=batch_size)


@pytest.mark.parametrize("kind", [ByLine, ReadCsv, ByArrow])
@pytest.mark.parametrize("types", [None, TYPES])
@pytest.mark.parametrize(
    "text", [CLEAN, "\ufeff" + CLEAN.replace("\n", "\r\n"), CLEAN.replace("name", '"na\nme"')]
)
def test_the_header_of_a_joined_file_is_a_bad_row(save, kind, types, text):
    once = read(save(text), types=types)
    with pytest.raises(StatusError, match=r"table\.csv, line [56]: this line repeats the header"):
        collect(kind(save(text * 2), types=types), inline=True)
    assert collect(kind(save(text * 2), types=types, on_error="skip"), inline=True) == once * 2


def test_a_row_may_look_like_the_header(save):
    assert read(save("word\nword\n")) == [{"word": "word"}]
    assert read(save("a,b\naa,b\n")) == [{"a": "aa", "b": "b"}]
    assert read(save("a,b\na,b\n"), names=["a", "b"], skip_lines=1) == [{"a": "a", "b": "b"}]


@pytest.mark.parametrize("options", [{}, {"skip_lines": 1}])
def test_a_title_need_not_be_utf_8(save, options):
    assert read(save("Übersicht\na,b\n1,2\n".encode("cp1252")), **options) == [{"a": "1", "b": "2"}]
