import copy
import gc
import itertools
import json
import os
import random
import signal
import sys
import threading

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, finished, first_time, forever, is_gone, python, script, wait_until

from headrace.engine import GraphError, HeadraceError, ItemTimeout, ReplayError, share
from headrace.nodes import Loader
from headrace.nodes.loader import get_worker_info


@pytest.fixture(autouse=True)
def without_torch(monkeypatch):
    """Other tests may have imported it. Those here that use it run in a process of their own."""
    monkeypatch.delitem(sys.modules, "torch", raising=False)


def die_once(folder, item):
    if folder and first_time(f"{folder}/{item}"):
        os.kill(os.getpid(), signal.SIGKILL)


class Noisy:
    """Draws from the global generators. Given a folder, it kills its worker once at each of three items."""

    def __init__(self, length=30, folder=None):
        self.length, self.folder = length, folder

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in (4, 13, 22):
            die_once(self.folder, index)
        return index, random.random(), np.random.rand()


class Whole:
    """An iterable dataset that does not shard itself."""

    def __init__(self, length=30, folder=None):
        self.items = Noisy(length, folder)

    def __iter__(self):
        return map(self.items.__getitem__, range(len(self.items)))


class Sharded(Whole):
    def __iter__(self):
        info = get_worker_info()
        start, step = (info.id, info.num_workers) if info else (0, 1)
        return map(self.items.__getitem__, range(start, len(self.items), step))


def listing(dataset, *arguments, **options):
    return Loader(dataset, *arguments, collate_fn=list, **options)


def indices(batches):
    return [[item[0] for item in batch] for batch in batches]


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_collated_in_order(workers):
    images = np.arange(5 * 9000, dtype="f4").reshape(5, 90, 100)
    dataset = [{"image": image, "label": n, "name": str(n)} for n, image in enumerate(images)]
    loader = Loader(dataset, 2, num_workers=workers)
    batches = list(loader)
    assert len(loader) == len(iter(loader)) == len(batches) == 3
    assert len(loader.sampler) == 5
    assert [batch["label"].tolist() for batch in batches] == [[0, 1], [2, 3], [4]]
    assert [batch["name"] for batch in batches] == [["0", "1"], ["2", "3"], ["4"]]
    assert np.array_equal(np.concatenate([batch["image"] for batch in batches]), images)
    assert batches[0]["image"].flags.writeable
    assert "torch" not in sys.modules


class Bulk:
    def __getitem__(self, key):
        return f"one {key}"

    def __getitems__(self, keys):
        return [f"many {key}" for key in keys]


class Refilling:
    def __iter__(self):
        batch = []
        for keys in ("ab", "c"):
            batch[:] = keys
            yield batch


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sampler": "cab", "batch_size": 2, "drop_last": True}, [["many c", "many a"]]),
        ({"sampler": "ba", "batch_size": None}, ["one b", "one a"]),
        ({"batch_sampler": Refilling()}, [["many a", "many b"], ["many c"]]),
        ({"sampler": []}, []),
    ],
)
def test_samplers(workers, options, expected):
    assert list(Loader(Bulk(), num_workers=workers, **options)) == expected


def test_a_sampler_may_be_endless():
    loader = Loader(Bulk(), None, sampler=itertools.count(), num_workers=1)
    assert list(itertools.islice(loader, 700)) == [f"one {n}" for n in range(700)]


def test_without_workers_a_sampler_sees_what_the_loop_did():
    seen = []
    for item in Loader(range(9), None, sampler=(2 * len(seen) for _ in range(4))):
        seen.append(item)
    assert seen == [0, 2, 4, 6]


def test_each_epoch_has_its_own_repeatable_shuffle_and_draws():
    loader = listing(Noisy(), 4, True, seed=1)
    first, second = list(loader), list(loader)
    assert sorted(flat(indices(first))) == sorted(flat(indices(second))) == list(range(30))
    assert indices(first) != indices(second) != indices(listing(Noisy(), 4, True, seed=2))
    assert len({draw for item in flat(first + second) for draw in item[1:]}) == 120
    loader.set_epoch(0)
    assert list(loader) == first == list(listing(Noisy(), 4, True, seed=1))


