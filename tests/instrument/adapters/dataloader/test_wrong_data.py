"""Each way in which a real loader gives wrong data, beside the healthy programs that look so."""

import collections
import contextlib
import itertools
import mmap
import multiprocessing
import os
import random
import socket
import sys
import threading
import types

import numpy as np
import pytest
import torch
from loading import Add, Compose, Numbers
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)

import datapipes
import export
import instrument
from _native.adapters.census import MOST_KEPT, Census, Unknown

pytestmark = pytest.mark.usefixtures("no_profiling_warning")
epoch = 0  # as a script's loop variable, which `self.epoch` is not


def told(prof):
    return {each.kind: each.text for each in prof.diagnose().findings if each.affects == "data"}


def recorded(loader, epochs=3, before=id, step=id):
    with instrument.profile() as prof:
        for number in range(epochs):
            before(number)
            for batch in loader:
                step(batch)
    return prof


def training():
    model = torch.nn.Linear(1, 1)
    return lambda batch: model(torch.ones(1)).backward()


# same_order


def shuffled(items, seed):
    return random.Random(seed).sample(list(items), len(items))


def distributed(size=64, **options):
    return DataLoader(d := Numbers(size), 4, sampler=DistributedSampler(d, 1, 0), **options)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_sampler_that_is_never_told_the_epoch(options, tmp_path):
    prof = recorded(distributed(**options))
    assert "Sampler(DistributedSampler) shuffles, but all 3 epochs" in told(prof)["same_order"]
    assert told(export.read_parquet(export.to_parquet(prof, tmp_path / "a.parquet"))) == told(prof)
    loader = distributed(**options)
    assert told(recorded(loader, before=loader.sampler.set_epoch)) == {}


def test_a_seed_that_is_set_after_each_epoch():
    loader = DataLoader(Numbers(64), 4, shuffle=True)
    prof = recorded(loader, 4, before=lambda number: torch.manual_seed(min(number, 1)))
    assert "the last 3 of 4 epochs" in told(prof)["same_order"]


def test_the_same_augmentations_without_workers():
    loader = DataLoader(Numbers(64, lambda index: np.random.random()), 4)
    assert (
        "numpy.random" in told(recorded(loader, before=lambda _: np.random.seed(0)))["same_order"]
    )
    assert told(recorded(loader, before=np.random.seed)) == {}
    plain = DataLoader(Numbers(64), 4)  # only the model draws
    assert told(recorded(plain, 3, lambda _: np.random.seed(0), lambda _: np.random.random())) == {}


class LongestFirst:
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        batches = [list(range(at, at + 32)) for at in range(32, 320, 32)]
        self.generator.shuffle(batches)
        return iter([list(range(31, -1, -1)), *batches])


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 4, "shuffle": True},
        {"batch_size": 4, "sampler": shuffled(range(64), 0)},
        {"batch_size": 4, "sampler": DistributedSampler(range(64), 1, 0, shuffle=False)},
        {"batch_sampler": LongestFirst()},
    ],
)
def test_an_order_that_differs_or_is_meant_to_stay(options):
    assert told(recorded(DataLoader(Numbers(320), **options))) == {}


@pytest.mark.parametrize("has_a_model", [True, False])
def test_validation_may_have_one_order(has_a_model):
    train, validation, model = distributed(128), distributed(), torch.nn.Linear(1, 1)
    with instrument.profile() as prof:
        for number in range(3):
            train.sampler.set_epoch(number)
            for _ in train:
                has_a_model and model(torch.ones(1)).backward()
            for _ in validation:
                has_a_model and model(torch.ones(1))
    assert told(prof) == {}


def test_a_look_at_a_batch_an_evaluation_and_another_trial_are_no_epochs():
    step = training()
    with instrument.profile() as prof:
        for _ in range(2):
            loader = distributed()
            next(iter(loader))
            for batch in loader:
                step(batch)
            collections.deque(loader, maxlen=0)
    assert told(prof) == {}


class Rows(IterableDataset):
    def __init__(self, shuffle=True):
        self.shuffle, self.epoch = shuffle, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rows, generator = list(range(80)), random.Random(self.epoch)
        self.epoch += 1  # which a worker's parent never sees
        if self.shuffle:
            generator.shuffle(rows)
        return ({"text": f"secret {n}", "x": torch.full((3,), n)} for n in rows)


