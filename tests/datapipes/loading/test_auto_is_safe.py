"""A program that never had workers gives what it gave, and the report says why it has none."""

import collections
import multiprocessing
import os
import random
import socket
import sqlite3
import threading
import time

import numpy
import pandas
import pytest
import torch
from samples import Calls, Draws, eager, flat, pid, plain, wait_for
from torch.utils import data

import instrument
from datapipes import DataLoader
from datapipes.loading import automatic, writes


@pytest.fixture(autouse=True)
def wanting_workers():
    with eager():
        yield


def reason_in(prof):
    return " ".join(each.text for each in prof.diagnose().findings if each.kind == "auto_size")


def test_a_plain_dataset_gets_workers():
    assert len(set(flat(DataLoader(Calls(pid, 64), 4))) - {os.getpid()}) in (1, 2)


class Holding(Draws):
    def __init__(self, thing):
        self.count, self.thing = 64, thing

    def __getitem__(self, index):
        return os.getpid()


class Counting(Holding):
    def __getitem__(self, index):
        self.thing += 1
        return os.getpid()


class Caching(Holding):
    def __getitem__(self, index):
        return self.thing.setdefault(index, os.getpid())


class Drawing(Holding):
    def __getitem__(self, index):
        return os.getpid() + int(self.thing.random())


class Opening(Holding):
    def __getitem__(self, index):
        self.thing = self.thing or open(__file__, "rb")  # noqa: SIM115
        return os.getpid()


class Connecting(Holding):
    hidden = staticmethod([].append)

    def __getitem__(self, index):
        if not index:
            self.hidden(socket.socket())
        return os.getpid()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Holding(open(__file__, "rb")), "Holding.thing is an open file"),  # noqa: SIM115
        (lambda: Holding(sqlite3.connect(":memory:")), "Holding.thing is an open file"),
        (lambda: Holding(iter(range(9))), "Holding.thing is an open file, connection or iterator"),
        (lambda: Opening(None), "Opening.thing is an open file"),
        (lambda: Connecting(None), "keeps a connection open"),
        (lambda: Counting(0), "Counting.thing changes as the dataset is read"),
        (lambda: Caching({}), "Caching.thing changes"),
        (lambda: Drawing(numpy.random.default_rng(0)), "Drawing.thing changes"),
    ],
)
def test_these_stay_in_the_process(build, reason):
    with instrument.profile() as prof:
        assert set(flat(DataLoader(build(), 4))) == {os.getpid()}
    assert "chose no workers" in reason_in(prof) and reason in reason_in(prof)


@pytest.mark.parametrize("workers", ["auto", 3])
@pytest.mark.parametrize("first", [0, 40])
def test_a_file_that_no_attribute_leads_to_is_read_rightly(tmp_path, workers, first):
    def read(index):
        if index < first:
            return index
        os.lseek(descriptor, index, os.SEEK_SET)
        time.sleep(0.001)  # another worker would seek now
        return os.read(descriptor, 1)[0]

    (tmp_path / "numbers").write_bytes(bytes(range(96)))
    descriptor = os.open(tmp_path / "numbers", os.O_RDONLY)
    with instrument.profile() as prof:
        assert flat(DataLoader(Calls(read, 96), 4, num_workers=workers)) == list(range(96))
    os.close(descriptor)
    assert ("a file that it keeps open" in reason_in(prof)) == (workers == "auto" and not first)


class Numbering:
    count = 0

    def __call__(self, samples):
        self.count += 1
        return self.count


class Masking:
    generator = None

    def __call__(self, samples):
        self.generator = self.generator or torch.Generator().manual_seed(0)
        return torch.rand((), generator=self.generator).item()


@pytest.mark.parametrize("collator", [Numbering, Masking])
def test_a_collator_with_a_state_of_its_own(collator):
    ours, torchs = (
        kind(Draws(64), 8, collate_fn=collator()) for kind in (DataLoader, data.DataLoader)
    )
    assert [*ours, *ours] == [*torchs, *torchs]


def test_a_state_that_only_rare_samples_change():
    class Replacing(Draws):
        def __init__(self):
            self.count, self.random, self.bad = 200, random.Random(0), []

        def __getitem__(self, index):
            if index in (130, 150, 170):
                self.bad.append(index)
            return self.random.randrange(1000) if index in (110, 120, 180) else index

    assert flat(loader := DataLoader(Replacing(), 4)) == flat(data.DataLoader(Replacing(), 4))
    assert loader.dataset.bad == [130, 150, 170]