def test_the_default_seed_follows_numpy_and_differs_between_loaders():
    np.random.seed(5)
    first, second = (list(listing(range(30), 30, True)) for _ in range(2))
    np.random.seed(5)
    assert list(listing(range(30), 30, True)) == first != second
    one, other = (list(listing(range(30), 30, True, generator=np.random.default_rng(1))) for _ in range(2))
    assert one == other


@pytest.mark.parametrize("dataset", [Noisy(), Whole()])
def test_the_loop_and_the_dataset_do_not_disturb_each_others_draws(dataset):
    def draws(loop):
        random.seed(1)
        np.random.seed(1)
        return [(batch, random.random(), np.random.rand(), np.random.randn()) for batch in loop]

    assert draws(listing(dataset, 4, seed=0)) == draws(list(listing(dataset, 4, seed=0)))


def test_a_dataset_keeps_a_spare_normal_between_its_batches():
    class Normals:
        def __iter__(self):
            np.random.seed(3)
            return (np.random.randn() for _ in range(5))

    assert list(Loader(Normals(), None, seed=0)) == list(Normals())


def test_seeded_draws_are_those_of_the_first_release():
    assert list(listing(Noisy(2), 2, True, seed=1)) + list(listing(Whole(2), 1, seed=1)) == [
        [(0, 0.5338854408057997, 0.26419542195962387), (1, 0.09988118763468601, 0.7640963661182346)],
        [(0, 0.052619011343515765, 0.5407066146841366)],
        [(1, 0.19537037891601117, 0.7255756649202662)],
    ]


@pytest.mark.parametrize("workers", [1, 3])
def test_killed_workers_and_their_number_change_nothing(workers, tmp_path):
    calm = listing(Noisy(), 4, True, seed=1)
    loader = listing(Noisy(folder=tmp_path), 4, True, seed=1, num_workers=workers)
    assert [list(loader), list(loader)] == [list(calm), list(calm)]
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.parametrize("kind", [Whole, Sharded])
def test_an_iterable_dataset_survives_killed_workers(kind, tmp_path):
    calm = list(listing(kind(), 2, seed=1, num_workers=2))
    assert list(listing(kind(folder=tmp_path), 2, seed=1, num_workers=2)) == calm
    assert len(os.listdir(tmp_path)) == 3


def test_a_long_stream_is_read_again_up_to_a_snapshot():
    class Long:
        def __iter__(self):
            return (random.random() for _ in range(6000))

    loader = Loader(Long(), None, num_workers=1, seed=1)
    items = []
    for item in loader:
        items.append(item)
        if len(items) == 4000:
            os.kill(loader.pids()[0], signal.SIGKILL)
    assert items == list(Loader(Long(), None, seed=1))


def test_shards_take_turns():
    assert indices(listing(Sharded(7), 2, num_workers=3)) == [[0, 3], [1, 4], [2, 5], [6]]


def test_a_dataset_that_does_not_shard_itself_is_read_once(caplog):
    class LateToAsk:
        def __iter__(self):
            yield from Whole(4)
            yield from Sharded(5)

    batches = list(listing(LateToAsk(), 3, num_workers=2, seed=1))
    assert flat(indices(batches)) == [*range(4), *range(5)]
    assert batches == list(listing(LateToAsk(), 3, seed=1))
    assert "LateToAsk does not shard itself" in caplog.text


def test_worker_init_fn_may_shard_and_seed():
    class Shuffled:
        def __iter__(self):
            return iter(random.sample(range(12), 12)[self.number :: 2])

    def init(number):
        get_worker_info().dataset.number = number
        random.seed(0)

    loader = Loader(Shuffled(), None, num_workers=2, worker_init_fn=init, persistent_workers=True)
    first, pids, second = list(loader), loader.pids(), list(loader)
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second
    assert len(pids) == 2 and loader.pids() == pids


