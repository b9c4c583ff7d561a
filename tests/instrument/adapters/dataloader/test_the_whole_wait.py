"""Where a real DataLoader's waits outside its dataset are booked."""

import collections
import sys
import time

import numpy as np
import pytest
import torch
from booking import assert_sleeps, least_ns, places_of, site_of, sums_of
from loading import SLOW_S, Numbers, Stream, counts, slow
from torch.utils.data import DataLoader, Sampler
from workloads import nap

import instrument
from instrument.adapters.weighing import weigh
from instrument.diagnosis.lanes import batch_of

pytestmark = pytest.mark.usefixtures("no_profiling_warning")


def trained(loader, epochs=1, step_s=0.002):
    with instrument.profile(mode="summary") as prof:
        for _ in range(epochs):
            for _ in loader() if callable(loader) else loader:
                time.sleep(step_s)
    return prof


def opening_ns(prof, kind, name):
    """What the accounts have for this cause at the starts of passes."""
    return prof.diagnose().judged.accounts.opening[kind, site_of(prof, name).key]


class EachIndexSlowly(Sampler):
    def __iter__(self):
        return (slow(index) for index in range(20))


class AllIndicesSlowly(Sampler):
    def __iter__(self):
        return iter(nap(range(20), 0.1))


class BatchesSlowly:
    def __iter__(self):
        yield from (slow([index]) for index in range(20))


class AllBatchesSlowly:
    def __iter__(self):
        return iter(nap([[index] for index in range(20)], 0.1))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("keyword", "kind"), [("sampler", EachIndexSlowly), ("batch_sampler", BatchesSlowly)]
)
def test_a_slow_sampler_works_on_the_loops_thread(keyword, kind, workers):
    prof = trained(DataLoader(Numbers(20), num_workers=workers, **{keyword: kind()}))
    name = f"Sampler({kind.__name__})"
    assert_sleeps(prof.diagnose(), name, SLOW_S, "sampler")
    assert places_of(prof.diagnose(), name, "sampler")[0][0].queue is None


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("keyword", "kind"), [("sampler", AllIndicesSlowly), ("batch_sampler", AllBatchesSlowly)]
)
def test_making_an_order_is_the_samplers_and_no_start_up(keyword, kind, workers):
    prof = trained(DataLoader(Numbers(20), num_workers=workers, **{keyword: kind()}), 2)
    assert opening_ns(prof, "sampler", f"Sampler({kind.__name__})") >= 2 * least_ns(0.1)


def slow_init(worker):
    time.sleep(0.1)


@pytest.mark.parametrize(
    ("persistent", "rebuilt", "starts"), [(False, False, 3), (False, True, 3), (True, False, 1)]
)
def test_each_start_of_workers_is_counted_and_timed(persistent, rebuilt, starts):
    def loader():
        options = {"worker_init_fn": slow_init, "persistent_workers": persistent}
        return DataLoader(Numbers(20), 2, num_workers=2, **options)

    prof = trained(loader if rebuilt else loader(), 3)
    start, found = sums_of(prof, "DataLoader", "start"), prof.diagnose()
    assert (start.items, start.worker_starts, start.loaders) == (3, starts, 3 if rebuilt else 1)
    assert start.init_ns >= 2 * starts * least_ns(0.1)
    assert found.root.definition.persistent == persistent and len(found.passes) == 3
    assert all(each.first_batch_ns >= least_ns(0.1) for each in found.passes[:starts])


class OpensSlowly(Stream):
    def __iter__(self):
        return iter(nap(range(self.size), 0.1))


@pytest.mark.parametrize("workers", [0, 1])
def test_opening_an_iterable_dataset_is_part_of_the_start(workers):
    prof = trained(DataLoader(OpensSlowly(10), num_workers=workers), 2)
    start, found = sums_of(prof, "DataLoader", "start"), prof.diagnose()
    assert (start.open_ns if workers else start.self_ns) >= 2 * least_ns(0.1)
    assert found.root.definition.iterable and found.first_batch_ns >= least_ns(0.1)


def many_tensors(batch):
    return {name: torch.zeros(4) for name in range(120)}