@pytest.mark.parametrize("count", [46, 48])
@pytest.mark.parametrize("replacement", [False, True])
def test_a_generator_that_the_loop_uses_too(count, replacement):
    def run(kind):
        shared = torch.Generator().manual_seed(1)
        sampler = data.RandomSampler(range(count), replacement, generator=shared)
        loader = kind(range(count), 4, sampler=sampler, generator=shared)
        return plain([[b, torch.rand(1, generator=shared)] for _ in range(2) for b in loader])

    assert run(DataLoader) == run(data.DataLoader)


def test_a_subclass_keeps_its_own_attributes():
    def run(base):
        class Subclass(base):
            def __init__(self):
                self.seed = 3
                super().__init__(range(16), 4, True)
                self.device = "meta"

        torch.manual_seed(0)
        return (loader := Subclass()).seed, flat(loader)

    assert run(DataLoader) == run(data.DataLoader)


SCALE = 1


class Settings:
    __slots__ = ("slot",)
    factor = 1


class Steered(Draws):
    level = 1

    def __init__(self):
        self.count, self.options, self.weights, self.extra = 64, {"by": 1}, torch.ones(1), []
        self.array, self.long, self.settings = numpy.ones(1), [1] * 100, Settings()
        self.settings.slot = by = 1

        def change():
            nonlocal by
            by = 2

        self.by, self.change = lambda: by, change

    def __getitem__(self, index):
        product = SCALE * self.level * self.options["by"] * self.weights.item() * self.array[0]
        product *= self.long[40] * self.settings.slot * Settings.factor * self.by()
        return product + len(self.extra)


@pytest.mark.parametrize(
    "steer",
    [
        lambda dataset, _: setattr(dataset, "level", 2),
        lambda dataset, _: dataset.options.update(by=2),
        lambda dataset, _: dataset.weights.add_(1),
        lambda dataset, _: dataset.weights.data.add_(1),
        lambda dataset, _: dataset.array.fill(2),
        lambda dataset, _: dataset.long.__setitem__(40, 2),
        lambda dataset, _: setattr(dataset.settings, "slot", 2),
        lambda dataset, _: dataset.change(),
        lambda _, patch: patch.setattr(Settings, "factor", 2),
        lambda dataset, _: dataset.extra.append(0),
        lambda _, patch: patch.setattr(Steered, "level", 2),
        lambda _, patch: patch.setitem(globals(), "SCALE", 2),
    ],
)
def test_the_very_next_batch_has_what_the_loop_has_changed(steer, monkeypatch):
    found = []
    for step, batch in enumerate(loader := DataLoader(Steered(), 4)):
        found.append(set(batch.tolist()))
        if step == 5:
            assert multiprocessing.active_children()
            steer(loader.dataset, monkeypatch)
    assert found == [{1}] * 6 + [{2}] * 10


LONG, MIDDLE = 100_000, 50_000


class Reading(Draws):
    def __init__(self, thing, read):
        self.count, self.thing, self.read = 64, thing, read

    def __getitem__(self, index):
        return int(self.read(self.thing))


def in_the_middle(thing):
    return thing[MIDDLE]


def write_in_the_middle(thing):
    thing[MIDDLE] = 2


def write_to_a_table(table):
    table.loc[MIDDLE, "label"] = 2


def relabel(records):
    for each in records:
        each["label"] = 2


LARGE = {
    "an array": (lambda: numpy.ones(LONG), in_the_middle, write_in_the_middle),
    "a view": (lambda: numpy.ones((LONG, 2))[::-1, 1], in_the_middle, write_in_the_middle),
    "a tensor": (lambda: torch.ones(LONG), in_the_middle, lambda t: write_in_the_middle(t.data)),
    "a list": (lambda: [1] * LONG, in_the_middle, write_in_the_middle),
    "a dict": (lambda: dict.fromkeys(range(LONG), 1), in_the_middle, write_in_the_middle),
    "a Counter": (lambda: collections.Counter(range(LONG)), in_the_middle, write_in_the_middle),
    "a set": (
        lambda: set(range(LONG)),
        lambda members: 1 + (MIDDLE not in members),
        lambda members: members.remove(MIDDLE),
    ),
    "a full deque": (
        lambda: collections.deque([1] * LONG, LONG),
        lambda queue: queue[-1],
        lambda queue: queue.append(2),
    ),
    "a table": (
        lambda: pandas.DataFrame({"label": numpy.ones(LONG, int), "name": "a"}),
        lambda table: table.at[MIDDLE, "label"],
        write_to_a_table,
    ),
    "a table's new column": (
        lambda: pandas.DataFrame({"label": numpy.ones(LONG, int), "name": "a"}),
        lambda table: table.at[MIDDLE, "label"],
        lambda table: table.__setitem__("label", 2),
    ),
    "records": (
        lambda: [{"label": 1} for _ in range(LONG)],
        lambda records: records[MIDDLE]["label"],
        relabel,
    ),
}


