"""Datasets and transforms as users write them, in a module that spawned workers can import."""

import gc
import inspect
import multiprocessing
import time

import torch
from booking import assert_counted_once, assert_sleeps, places_of, site_of, slow_call_of
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import instrument

SLOW_S = 0.01
STALL_S = 0.3
STRAGGLER = 13

# With torch loaded, a full collection takes longer than any stall here.
if getattr(multiprocessing.current_process(), "_inheriting", False):  # a worker being spawned
    gc.disable()
else:  # or each worker of torch 2.4 imports it, and sympy, to send its first tensor
    import torch.nested._internal.nested_tensor


def slow(sample):
    time.sleep(SLOW_S)
    return sample


def quick(sample):
    return sample


def stall(sample):
    if sample == STRAGGLER:
        time.sleep(STALL_S)
    return sample


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, sample):
        for transform in self.transforms:
            sample = transform(sample)
        return sample


class Add:
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, sample):
        return sample + self.amount


class Blur(torch.nn.Module):
    def forward(self, sample):
        return slow(sample)


class Numbers(Dataset):
    def __init__(self, size, transform=None):
        self.size, self.transform = size, transform

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index if self.transform is None else self.transform(index)


class Stream(IterableDataset):
    def __init__(self, size, transform=quick):
        self.size, self.transform = size, transform

    def __iter__(self):
        info = get_worker_info()
        for number in range(info.id, self.size, info.num_workers) if info else range(self.size):
            yield self.transform(number)


class Labelled(IterableDataset):
    """Yields the tags that its worker has, and holds one of its own across `yield`."""

    def __iter__(self):
        with instrument.tags(shard=7):
            for _ in range(8):
                yield instrument.current_tags()


def profiled(iterable, epochs=1):
    """The profile of some passes, and the items of the last."""
    gc.disable()
    try:
        with instrument.profile() as prof:
            for _ in range(epochs):
                items = [item.tolist() if torch.is_tensor(item) else item for item in iterable]
    finally:
        gc.enable()
    return prof, items


def counts(prof):
    return {stage.name: stage.items for stage in prof.stages()}


def inputs(prof):
    return {stage.name: stage.inputs for stage in prof.stages()}


def spans(prof, name):
    return [e for e in prof.function_events if e.name == name and e.outcome == "ok"]


def keys(prof, name):
    return [event.sample_key for event in spans(prof, name)]


def source_of(function):
    return f"{inspect.getsourcefile(function)}:{function.__code__.co_firstlineno}"


def assert_booked(prof, name, function):
    """The sleep of `slow` is this stage's alone, and the stage has the function's place."""
    loop = prof.diagnose()
    assert site_of(prof, name).definition.source == source_of(function)
    assert_sleeps(loop, name, SLOW_S)
    assert_counted_once(prof)
    ((lane, _),) = places_of(loop, name)
    if lane.queue is not None:  # its consumer's wait is told from that one's own time
        assert loop.judged.scope.catalog.sites[lane.queue].totals.sums.queue_wait_ns > 0


def assert_stalled(prof, name, key):
    slow_call_of(prof, name, key, STALL_S)


assert_blames = assert_booked  # as tests/gpu imports it
