"""`datapipes.DataLoader` with `device` and `pin_memory`, on a real GPU."""

import os

import pytest
import torch
from samples import Calls, eager, flat

from datapipes import DataLoader

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def volume(index):
    return {"x": torch.full((64, 128, 128), float(index)), "name": f"n{index}"}


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_batches_are_whole_although_the_device_lags_far_behind(workers):
    sums = []
    for batch in DataLoader(Calls(volume, 96), 2, num_workers=workers, device="cuda"):
        assert batch["x"].is_cuda and len(batch["name"]) == 2
        torch.cuda._sleep(20_000_000)  # the next copy must not take this batch's memory meanwhile
        sums.append(batch["x"].mean(dim=(1, 2, 3)))
    assert torch.cat(sums).tolist() == list(range(96))


def test_taking_a_batch_does_not_wait_for_the_step():
    batches = iter(DataLoader(Calls(volume, 32), 2, num_workers=2, device="cuda"))
    for _ in range(8):  # the first ones allocate, which may wait for the device
        next(batches)
    torch.cuda.synchronize()
    torch.cuda._sleep(10_000_000_000)
    next(batches)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory_alone_leaves_batches_on_the_host(workers):
    loader = DataLoader(Calls(volume, 12), 2, num_workers=workers, pin_memory=True)
    assert [batch["x"].is_pinned() for batch in loader] == [True] * 6


@pytest.mark.parametrize("returned", [lambda x: x, lambda x: x.cpu()], ids=["there", "back"])
def test_a_dataset_that_uses_the_device_stays_in_the_process(returned):
    dataset = Calls(lambda _: returned(torch.tensor(os.getpid(), device="cuda")), 40)
    with eager():
        assert set(flat(DataLoader(dataset, 4, device="cuda"))) == {os.getpid()}