@pytest.mark.parametrize("step", [5, 14])  # by the later one, the workers have nothing left to do
@pytest.mark.parametrize("kind", LARGE)
def test_the_very_next_batch_has_a_write_into_something_large(kind, step):
    build, read, write = LARGE[kind]
    found, loader = [], DataLoader(Reading(build(), read), 4)
    for batch in loader:
        found.append(set(batch.tolist()))
        if len(found) == 6:
            assert multiprocessing.active_children()
        if len(found) == step + 1:
            write(loader.dataset.thing)
    assert found == [{1}] * (step + 1) + [{2}] * (15 - step)


@pytest.mark.parametrize("kind", LARGE)
def test_something_large_that_is_only_read_is_no_obstacle(kind):
    build, read, _ = LARGE[kind]
    loader = DataLoader(Reading(build(), read), 4)
    with instrument.profile() as prof:
        for _ in range(2):
            for _ in loader:
                time.sleep(0.002)  # workers that may leave have done so
    assert "chose 2 " in reason_in(prof)


def test_arrays_beyond_a_steps_allowance_are_looked_at_in_turn(monkeypatch):
    monkeypatch.setattr(writes, "BYTES_A_STEP", 2 * LONG)
    found, loader = [], DataLoader(Reading(numpy.ones(LONG), in_the_middle), 4)
    for batch in loader:
        found.append(set(batch.tolist()))
        if len(found) == 4:
            write_in_the_middle(loader.dataset.thing)
    assert found[8:] == [{2}] * 8


