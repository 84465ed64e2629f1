import copy
import dataclasses
import itertools
import os
import pickle
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from support import collect, under_kills

from headrace.engine import Carrier, Code, GraphError, ReplayError, StatusError
from headrace.nodes import (
    ExternalDataset,
    FixedLen,
    Map,
    ParseExample,
    Reduce,
    Setup,
    WriteJsonl,
    Zip,
    register_provider,
)


def selector_message():
    file = descriptor_pb2.FileDescriptorProto(name="selector.proto", syntax="proto3")
    field = descriptor_pb2.FieldDescriptorProto
    file.message_type.add(name="Bound").field.add(name="value", number=1, type=field.TYPE_INT64)
    selector = file.message_type.add(name="RangeSelector")
    for number, name in enumerate(["lower", "upper"], 1):
        selector.field.add(name=name, number=number, type=field.TYPE_MESSAGE, type_name=".Bound")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("RangeSelector"))


RangeSelector = selector_message()


def example(value):
    """An Example with the int64 feature `val`, for a value below 2**14."""

    def field(tag, body):
        return bytes([tag, len(body)]) + body

    varint = bytes([value]) if value < 128 else bytes([value & 127 | 128, value >> 7])
    return field(0x0A, field(0x0A, field(0x0A, b"val") + field(0x12, field(0x1A, field(0x0A, varint)))))


def examples_of(values):
    def provider(selector):
        lower = selector.lower.value if selector.HasField("lower") else -(2**63)
        upper = selector.upper.value if selector.HasField("upper") else 2**63
        return [example(value) for value in values if lower <= value <= upper]

    return register_provider(provider, RangeSelector)


def total(token, selector=b""):
    """The one graph of all five scenarios."""
    parsed = ExternalDataset(token, selector) | ParseExample({"val": FixedLen([1], "int64")})
    (result,) = collect(parsed | Reduce(lambda sum_, row: sum_ + row["val"], 0))
    return result


def refusal(call, *args, **options):
    with pytest.raises(StatusError) as caught:
        call(*args, **options)
    return caught.value.code, caught.value.message


def test_scenario_whole_dataset():
    with examples_of([123, 456, 789]) as registration:
        result = total(registration.token)
    assert result.tolist() == [1368] and result.dtype == "int64"


def test_scenario_selector():
    with examples_of([123, 456, 789, 1024]) as registration:
        assert total(registration.token, bytes.fromhex("0a02087c120308ff07")).tolist() == [1245]


def test_scenario_unknown_token():
    token = os.urandom(16)
    code, message = refusal(total, token)
    assert code == Code.INVALID_ARGUMENT and token.hex() in message


def test_scenario_failing_iterator():
    def provider(selector):
        raise StatusError(Code.NOT_FOUND, "no such collection")
        yield

    with register_provider(provider) as registration:
        assert refusal(total, registration.token) == (Code.NOT_FOUND, "no such collection")


def test_scenario_bad_selector_does_not_reach_the_provider(tmp_path):
    with register_provider(lambda _: (tmp_path / "reached").touch(), RangeSelector) as registration:
        code, message = refusal(total, registration.token, b"\xff")
    assert code == Code.INVALID_ARGUMENT and "RangeSelector" in message
    assert not os.listdir(tmp_path)


def test_a_token_of_the_wrong_size_gives_both_sizes():
    assert refusal(ExternalDataset, b"abc") == (Code.INVALID_ARGUMENT, "a token has 16 bytes, not 3")


def test_a_withdrawn_token_stops_new_carriers_only():
    with register_provider(lambda selector: [selector]) as registration:
        flow = ExternalDataset(registration.token, b"\0\xff")
        carrier = Carrier(flow)
    with carrier:
        assert list(carrier) == list(carrier) == [b"\0\xff"]
    assert refusal(collect, flow)[0] == Code.INVALID_ARGUMENT


def test_the_graph_holds_no_provider_and_a_registration_prints_no_token():
    secret = ["the data itself"]
    with register_provider(lambda _: secret) as registration:
        flow = ExternalDataset(registration.token)
        assert collect(flow, inline=True) == secret
        assert b"the data" not in pickle.dumps(flow)
        assert collect(copy.deepcopy(flow), inline=True) == secret
        assert repr(registration) == "Registration()"


def test_threads_get_distinct_tokens_for_their_own_providers():
    def use(number):
        with register_provider(lambda _: [number]) as registration:
            assert collect(ExternalDataset(registration.token), inline=True) == [number]
            return registration.token

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(use, range(40)))) == 40


@dataclasses.dataclass
class Span:
    start: int = 0
    stop: int = 3


class Spans:
    def make_dataset(self, span):
        return lambda: range(span.start, span.stop)


@pytest.mark.parametrize("provider", [Spans(), Setup(Spans)])
def test_a_dataclass_selector_comes_from_json(provider):
    with register_provider(provider, Span) as registration:
        assert collect(ExternalDataset(registration.token), inline=True) == [0, 1, 2]
        assert collect(ExternalDataset(registration.token, b'{"start": 2}'), inline=True) == [2]
        for bad in b"{", b"[1]", b'{"step": 1}':
            code, message = refusal(collect, ExternalDataset(registration.token, bad), inline=True)
            assert code == Code.INVALID_ARGUMENT and "Span" in message


