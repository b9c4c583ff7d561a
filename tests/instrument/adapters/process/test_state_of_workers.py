"""Each fault of real workers, beside the healthy programs that look like it."""

import collections
import gc
import mmap
import multiprocessing
import os
import random
import time
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from loading import Numbers, Stream, slow
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info
from workloads import by_name, nap

import export
import instrument
from datapipes import IterableWrapper
from instrument.adapters.process import memory, shared_memory

pytestmark = pytest.mark.usefixtures("no_profiling_warning")
KINDS = ("memory_growth", "shared_memory", "oversubscribed", "duplicates", "same_random")


def told(prof):
    return {each.kind: each.text for each in prof.diagnose().findings if each.kind in KINDS}


def recorded(dataset, epochs=1, **options):
    options = {"batch_size": 8, "num_workers": 2, "collate_fn": len} | options
    gc.collect()
    gc.freeze()  # or a full collection in a worker would copy the test run's own heap
    with instrument.profile() as prof:
        loader = DataLoader(dataset, **options)
        for _ in range(epochs):
            collections.deque(loader, maxlen=0)
    return prof


class Generated(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make(get_worker_info().id))


@dataclass
class Example:
    text: str
    label: int


def shuffled(items, seed):
    return random.Random(seed).sample(items, len(items))


@pytest.mark.parametrize(
    "make",
    [
        lambda worker: range(300),
        lambda worker: shuffled(range(1000), worker),
        lambda worker: ({"x": torch.full((3, 64, 64), n), "y": n % 2} for n in range(40)),
        lambda worker: ((np.arange(n, n + 900.0), b"a") for n in range(40)),
        lambda worker: (Example(f"secret {n}", 0) for n in range(40)),
    ],
)
def test_workers_that_yield_the_same_samples(make, tmp_path):
    prof = recorded(Generated(make))
    assert "workers 0 and 1 have" in told(prof)["duplicates"]
    path = export.to_parquet(prof, tmp_path / "a.parquet")
    assert told(export.read_parquet(path)) == told(prof) and b"secret" not in path.read_bytes()


@pytest.mark.parametrize(
    "make",
    [
        lambda worker: range(worker, 600, 2),
        lambda worker: [n % 10 for n in range(300)],
        lambda worker: [torch.zeros(4)] * 300,
        lambda worker: random.Random(worker).choices(range(500), k=300),
        lambda worker: ((torch.full((4,), 2 * n + worker), n) for n in range(300)),
        lambda worker: ((object(), n) for n in range(300)),
    ],
)
def test_repeated_labels_and_draws_with_replacement_are_no_duplicates(make):
    assert told(recorded(Generated(make))) == {}


@pytest.mark.parametrize(
    ("read", "duplicates"),
    [
        (lambda rank: DataLoader(Numbers(64), 8), True),
        (lambda rank: DataLoader(Numbers(200), 8, shuffle=True, num_workers=2), True),
        (lambda rank: IterableWrapper(range(64)).map(str), True),
        (lambda rank: IterableWrapper(range(64)).sharding_filter(), False),
        (lambda rank: DataLoader(Numbers(64, lambda index: index + 64 * rank), 8), False),
        (
            lambda rank: DataLoader(d := Numbers(65), 8, sampler=DistributedSampler(d, 2, rank)),
            False,
        ),
        (lambda rank: instrument.iterate(range(64)), False),
    ],
)
def test_ranks_that_yield_the_same_samples(read, duplicates, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        with instrument.profile(directory=tmp_path):
            for _ in range(2):
                list(read(rank))
    text = told(instrument.load(tmp_path)).get("duplicates", "")
    assert text.startswith("Ranks yield") == bool(text) == duplicates


class Noisy(Numbers):
    def __init__(self, generator, draw):
        super().__init__(64)
        self.generator, self.draw = generator, draw

    def __getitem__(self, index):
        return self.draw(self.generator)


def draw(generator):
    return generator.random()


def seed_from_torch(worker):
    info = get_worker_info()
    info.dataset.generator = np.random.default_rng(info.seed)


@pytest.mark.parametrize(
    ("dataset", "options", "words"),
    [
        (Noisy(np.random.default_rng(0), draw), {}, "Workers and epochs"),
        (Noisy(np.random.RandomState(0), draw), {"persistent_workers": True}, "Workers begin"),
        (Noisy(random.Random(0), draw), {"num_workers": 1}, "Epochs begin"),
        (Noisy(torch.Generator(), lambda g: torch.rand(1, generator=g)), {}, "Noisy.generator"),
        (Noisy(np.random, draw), {"worker_init_fn": np.random.seed}, "Epochs begin"),
        (Noisy(random, draw), {"worker_init_fn": lambda _: random.seed(1)}, "generator random,"),
    ],
)
def test_workers_or_epochs_with_the_same_random_state(dataset, options, words):
    assert words in told(recorded(dataset, epochs=2, **options))["same_random"]


class SeedsEachSample(Numbers):
    def __getitem__(self, index):
        np.random.seed(index)
        return np.random.random()


class ShufflesThenShards(Stream):
    def __init__(self):
        super().__init__(64)
        self.generator = random.Random(0)

    def __iter__(self):
        yield from self.generator.sample(range(64), 64)[get_worker_info().id :: 2]


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Noisy(np.random, draw), {}),
        (Noisy(np.random.default_rng(0), id), {}),
        (Noisy(np.random.default_rng(0), draw), {"worker_init_fn": seed_from_torch}),
        (Noisy(random.Random(0), draw), {"num_workers": 1, "persistent_workers": True}),
        (SeedsEachSample(64), {"worker_init_fn": lambda _: np.random.seed(0)}),
        (ShufflesThenShards(), {}),
    ],
)
def test_generators_that_differ_or_are_not_used_are_not_mentioned(dataset, options):
    assert told(recorded(dataset, epochs=2, **options)) == {}


