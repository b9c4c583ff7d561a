"""torch's DataLoader is the oracle for indices, lengths, errors and what workers see."""

import collections
import copy
import os
import pickle
import random

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import Calls, Draws, eager, epochs, flat, plain
from torch.utils import data

from datapipes import DataLoader, get_worker_info

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
Row = collections.namedtuple("Row", "x name")


class Lazy:
    def __iter__(self):
        return (random.randrange(5) for _ in range(11))

    def __len__(self):
        return 11


ORDERS = {
    "in order": lambda n: {},
    "shuffled": lambda n: {"shuffle": True},
    "generator": lambda n: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "weighted": lambda n: {"sampler": data.WeightedRandomSampler([1.0] * n, 13)},
    "subset": lambda n: {"sampler": data.SubsetRandomSampler(range(0, n, 2))},
    "distributed": lambda n: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    "listed": lambda n: {"sampler": [4, 0, 0, 3]},
    "lazy": lambda n: {"sampler": Lazy()},
}


@settings(max_examples=40)
@given(
    order=st.sampled_from(sorted(ORDERS)),
    count=st.integers(5, 20),
    size=st.sampled_from([None, 1, 4, 5]),
    drop_last=st.booleans(),
    workers=st.sampled_from([0, 2, "auto"]),
    first=st.sampled_from([None, 1, 2]),
)
def test_indices_lengths_and_the_global_generator(order, count, size, drop_last, workers, first):
    def run(kind, **more):
        torch.manual_seed(0)
        random.seed(0)
        options = ORDERS[order](count) | {"drop_last": drop_last and size is not None}
        loader = kind(range(count), size, **options, **more)
        cut = None if order == "lazy" else first  # which torch's workers read ahead too
        begun = [batch for _, batch in zip(range(cut or 99), loader, strict=False)]
        return len(loader), plain(begun), epochs(loader), torch.rand(()).item()

    with eager():
        assert run(DataLoader, num_workers=workers) == run(data.DataLoader)


def test_loaders_that_begin_together_draw_as_torchs_without_workers():
    def run(kind, **options):
        torch.manual_seed(0)
        return plain(list(zip(*(kind(range(9), 3, True, **options) for _ in "ab"), strict=True)))

    assert run(DataLoader) == run(DataLoader, num_workers=2) == run(data.DataLoader)


def test_persistent_workers_have_torchs_later_epochs():
    def run(kind):
        torch.manual_seed(0)
        return epochs(kind(range(12), 4, True, num_workers=2, persistent_workers=True), 3)

    assert run(DataLoader) == run(data.DataLoader)


def test_a_seed_is_torchs_generator_and_draws_nothing_else():
    theirs = data.DataLoader(range(12), 4, True, generator=torch.Generator().manual_seed(5))
    before = torch.get_rng_state()
    assert epochs(DataLoader(range(12), 4, True, seed=5)) == epochs(theirs)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"batch_size": 0},
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_size": None, "drop_last": True},
        {"num_workers": 0, "prefetch_factor": 2},
        {"num_workers": 0, "persistent_workers": True},
    ],
    ids=str,
)
def test_bad_arguments_get_torchs_errors(options):
    with pytest.raises(ValueError) as theirs:
        data.DataLoader(range(4), **options)
    with pytest.raises(ValueError) as ours:
        DataLoader(range(4), **options)
    assert str(ours.value) == str(theirs.value)


def nested(index):
    return {
        "image": torch.full((3, 128, 128), float(index)),
        "turned": torch.arange(6.0).reshape(2, 3).T + index,
        "half": torch.ones(2, dtype=torch.bfloat16) * index,
        "array": numpy.arange(40_000) + index,
        "row": Row(index / 2, f"n{index}"),
    }


@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_batches_are_torchs_and_stay_so(size, context):
    dataset = Calls(nested, 14)
    ours = list(DataLoader(dataset, size, num_workers=2, multiprocessing_context=context))
    for mine, theirs in zip(ours, data.DataLoader(dataset, size), strict=True):
        assert type(mine["row"]) is Row and plain(mine["row"]) == plain(theirs["row"])
        for name in ("image", "turned", "half", "array"):
            assert torch.equal(mine[name], theirs[name]) and mine[name].dtype == theirs[name].dtype
            mine[name].add_(1).detach_()


