"""What a real DataLoader waits for outside its dataset. Margins are wide, for a busy machine."""

import collections
import functools
import sys
import time

import numpy as np
import pytest
import torch
from loading import Numbers, Stream, counts, slow
from torch.utils.data import DataLoader, Sampler
from workloads import nap

import instrument
from instrument.adapters.dataloader.weighing import weigh

pytestmark = pytest.mark.usefixtures("no_profiling_warning")


def trained(loader, epochs=1, step_s=0.002):
    with instrument.profile(mode="summary") as prof:
        for _ in range(epochs):
            for _ in loader() if callable(loader) else loader:
                time.sleep(step_s)
    return prof


def first_cause(prof):
    found = prof.diagnose()
    assert found.starved and sum(cause.share for cause in found.causes) == pytest.approx(1)
    return found.causes[0].kind, found.causes[0].stage


class EachIndexSlowly(Sampler):
    def __iter__(self):
        return (nap(index, 0.02) for index in range(60))


class AllIndicesSlowly(Sampler):
    def __iter__(self):
        return iter(nap(range(40), 0.6))


class BatchesSlowly:
    def __iter__(self):
        yield from (nap([index], 0.03) for index in range(40))


class AllBatchesSlowly:
    def __iter__(self):
        return iter(nap([[index] for index in range(20)], 0.6))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("keyword", "kind", "epochs"),
    [
        ("sampler", EachIndexSlowly, 1),
        ("sampler", AllIndicesSlowly, 2),
        ("batch_sampler", BatchesSlowly, 1),
        ("batch_sampler", AllBatchesSlowly, 2),
    ],
)
def test_a_slow_sampler_gets_no_more_workers(keyword, kind, epochs, workers):
    prof = trained(DataLoader(Numbers(60), num_workers=workers, **{keyword: kind()}), epochs)
    assert first_cause(prof) == ("sampler", f"Sampler({kind.__name__})")
    remedy = prof.diagnose().remedy
    assert remedy is None or remedy.action != "loader_workers"


def slow_init(worker, seconds=0.6):
    time.sleep(seconds)


def test_workers_that_start_in_each_epoch_are_kept():
    def loader(init_s=0.6, **options):
        init = functools.partial(slow_init, seconds=init_s)
        return DataLoader(Numbers(20), 2, num_workers=2, worker_init_fn=init, **options)

    prof = trained(loader(), 3, 0.02)
    assert first_cause(prof)[0] == "startup" and "for worker_init_fn" in prof.report()
    assert prof.diagnose().remedy.options == {"persistent_workers": True}
    assert prof.diagnose().first_batch_ns >= 6e8 and len(prof.diagnose().passes) == 3
    assert trained(loader, 3, 0.02).diagnose().remedy.action == "reuse_loader"
    kept = trained(loader(1.5, persistent_workers=True), 2, 0.25)
    assert kept.diagnose().starved is False and "came only once" in kept.report()


class OpensSlowly(Stream):
    def __iter__(self):
        return iter(nap(range(self.size), 0.5))


@pytest.mark.parametrize("workers", [0, 1])
def test_opening_an_iterable_dataset_is_start_up_that_kept_workers_repeat(workers):
    prof = trained(DataLoader(OpensSlowly(10), num_workers=workers), 2)
    assert first_cause(prof)[0] == "startup" and "for the dataset's __iter__" in prof.report()
    remedy = prof.diagnose().remedy
    assert remedy is None or remedy.speedup < 1.7


def many_tensors(batch):
    return {name: torch.zeros(4) for name in range(120)}


def test_many_small_tensors_are_transfer():
    prof = trained(DataLoader(Numbers(30), num_workers=1, collate_fn=many_tensors))
    assert first_cause(prof) == ("transfer", "DataLoader") and "120 tensors" in prof.report()
    assert prof.diagnose().remedy.action in ("pack", "fewer_workers")


class SlowToSend:
    def __init__(self, batch):
        pass

    def __reduce__(self):
        return nap(int, 0.04), ()


class SlowToReceive(SlowToSend):
    def __reduce__(self):
        return nap, (0, 0.04)


def test_unpickling_is_transfer():
    prof = trained(DataLoader(Numbers(30), num_workers=2, collate_fn=SlowToReceive))
    assert first_cause(prof) == ("transfer", "DataLoader")


def test_a_wait_inside_pickling_is_not_blamed_on_the_dataset():
    prof = trained(DataLoader(Numbers(30), num_workers=1, collate_fn=SlowToSend))
    assert first_cause(prof) == ("transfer", "DataLoader")


def test_training_and_validation_are_named_by_their_lines():
    with instrument.profile() as prof:
        training = DataLoader(Numbers(10))
        validation = DataLoader(Numbers(10, slow))
        for loader, step_s in ((training, 0.2), (validation, 0)):
            for _ in loader:
                time.sleep(step_s)
    titles = {loop.title.rpartition(": ")[2]: loop.starved for loop in prof.diagnose().loops}
    assert titles == {"training = DataLoader)": False, "validation = DataLoader)": True}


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
    assert first_cause(prof) == ("stage", "Reverb") and counts(prof)["Reverb"] == 10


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
    assert weigh(batch) == {"weighed": 1, **expected}


def test_weighing_ends_on_a_batch_that_holds_itself():
    batch = []
    batch.append(batch)
    assert weigh(batch)["objects"] < 20


def test_one_slow_rank_under_torchrun(python, tmp_path):
    source = """
        import os, time, torch, torch.distributed as dist, instrument
        from torch.utils.data import DataLoader

        class Rows:
            def __len__(self):
                return 20
            def __getitem__(self, index):
                time.sleep(0.06 * (os.environ["RANK"] == "1"))
                return index

        dist.init_process_group("gloo", "file://" + os.path.abspath("store"),
                                rank=int(os.environ["RANK"]), world_size=2)
        with instrument.profile(directory="run"):
            for batch in DataLoader(Rows()):
                time.sleep(0.02)
                dist.barrier()
    """
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    launcher += [f"--rdzv-endpoint={tmp_path}/agents"]
    python(source, launcher=launcher, env={"GLOO_SOCKET_IFNAME": "lo"})
    found = instrument.load(tmp_path / "run").diagnose()
    assert (found.rank, found.bottleneck.name, found.ranks[0].starved) == (1, "Rows", False)
    assert 1.5 < found.predict(faster={"Rows": 1000}) < 1.05 / (1 - found.wait_fraction)
