"""Loops that hold on to their batches or are stuck in a step, and healthy ones that look so."""

import collections
import datetime
import itertools
import logging
import multiprocessing
import os
import resource
import threading
import time

import pytest
import torch
import torch.distributed as dist
from launching import ENV
from loading import Numbers
from torch.utils.data import DataLoader

import instrument
from instrument.adapters.loop import stalls
from instrument.diagnosis import thresholds
from instrument.integrations.training import Recording

pytestmark = pytest.mark.usefixtures("no_profiling_warning")


def told(prof, kind):
    return [each.text for each in prof.diagnose().findings if each.kind == kind]


def images(workers=1, size=18):
    dataset = Numbers(size, lambda index: {"image": torch.full((1 << 16,), 1.0), "label": index})
    return DataLoader(dataset, num_workers=workers)


def kept(batches, keep=id):
    with instrument.profile() as prof:
        for batch in itertools.islice(batches(), 18):
            keep(batch)
            time.sleep(0.055)  # so that a look falls on each step, on any machine
    return told(prof, "kept_batches")


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(thresholds, "KEPT_BYTES", 1 << 20)
    monkeypatch.setattr(thresholds, "FEWEST_KEPT", 8)


def test_cycle_keeps_its_batches(small):
    (text,) = kept(lambda: itertools.cycle(images()))
    assert "about 262.2 kB a step" in text and "open descriptors" in text


def test_a_view_keeps_its_batch_and_a_copy_does_not(small):
    rows = []
    assert kept(images, lambda batch: rows.append(batch["image"][0, :1]))
    assert not kept(images, lambda batch: rows.append(batch["image"][0, :1].clone()))


def test_labels_count_only_once_descriptors_run_short(small, monkeypatch):
    labels = []
    assert not kept(images, lambda batch: labels.append(batch["label"]))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (16, 16))
    assert kept(images, lambda batch: labels.append(batch["label"]))


def test_a_replay_buffer_and_a_dataset_in_memory_keep_nothing(small):
    assert not kept(images, collections.deque(maxlen=8).append)
    tensors = [torch.ones(1 << 21) for _ in range(18)]
    assert not kept(lambda: DataLoader(tensors, batch_size=None))


def rank_of_two(rank, folder, loop):
    os.environ["GLOO_SOCKET_IFNAME"] = ENV["GLOO_SOCKET_IFNAME"]
    stalls.LOOK_EVERY_S, stalls.SHORTEST_NS, stalls.USUAL_STEPS = 0.01, 0, 0
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, 2, rank)
    with instrument.profile(directory=folder / "run", mode="summary"):
        loop(DataLoader(range(rank, 20 - 8 * rank, 2)), folder)
    os._exit(0)


def on_two_ranks(loop, folder):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank_of_two, args=(n, folder, loop)) for n in range(2)]
    for each in ranks:
        each.start()
    return ranks


def uneven(loader, folder):
    for _ in loader:
        dist.all_reduce(torch.ones(1))


def waits_for_ever(loader, folder):
    uneven(loader, folder)
    threading.Event().wait()


def test_a_rank_that_hangs_after_another_has_ended(tmp_path):
    ranks, found = on_two_ranks(waits_for_ever, tmp_path), []
    try:
        while not found and all(each.is_alive() for each in ranks):
            time.sleep(0.2)
            if len(list(tmp_path.glob("run/*.totals"))) == 2:
                found = told(instrument.load(tmp_path / "run"), "uneven_ranks")
    finally:
        for each in ranks:
            each.kill()
            each.join()
    (text,) = told(instrument.load(tmp_path / "run"), "uneven_ranks")
    assert "Rank 1's loader ended after 6 batches, while rank 0 went on to batch 7" in text


def ended(loop, folder):
    codes = [each.join() or each.exitcode for each in on_two_ranks(loop, folder)]
    return codes, told(instrument.load(folder / "run"), "uneven_ranks")


def test_a_rank_that_fails_after_another_has_left(tmp_path):
    codes, (text,) = ended(uneven, tmp_path)
    assert codes == [1, 0] and "batch 7 and " in text


def until_it_has_looked():
    looks, look = threading.Semaphore(0), stalls._look
    stalls._look = lambda loops: (look(loops), looks.release())
    for _ in range(3):
        looks.acquire()
    stalls._look = look


def agrees_on_the_end(loader, folder):
    batches = iter(loader)
    while True:
        alive = torch.tensor(int(next(batches, None) is not None))
        dist.all_reduce(alive, dist.ReduceOp.MIN)
        if not alive:
            break
    until_it_has_looked()  # a long checkpoint, with the pass still open


def evaluates_alone(loader, folder):
    for _ in loader:
        time.sleep(0.03)


@pytest.mark.parametrize("loop", [agrees_on_the_end, evaluates_alone])
def test_uneven_ranks_that_do_not_wait_for_one_another(loop, tmp_path):
    assert ended(loop, tmp_path) == ([0, 0], [])


def divides_the_model(loader, folder):
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=(folder.name,))
    return mesh, list(DataLoader(range(256), 64))


@pytest.mark.parametrize(("axis", "duplicates"), [("tp", 0), ("dp", 1)])
def test_a_mesh_says_that_ranks_divide_the_model(axis, duplicates, tmp_path):
    import torch.distributed.tensor.parallel  # noqa: F401

    (folder := tmp_path / axis).mkdir()
    assert ended(divides_the_model, folder)[0] == [0, 0]
    assert len(told(instrument.load(folder / "run"), "duplicates")) == duplicates


def trains_on_everything(loader, folder):
    logging.getLogger("pipespan").addHandler(logging.FileHandler(folder / f"{dist.get_rank()}.log"))
    (callback := Recording())._begin()
    for _ in DataLoader(range(140 * 32), 32):
        dist.barrier()
        callback._stepped()


def test_the_first_rank_logs_once_what_ranks_have_in_common(tmp_path):
    assert ended(trains_on_everything, tmp_path)[0] == [0, 0]
    (line,) = (tmp_path / "0.log").read_text().splitlines()
    assert "(duplicates): Ranks yield" in line and not (tmp_path / "1.log").read_text()
