"""The caller owns large arrays where they lie in edge memory."""

import gc
import os
import signal
import threading

import numpy as np
import pyarrow as pa
import pytest
from support import ROOT, edge_memory_bytes, finished, python, script, wait_until

from headrace.engine import Carrier, empty, system
from headrace.nodes import FlatMap, Map, ReadJsonl, Source, WriteJsonl

pytestmark = pytest.mark.one_machine
SIZE = 50_000


def array(n):
    return np.full(SIZE, n, "i4")


def in_place(n):
    (made := empty(SIZE, "i4"))[:] = n
    return made


def arrays(count, make=array):
    return Source(range(count)) | Map(make, workers=2)


def is_lent(value):
    return "memfd:headrace" in (system.mapped_file(value.ctypes.data) or "")


def values(kept):
    return [np.unique(each).tolist() for each in kept]


@pytest.mark.parametrize(
    ("make", "find"),
    [
        (array, lambda item: item),
        (in_place, lambda item: item),
        (lambda n: {"id": n, "a": array(n)}, lambda item: item["a"]),
        (lambda n: [{n}, array(n).reshape(100, -1).T], lambda item: item[1]),
        (lambda n: pa.table({"a": array(n)}), lambda item: item["a"].chunk(0).to_numpy()),
    ],
)
def test_arrays_come_without_a_copy_and_stay_as_they_are(make, find):
    kept = []
    with Carrier(arrays(400, make)) as carrier:
        for n, item in enumerate(carrier):
            found = find(item)
            assert is_lent(found) and (found == n).all()
            if n % 50 == 0:
                kept.append(found[:1].reshape(-1)[:1] if n % 100 else found)
            elif not isinstance(item, pa.Table):
                found[...] = -1
        assert values(map(find, carrier)) == [[n] for n in range(400)]
    assert values(kept) == [[n] for n in range(0, 400, 50)]


def test_memory_is_reused_once_no_view_of_it_is_left():
    with Carrier(arrays(1500), memory=8 << 20) as carrier:
        assert max(edge_memory_bytes() for n, _ in enumerate(carrier) if n % 100 == 0) < 32 << 20


def test_a_small_array_that_is_kept_does_not_keep_its_neighbours_without_bound():
    with Carrier(arrays(100, lambda n: (array(n), bytes(2 << 20))), memory=8 << 20) as carrier:
        kept = [(small, edge_memory_bytes()) for small, _ in carrier]
    assert max(used for _, used in kept) < 48 << 20 and values(small for small, _ in kept)[-1] == [99]


def test_kept_arrays_outlive_their_writers():
    kept = []
    with Carrier(arrays(600), memory=8 << 20) as carrier:
        for n, item in enumerate(carrier):
            if n % 100 == 0:
                item += 1
                kept.append(item)
                restarts = carrier.stats()["Map(array)"].restarts
                os.kill(wait_until(lambda: carrier.pids()["Map(array)"])[0], signal.SIGKILL)
                wait_until(lambda r=restarts: carrier.stats()["Map(array)"].restarts > r)
                assert values(kept) == [[k + 1] for k in range(0, n + 1, 100)]
    assert values(kept) == [[n + 1] for n in range(0, 600, 100)]


@pytest.mark.parametrize("leave", ["close", "another pass", "collected"])
def test_a_pass_that_is_left_does_not_take_its_arrays_along(leave):
    carrier = Carrier(arrays(200))
    items = iter(carrier)
    kept = [next(items) for _ in range(3)]
    kept[1] += 10
    if leave == "another pass":
        assert sum(1 for _ in carrier) == 200
    if leave == "collected":
        carrier.cycle = items
        del carrier, items
        gc.collect()
    else:
        carrier.close()
    assert values(kept) == [[0], [11], [2]] and all(each.flags.writeable for each in kept)


def test_both_sides_of_a_fork_have_their_own(tmp_path):
    job = """
        import os, warnings
        import numpy as np
        from headrace.nodes import Map, Source

        warnings.simplefilter("ignore")
        (ready, wrote), (go, done) = os.pipe(), os.pipe()
        items = iter(Source(range(1000)) | Map(lambda n: np.full(50_000, n), workers=2))
        a, b, c = next(items), next(items), next(items)
        if not (child := os.fork()):
            a[:] = 100
            os.write(wrote, b"x"), os.read(go, 1)
            print(*np.unique([a, b, c]), flush=True)
            os._exit(0)
        os.read(ready, 1)
        b[:] = 200
        del c
        assert [int(each[-1]) for each in items] == list(range(3, 1000))
        os.write(done, b"x"), os.waitpid(child, 0)
        print(*np.unique([a, b]))
    """
    assert finished(python(script(tmp_path, job))) == (0, "1 2 100\n0 200\n", "")


def test_a_write_from_another_thread_survives_the_end_of_the_pass():
    stop, rounds = threading.Event(), []

    def count_up(target):
        while not stop.is_set():
            target += 1
            rounds.append(1)

    with Carrier(Source([0]) | Map(lambda _: np.zeros(4 << 20, "i4"))) as carrier:
        for item in carrier:
            (thread := threading.Thread(target=count_up, args=(item,))).start()
            wait_until(lambda: rounds)
    stop.set()
    thread.join()
    assert values([item]) == [[len(rounds)]]


def test_another_reader_of_the_same_items_does_not_see_a_change(tmp_path):
    shared = arrays(300)
    with Carrier(shared, shared | Map(lambda a: int(a.min())) | WriteJsonl(tmp_path)) as carrier:
        for item in carrier:
            assert not is_lent(item)
            item[:] = -1
    assert list(ReadJsonl(tmp_path)) == list(range(300))


def test_an_array_that_its_writer_still_holds_is_copied():
    def repeats(_):
        made = in_place(7)
        for _ in range(300):
            yield made
        assert (made == 7).all()

    for item in Source([0]) | FlatMap(repeats):
        assert (item == 7).all()
        item[:] = 0


def test_a_loop_that_keeps_everything_needs_no_descriptors_and_no_more_edge_memory(tmp_path):
    job = """
        import resource
        import numpy as np
        from headrace.engine import Carrier
        from headrace.nodes import Map, Source
        from support import edge_memory_bytes

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with Carrier(Source(range(1500)) | Map(lambda n: np.full(10_000, n), workers=2), memory=2 << 20) as carrier:
            kept = list(carrier)
            assert edge_memory_bytes() < 32 << 20
        print(all((each == n).all() for n, each in enumerate(kept)), len(kept))
    """
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    assert finished(python(script(tmp_path, job), env=environment)) == (0, "True 1500\n", "")


def test_state_taken_in_mid_pass_holds_the_items_as_they_were_emitted():
    with Carrier(flow := arrays(100)) as carrier:
        for n, item in enumerate(carrier):
            item[:] = -1
            if n == 40:
                state = carrier.state_dict()
    with Carrier(flow) as carrier:
        carrier.load_state_dict(state)
        assert values(carrier) == [[n] for n in range(41, 100)]
