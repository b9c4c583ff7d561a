"""The catalogue among DataLoader workers and real gloo ranks."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from datapipes import IterableWrapper, SampleMultiplexer

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

RANDOM = {
    "shuffled_flatmap": lambda pipe: pipe.batch(4).shuffled_flatmap(buffer_size=3),
    "in_batch_shuffle": lambda pipe: pipe.batch(8).in_batch_shuffle().unbatch(),
    "bucketbatch": lambda pipe: pipe.bucketbatch(2, False, 2, 3, sorted).unbatch(),
    "SampleMultiplexer": lambda pipe: SampleMultiplexer(
        {pipe.header(20): 1, pipe.filter((20).__le__): 2}
    ),
}


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_share_out_each_epoch_of_a_random_pipe(name, persistent):
    pipe = RANDOM[name](IterableWrapper(range(48))).sharding_filter()
    loader = DataLoader(pipe, batch_size=None, num_workers=2, persistent_workers=persistent)
    first, second = list(iter(loader)), list(iter(loader))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(48))


@pytest.mark.parametrize("name", RANDOM)
def test_ranks_share_out_each_epoch_of_a_random_pipe(name, monkeypatch):
    epochs = [[], []]
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        torch.manual_seed(rank)
        pipe = RANDOM[name](IterableWrapper(range(48))).sharding_filter()
        for epoch, items in enumerate(epochs):
            pipe.set_epoch(epoch)
            items += pipe
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(48))


def test_pin_memory_needs_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="CUDA"):
        IterableWrapper([]).pin_memory()


RANK = """
import json, pickle, sys
import torch.distributed as dist
from torch.utils.data import DataLoader
from datapipes import IterableWrapper

rank, store = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)


def outcome(pipe):
    items = []
    try:
        for item in pipe:
            items.append(item)
    except Exception as error:
        return items, f"{type(error).__name__}: {error}"
    return items, None


uneven = IterableWrapper(range(3 + 2 * rank)).fullsync()
results = {
    "epochs": [outcome(uneven), outcome(uneven), outcome(pickle.loads(pickle.dumps(uneven)))],
    "empty": outcome(IterableWrapper(range(rank)).fullsync()),
    "failing": outcome(IterableWrapper([1, 1, rank]).map(lambda x: 1 // x).fullsync()),
    "in a worker": outcome(
        DataLoader(uneven, batch_size=None, num_workers=1, multiprocessing_context="fork")
    ),
}
brief = IterableWrapper(range(3)).fullsync(timeout=5)
dist.barrier()
absent = iter(brief)
next(absent)
results["abandoned"] = outcome(absent) if rank == 0 else None
dist.barrier()
print(json.dumps(results))
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    store = tmp_path_factory.mktemp("gloo") / "store"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, "-c", RANK, str(rank), store] for rank in range(2)]
    processes = [subprocess.Popen(each, env=env, stdout=subprocess.PIPE) for each in commands]
    try:
        outputs = [process.communicate(timeout=150)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def test_fullsync_ends_every_rank_with_the_shortest(ranks):
    for rank in ranks:
        assert rank["epochs"] == [[[0, 1, 2], None]] * 3
        assert rank["empty"] == [[], None]


def test_fullsync_tells_the_others_when_a_rank_fails(ranks):
    (items, error), (other_items, other_error) = (rank["failing"] for rank in ranks)
    assert items == other_items == [1, 1]
    assert error.startswith("ZeroDivisionError")
    assert "another rank" in other_error


def test_fullsync_gives_up_on_a_rank_that_never_answers(ranks):
    items, error = ranks[0]["abandoned"]
    assert items == []
    assert "timed out" in error.lower()


def test_fullsync_refuses_to_run_in_a_worker(ranks):
    assert all("Put it after the loader" in rank["in a worker"][1] for rank in ranks)