def test_worker_init_fn_runs_again_in_a_replacement(tmp_path):
    class Marked(Noisy):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], self.mark

    def init(number):
        info = get_worker_info()
        info.dataset.mark = number == info.id and info.num_workers

    loader = Loader(Marked(folder=tmp_path), None, num_workers=2, worker_init_fn=init)
    assert list(loader) == [(n, 2) for n in range(30)]
    assert get_worker_info() is None


@given(st.integers(0, 20), st.integers(1, 5), st.integers(1, 4), st.booleans(), st.booleans())
def test_ranks_get_equal_shares(length, world_size, batch_size, drop_last, iterable):
    class Drawn:
        def __len__(self):
            return length

        def __iter__(self):
            return iter(random.sample(range(length), length))

    dataset = Drawn() if iterable else range(length)
    loaders = [
        listing(dataset, batch_size, not iterable, drop_last=drop_last, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    shares = [list(loader) for loader in loaders]
    assert len({tuple(map(len, batches)) for batches in shares}) == 1
    assert len(shares[0]) == len(loaders[0])
    items = flat(flat(shares))
    if drop_last:
        assert len(set(items)) == len(items) > length - world_size * batch_size
    else:
        assert set(items) == set(range(length)) and len(items) < length + world_size


def test_ranks_draw_differently():
    shares = [flat(listing(Noisy(), 4, rank=rank, world_size=2)) for rank in range(2)]
    assert len({item[1] for item in flat(shares)}) == 30


class Drawing:
    def __iter__(self):
        return (random.randrange(30) for _ in range(30))


@given(st.sampled_from(["shuffle", "sampler", "iterable"]), st.integers(0, 2), st.integers(1, 9))
def test_a_resumed_loop_gets_the_rest(kind, epochs, steps):
    def make():
        options = {"shuffle": {"shuffle": True}, "sampler": {"sampler": Drawing()}, "iterable": {}}[kind]
        return listing(Whole() if kind == "iterable" else Noisy(), 4, **options)

    loader, resumed = make(), make()
    for _ in range(epochs):
        list(loader)
    batches = iter(loader)
    list(itertools.islice(batches, steps))
    state = saved(loader)
    resumed.load_state_dict(state)
    assert saved(resumed) == state and len(json.dumps(state)) < 400
    assert resumed.epoch == epochs + (steps > 8)
    if steps <= 8:
        resumed.set_epoch(epochs)
        assert list(resumed) == list(batches)
    assert list(resumed) == list(loader)


@pytest.mark.parametrize(("dataset", "workers"), [(Noisy(), 3), (Whole(), 0), (Sharded(), 2)])
def test_state_after_a_break_resumes_with_workers(dataset, workers):
    loader = listing(dataset, 4, num_workers=2)
    batches = list(itertools.islice(loader, 3))
    resumed = listing(dataset, 4, num_workers=workers)
    resumed.load_state_dict(saved(loader))
    loader.set_epoch(0)
    assert batches + list(resumed) == list(loader)


def stopped(loader):
    next(iter(loader))
    return saved(loader)


def test_state_of_this_release_keeps_its_meaning():
    loader = listing(range(10), 2, True)
    loader.load_state_dict(
        {
            "version": 1,
            "seed": 7,
            "epoch": 1,
            "position": 2,
            "sampler_state": None,
            "witness": 1240485620,
            "rank": 0,
            "settings": {
                "len(dataset)": 10,
                "batch_size": 2,
                "shuffle": True,
                "drop_last": False,
                "world_size": 1,
            },
        }
    )
    assert list(loader) == [[1, 7], [8, 6], [2, 9]]


def test_one_ranks_state_serves_all():
    loader = listing(range(8), 2, rank=1, world_size=2)
    loader.load_state_dict(stopped(listing(range(8), 2, rank=0, world_size=2)))
    assert list(loader) == [[5, 7]]


def test_state_that_does_not_fit_is_refused():
    state = stopped(Loader(range(9), 2, seed=1))
    with pytest.raises(
        GraphError, match=r"len\(dataset\) was 9 and is 8; batch_size was 2 and is 3; seed was 1"
    ):
        Loader(range(8), 3, seed=2).load_state_dict(state)
    with pytest.raises(GraphError, match="not the state_dict"):
        Loader(range(9), 2).load_state_dict({"model": state})
    for loader, loaded, reason in [
        (Loader(range(9), 2, sampler=[1, 0, 2]), state, "other indices"),
        (listing(Sharded(), 2), stopped(listing(Sharded(), 2, num_workers=2)), "same num_workers"),
        (listing(Whole(0), 2), stopped(listing(Whole(), 2)), "ends before batch 1"),
    ]:
        loader.load_state_dict(loaded)
        with pytest.raises(ReplayError, match=reason):
            list(loader)


def test_set_epoch_reaches_the_sampler_and_the_dataset():
    class Told(list):
        def set_epoch(self, epoch):
            self[0] = epoch

    loader = Loader(Told("abc"), None, sampler=Told([0, 0]))
    loader.set_epoch(2)
    assert list(loader) == ["c", 2]


@pytest.mark.parametrize(
    ("persistent", "kept", "seen"), [(None, True, 7), (False, False, 7), (True, True, 0)]
)
def test_workers_between_epochs(persistent, kept, seen):
    class Scaled:
        def __init__(self):
            self.values, self.table = np.zeros(1), share(np.ones(10_000))

        def __getitem__(self, index):
            return self.values[index] * self.table[index], os.getpid()

    dataset = Scaled()
    loader = Loader(dataset, None, sampler=[0], num_workers=1, persistent_workers=persistent)
    [(_, first)], [(_, second)] = loader, loader
    assert (first == second) == kept
    assert is_gone(second) != kept
    dataset.values[0] = 7
    assert [value for value, _ in loader] == [seen]


def test_workers_see_a_mapped_file_that_was_replaced(tmp_path):
    dataset = [None]
    loader = Loader(dataset, None, num_workers=1, collate_fn=np.sum)
    for value in range(3):
        dataset[0] = None
        np.save(tmp_path / "new.npy", np.full(1, value))
        dataset[0] = np.load((tmp_path / "new.npy").replace(tmp_path / "data.npy"), mmap_mode="r")
        assert list(loader) == [value]


def test_passes_may_overlap():
    loader = Loader(range(3), None, num_workers=1)
    assert [(a, next(iter(loader))) for a in loader] == [(0, 0), (1, 0), (2, 0)]
    assert len(loader.pids()) == 1
    assert list(copy.deepcopy(loader)) == [0, 1, 2]


@pytest.mark.parametrize("dataset", [Noisy(5000), Sharded(5000)])
@pytest.mark.parametrize("ending", ["drop", "close"])
def test_no_process_stays_behind(dataset, ending):
    gc.disable()
    try:
        before = psutil.Process().children(recursive=True)
        loader = Loader(dataset, num_workers=2, persistent_workers=True)
        next(iter(loader))
        batches = iter(loader)
        next(batches), next(batches)
        assert len(wait_until(loader.pids)) > 0
        if ending == "close":
            loader.close()
        else:
            del loader, batches
        assert psutil.Process().children(recursive=True) == before
    finally:
        gc.enable()


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_comes_after_the_batches_before_it(workers):
    loader = Loader({0: "a", 1: "b", 3: "d"}, None, num_workers=workers)
    batches = iter(loader)
    assert [next(batches), next(batches)] == ["a", "b"]
    with pytest.raises(KeyError):
        next(batches)
    with pytest.raises(HeadraceError, match="ended with an error"):
        next(batches)
    assert loader.state_dict()["position"] == 2
    assert not loader.pids()


@pytest.mark.parametrize("dataset", [Noisy(), Whole()])
def test_timeout(dataset):
    with pytest.raises(ItemTimeout):
        list(Loader(dataset, num_workers=1, timeout=0.1, collate_fn=lambda batch: forever()))


def test_a_dataset_that_cannot_be_sent_says_what_to_do():
    with pytest.raises(GraphError, match=r"cannot pickle .*lock.*worker_init_fn"):
        list(Loader([threading.Lock()], num_workers=1))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dataset": 3}, "needs __getitem__"),
        ({"dataset": Whole(), "shuffle": True}, "iterable dataset takes no"),
        ({"batch_size": 0}, "batch_size must"),
        ({"num_workers": -1}, "num_workers must"),
        ({"sampler": [0], "shuffle": True}, "excludes shuffle"),
        ({"batch_sampler": [[0]], "batch_size": 2}, "excludes batch_size"),
        ({"batch_size": None, "drop_last": True}, "needs a batch_size"),
        ({"timeout": 1}, "needs workers"),
        ({"world_size": 2}, "needs a rank"),
        ({"world_size": 2, "rank": 2}, "needs a rank"),
        ({"world_size": 2, "rank": 0, "generator": np.random.default_rng()}, "give seed"),
    ],
)
def test_bad_arguments(options, reason):
    with pytest.raises(GraphError, match=reason):
        Loader(**{"dataset": range(3), **options})