def keeping(megabytes, until):
    """Not from malloc, which may reuse what earlier tests have freed."""
    kept = []

    def keep(index):
        if index < until:
            kept.append(mmap.mmap(-1, megabytes << 20, flags=mmap.MAP_PRIVATE))
            kept[-1].write(bytes(megabytes << 20))
        return nap(index, 0.055)  # so that a look falls on each sample, on any machine

    return keep


def test_a_leak_is_told_from_a_cache_that_fills():
    leak = told(recorded(Numbers(20, keeping(4, 20)), batch_size=1, num_workers=1))
    assert "looks like a leak" in leak["memory_growth"]
    assert told(recorded(Numbers(20, keeping(10, 10)), batch_size=1, num_workers=1)) == {}


@pytest.mark.parametrize("as_objects", [True, False])
def test_copy_on_write_is_told_from_reading_an_array(as_objects, monkeypatch):
    monkeypatch.setattr(memory, "REST", 0)  # in a large process, one rest outlasts this epoch
    rows = [bytes(2000) for _ in range(50_000)]
    rows = rows if as_objects else np.ones((50_000, 2000), np.uint8)

    def read(index):
        return slow(sum(map(len, rows[index * 2000 : index * 2000 + 2000])))

    text = told(recorded(Numbers(150, read), batch_size=1, num_workers=1)).get("memory_growth", "")
    assert ("copy-on-write" in text, bool(text)) == (as_objects, as_objects)


def test_only_the_first_worker_counts_its_copies(monkeypatch):
    counted = multiprocessing.Array("i", 2)

    def count(self, grown):
        counted[get_worker_info().id] = 1

    monkeypatch.setattr(memory.Memory, "_count_copies", count)
    recorded(Numbers(8, lambda index: nap(index, 0.055)), batch_size=1)
    assert list(counted) == [1, 0]


@pytest.mark.parametrize(("free", "workers", "full"), [(5, 2, True), (60, 2, False), (5, 0, False)])
def test_shared_memory_that_is_nearly_full(free, workers, full, monkeypatch):
    status = os.statvfs_result((4096, 4096, 10_000, 100 * free, 100 * free, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", {shared_memory.FOLDER: status}.get)
    text = told(recorded(Numbers(64), num_workers=workers)).get("shared_memory", "")
    assert ("only 2.0 MB of 41.0 MB free" in text, bool(text)) == (full, full)


THREADED = """
    import os
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    import time, torch, instrument
    from torch.utils.data import DataLoader

    class Products:
        def __len__(self):
            return 60

        def __getitem__(self, index):
            until = time.monotonic() + 0.02
            while time.monotonic() < until:
                torch.ones(300, 300) @ torch.ones(300, 300)
            return index

    def start(worker):
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))

    with instrument.profile() as prof:
        list(DataLoader(Products(), num_workers=2, worker_init_fn=start))
    print("OMP_NUM_THREADS" in prof.report())
"""


@pytest.mark.parametrize(("threads", "told"), [("1", "False"), ("3", "True")])
def test_library_threads_in_each_worker(python, threads, told):
    env = {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}
    assert python(THREADED, env=env).stdout.strip() == told


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_lines_of_both_kinds_come_from_workers(context):
    loader = DataLoader(Numbers(24, slow), 2, num_workers=2, multiprocessing_context=context)
    with instrument.profile(with_lines=context == "spawn") as prof:
        list(loader)
    if context == "spawn":
        (row,) = [line for line in prof.dump_string().splitlines() if "SLOW_S" in line]
        assert row.split()[1] == "24"
    else:
        assert "time.sleep(SLOW_S)" in [line.text for line in by_name(prof)["slow"].lines]


def test_tracing_steps_aside_for_torch_compile():
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def double(tensor):
        return tensor * 2 + 1

    def load(index):
        time.sleep(0.002)
        return double(torch.ones(2)) if index > 3 else torch.full((2,), 3.0)

    with instrument.profile():
        batches = list(IterableWrapper(range(60)).map(load))
    assert len(graphs) == 1 and torch.stack(batches).unique().tolist() == [3]