def fails_at_five(index):
    if index == 5:
        raise KeyError("no such sample")
    return index


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize("size", [2, 8])
def test_an_error_comes_in_its_place_and_the_loop_may_go_on(workers, size):
    def outcomes(batches):
        found = []
        for _ in range(len(batches)):
            try:
                found.append(plain(next(batches)))
            except KeyError as error:
                found.append(error.args)
        return found

    dataset = Calls(fails_at_five)
    with eager():
        ours = outcomes(iter(DataLoader(dataset, size, num_workers=workers)))
    assert ours == outcomes(iter(data.DataLoader(dataset, size)))


class Whole(Draws):
    def __getitems__(self, indices):
        return [(index, len(indices)) for index in indices]


@pytest.mark.parametrize("workers", [2, "auto"])
@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: data.Subset(d, range(16))])
def test_a_getitems_call_is_never_split(workers, wrap):
    with eager():
        assert epochs(DataLoader(wrap(Whole()), 8, num_workers=workers)) == epochs(
            data.DataLoader(wrap(Whole()), 8)
        )


def about_the_worker(index):
    info = data.get_worker_info()
    assert info is get_worker_info()
    return info.id, info.num_workers, info.seed, info.dataset.greeted


def greet(worker):
    data.get_worker_info().dataset.greeted = 10 * worker


def test_workers_know_what_torchs_know():
    def run(kind):
        torch.manual_seed(1)
        return epochs(kind(Calls(about_the_worker), 4, num_workers=3, worker_init_fn=greet))

    assert run(DataLoader) == run(data.DataLoader)


class Scaled(Draws):
    scale = 1

    def __getitem__(self, index):
        return index * self.scale


@pytest.mark.parametrize("persistent", [False, True])
def test_what_workers_see_of_a_changed_dataset(persistent):
    def run(kind):
        loader = kind(Scaled(), 4, num_workers=2, persistent_workers=persistent)
        first = flat(loader)
        loader.dataset.scale = 2
        return first, flat(loader)

    assert run(DataLoader) == run(data.DataLoader)


class OwnGenerator(Draws):
    def __init__(self):
        self.count, self.generator = 24, numpy.random.default_rng(0)

    def __getitem__(self, index):
        return self.generator.random()


def test_a_generator_in_each_worker_draws_as_in_torchs():
    ours, theirs = (
        kind(OwnGenerator(), 4, num_workers=2) for kind in (DataLoader, data.DataLoader)
    )
    assert flat(ours) == flat(theirs)


class Divided(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        yield from range(23)[info.id :: info.num_workers] if info else range(23)

    def __len__(self):
        return 23


@pytest.mark.parametrize("options", [{"drop_last": True}, {"persistent_workers": True}], ids=str)
def test_a_stream_that_divides_itself_keeps_its_workers(options):
    ours, theirs = (
        k(Divided(), 3, num_workers=3, **options) for k in (DataLoader, data.DataLoader)
    )
    assert (len(ours), epochs(ours, 3)) == (len(theirs), epochs(theirs, 3))


def test_torchs_own_datapipes_are_left_to_torch():
    pipe = data.datapipes.iter.IterableWrapper(range(9)).sharding_filter()
    assert sorted(flat(DataLoader(pipe, 2, num_workers=2))) == list(range(9))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_has_workers_of_its_own(clone):
    loader = DataLoader(Calls(os.urandom, 8), None, num_workers=1, persistent_workers=True)
    first = iter(loader)
    assert len(list(clone(loader))) == len(list(first)) == 8


def test_out_of_order_every_batch_still_comes():
    assert sorted(flat(DataLoader(range(50), 3, num_workers=3, in_order=False))) == list(range(50))


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_arrive_on_the_device(workers):
    for batch in DataLoader(Calls(nested), 2, num_workers=workers, device="meta"):
        assert batch["image"].is_meta and batch["row"].x.is_meta and len(batch["row"].name) == 2
    assert all(b.is_meta for b in DataLoader(Divided(), 2, num_workers=workers, device="meta"))
