"""The parser and the encoder against the protobuf library, on valid and on damaged bytes."""

import ctypes
import mmap
import struct

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from hypothesis import given
from hypothesis import strategies as st

from headrace.engine import Code, StatusError
from headrace.nodes.tfexample import (
    ParseExample,
    ParseSequenceExample,
    Ragged,
    Records,
    encode_example,
    encode_examples,
    encode_sequence_example,
)
from headrace.nodes.tfexample.framing import walk
from headrace.nodes.tfexample.records import frame, unframe

DTYPES = ["bytes", "float32", "int64"]
NAMES = ["", "a", "a\0", "8 bytes.", "8 bytes.+", "ключ" * 20]
GROUP = 3


def _messages():
    """An entry's value stays bytes, so that a feature is decoded only when it is asked for."""
    schema = {
        "Example": ["Map features"],
        "SequenceExample": ["Map features", "Map lists"],
        "Map": ["repeated Entry entries"],
        "Entry": ["bytes name", "repeated bytes values"],
        "FeatureList": ["repeated bytes steps"],
        "EveryList": ["repeated Bytes bytes", "repeated Floats float32", "repeated Ints int64"],
        "Feature": ["Bytes bytes", "Floats float32", "Ints int64"],
        "Bytes": ["repeated bytes values"],
        "Floats": ["repeated float values"],
        "Ints": ["repeated int64 values"],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for number, words in enumerate(fields, 1):
            *repeated, kind, label = words.split()
            field = message.field.add(name=label, number=number, label=3 if repeated else 1)
            if kind in schema:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            if name == "Feature":
                field.oneof_index = 0
        if name == "Feature":
            message.oneof_decl.add(name="kind")
    return message_factory.GetMessages([file])


MESSAGES = _messages()


class Refused(Exception):
    pass


def decode(kind, parts):
    """As protobuf does, but refusing groups, and values of the wrong wire type, which it would set aside."""
    message = MESSAGES[kind]()
    try:
        for part in parts:
            message.MergeFromString(part)
    except DecodeError:
        raise Refused from None
    refuse_oddities(message)
    return message


def refuse_oddities(message):
    is_list = message.DESCRIPTOR.name in ("Bytes", "Floats", "Ints")
    if any(odd.wire_type == GROUP or (is_list and odd.field_number == 1) for odd in UnknownFieldSet(message)):
        raise Refused
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                refuse_oddities(child)


def values_of(parts, dtype):
    decode("EveryList", parts)  # also those that a later one replaces
    feature = decode("Feature", parts)
    if feature.WhichOneof("kind") not in (None, dtype):
        raise Refused
    return list(getattr(feature, dtype).values)


def by_protobuf(record, name, dtype, part):
    message = decode("SequenceExample" if part != "example" else "Example", [record])
    entries = (message.lists if part == "lists" else message.features).entries
    parts = {entry.name: entry.values for entry in entries}.get(name.encode(), [])
    if part == "lists":
        return [values_of([step], dtype) for step in decode("FeatureList", parts).steps]
    return values_of(parts, dtype)


def by_headrace(records, name, dtype, part):
    spec = {name: Ragged(dtype)}
    if part == "example":
        return ParseExample(spec)(records)[name].tolist()
    parse = ParseSequenceExample(spec, {}) if part == "context" else ParseSequenceExample({}, spec)
    return parse(records)[part == "lists"][name].tolist()


class Fenced:
    """Memory between two pages that may not be read, so that reading past either end kills the process."""

    def __init__(self, size=16 * mmap.PAGESIZE):
        pages = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
        self.memory = pages[mmap.PAGESIZE : -mmap.PAGESIZE]
        for fence in (pages, pages[-mmap.PAGESIZE :]):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), mmap.PAGESIZE, 0) == 0

    def places(self, data):
        for place in (self.memory[: len(data)], self.memory[len(self.memory) - len(data) :]):
            place[:] = np.frombuffer(data, np.uint8)
            yield place


FENCED = Fenced()


