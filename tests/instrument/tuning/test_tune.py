"""The tuner on real loaders. Its choices are tested without a clock, in test_search.py."""

import json
import multiprocessing
import os
import random
import signal
import sys
import textwrap
import time

import numpy
import pytest
import torch
from command import pipespan, refused, started
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from workloads import nap

import instrument
from datapipes import IterableWrapper
from instrument.tuning.settings import WorkerThreads

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Slow(Dataset):
    def __init__(self, in_workers=None):
        self.noise, self.in_workers = numpy.random.default_rng(0), in_workers

    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep(0.01)
        if self.in_workers and get_worker_info():
            self.in_workers()
        return index + random.random() + self.noise.random()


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
    loader = DataLoader(Slow(), 2, shuffle=True, generator=torch.Generator().manual_seed(1))
    before, sizes, start = states(loader), set(), time.monotonic()
    found = instrument.tune(loader, lambda batch: sizes.add(nap(len(batch), 0.005)), 8)
    assert time.monotonic() - start < 13
    assert found.options["num_workers"] >= 1 and found.speedup > 1.1 and sizes == {2}
    assert states(loader) == before and not multiprocessing.active_children()
    assert capsys.readouterr().err.count("pipespan: trial") == len(found.trials) > 1
    assert len(next(iter(DataLoader(Slow(), 2, **found.options)))) == 2


@pytest.mark.parametrize("trouble", [lambda: 1 / 0, lambda: os._exit(1), lambda: time.sleep(99)])
def test_a_trial_that_fails_or_hangs_leaves_no_process(trouble):
    start = time.monotonic()
    found = instrument.tune(DataLoader(Slow(trouble), 2), seconds=4, progress=False)
    assert found.options["num_workers"] == 0 and found.speedup == 1 and found.trials[1].error
    assert not multiprocessing.active_children() and time.monotonic() - start < 20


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
def test_workers_are_added_only_where_the_samples_stay_the_same(dataset, divides):
    found = instrument.tune(DataLoader(dataset, 2), seconds=4, progress=False)
    assert (max(each.options["num_workers"] for each in found.trials) > 1) == divides


def test_a_pipe_s_epochs_are_not_used_up():
    tuned, other = (
        DataLoader(IterableWrapper(range(99)).shuffle(seed=1).sharding_filter(), None) for _ in "ab"
    )
    instrument.tune(tuned, seconds=1, progress=False)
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
                time.sleep(99)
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
        assert process.wait(20) == 40


def test_the_command(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    result = pipespan("tune", "--seconds=8", "--json", "train.py", "--own", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["options"]["num_workers"] >= 1 and found["speedup"] > 1.1
    assert found["trials"][0]["options"]["num_workers"] == 0
    assert not (tmp_path / "finished").exists()
    (tmp_path / "empty.py").touch()
    refused(pipespan("tune", "empty.py", cwd=tmp_path), "without iterating over a DataLoader")
    refused(pipespan("tune", "missing.py", cwd=tmp_path), "missing.py")