def passes(*arguments, **options):
    status, out, err = finished(python(*arguments, **options))
    assert status == 0, err
    return out


@pytest.mark.torch
def test_same_as_dataloader(tmp_path):
    text = """
        import inspect, multiprocessing, torch, numpy as np
        from torch.utils import data
        from headrace.nodes import Loader

        multiprocessing.set_start_method("fork")  # for DataLoader, since this script has no main guard
        ours, theirs = (list(inspect.signature(kind).parameters) for kind in (Loader, data.DataLoader))
        assert ours[: len(theirs)] == theirs

        class Items(data.Dataset):
            def __len__(self):
                return 11
            def __getitem__(self, n):
                return torch.full((3, 40, 40), n / 3), {"n": n, "x": n / 7, "a": np.arange(3) + n}

        class Shards(data.IterableDataset):
            def __iter__(self):
                info = data.get_worker_info()
                return (Items()[n] for n in range(11) if not info or n % info.num_workers == info.id)

        def same(ours, theirs):
            ours, theirs = list(ours), list(theirs)
            assert list(map(type, ours)) == list(map(type, theirs))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

        table = data.TensorDataset(torch.rand(3, 11).T, torch.arange(11))
        for dataset, options in [
            (table, dict(batch_size=4, num_workers=1)),
            (table, dict(batch_sampler=[[-1, 3, 3], [slice(2), slice(2, 4)], [True]])),
            (data.Subset(table, [5, 1, 2]), dict(batch_size=2)),
            (table, dict(batch_size=4, collate_fn=list)),
            (data.TensorDataset(torch.nested.nested_tensor(list(torch.rand(3, 2)))), dict(batch_size=2)),
            (Items(), dict(batch_size=4, num_workers=2)),
            (Items(), dict(batch_size=None, pin_memory=True)),
            (data.Subset(Items(), [5, 1, 2]), dict(batch_size=2, drop_last=True)),
            (Items(), dict(batch_sampler=data.BatchSampler(data.DistributedSampler(Items(), 2, 1), 4, False))),
            (Shards(), dict(batch_size=2, num_workers=2, drop_last=True)),
            (Shards(), dict(batch_size=4)),
        ]:
            torch.manual_seed(1)
            ours = list(Loader(dataset, **options))
            after = torch.get_rng_state()
            torch.manual_seed(1)
            same(ours, data.DataLoader(dataset, **options))
            assert torch.equal(after, torch.get_rng_state())

        for rank in range(3):
            sampler = data.DistributedSampler(Items(), 3, rank, shuffle=False)
            same(Loader(Items(), 2, rank=rank, world_size=3), data.DataLoader(Items(), 2, sampler=sampler))

        for seeded in (False, True):
            def make():
                generator = torch.Generator().manual_seed(3) if seeded else None
                return Loader(Items(), 2, sampler=data.WeightedRandomSampler([1] * 11, 11, generator=generator))
            loader, resumed = make(), make()
            list(loader)
            batches = iter(loader)
            next(batches)
            resumed.load_state_dict(loader.state_dict())
            same([*resumed, *resumed], [*batches, *loader])

        epoch = torch.zeros(1).share_memory_()
        loader = Loader(data.TensorDataset(epoch), num_workers=1, persistent_workers=True)
        list(loader)
        pids = loader.pids()
        list(loader)
        assert loader.pids() == pids
        epoch += 1
        assert next(iter(loader))[0].item() == 1

        torch.cuda.is_available = lambda: True
        torch.Tensor.pin_memory = lambda self, *_: "pinned"
        assert list(Loader([{"x": 1}], pin_memory=True)) == [{"x": "pinned"}]
    """
    passes(script(tmp_path, text))


