import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.engine import Carrier, Code, StatusError
from headrace.nodes import ReadTFRecord
from headrace.nodes.tfexample.records import Records, frame

payloads = st.lists(st.binary(max_size=40), max_size=6)


def checksum(data):
    """The definition, a bit at a time."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
    crc ^= 0xFFFFFFFF
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


def header(size):
    return size.to_bytes(8, "little") + checksum(size.to_bytes(8, "little"))


@pytest.fixture(scope="module")
def read_all(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "f"

    def read_all(stream, into, **options):
        path.write_bytes(stream)
        with Carrier(ReadTFRecord(path, **options), inline=True) as carrier:
            for record in carrier:
                into.append(record)
        return into

    return read_all


def test_known_bytes():
    assert frame([b""]).hex() == "000000000000000029039807d8ea82a2"
    assert frame([b"abc"]).hex() == "0300000000000000b099490e6162636e57f121"
    assert frame([b"123456789"])[-4:] == (0xC78AB0E5).to_bytes(4, "little")


@given(payloads)
def test_framing_follows_the_definition_and_reads_back(read_all, records):
    stream = b"".join(header(len(record)) + record + checksum(record) for record in records)
    assert frame(records) == stream
    assert read_all(stream, []) == records


def test_a_processor_without_a_crc_instruction_gives_the_same_bytes(tmp_path):
    code = (
        "from headrace.nodes.tfexample.records import frame; print(frame([bytes(range(256)) + b'abc']).hex())"
    )
    plain = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=plain, text=True)
    assert printed.strip() == frame([bytes(range(256)) + b"abc"]).hex()


def test_every_flipped_bit_and_every_cut_is_data_loss_after_the_records_before_it(read_all):
    records = [b"first", b"", b"the third record"]
    stream, starts = bytes(frame(records)), [0, 21, 37]
    for at in range(len(stream)):
        damaged = [stream[:at] + bytes([stream[at] ^ 1 << bit]) + stream[at + 1 :] for bit in range(8)]
        sound = sum(start <= at for start in starts) - 1
        for bad in damaged if at in starts else [*damaged, stream[:at]]:
            got = []
            with pytest.raises(
                StatusError, match=f"f is cut or damaged at offset {starts[sound]}:"
            ) as raised:
                read_all(bad, got)
            assert (raised.value.code, got) == (Code.DATA_LOSS, records[:sound])


def test_an_unfinished_record_waits_for_more_bytes(read_all, monkeypatch):
    monkeypatch.setattr(ReadTFRecord, "piece_bytes", 5)
    assert read_all(frame([b"abc", b"defgh"]), []) == [b"abc", b"defgh"]


@pytest.mark.parametrize("size", [101, 2**63 - 1, 2**63, 2**64 - 1])
def test_a_length_past_the_limit_is_refused_from_the_header_alone(read_all, size):
    with pytest.raises(StatusError, match="offset 0 is longer than max_record_bytes=100") as raised:
        read_all(header(size), [], max_record_bytes=100)
    assert raised.value.code == Code.RESOURCE_EXHAUSTED
    assert read_all(frame([bytes(100)]), [], max_record_bytes=100) == [bytes(100)]


@given(payloads, payloads, st.slices(8))
def test_records_behave_as_a_list(first, second, part):
    both = Records.pack(first) + Records.pack(second)
    expected = first + second
    assert list(both) == expected
    assert [both[i] for i in range(-len(both), len(both))] == expected * 2
    assert list(pickle.loads(pickle.dumps(both[part]))) == expected[part]
    assert Records.concatenate([both[:1], both[1:3], both[3:]]) == expected
    with pytest.raises(IndexError):
        both[len(both)]


@pytest.mark.parametrize("offsets", [[], [1, 3], [0, 4], [0, 9, 3], [0, -1, 3], [[0, 3]]])
def test_offsets_that_leave_the_data_are_refused(offsets):
    with pytest.raises(ValueError, match="offsets"):
        Records(b"abc", offsets)
    changed = Records(b"abc", [0, 3])
    changed.offsets = np.array(offsets)
    with pytest.raises(ValueError, match="offsets"):
        frame(changed)


@pytest.mark.parametrize("record", ["text", 3, None])
def test_only_bytes_are_records(record):
    with pytest.raises(TypeError, match=f"not {type(record).__name__}"):
        frame([record])
