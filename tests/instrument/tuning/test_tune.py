"""The tuner on real loaders, with a made-up clock. test_search.py has its choices."""

import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import textwrap
import time

import made_up
import numpy
import pytest
import torch
from command import pipespan, refused, started
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from workloads import nap

import instrument
from datapipes import IterableWrapper
from instrument.tuning import trials, tuner
from instrument.tuning.search import Outcome, Search
from instrument.tuning.settings import Setting, WorkerThreads

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Noisy(Dataset):
    def __init__(self, in_workers=None):
        self.noise, self.in_workers = numpy.random.default_rng(0), in_workers

    def __len__(self):
        return 400

    def __getitem__(self, index):
        if self.in_workers and get_worker_info():
            self.in_workers()
        return index + random.random() + self.noise.random()


class Clock:
    """It moves only when it is told to, and by a millisecond with each reading."""

    now = 0.0

    def __call__(self):
        return self.advance(0.001)

    def advance(self, seconds):
        self.now += seconds
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (tuner, trials):
        monkeypatch.setattr(module, "monotonic", clock)
    return clock


@pytest.fixture
def none_then_two_workers(clock, monkeypatch):
    """Real trials. Which ones come would otherwise depend on their diagnoses."""
    monkeypatch.setattr(Search, "trials", lambda search: iter([Setting(0), Setting(2)]))


@pytest.fixture
def workers_always_gain(clock, monkeypatch):
    """Made-up trials, each of which takes as long as it may."""

    def measure(run):
        clock.advance(run.seconds)
        return Outcome(10.0 * (1 + run.workers), wait=0.9)

    monkeypatch.setattr(trials.Run, "measure", measure)


def states(loader):
    return (
        random.getstate(),
        numpy.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        loader.generator.get_state().tolist(),
        loader.dataset.noise.bit_generator.state,
        dict(vars(loader)),
    )


@pytest.mark.usefixtures("none_then_two_workers")
def test_it_finds_workers_and_leaves_all_as_it_was(clock, capsys):
    def step(batch):
        sizes.add(len(batch))
        clock.advance(0.099 if multiprocessing.active_children() else 0.399)

    loader = DataLoader(Noisy(), 2, shuffle=True, generator=torch.Generator().manual_seed(1))
    before, sizes = states(loader), set()
    found = instrument.tune(loader, step, 120)
    assert [each.batches_per_second for each in found.trials] == pytest.approx([2.5, 10], rel=0.01)
    assert found.options["num_workers"] == 2 and found.speedup == pytest.approx(4, rel=0.01)
    assert sizes == {2} and states(loader) == before and not multiprocessing.active_children()
    assert capsys.readouterr().err.count("pipespan: trial") == 2
    assert len(next(iter(DataLoader(Noisy(), 2, **found.options)))) == 2


def test_a_slow_step_does_not_take_a_trial_past_the_time_for_all(clock):
    found = instrument.tune(DataLoader(Noisy(), 2), lambda _: clock.advance(3), 8, progress=False)
    assert len(found.trials) == 1 and 6 < clock.now < 8


@pytest.mark.usefixtures("workers_always_gain")
def test_no_trial_begins_that_the_time_has_no_room_for(clock, monkeypatch):
    monkeypatch.setattr(Search, "trials", lambda search: itertools.repeat(Setting(0)))
    found = instrument.tune(DataLoader(Noisy()), seconds=20, progress=False)
    assert len(found.trials) == 19 and clock.now < 20


def test_a_trials_diagnosis_guides_the_next():
    sites = made_up.loader(10, blocked=80, workers=2)
    made_up.plus(sites[0], weighed=1, tensor_bytes=500)
    found = trials._explained(made_up.profile(sites), 2)
    assert (found.wait, found.gains[4], found.gains[16]) == pytest.approx((0.75, 2, 4), 0.01)
    assert (found.batch_bytes, found.moves_more_than_it_makes) == (500, False)
    sending = made_up.profile(made_up.loader(5, cpu=1, workers=2, receive=20))
    assert trials._explained(sending, 2).moves_more_than_it_makes


def test_a_real_trial_is_diagnosed(clock):
    loader = DataLoader(Noisy(), 2, collate_fn=nap)
    found = trials.Run(loader, None, 0.02, 100).measure()
    assert 0 < found.wait < 1 and found.gains.keys() >= {1, 2, 64}