@pytest.mark.torch
def test_the_training_example_ends_alike_after_a_killed_worker_and_a_restart(tmp_path):
    example, checkpoint = ROOT / "examples/train.py", tmp_path / "saved.pt"
    calm = passes(example).splitlines()[-1]
    text = f"""
        import os, runpy, signal, psutil
        replace, saves = os.replace, []

        def save(old, new):
            replace(old, new)
            saves.append(new)
            if len(saves) == 1:
                psutil.Process().children()[0].children()[0].kill()
            if len(saves) == 3:
                os.kill(os.getpid(), signal.SIGKILL)

        os.replace = save
        runpy.run_path({str(example)!r}, run_name="__main__")
    """
    status, out, err = finished(python(script(tmp_path, text), checkpoint))
    assert (status, out) == (-signal.SIGKILL, "epoch 0 done\n")
    assert "SIGKILL" in err
    assert passes(example, checkpoint).splitlines() == ["epoch 1 done", "epoch 2 done", calm]


def test_an_iterable_dataset_in_another_order_is_not_resumed():
    class Shuffled:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(100).tolist())

    loader, again = Loader(Shuffled(), 10), Loader(Shuffled(), 10)
    next(iter(loader))
    again.load_state_dict(loader.state_dict())
    with pytest.raises(ReplayError, match="begins with other items"):
        list(again)


