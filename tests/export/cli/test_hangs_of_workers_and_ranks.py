"""DataLoader workers that hang or die, and ranks that wait for each other.

One program imports torch, and forks a job for each line that it is sent.
"""

import contextlib
import os
import re
import signal
import sys

import pytest
from command import started
from hanging import line_of, once_it_says, paragraph
from launching import ENV

import instrument

JOBS = """
import multiprocessing, os, resource, signal, sys, time, instrument
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

class Frames(Dataset):
    def __init__(self, at_13):
        self.at_13 = at_13

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.at_13() if index == 13 else index

def retry():
    while True:
        try:
            return open("/absent/mask.npy")
        except OSError:
            pass

def connect(worker):
    time.sleep(1000 * (worker == 0))

def sleep():
    time.sleep(999)

def take_memory():
    taken = b"x" * 300_000_000
    os.kill(os.getpid(), signal.SIGKILL)

def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), signal.SIGSEGV)

def workers(folder, at_13, init=None):
    instrument.enable(directory=folder, mode="summary")
    options = {"worker_init_fn": globals().get(init), "multiprocessing_context": "fork"}
    list(DataLoader(Frames(globals()[at_13]), 2, num_workers=2, **options))

def rank(folder, number, rows):
    dist.init_process_group("gloo", f"file://{folder}.store", rank=int(number), world_size=2)
    instrument.enable(directory=folder)
    for batch in DataLoader(Frames(sleep), sampler=range(int(rows))):
        dist.all_reduce(torch.ones(1))
    dist.barrier()

def job(name, folder, *args):
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    globals()[name](folder, *args)

for line in sys.stdin:
    process = multiprocessing.get_context("fork").Process(target=job, args=line.split())
    process.start()
    os.setpgid(process.pid, process.pid)
    print(process.pid, flush=True)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("jobs") / "jobs.py"
    path.write_text(JOBS)
    with started(sys.executable, path, env=os.environ | ENV) as program:
        yield program


@pytest.fixture
def start(server, tmp_path):
    """Starts a job that records into `tmp_path / "run"`."""
    pids = []

    def start(name, *args):
        (tmp_path / "run").mkdir(exist_ok=True)
        print(name, tmp_path / "run", *args, file=server.stdin, flush=True)
        pids.append(int(server.stdout.readline()))
        return pids[-1]

    yield start
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def test_a_worker_is_found_in_a_retry_loop(start, tmp_path):
    start("workers", "retry")
    said = once_it_says(tmp_path / "run", "swallows", "for its workers")
    worker = paragraph(said, "worker 0")
    assert re.search(r"Busy for [\d.]+ s in Frames, on sample 13\.", worker)
    assert "swallows FileNotFoundError (No such file or directory: /absent/mask.npy)" in worker
    assert re.match(rf"HUNG: worker 0, .* at jobs.py:{line_of(JOBS, 'mask.npy')}\.\n", said)
    assert said.count("A retry loop") == 1 and "worker 1" not in said


def test_a_worker_that_hangs_before_its_first_batch_is_found(start, tmp_path):
    start("workers", "sleep", "connect")
    said = once_it_says(tmp_path / "run", "in connect", "HUNG")
    assert " s before its first batch." in paragraph(said, "worker 0")


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        ("take_memory", r"SIGKILL, .* had reached ([3-9]\d\d\.\d MB|[\d.]+ GB)"),
        ("crash", "SIGSEGV, a crash in native code"),
    ],
)
def test_a_dead_worker_has_its_signal_and_its_last_sample(start, tmp_path, end, cause):
    start("workers", end)
    once_it_says(tmp_path / "run", "DIED")
    died = rf"DIED: worker 0, pid \d+ was killed by {cause}\. Its last sample was 13\."
    assert re.match(died, instrument.load(tmp_path / "run").report())


def test_ranks_wait_for_one_whose_pass_has_ended(start, tmp_path):
    pids = start("rank", 0, 5), start("rank", 1, 3)
    live = once_it_says(tmp_path / "run", "in all_reduce for rank 1.", "It waits in barrier")
    assert "Rank 1 has ended its pass over DataLoader after 3 steps, while rank 0" in live
    for number in (signal.SIGSTOP, signal.SIGKILL):  # or one would see the other go
        for pid in pids:
            os.kill(pid, number)
    dead = once_it_says(tmp_path / "run", f"{pids[0]}, thread MainThread: ended")
    assert (
        "Rank 1 has ended its pass" in dead and f"py:{line_of(JOBS, 'all_reduce')} in rank" in dead
    )


def test_ranks_wait_for_one_that_is_stuck_in_a_sample(start, tmp_path):
    start("rank", 0, 16)
    start("rank", 1, 13)
    said = once_it_says(tmp_path / "run", "in barrier for rank 0.", "Rank 0 waits for its data")
    assert f"in Frames, on sample 13, at jobs.py:{line_of(JOBS, 'sleep(999)')}." in said