@pytest.mark.usefixtures("none_then_two_workers")
@pytest.mark.parametrize(
    ("trouble", "seconds", "error"),
    [
        (lambda: 1 / 0, 120, "division by zero"),
        (lambda: os._exit(1), 120, "exited unexpectedly"),
        (lambda: time.sleep(999), 1, "timed out"),
    ],
)
def test_a_trial_that_fails_or_hangs_leaves_no_process(clock, trouble, seconds, error):
    found = instrument.tune(
        DataLoader(Noisy(trouble), 40), lambda _: clock.advance(0.01), seconds, progress=False
    )
    assert found.options["num_workers"] == 0 and found.speedup == 1
    assert error in found.trials[1].error and not multiprocessing.active_children()


class Undivided(IterableDataset):
    def __iter__(self):
        return map(nap, range(200))


@pytest.mark.parametrize(
    ("dataset", "divides"),
    [
        (Undivided(), False),
        (IterableWrapper(range(200)).map(nap), False),
        (IterableWrapper(range(200)).sharding_filter().map(nap).header(150), False),
        (IterableWrapper(range(400)).sharding_filter().map(nap), True),
    ],
)
@pytest.mark.usefixtures("workers_always_gain")
def test_workers_are_added_only_where_the_samples_stay_the_same(dataset, divides):
    found = instrument.tune(DataLoader(dataset, 2), seconds=4, progress=False)
    assert (max(each.options["num_workers"] for each in found.trials) > 1) == divides


@pytest.mark.usefixtures("none_then_two_workers")
def test_a_pipe_s_epochs_are_not_used_up(clock):
    tuned, other = (
        DataLoader(IterableWrapper(range(99)).shuffle(seed=1).sharding_filter(), None) for _ in "ab"
    )
    found = instrument.tune(tuned, lambda _: clock.advance(0.02), 120, progress=False)
    assert [each.error for each in found.trials] == [None, None]
    assert list(tuned) == list(other)


class Threads(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.get_num_threads(), os.environ["STARTED"]


def test_the_threads_option_keeps_the_user_s_own_start():
    start = WorkerThreads(2, lambda worker: os.environ.update(STARTED="yes"))
    assert list(DataLoader(Threads(), None, num_workers=1, worker_init_fn=start)) == [[2, "yes"]]


def test_bad_input():
    with pytest.raises(TypeError, match="DataLoader, not list"):
        instrument.tune([])
    with pytest.raises(ValueError, match="seconds"):
        instrument.tune(DataLoader([1]), seconds=0)
    with pytest.raises(ValueError, match="no batches"):
        instrument.tune(DataLoader([]))
    with pytest.raises(ZeroDivisionError):
        instrument.tune(DataLoader([1]), lambda batch: 1 / 0)


PROGRAM = textwrap.dedent("""
    import multiprocessing, os, sys, time, torch, instrument

    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 4000

        def __getitem__(self, index):
            if sys.argv[1] == "hang":
                print("working", flush=True)
                time.sleep(999)
            time.sleep(0.01)
            return index

    if sys.argv[1] == "hang":
        try:
            instrument.tune(torch.utils.data.DataLoader(Slow(), num_workers=2))
        except KeyboardInterrupt:
            sys.exit(40 + len(multiprocessing.active_children()))
    print("the program's own output")
    for batch in torch.utils.data.DataLoader(Slow(), 2):
        time.sleep(0.005)
    open("finished", "w").close()
""")


def test_an_interrupt_leaves_no_process():
    with started(sys.executable, "-c", PROGRAM, "hang") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 40


def test_the_command(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    result = pipespan("tune", "--seconds=2", "--json", "train.py", "--own", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    first = found["trials"][0]
    assert found["options"] in [each["options"] for each in found["trials"]] and found["speedup"]
    # A batch's two sleeps, and the one that stands for the program's step.
    assert first["options"]["num_workers"] == 0 and 0 < first["batches_per_second"] <= 1 / 0.025
    assert not (tmp_path / "finished").exists()
    (tmp_path / "empty.py").touch()
    refused(pipespan("tune", "empty.py", cwd=tmp_path), "without iterating over a DataLoader")
    refused(pipespan("tune", "missing.py", cwd=tmp_path), "missing.py")