def test_what_is_no_provider_or_no_dataset_is_refused():
    with pytest.raises(GraphError, match="a provider is a function"):
        register_provider([1, 2])
    with pytest.raises(GraphError, match="selector_type"):
        register_provider(print, dict)
    with register_provider(lambda _: None) as registration:
        assert "not NoneType" in refusal(collect, ExternalDataset(registration.token), inline=True)[1]


def test_out_of_range_ends_the_stream_and_the_iterator_is_closed_once():
    closed = []

    class Cursor:
        left = 2

        def __iter__(self):
            return self

        def __next__(self):
            if not self.left:
                raise StatusError(Code.OUT_OF_RANGE, "the end")
            self.left -= 1
            return self.left

        def close(self):
            closed.append(self)

    with (
        register_provider(lambda _: Cursor()) as registration,
        Carrier(ExternalDataset(registration.token), inline=True) as carrier,
    ):
        assert list(carrier) == list(carrier) == [1, 0]
    assert len(closed) == len(set(closed)) == 2


def test_a_spent_iterator_is_an_error_and_not_an_empty_pass():
    items = iter([1, 2])
    with (
        register_provider(lambda _: items) as registration,
        Carrier(ExternalDataset(registration.token), inline=True) as carrier,
    ):
        assert list(carrier) == [1, 2]
        assert refusal(list, carrier)[0] == Code.FAILED_PRECONDITION


def test_one_dataset_used_twice_is_read_once():
    with register_provider(lambda _: [os.urandom(8)]) as registration:
        flow = ExternalDataset(registration.token)
        ((left, right),) = collect(Zip(flow, flow | Map(bytes.hex)), inline=True)
    assert left.hex() == right


def test_a_provider_runs_in_an_interceptor_unless_it_cannot_be_pickled():
    with register_provider(lambda _: [os.getpid()]) as registration:
        assert collect(ExternalDataset(registration.token)) != [os.getpid()]
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.execute("create table t as select 1 union select 2")
    with (
        register_provider(lambda query: database.execute(query.decode())) as registration,
        Carrier(ExternalDataset(registration.token, b"select * from t")) as carrier,
    ):
        assert list(carrier) == list(carrier) == [(1,), (2,)]
    database.close()


class Seeking:
    """Counts to `stop`, and notes each number that it has to make."""

    def __init__(self, stop, made=None):
        self.at, self.stop, self.made = 0, stop, made

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == self.stop:
            raise StopIteration
        if self.made is not None:
            self.made.append(self.at)
        self.at += 1
        return self.at - 1

    def state_dict(self):
        return self.at

    def load_state_dict(self, state):
        self.at = state


def skipping(stop):
    return (number for number in range(stop))


@pytest.mark.parametrize("seeks", [True, False])
def test_under_kills(seeks):
    with register_provider(lambda _: Seeking(300_000) if seeks else range(300_000)) as registration:
        assert under_kills(ExternalDataset(registration.token), at=[3, 100_000, 200_000]) == list(
            range(300_000)
        )


def saved_after(count, provider):
    with (
        register_provider(provider) as registration,
        Carrier(ExternalDataset(registration.token, b"a"), inline=True) as carrier,
    ):
        items = iter(carrier)
        for taken in range(count):
            next(items)
            state = carrier.state_dict() if taken % 100 == 99 else None
        assert registration.token not in pickle.dumps(state)
        return state


def resumed(state, provider, selector=b"a"):
    with (
        register_provider(provider) as registration,
        Carrier(ExternalDataset(registration.token, selector), inline=True) as carrier,
    ):
        carrier.load_state_dict(state)
        return list(carrier)


def test_a_loop_resumes_under_a_new_token_by_position_or_by_skipping():
    state, made = saved_after(3000, lambda _: Seeking(50_000)), []
    assert resumed(state, lambda _: Seeking(50_000, made)) == list(range(3000, 50_000))
    assert made[0] > 0
    assert resumed(state, lambda _: skipping(50_000)) == list(range(3000, 50_000))


def test_a_resume_refuses_another_selector_or_a_shorter_dataset():
    state = saved_after(3000, lambda _: skipping(50_000))
    code, message = refusal(resumed, state, lambda _: skipping(50_000), b"b")
    assert code == Code.FAILED_PRECONDITION and "selector" in message
    with pytest.raises(ReplayError):
        resumed(state, lambda _: [])


def test_a_job_resumes_under_a_new_token(tmp_path):
    def run(provider):
        with register_provider(provider) as registration:
            job = ExternalDataset(registration.token) | WriteJsonl(tmp_path / "out", rows_per_file=7000)
            return Carrier(job, checkpoint=tmp_path / "state", checkpoint_every=0).run()

    def unavailable():
        raise StatusError(Code.UNAVAILABLE, "the store went away")
        yield

    assert refusal(run, lambda _: itertools.chain(range(60_000), unavailable()))[0] == Code.UNAVAILABLE
    assert run(lambda _: range(100_000)).resumed
    lines = b"".join(path.read_bytes() for path in sorted((tmp_path / "out").glob("[!.]*")))
    assert list(map(int, lines.split())) == list(range(100_000))


def test_a_selector_with_a_value_of_the_wrong_type():
    kind = dataclasses.make_dataclass("Selector", [("shuffle", bool), ("share", float, 1.0)])
    with register_provider(lambda selector: [selector.share], kind) as provider:
        assert collect(ExternalDataset(provider.token, b'{"shuffle": false, "share": 2}'), inline=True) == [2]
        with pytest.raises(StatusError, match="shuffle is 'false', and not of the type bool"):
            collect(ExternalDataset(provider.token, b'{"shuffle": "false"}'), inline=True)