def check(record, name, dtype, part):
    """Returns whether the record was accepted."""
    try:
        expected = repr([by_protobuf(record, name, dtype, part)])
    except Refused:
        expected = None
    for place in FENCED.places(record):
        try:
            found = repr(by_headrace(Records(place, [0, len(record)]), name, dtype, part))
        except StatusError as error:
            assert error.code == Code.INVALID_ARGUMENT
            found = None
        assert found == expected, (record, name, dtype, part)
    return expected is not None


def varint(value, padding=0):
    value %= 2**64
    count = min(10, max(1, -(value.bit_length() // -7)) + padding)
    return bytes(value >> 7 * i & 0x7F | 0x80 * (i < count - 1) for i in range(count))


def field(number, content, padding=0):
    return varint(number << 3 | 2, padding) + varint(len(content), padding) + content


ints = st.integers(-(2**63), 2**63 - 1) | st.integers(-2, 300)
floats = st.floats(width=32, allow_nan=False)
VALUES = {"bytes": st.binary(max_size=9) | st.just(bytes(200)), "float32": floats, "int64": ints}
UNKNOWN = [b"\x20\x96\x01", b"\x29" + bytes(8), b"\x2a\x02\x0a\x7f", b"\xf5\x07" + bytes(4)]


def scrambled(random, part):
    """A valid record as no usual writer makes it: any order, repeats, mixed runs, unknown fields, long varints."""

    def message(*fields):
        fields = [*fields, *random.sample(UNKNOWN, random.choice([0, 0, 0, 1]))]
        random.shuffle(fields)
        return b"".join(fields)

    def some(number, make, counts=(0, 1, 1, 1, 1, 2)):
        return [field(number, make(), random.choice([0, 0, 0, 2])) for _ in range(random.choice(counts))]

    def number(kind):
        value = random.choice([0, 127, 128, -1, 2**63 - 1, -(2**63)])
        return struct.pack("<f", value) if kind == 2 else varint(value, random.choice([0, 0, 1]))

    def value_list(kind):
        if kind == 1:
            return message(*some(1, lambda: random.choice([b"", b"\xff\0", bytes(130)])))
        runs = some(1, lambda: b"".join(number(kind) for _ in range(random.randrange(4))))
        tag = b"\x0d" if kind == 2 else b"\x08"
        return message(*runs, *(tag + number(kind) for _ in range(random.randrange(3))))

    def feature():
        kinds = [
            random.randint(1, 3) if random.random() > 0.8 else usual
            for _ in range(random.choice([1, 1, 2, 0]))
        ]
        return message(*(field(kind, value_list(kind)) for kind in kinds))

    def entry():
        value = (lambda: message(*some(1, feature, range(4)))) if part == "lists" else feature
        return message(*some(1, lambda: random.choice(NAMES).encode()), *some(2, value))

    usual = random.randint(1, 3)
    return message(*some(2 if part == "lists" else 1, lambda: message(*some(1, entry, range(1, 6))))), DTYPES[
        usual - 1
    ]


parts = st.sampled_from(["example", "context", "lists"])


@given(st.randoms(use_true_random=True), parts)
def test_any_valid_layout_reads_as_protobuf_reads_it(random, part):
    record, _ = scrambled(random, part)
    for name in NAMES:
        accepted = [check(record, name, dtype, part) for dtype in DTYPES]
        assert any(accepted) or part == "lists"  # whose steps may differ in type


@given(st.randoms(use_true_random=True), parts)
def test_damaged_bytes_are_refused_or_read_as_protobuf_reads_them(random, part):
    record, dtype = scrambled(random, part)
    for _ in range(10):
        at = random.randint(0, len(record))
        junk = random.choice([b"", random.randbytes(1), random.randbytes(1), b"\x80", b"\xff" * 9 + b"\x01"])
        damaged = record[:at] + junk + record[at + random.choice([0, 1, 1, 1, 1, len(junk), len(record)]) :]
        for name in NAMES:
            check(damaged, name, dtype, part)


@given(st.binary(max_size=24), st.sampled_from(DTYPES), st.integers(0, 4))
def test_arbitrary_bytes_at_any_depth(junk, dtype, depth):
    layers = [
        lambda inner: field(DTYPES.index(dtype) + 1, inner),
        lambda inner: field(1, b"a") + field(2, inner),
        lambda inner: field(1, inner),
        lambda inner: field(1, inner),
    ]
    for layer in layers[depth:]:
        junk = layer(junk)
    check(junk, "a", dtype, "example")


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("int64", b"\x0a\x01\x80"),
        ("int64", b"\x0a\x0b" + b"\x80" * 10 + b"\x01"),
        ("int64", b"\x0d" + bytes(4)),
        ("float32", b"\x0a\x03abc"),
        ("float32", b"\x09" + bytes(8)),
        ("bytes", b"\x0a" + varint(-1)),
        ("bytes", b"\x0a" + varint(2**31)),
        ("bytes", b"\x02\x00"),
        ("bytes", b"\x23\x24"),
    ],
)
def test_malformed_lists(dtype, values):
    record = field(1, field(1, field(1, b"a") + field(2, field(DTYPES.index(dtype) + 1, values))))
    assert not check(record, "a", dtype, "example")
    assert check(record, "other", dtype, "example")


@given(st.lists(st.binary(max_size=20), max_size=3), st.integers(0, 100))
def test_scanning_stays_within_its_buffer(records, size):
    for place in FENCED.places(frame(records)[:size]):
        bounds = np.empty(size // 16 + 1, np.int64)
        count, _ = walk(np.frombuffer(place, np.uint8), size, bounds)
        assert unframe(place, bounds[:count], bounds[1 : count + 1]) == (records[:count], [])
        assert bounds[count] <= size


def test_many_names_are_told_apart():
    names = [f"{'long prefix ' * (n % 3)}{n}" for n in range(900)]
    record = encode_example({name: n for n, name in enumerate(names)})
    parsed = ParseExample({name: Ragged("int64") for name in names[::2]})(record)
    assert [values.tolist() for values in parsed.values()] == [[n] for n in range(0, 900, 2)]


typed_rows = st.sampled_from(DTYPES).flatmap(
    lambda dtype: st.tuples(
        st.just(dtype), st.lists(st.lists(VALUES[dtype], max_size=40), min_size=3, max_size=3)
    )
)


def feature_by_protobuf(dtype, values):
    return MESSAGES["Feature"](**{dtype: {"values": values}})


def map_by_protobuf(messages):
    return {"entries": [{"name": n.encode(), "values": [m.SerializeToString()]} for n, m in messages.items()]}


@given(st.dictionaries(st.sampled_from(NAMES[1:]), typed_rows, min_size=1, max_size=3))
def test_encodings_are_the_bytes_that_protobuf_writes(columns):
    dtypes = {name: dtype for name, (dtype, _) in columns.items()}
    lists = {name: rows for name, (_, rows) in columns.items()}
    rows = [{name: lists[name][i] for name in lists} for i in range(3)]
    maps = [map_by_protobuf({n: feature_by_protobuf(dtypes[n], row[n]) for n in row}) for row in rows]
    expected = [MESSAGES["Example"](features=features).SerializeToString() for features in maps]
    assert [encode_example(row, dtypes) for row in rows] == expected
    assert encode_examples(lists, dtypes) == expected
    ragged = ParseExample({name: Ragged(dtype) for name, dtype in dtypes.items()})(expected)
    assert repr({name: column.tolist() for name, column in ragged.items()}) == repr(lists)
    assert encode_examples(ragged, dtypes) == expected

    steps = {
        n: MESSAGES["FeatureList"](
            steps=[feature_by_protobuf(dtypes[n], s).SerializeToString() for s in lists[n]]
        )
        for n in lists
    }
    sequence = MESSAGES["SequenceExample"](features=maps[0], lists=map_by_protobuf(steps))
    assert encode_sequence_example(rows[0], lists, dtypes) == sequence.SerializeToString()
