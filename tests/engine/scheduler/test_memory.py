"""Borrowed memory never outlives its lease, and memory follows the data."""

import itertools
import random
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import collect, finished, first_time, python, script

from headrace.engine import Carrier, Node, StatusError, To
from headrace.engine.testing import SimulatedCarrier
from headrace.engine.transport.keys import group_of
from headrace.nodes import Batch, Map, ReadJsonl, Reduce, Scan, Sink, Source, WriteJsonl


def texts(n):
    return {"n": n, "text": pd.Series([f"{n:05}"] * 5000)}


def test_a_batch_that_is_saved_halfway_keeps_its_own_data():
    batches = []
    with Carrier(
        Source(range(256)) | Map(texts) | Batch(32, collate=True), memory=2 << 20, inline=True
    ) as carrier:
        for batch in carrier:
            batches.append(batch)
            carrier.state_dict()
    assert [set(column) for batch in batches for column in batch["text"]] == [{f"{n:05}"} for n in range(256)]


def test_a_state_that_keeps_what_it_has_borrowed():
    first = Reduce(lambda kept, item: item if kept is None else kept, None, borrow=True)
    [kept] = collect(Source(range(1, 400)) | Map(lambda n: np.full(100_000, n)) | first)
    assert set(kept.tolist()) == {1}


def arrow_views(table):
    return [*table.to_batches(64), *(table.slice(n, 64) for n in range(0, len(table), 64))]


@pytest.mark.parametrize("kind", [pa.int64(), pa.string(), pa.string_view(), pa.list_(pa.int64())])
def test_arrow_views_travel_without_their_parents(kind):
    values = {pa.int64(): int, pa.list_(pa.int64()): lambda n: [n]}.get(kind, "{:020}".format)
    table = pa.table({"a": pa.array(map(values, range(10_000)), kind)})
    views = collect(Source(arrow_views(table)))
    assert views == arrow_views(table)
    assert sum(view.get_total_buffer_size() for view in views) < 4 * table.get_total_buffer_size()


@pytest.mark.torch
def test_tensor_views_travel_without_their_parents(tmp_path):
    text = """
        import resource, torch
        from headrace.nodes import Source

        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for whole in torch.rand(20_000, 50), torch.rand(20_000, 50, requires_grad=True):
            views = [view.detach().requires_grad_(whole.requires_grad) for view in whole.split(64)]
            got = list(Source(views))
            assert torch.equal(torch.cat(got), whole) and got[0].requires_grad == whole.requires_grad
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100_000)
    """
    assert finished(python(script(tmp_path, text))) == (0, "True\n", "")


class Alerts(Node):
    outputs = ("out", "alerts")
    stateless = True

    def process(self, item):
        yield bytes(20_000)
        if item % 400 == 0:
            yield To("alerts", item)


def test_a_rare_item_does_not_pin_the_frames_that_it_came_in():
    node = Source(range(30_000)) | Map(int) | Alerts(name="node")
    kept = []
    with Carrier(node, node["alerts"] | Batch(1000) | Sink()) as carrier:
        kept += (carrier.stats()["node"].kept_bytes for _ in itertools.islice(carrier, 0, None, 1000))
    assert len(kept) == 30 and max(kept) < 150 << 20


def test_the_cache_of_keys_is_bounded():
    tracemalloc.start()
    try:
        for n in range(3000):
            group_of(f"{n:020000}"), group_of((n, f"{n:020000}"))
        assert tracemalloc.get_traced_memory()[1] < 24 << 20
    finally:
        tracemalloc.stop()


def hoarding(folder, workers):
    """Its state grows to 24 MB."""

    def hoard(held, n):
        if any(folder.glob("state/checkpoint.state-*")) and first_time(folder / "stopped"):
            raise OSError("stop")
        held.append(np.full(25_000, n))
        return held, sum(int(each[-1]) for each in held)

    step = Scan(hoard, [], key=lambda n: n % 4, workers=workers, buffer=4)
    job = Source(range(120)) | step | WriteJsonl(folder / "out")
    return SimulatedCarrier(job, checkpoint=folder / "state", draw=random.Random(0), crashes=20)


def test_a_large_state_lies_in_a_file_of_the_checkpoint(tmp_path):
    with pytest.raises(OSError, match="stop"):
        hoarding(tmp_path, 1).run()
    [file] = tmp_path.glob("state/checkpoint.state-*")
    assert (
        tmp_path / "state/checkpoint.journal"
    ).stat().st_size < 9 << 20 and not file.stat().st_mode & 0o077
    whole = file.read_bytes()
    file.write_bytes(bytes(len(whole)))
    with pytest.raises(StatusError, match=r"the saved state in .* is damaged"):
        hoarding(tmp_path, 3).run()
    file.unlink()
    with pytest.raises(StatusError, match=r"the saved state .* is gone"):
        hoarding(tmp_path, 3).run()
    file.write_bytes(whole)
    hoarding(tmp_path, 3).run()
    assert collect(ReadJsonl(tmp_path / "out")) == [sum(range(n % 4, n + 1, 4)) for n in range(120)]
    assert sorted(path.suffix for path in tmp_path.glob("state/checkpoint.*")) == [
        ".fence",
        ".journal",
        ".lock",
    ]