def test_a_stream_that_counts_its_epochs_in_its_workers(tmp_path):
    prof = recorded(DataLoader(rows := Rows(), 4, num_workers=1), 2)
    assert "Rows shuffles, but both epochs" in told(prof)["same_order"]
    assert b"secret" not in export.to_parquet(prof, tmp_path / "a.parquet").read_bytes()
    assert told(recorded(DataLoader(rows, 4, num_workers=1), 2, rows.set_epoch)) == {}
    assert told(recorded(DataLoader(Rows(shuffle=False), 4), 2)) == {}


# stale_dataset


class Mixture(Numbers):
    scale = 1

    def __init__(self, epoch=0):
        super().__init__(16, Compose([Add(0)]))
        self.epoch, self.note, self.names, self.cache = epoch, "", ["a", "b"] * 20, {}

    def pick(self, index):
        return self.cache.setdefault(index, index) + int(self.epoch) + len(self.names[index])

    def __getitem__(self, index):
        return self.transform(self.pick(index)) * self.scale


def stale(change, dataset, wrap=lambda dataset: dataset, **options):
    options = {"num_workers": 1, "persistent_workers": True} | options
    loader = DataLoader(outer := wrap(dataset), 4, **options)
    return told(recorded(loader, before=lambda number: change(outer, number)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d, n: setattr(d, "epoch", n), "Mixture.epoch between epochs, first before epoch 2"),
        (lambda d, n: setattr(d.transform.transforms[0], "amount", n // 2), "amount between"),
        (lambda d, n: setattr(d, "names", [str(n)] * 40), "Mixture.names"),
    ],
)
def test_a_change_that_persistent_workers_miss(change, words):
    assert words in stale(change, Mixture())["stale_dataset"]


def test_new_indices_of_a_subset():
    found = stale(lambda d, n: d.indices.reverse(), Mixture(), lambda d: Subset(d, list(range(16))))
    assert "Subset.indices" in found["stale_dataset"]


@pytest.mark.parametrize(
    ("change", "dataset", "options"),
    [
        (lambda d, n: setattr(d, "epoch", n), Mixture(), {"persistent_workers": False}),
        (lambda d, n: d.epoch.fill_(n), Mixture(torch.tensor(0).share_memory_()), {}),
        (lambda d, n: d.epoch.fill(n), Mixture(np.ndarray((), int, mmap.mmap(-1, 8))), {}),
        (lambda d, n: setattr(d, "note", f"epoch {n}"), Mixture(), {}),
        (
            lambda d, n: setattr(d, "names", [f"{each}."[:-1] * 2 for each in "ab" * 20]),
            Mixture(),
            {},
        ),
        (lambda d, n: globals().update(epoch=n), Mixture(), {}),
        (lambda d, n: d[n], Mixture(), {}),
        (lambda d, n: d[n + 16], Mixture(), {"sampler": []}),
        (Rows.set_epoch, Rows(), {}),
    ],
)
def test_a_change_that_workers_see_make_too_or_never_read(change, dataset, options):
    assert stale(change, dataset, **options) == {}


# shared_descriptor


class Records(Numbers):
    def __init__(self, path, read):
        super().__init__(32, read)
        self.path, self.reader = path, types.SimpleNamespace(file=open(path, "r+b", 0))  # noqa: SIM115
        self.map = mmap.mmap(self.reader.file.fileno(), 0)

    def __getitem__(self, index):
        return self.transform(self, index)


def seeking(records, index):
    records.reader.file.seek(8 * index)
    return len(records.reader.file.read(4))


def reopen(worker):
    records = get_worker_info().dataset
    records.reader.file.close()
    records.reader.file = open(records.path, "rb", 0)  # noqa: SIM115


def logging(records, index):
    records.reader.file.seek(0, os.SEEK_END)
    return records.reader.file.write(b"read\n")


@pytest.fixture
def records(tmp_path):
    (path := tmp_path / "records").write_bytes(bytes(1024))
    with contextlib.ExitStack() as files:

        def make(read):
            files.enter_context((made := Records(path, read)).reader.file)
            return made

        yield make


def test_workers_that_seek_in_one_file(records):
    found = told(recorded(DataLoader(records(seeking), 4, num_workers=2), 1))
    assert "seek and read through Records.reader.file" in found["shared_descriptor"]


@pytest.mark.parametrize(
    ("read", "options"),
    [
        (seeking, {"worker_init_fn": reopen}),
        (seeking, {"num_workers": 1}),
        (lambda d, index: len(os.pread(d.reader.file.fileno(), 4, index)), {}),
        (lambda d, index: d.map[index], {}),
        (logging, {"num_workers": 2, "sampler": range(8)}),
    ],
)
def test_a_file_that_is_read_safely(records, read, options):
    assert told(recorded(DataLoader(records(read), 4, **{"num_workers": 2} | options), 1)) == {}


def test_workers_that_take_turns_and_a_loop_that_reads_the_file_itself(records):
    locked = records(seeking)
    locked.lock = multiprocessing.Lock()
    assert told(recorded(DataLoader(locked, 4, num_workers=2), 1)) == {}
    own, places = records(seeking), itertools.count()
    loader = DataLoader(own, 4, num_workers=2, worker_init_fn=reopen)
    assert told(recorded(loader, 1, step=lambda _: own[next(places)])) == {}


class VideoCapture:
    """As a native reader, it does not show its descriptor."""

    __module__, __slots__ = "cv2", ("number",)

    def open(self, path):
        self.number = os.open(path, os.O_RDONLY)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("opens_again", [False, True])
def test_a_native_reader(opens_again, tmp_path):
    (path := tmp_path / "video").write_bytes(bytes(1024))
    (video := VideoCapture()).open(path)

    def start(worker):
        if opens_again:
            os.dup2(os.open(path, os.O_RDONLY), video.number)

    frames = Numbers(32, lambda index: os.lseek(video.number, 1 + index, os.SEEK_SET))
    found = told(recorded(DataLoader(frames, 4, num_workers=2, worker_init_fn=start), 1))
    os.close(video.number)
    assert list(found) == ["shared_descriptor"] * (not opens_again)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's tcp_info")
@pytest.mark.parametrize("is_used", [True, False])
def test_workers_that_talk_through_one_connection(is_used):
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        theirs, _ = server.accept()

    def echo():
        while data := theirs.recv(1):
            theirs.send(data)

    (thread := threading.Thread(target=echo)).start()
    rows = Numbers(32, lambda index: is_used and client.send(b"x") + len(client.recv(1)))
    found = told(recorded(DataLoader(rows, 4, num_workers=2), 1))
    client.shutdown(socket.SHUT_RDWR)
    thread.join()
    client.close(), theirs.close()
    assert ["the connection client" in each for each in found.values()] == [True] * is_used


# coverage


@pytest.fixture
def on_ranks(tmp_path, monkeypatch):
    def run(read, ranks=2, epochs=1, step=id):
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        for rank in range(ranks):
            monkeypatch.setenv("RANK", str(rank))
            with instrument.profile(directory=tmp_path, mode="summary"):
                loader = read(rank)
                for _ in range(epochs):
                    for batch in loader:
                        step(batch)
        return told(instrument.load(tmp_path))

    yield run
    datapipes.set_data_parallel()


SIZE = 20_003


def indexed(sampler, transform=None):
    return DataLoader(Numbers(SIZE, transform), 500, sampler=sampler, collate_fn=len)


def dealt(ranks, rank, **options):
    return indexed(DistributedSampler(range(SIZE), ranks, rank, **options))


@pytest.mark.parametrize(
    ("read", "ranks", "missed"),
    [
        (lambda rank: dealt(2, rank, seed=rank), 2, 25),
        (lambda rank: indexed(np.random.default_rng(rank).permutation(SIZE)[rank::4]), 4, 32),
        (lambda rank: dealt(4, rank % 2), 4, 50),
    ],
)
def test_ranks_that_miss_a_part_of_the_dataset(read, ranks, missed, on_ranks):
    found = on_ranks(read, ranks)
    assert list(found) == ["coverage"]
    assert abs(int(found["coverage"].partition("about ")[2][:2]) - missed) <= 5


class Drifting:
    def __init__(self, rank):
        self.rank, self.seeds = rank, iter([0, 1 + rank])

    def __iter__(self):
        return iter(shuffled(range(SIZE), next(self.seeds))[self.rank :: 2])


def test_seeds_that_drift_apart_after_the_first_epoch(on_ranks):
    assert "In epoch 2" in on_ranks(lambda rank: indexed(Drifting(rank)), epochs=2)["coverage"]


def test_ranks_that_each_read_all_of_a_large_dataset(on_ranks):
    found = on_ranks(lambda rank: indexed(shuffled(range(SIZE), rank)))
    assert "several ranks gave the same ones" in found["coverage"]
    assert 40 < int(found["coverage"].removeprefix("About ")[:2]) <= 50


def thrice(rank):
    """Repeated augmentation: each sample of a third goes to three ranks."""
    return [n for n in shuffled(range(SIZE), 0) for _ in range(3)][rank::4][: SIZE // 4]


def declared(rank):
    datapipes.set_data_parallel(rank=0, size=1)
    return datapipes.IterableWrapper(range(64)).sharding_filter()


@pytest.mark.parametrize(
    ("read", "ranks"),
    [
        (lambda rank: dealt(4, rank), 4),
        (lambda rank: dealt(4, rank, drop_last=True), 4),
        (lambda rank: DataLoader(d := range(9), sampler=DistributedSampler(d, 2, rank)), 2),
        (lambda rank: indexed(RandomSampler(range(SIZE), True, SIZE // 2)), 2),
        (lambda rank: indexed(RandomSampler(range(SIZE), False, SIZE // 2)), 2),
        (lambda rank: indexed(WeightedRandomSampler([1] * SIZE, SIZE // 2, False)), 2),
        (lambda rank: indexed(random.Random(rank).choices(range(SIZE), k=SIZE // 2)), 2),
        (lambda rank: indexed(shuffled(range(SIZE), rank), lambda index: (rank, index)), 2),
        (lambda rank: indexed(thrice(rank), lambda index: (rank, index)), 4),
        # Tensor-parallel ranks:
        (lambda rank: dealt(1, 0), 2),
        (lambda rank: dealt(2, rank // 2), 4),
        (lambda rank: indexed(list(range(rank // 2, SIZE, 2))), 4),
        (lambda rank: indexed(list(range(rank % 2, SIZE, 2))), 4),
        (declared, 2),
    ],
)
def test_padding_draws_own_datasets_and_ranks_that_divide_a_model(read, ranks, on_ranks):
    assert on_ranks(read, ranks) == {}


def test_each_rank_may_evaluate_on_all_samples(on_ranks):
    model = torch.nn.Linear(1, 1)
    assert on_ranks(lambda rank: indexed(None), step=lambda _: model(torch.ones(1))) == {}


class Shards(IterableDataset):
    def __init__(self, is_right):
        self.is_right = is_right

    def shards(self, worker):
        return shuffled(range(40), 0 if self.is_right else worker)[worker::2]

    def __iter__(self):
        for shard in self.shards(get_worker_info().id):
            yield from ({"__key__": f"{shard}/{n}", "image": object()} for n in range(100))


class Drawn(Shards):
    def shards(self, worker):
        return np.random.default_rng(worker).choice(40, 20, replace=False)


@pytest.mark.parametrize(
    ("dataset", "kinds"), [(Shards(False), ["coverage"]), (Shards(True), []), (Drawn(True), [])]
)
def test_workers_that_shuffle_their_shards_differently(dataset, kinds):
    assert list(told(recorded(DataLoader(dataset, 250, num_workers=2, collate_fn=len), 1))) == kinds


def test_a_census_keeps_the_same_few_whatever_the_order():
    one, other = Census(), Census()
    one.add_indices(list(range(50_000)) * 2)
    other.add_indices([np.int64(n) for n in range(49_999, -1, -1)])
    assert [each - 1 for each in one.kept()] == other.kept() == sorted(set(other.kept()))
    assert (len(one.kept()), one.count, one.highest, one.descents) == (
        MOST_KEPT,
        100_000,
        49_999,
        1,
    )


def test_a_census_tells_samples_apart_and_runs_none_of_their_code():
    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError

    def samples():
        arrays = [np.arange(n, n + 9000) for n in range(2)]
        return [*arrays, torch.ones(3), torch.zeros(3), "é", "e", b"", (1, [2]), {"a": 1.5}, None]

    (census := Census(torch.Tensor)).add_samples(samples() + samples())
    assert [each % 256 for each in census.kept()] == [2] * 10
    for unknown in (object(), torch.ones(2).as_subclass(Spy), torch.ones(2, 3).T):
        with pytest.raises(Unknown):
            census.add_samples([unknown])
