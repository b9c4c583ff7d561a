"""With a seed, an epoch's number decides its order and its augmentations."""

import json
import random

import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler

from datapipes import DataLoader, IterableWrapper


def noisy(index):
    return index, random.random()


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return noisy(index)


KINDS = {
    "shuffle": lambda: {"dataset": Noisy(), "shuffle": True},
    "persistent": lambda: KINDS["shuffle"]() | {"num_workers": 1, "persistent_workers": True},
    "a random sampler": lambda: {"dataset": Noisy(), "sampler": RandomSampler(Noisy())},
    "a distributed one": lambda: {"dataset": Noisy(), "sampler": DistributedSampler(Noisy(), 1, 0)},
    "a pipe": lambda: {"dataset": IterableWrapper(range(12)).shuffle().map(noisy)},
}


def build(kind):
    return DataLoader(batch_size=4, collate_fn=list, seed=0, **KINDS[kind]())


def epochs(loader, numbers):
    return [loader.set_epoch(number) or list(loader) for number in numbers]


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_that_restarts_at_an_epoch_gets_that_epoch(kind):
    unbroken = epochs(build(kind), range(3))
    assert epochs(build(kind), [2, 0, 1]) == [unbroken[2], unbroken[0], unbroken[1]]
    for field in (0, 1):
        assert len({str([each[field] for each in epoch[0]]) for epoch in unbroken}) == 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("first", [0, 2])
def test_no_epoch_comes_twice_wherever_a_resumed_loop_counts_from(kind, first):
    unbroken, loader = epochs(build(kind), range(5)), build(kind)
    loader.set_epoch(2)
    next(batches := iter(loader))
    (again := build(kind)).load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert epochs(again, range(first, first + 3)) == [unbroken[2][1:], *unbroken[3:]]

    list(batches)
    (again := build(kind)).load_state_dict(loader.state_dict())
    assert epochs(again, [3, 4] if first else [0, 1]) == unbroken[3:]


def test_epoch_0_is_the_first_pass():
    assert epochs(build("shuffle"), [0]) == [list(build("shuffle"))]


def test_a_generator_of_the_programs_is_left_alone():
    before = (generator := torch.Generator()).get_state()
    DataLoader(Noisy(), shuffle=True, generator=generator, seed=0).set_epoch(3)
    assert generator.get_state().equal(before)
