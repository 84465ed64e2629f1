import json

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from headrace.scripts.cli import main
from headrace.storage.notation import parse_mapping, spell_row, typed


@pytest.fixture
def attrs(tmp_path):
    def run(command, *arguments, fails=False):
        result = CliRunner().invoke(main, ["attrs", command, str(tmp_path / "store"), *arguments])
        assert result.exit_code == fails and isinstance(result.exception, SystemExit | None), result.output
        return json.loads(result.output) if "--json" in arguments else result.output

    return run


def test_changes_and_queries(attrs):
    assert (
        attrs("add", "h1:java(String)=8,ssd,cores=16,GPU=nvidia #skipped\r\nh2:os=linux", "h3:cores=4") == ""
    )
    assert attrs("list") == 'h1:GPU=nvidia,cores=16,java="8",ssd\nh2:os=linux\nh3:cores=4\n'
    assert attrs("hosts", "AND(GPU=nvidia:cores>=16)") == "h1\n"
    assert attrs("list", "--by", "attribute", "--key", "cores") == "cores:h1=16,h3=4\n"
    assert attrs("list", "h1", "--types", "--key", "java") == "java(string)\n"
    assert attrs("add", "h2:java=11,fast=true", "--json") == {
        "h2": {"os": "linux", "java": "11", "fast": True}
    }
    attrs("remove", "h1:java,ssd=ignored")
    attrs("replace", "h2:", "h3:os=bsd")
    attrs("replace", "h3:rack=7", "--prefix", "acme.org")
    assert attrs("list", "--json") == {
        "h1": {"GPU": "nvidia", "cores": 16},
        "h2": {},
        "h3": {"os": "bsd", "acme.org/rack": 7},
    }
    assert attrs("hosts", "--json") == ["h1", "h2", "h3"]


def test_a_byte_order_mark_is_no_part_of_the_first_host(attrs):
    assert attrs("add", "\ufeffh1:a=1\r\n", "--json") == {"h1": {"a": 1}}


def test_only_what_reads_back_the_same_becomes_a_number(attrs):
    assert attrs("add", "a:v=1.9,zip=007,n=-1.5,id=99999999999999999999999 b:v=1.10", "--json") == {
        "a": {"v": "1.9", "zip": "007", "n": -1.5, "id": "9" * 23},
        "b": {"v": "1.10"},
    }


@pytest.mark.parametrize(
    ("command", "mapping", "cause"),
    [
        ("add", "#nothing", "empty"),
        ("add", "h2", "names no host"),
        ("add", ":a=1", "a host must be"),
        ("add", "h2:=1", "no attribute name"),
        ("add", "h2:a(string=1", "cannot read"),
        ("add", "h2:a(date)=1", "unknown type"),
        ("add", "h2:", "no attributes"),
        ("add", "h2:a=1,a=2", "twice"),
        ("add", "h2:a=1 h2:b=2", "twice"),
        ("add", "h2:a=b=c", "cannot read"),
        ("add", "h2:a=b:c", "cannot read"),
        ("add", "h2:a=1 h3:cores=many", "is a number"),
        ("add", "h2:cores=1.10", "cores(number)=1.10"),
        ("add", "h2:reported/a=1", "never stored"),
        ("remove", "h1:cores,absent", "has no 'absent'"),
        ("replace", "h1:x/a=1", "prefix"),
        ("replace", "h2:a=1 --fail-on-unknown-hosts", "unknown"),
    ],
)
def test_a_refusal_names_the_cause_and_changes_nothing(attrs, command, mapping, cause):
    attrs("add", "h1:cores=4")
    assert cause in attrs(command, *mapping.split(), fails=True)
    assert attrs("list") == "h1:cores=4\n"


def test_a_mistyped_directory_is_no_empty_store(attrs, tmp_path):
    assert "no attribute store" in attrs("hosts", fails=True)
    assert not list(tmp_path.iterdir())


scalars = st.text() | st.sampled_from(["1", "true", "1.10"]) | st.booleans() | st.integers(-(2**63), 2**63)


@given(st.text(min_size=1).filter(lambda host: host == host.strip()), scalars | st.floats(-1e300, 1e300))
def test_what_is_listed_can_be_added_again(host, value):
    line = spell_row(host, {"a": value, "x/b": value})
    assert line.isprintable()
    assert repr(typed(parse_mapping(line), {})) == repr({host: {"a": value, "x/b": value}})