def test_the_tensors_of_a_batch_are_counted():
    prof = trained(DataLoader(Numbers(4), num_workers=1, collate_fn=many_tensors))
    batch = batch_of(site_of(prof, "DataLoader"))
    assert (batch.tensors, batch.tensor_bytes) == (120, 120 * 16)


class SlowToSend:
    def __init__(self, batch):
        pass

    def __reduce__(self):
        return slow(int), ()


class SlowToReceive(SlowToSend):
    def __reduce__(self):
        return slow, (0,)


@pytest.mark.parametrize(("batch", "part"), [(SlowToSend, "send"), (SlowToReceive, "receive")])
def test_pickling_and_unpickling_are_parts_of_the_loader(batch, part):
    prof = trained(DataLoader(Numbers(20), num_workers=2, collate_fn=batch))
    sums = sums_of(prof, "DataLoader", part)
    assert sums.items == 20 and sums.self_ns >= 20 * least_ns(SLOW_S)


def test_training_and_validation_are_named_by_their_lines():
    with instrument.profile() as prof:
        training = DataLoader(Numbers(10))
        validation = DataLoader(Numbers(10, slow))
        for loader, step_s in ((training, 0.01), (validation, 0)):
            for _ in loader:
                time.sleep(step_s)
    titles = {loop.title.rpartition(": ")[2]: loop for loop in prof.diagnose().loops}
    assert titles.keys() == {"training = DataLoader)", "validation = DataLoader)"}
    assert titles["training = DataLoader)"].judged.accounts.own_ns >= 10 * least_ns(0.01)
    assert_sleeps(titles["validation = DataLoader)"], "slow", SLOW_S)


class Reverb:
    def __call__(self, sample):
        return slow(sample)


class Clips(Numbers):
    def __init__(self):
        self.size, self.effects = 10, [abs, Reverb()]

    def __getitem__(self, index):
        return [effect(index) for effect in self.effects]


def test_callable_objects_in_a_list_are_stages_under_any_name():
    prof = trained(DataLoader(Clips()))
    assert_sleeps(prof.diagnose(), "Reverb", SLOW_S)
    assert counts(prof)["Reverb"] == 10


class Touchy(dict):
    def values(self):
        raise AssertionError("the batch's own code ran")


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        (torch.zeros(3, 4), {"tensors": 1, "tensor_bytes": 48}),
        ([torch.zeros(2)] * 1000, {"tensors": 1000, "tensor_bytes": 8000, "objects": 1}),
        (Touchy(x=np.zeros(5), name="abc"), {"pickled_bytes": 43, "objects": 3}),
        (collections.UserList([1.0] * 50), {"objects": 52}),
    ],
)
def test_weighing_a_batch(batch, expected):
    assert {name: n for name, n in weigh(batch).counters().items() if n} == {
        "weighed": 1,
        **expected,
    }


def test_weighing_ends_on_a_batch_that_holds_itself():
    batch = []
    batch.append(batch)
    assert weigh(batch).objects < 20


def test_one_slow_rank_under_torchrun(python, tmp_path):
    source = """
        import os, time, torch, torch.distributed as dist, instrument
        from torch.utils.data import DataLoader

        class Rows:
            def __len__(self):
                return 20
            def __getitem__(self, index):
                time.sleep(0.02 * (os.environ["RANK"] == "1"))
                return index

        dist.init_process_group("gloo", "file://" + os.path.abspath("store"),
                                rank=int(os.environ["RANK"]), world_size=2)
        with instrument.profile(directory="run"):
            for batch in DataLoader(Rows()):
                time.sleep(0.005)
                dist.barrier()
    """
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    launcher += [f"--rdzv-endpoint={tmp_path}/agents"]
    python(source, launcher=launcher, env={"GLOO_SOCKET_IFNAME": "lo"})
    found = instrument.load(tmp_path / "run").diagnose()
    assert {rank: each.steps for rank, each in found.ranks.items()} == {0: 20, 1: 20}
    assert_sleeps(found.ranks[1], "Rows", 0.02)
    assert found.ranks[0].judged.accounts.own_ns >= 20 * least_ns(0.005)