@pytest.mark.parametrize("count", [100, LONG])
@pytest.mark.parametrize("build", [numpy.zeros, lambda count: [0] * count])
def test_a_dataset_that_writes_into_its_own_array(build, count):
    class Visited(Holding):
        def __getitem__(self, index):
            self.thing[count // 2 + 1] += index > 20
            return int(self.thing[count // 2 + 1])

    ours, torchs = (kind(Visited(build(count)), 4) for kind in (DataLoader, data.DataLoader))
    assert flat(ours) + flat(ours) == flat(torchs) + flat(torchs)


@pytest.mark.parametrize("sends", [True, False])
def test_a_connection_that_no_attribute_leads_to(sends):
    near, far = socket.socketpair()
    far.sendall(bytes(range(64)))
    descriptor = near.fileno()

    def ask(index):
        try:
            if sends:
                os.write(descriptor, bytes([index]))
            return os.read(descriptor, 1)[0]
        except Exception:
            return -1

    with near, far, instrument.profile() as prof:
        assert flat(DataLoader(Calls(ask, 64), 4)) == list(range(64))
        assert not sends or far.recv(100) == bytes(range(64))
    assert "uses a connection" in reason_in(prof)


def test_a_connection_that_the_dataset_leaves_alone_is_no_obstacle():
    near, far = socket.socketpair()
    with near, far:
        assert os.getpid() not in flat(DataLoader(Calls(pid, 64), 4))[16:]


def test_a_worker_init_fn_that_changes_the_dataset_never_takes_effect():
    def shift(worker):
        data.get_worker_info().dataset.shift = 100

    class Shifted(Draws):
        def __getitem__(self, index):
            return index + getattr(self, "shift", 0)

    assert flat(DataLoader(Shifted(64), 4, worker_init_fn=shift)) == list(range(64))


def test_a_worker_init_fn_that_seeds_is_no_obstacle():
    def seed(worker):
        numpy.random.seed(data.get_worker_info().seed % 2**32)

    assert os.getpid() not in flat(DataLoader(Calls(pid, 64), 4, worker_init_fn=seed))[16:]


def test_a_dataset_that_asks_for_its_worker_is_in_none():
    def ask(index):
        return ((info := data.get_worker_info()) and info.num_workers) or 0

    assert set(flat(DataLoader(Calls(ask, 64), 4))) == {0}


def test_persistent_workers_do_not_miss_a_change_between_epochs():
    loader = DataLoader(Steered(), 4, persistent_workers=True)
    assert set(flat(loader)) == set(flat(loader)) == {1}
    loader.dataset.level = 3
    assert set(flat(loader)) == {3}


def test_a_sampler_that_keeps_its_position_is_not_read_ahead():
    class Resumable:
        def __init__(self):
            self.position = 0

        def __iter__(self):
            while self.position < 64:
                self.position += 1
                yield self.position - 1

    for step, _ in enumerate(loader := DataLoader(Draws(64), 2, sampler=Resumable())):
        assert step < 4 or loader.sampler.position == 2 * (step + 1)


def test_an_iterable_has_one_reader():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(9))

    assert flat(DataLoader(Stream(), 2)) == list(range(9))


def test_what_fails_only_in_a_worker_is_loaded_here():
    home = os.getpid()
    with instrument.profile() as prof:
        assert flat(DataLoader(Calls(lambda n: n // (os.getpid() == home), 40), 4)) == list(
            range(40)
        )
    assert "raised ZeroDivisionError in a worker" in reason_in(prof)


def test_workers_that_hang_from_the_fork_on_are_given_up(monkeypatch):
    monkeypatch.setattr(automatic, "PATIENCE_S", 0.2)
    home = os.getpid()
    dataset = Calls(lambda n: n if os.getpid() == home else time.sleep(600), 40)
    assert flat(DataLoader(dataset, 4)) == list(range(40))
    assert not multiprocessing.active_children()


def test_a_batch_that_autograd_has_recorded_stays_in_its_graph():
    weight = torch.ones((), requires_grad=True)
    sum(batch.sum() for batch in DataLoader(Calls(lambda n: weight * n), 4)).backward()
    assert weight.grad == sum(range(24))


def thread(index):
    time.sleep(0.005)
    return index, threading.current_thread().name


@pytest.mark.parametrize("allowed", [False, True])
def test_threads_only_where_they_are_allowed(allowed):
    found = flat(DataLoader(Calls(thread, 48), 8, collate_fn=list, num_workers=0, threads=allowed))
    assert [n for n, _ in found] == list(range(48))
    assert (len({name for _, name in found}) > 1) == allowed


def test_a_dataset_with_a_connection_is_read_ahead_on_threads():
    class Remote(Holding):
        def __getitem__(self, index):
            asked.value = max(asked.value, index)
            return thread(index)[0], os.getpid()

    asked = multiprocessing.Value("i", 0)
    with socket.socket() as connection, instrument.profile() as prof:
        batches = iter(DataLoader(Remote(connection), 8, threads=True, collate_fn=list))
        found = next(batches) + next(batches)
        wait_for(lambda: asked.value >= 16)
        assert found + [each for batch in batches for each in batch] == [
            (n, os.getpid()) for n in range(64)
        ]
    assert "chose 2 threads" in reason_in(prof)


def test_threads_give_way_to_a_sample_that_draws():
    def sometimes(index):
        return thread(index)[0] + (index > 30 and random.random())

    def run(**options):
        return flat(DataLoader(Calls(sometimes, 48), 8, seed=0, **options))

    assert run(threads=True, num_workers=0) == run(threads=True) == run(num_workers=2)


def test_the_first_batch_is_made_by_all_workers_together():
    barrier = multiprocessing.Barrier(3)
    dataset = Calls(lambda index: (index < 3 and barrier.wait(60), os.getpid())[1], 9)
    assert len(set(plain(next(iter(DataLoader(dataset, 3, num_workers=3)))))) == 3


def test_a_slow_sample_does_not_idle_the_other_worker():
    made = multiprocessing.Value("i", 0)

    def sample(index):
        if index == 2:
            wait_for(lambda: made.value >= 20)  # torch's other worker stops after 2
        with made.get_lock():
            made.value += 1
        return index

    assert flat(DataLoader(Calls(sample, 40), 1, num_workers=2)) == list(range(40))