def test_workers_do_not_repeat_the_draws_of_the_datasets_own_generator():
    class Noisy:
        def __init__(self):
            self.draws = np.random.default_rng(0)

        def __len__(self):
            return 400

        def __getitem__(self, index):
            return self.draws.random(), os.getpid()

    with Loader(Noisy(), None, num_workers=3) as loader:
        assert len({draw for draw, _ in loader}) == 400


def test_workers_see_a_change_to_a_module_between_epochs(tmp_path):
    text = """
        import cfg
        from headrace.nodes import Loader

        def collate(items: Missing):
            return cfg.SIZE
        loader = Loader([0], num_workers=1, collate_fn=collate)
        sizes, pids = [*loader], loader.pids()
        assert [*loader] == sizes and loader.pids() == pids
        cfg.SIZE = 2
        print(*sizes, *loader)
    """
    script(tmp_path, "SIZE = 1", "cfg.py")
    assert passes(script(tmp_path, text)) == "1 2\n"


@pytest.mark.torch
def test_large_tensors_are_stacked_in_edge_memory_and_belong_to_the_loop(tmp_path):
    text = """
        import torch
        from torch.utils.data import default_collate
        from headrace.engine import system
        from headrace.nodes import Loader

        def item(n):
            image = torch.full((200, 100), float(n)).T
            return {"x": image, "more": (image.numpy().astype("i2"), image.bfloat16()), "n": n}

        items = list(map(item, range(30)))
        kept = []
        with Loader(items, batch_size=4, num_workers=2) as loader:
            for batch in loader:
                assert "memfd:headrace" in system.mapped_file(batch["x"].data_ptr())
                kept.append(batch)
                batch["x"] += 1
        for batch in kept:
            batch["x"] -= 1
        torch.testing.assert_close(kept, [default_collate(items[at : at + 4]) for at in range(0, 30, 4)])
    """
    passes(script(tmp_path, text))
