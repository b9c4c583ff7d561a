"""`instrument.tune` on real loaders, with a made-up clock. test_search.py has its choices."""

import multiprocessing
import os
import random
import signal
import time

import numpy
import pytest
import torch
from made_up_time import Slow, clock, spend  # noqa: F401
from torch.utils.data import DataLoader, Dataset, get_worker_info

import instrument
from datapipes import IterableWrapper
from instrument.tuning import own_reader, readers
from instrument.tuning.settings import WorkerThreads

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.usefixtures("clock"),
]


class Noisy(Slow):
    def __init__(self, in_workers=None):
        self.size, self.noise, self.in_workers = 400, numpy.random.default_rng(0), in_workers

    def __getitem__(self, index):
        if self.in_workers and get_worker_info():
            self.in_workers()
        return super().__getitem__(index) + random.random() + self.noise.random()


def step(batch):
    spend(1)


def states(loader):
    return (
        random.getstate(),
        numpy.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        loader.generator.get_state().tolist(),
        loader.dataset.noise.bit_generator.state,
        dict(vars(loader)),
    )


def test_it_finds_workers_and_leaves_all_as_it_was(capsys):
    loader = DataLoader(Noisy(), 2, shuffle=True, generator=torch.Generator().manual_seed(1))
    loader.worker_init_fn = numpy.random.seed
    before = states(loader)
    found = instrument.tune(loader, step, 600)
    assert [each.batches_per_second for each in found.trials] == pytest.approx([0.5, 1], rel=0.01)
    assert found.options["num_workers"] == 1
    assert (found.speedup, found.ceiling) == pytest.approx((2, 2), rel=0.01)
    assert states(loader) == before and not multiprocessing.active_children()
    assert capsys.readouterr().err.count("pipespan: trial") == 2
    assert len(next(iter(DataLoader(Noisy(), 2, **found.options)))) == 2


@pytest.mark.parametrize("seconds", [8, 50])
def test_a_slow_step_does_not_take_it_past_its_time(clock, seconds):  # noqa: F811
    found = instrument.tune(DataLoader(Noisy(), 2), lambda _: spend(2), seconds, progress=False)
    assert found.speedup == 1 and "for longer" in found.verdict and clock.now < seconds


def test_with_no_step_there_is_no_ceiling():
    found = instrument.tune(DataLoader(Slow(), 2, collate_fn=list), seconds=12, progress=False)
    assert found.ceiling is None and found.trials[0].batches_per_second == pytest.approx(1, 0.01)


@pytest.mark.parametrize(
    ("trouble", "error"),
    [
        (lambda: 1 / 0, "division by zero"),
        (lambda: os._exit(1), "exited unexpectedly"),
        (lambda: time.sleep(999), "timed out"),
    ],
)
def test_a_trial_that_fails_or_hangs_leaves_no_process(monkeypatch, trouble, error):
    if error == "timed out":
        monkeypatch.setattr(readers, "_get", lambda it, _, get=readers._get: get(it, 0))
        begin = own_reader.OwnReader.__init__
        monkeypatch.setattr(own_reader.OwnReader, "__init__", lambda *a: begin(*a[:4], 0.01))
    found = instrument.tune(DataLoader(Noisy(trouble), 2), step, 600, progress=False)
    assert found.options["num_workers"] == 0 and found.speedup == 1
    assert {each.loader for each in found.trials[1:]} == {"torch", "datapipes"}
    assert all(error in each.error for each in found.trials[1:])
    assert not multiprocessing.active_children()


def test_an_interrupt_leaves_no_process():
    def interrupt(worker):
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(999)

    with pytest.raises(KeyboardInterrupt):
        instrument.tune(DataLoader(Slow(), num_workers=1, worker_init_fn=interrupt))
    assert not multiprocessing.active_children()


def test_a_setting_that_takes_no_effect_is_ruled_out(monkeypatch):
    kind = torch.utils.data.dataloader._MultiProcessingDataLoaderIter

    def patched(iterator, loader, start=kind.__init__):
        loader.prefetch_factor = 1
        start(iterator, loader)

    monkeypatch.setattr(kind, "__init__", patched)
    found = instrument.tune(DataLoader(Slow(400), 2), step, 600, progress=False)
    assert found.speedup == 1 and "took no effect" in found.trials[1].error


class Lasting(DataLoader):
    def __init__(self, *args):
        super().__init__(*args)
        self.batches = super().__iter__()

    def __iter__(self):
        for _ in range(50):
            yield {"wrapped": next(self.batches)}


def test_a_subclass_that_keeps_its_iterator():
    loader = Lasting(Slow(4000), 2)
    found = instrument.tune(loader, lambda batch: step(batch["wrapped"]), 600, progress=False)
    assert found.options["num_workers"] == 1 and next(loader.batches).tolist() == [0, 1]


def test_a_loader_of_accelerate():
    from accelerate.data_loader import prepare_data_loader

    loader = prepare_data_loader(DataLoader(Slow(400), 2))
    found = instrument.tune(loader, step, 600, progress=False)
    assert found.options["num_workers"] == 1 and found.speedup == pytest.approx(2, rel=0.02)
    assert not loader.gradient_state.in_dataloader and loader.iteration == 0


def costly(item):
    spend(1)
    return item


def test_a_pipe_s_epochs_are_not_used_up():
    pipes = (IterableWrapper(range(99)).shuffle(seed=1).sharding_filter().map(costly) for _ in "ab")
    tuned, other = (DataLoader(pipe, None) for pipe in pipes)
    found = instrument.tune(tuned, step, 600, progress=False)
    assert found.options["num_workers"] == 1 and list(tuned) == list(other)


class Threads(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.get_num_threads(), os.environ["STARTED"]


def test_the_threads_option_keeps_the_user_s_own_start():
    start = WorkerThreads(2, lambda worker: os.environ.update(STARTED="yes"))
    assert list(DataLoader(Threads(), None, num_workers=1, worker_init_fn=start)) == [[2, "yes"]]


def test_bad_input():
    class Apart(DataLoader):
        def __iter__(self):
            return iter(self.dataset)

    with pytest.raises(TypeError, match="DataLoader, not list"):
        instrument.tune([])
    with pytest.raises(ValueError, match="seconds"):
        instrument.tune(DataLoader([1]), seconds=0)
    with pytest.raises(ValueError, match="no batches"):
        instrument.tune(DataLoader([]))
    with pytest.raises(ValueError, match="no effect"):
        instrument.tune(Apart([1]))
    with pytest.raises(ZeroDivisionError):
        instrument.tune(DataLoader([1]), lambda batch: 1 / 0)
