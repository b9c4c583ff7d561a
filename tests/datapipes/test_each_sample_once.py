"""The law of sharding, with ranks and workers played in one process."""

import contextlib
import os
import random
import sys
import types
import warnings
from collections import Counter
from itertools import islice
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datapipes
import instrument
from datapipes import SHARDING_PRIORITIES, IterableWrapper, IterDataPipe, SampleMultiplexer, epochs
from datapipes.epoch import ranks, seeds

N = 120


def as_rank(number, total):
    return mock.patch.dict(os.environ, RANK=str(number), WORLD_SIZE=str(total))


@contextlib.contextmanager
def as_worker(number, total, epoch):
    info = types.SimpleNamespace(id=number, num_workers=total, seed=77 + number) if total else None
    module = {"torch.utils.data._utils.worker": types.SimpleNamespace(_worker_info=info)}
    with mock.patch.dict(sys.modules, module), mock.patch.object(epochs, "in_this_worker", epoch):
        yield


@contextlib.contextmanager
def warned():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def halves(pipe, join):
    return join(*pipe.demux(2, lambda x: x % 2, buffer_size=-1))


STEPS = {
    "batch": lambda p: p.batch(3).in_batch_shuffle().unbatch(),
    "bucket": lambda p: p.bucketbatch(2, batch_num=3).unbatch(),
    "cache": lambda p: p.in_memory_cache(),
    "concat": lambda p: halves(p, lambda a, b: a.concat(b.shuffle())),
    "files": lambda p: p.batch(4).shuffled_flatmap(buffer_size=3),
    "mix": lambda p: halves(p, lambda a, b: SampleMultiplexer({a: 1, b: 2})),
    "prefetch": lambda p: p.prefetch(2),
    "ranks": lambda p: p.sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED),
    "seeded": lambda p: p.shuffle(buffer_size=9, seed=3),
    "shard": lambda p: p.sharding_filter(),
    "shuffle": lambda p: p.shuffle(),
}


@settings(max_examples=120)
@given(
    st.lists(st.sampled_from(sorted(STEPS)), max_size=4),
    st.integers(0, 4),
    st.integers(1, 3),
    st.sampled_from([0, 1, 2, 3]),
    st.lists(st.none() | st.integers(1, 50), min_size=9, max_size=9),
)
def test_each_sample_comes_once_whoever_broke_off_earlier(steps, at, size, workers, stops):
    steps = [*steps[:at], "shard", *steps[at:]]

    def build():
        pipe = IterableWrapper(range(N))
        for step in steps:
            pipe = STEPS[step](pipe)
        return pipe

    got = [[], []]
    for rank in range(size):
        for worker in range(workers or 1):
            pipe = build()
            seeds._passes_by_place.clear()
            with as_rank(rank, size), warned():
                with as_worker(worker, workers, 0):
                    list(islice(pipe, stops[3 * rank + worker]))
                for epoch in (1, 2):
                    with as_worker(worker, workers, epoch):
                        got[epoch - 1] += list(iter(pipe))
    assert sorted(got[0]) == sorted(got[1]) == list(range(N))
    if "cache" not in steps and {"shuffle", "seeded", "files"} & set(steps):
        assert got[0] != got[1]


def shuffled_share():
    return IterableWrapper(range(N)).shuffle(seed=0).sharding_filter()


@pytest.mark.parametrize("steps", [1, 8, 45])
@pytest.mark.parametrize("after", [lambda p: p, lambda p: p.shuffle().prefetch(2)])
def test_a_peek_is_loud_and_set_epoch_makes_it_safe(steps, after):
    got = []
    for rank in range(2):
        with as_rank(rank, 2), warnings.catch_warnings():
            warnings.simplefilter("error")
            pipe = after(shuffled_share())
            if rank == 0:
                list(islice(pipe, steps))
                with pytest.warns(UserWarning, match=f"after {steps} step.*set_epoch"):
                    list(pipe)
                next(iter(pipe))
            pipe.set_epoch(0)
            got += pipe
    assert sorted(got) == list(range(N))


@pytest.mark.filterwarnings("error")
def test_epochs_of_a_fixed_length_and_peeks_on_one_rank_need_no_warning():
    with as_rank(0, 2):
        pipe = shuffled_share()
        assert len({tuple(islice(pipe, 5)) for _ in range(3)}) == 3
        next(iter(plain := IterableWrapper(range(N)).sharding_filter().shuffle()))
        list(plain)
    next(iter(pipe := shuffled_share()))
    list(pipe)


def test_a_cache_keeps_its_share_though_only_some_ranks_have_filled_theirs():
    pipes = [
        IterableWrapper(range(101)).shuffle().sharding_filter().in_memory_cache() for _ in "ab"
    ]
    with pytest.warns(UserWarning, match="shuffle after the cache"):
        for _ in range(3):
            got = []
            for rank, pipe in enumerate(pipes):
                with as_rank(rank, 2):
                    got += islice(pipe, 51)
            assert sorted(got) == list(range(101))


def test_an_empty_shard_is_a_warning_and_a_finding():
    books = IterableWrapper(["books"]).sharding_filter().named("books").cycle()
    mix = SampleMultiplexer({IterableWrapper(range(N)).sharding_filter(): 1, books: 1})
    warns = pytest.warns(
        UserWarning, match=r"fewer items \(1\) .* \(4\), so 3 of them get an empty"
    )
    with as_rank(2, 4), instrument.profile() as prof, warns:
        assert "books" not in list(iter(mix))
    [text] = [each.text for each in prof.diagnose().findings if each.kind == "empty_shard"]
    assert text.startswith("books has fewer items (1)")


def test_a_set_of_names_is_divided_alike_in_every_process(python):
    source = """
        from datapipes import IterableWrapper
        names = {f"file{number}" for number in range(20)}
        print(*IterableWrapper(names).sharding_filter())
        print(*IterableWrapper([names]).flatmap().sharding_filter())
    """
    env = {"WORLD_SIZE": "2", "PYTHONHASHSEED": "random"}
    said = "".join(python(source, env=env | {"RANK": rank}).stdout for rank in "01")
    assert Counter(said.split()) == {f"file{number}": 2 for number in range(20)}


def mixed_up(items):
    return random.sample(items, len(items))


class Shuffling(IterDataPipe):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        yield from self.order(list(range(N)))


class Reseeding(IterDataPipe):
    def __iter__(self):
        yield from random.Random(0).sample(range(N), N)


class Unseeded(IterDataPipe):
    def __iter__(self):
        yield from random.Random().sample(range(N), N)


def inner(number):
    return IterableWrapper(range(4)).sharding_filter()


@pytest.mark.parametrize(
    ("pipe", "cause"),
    [
        (Shuffling(mixed_up), "Shuffling draws random numbers"),
        (Unseeded(), "Unseeded draws random numbers"),
        (IterableWrapper(range(N)).filter(lambda x: random.random() < 0.9), "Filter.* draws"),
        (IterableWrapper({object(), object()}), "a set of objects"),
        (IterableWrapper(range(9)).flatmap(inner), "within a pipeline that is sharded"),
        (
            IterableWrapper(range(9))
            .sharding_filter()
            .flatmap(lambda n: list(inner(n)))
            .prefetch(1),
            "within a pipeline that is sharded",
        ),
    ],
)
def test_what_ranks_would_not_agree_on_is_a_warning(pipe, cause):
    with as_rank(0, 2), pytest.warns(UserWarning, match=f"will lose samples: .*{cause}"):
        list(iter(pipe.sharding_filter()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "pipe",
    [
        Shuffling(sorted).sharding_filter(),
        Reseeding().sharding_filter(),
        Shuffling(sorted).map(lambda x: x + random.random()).shuffle().sharding_filter(),
        IterableWrapper(range(N)).sharding_filter().filter(lambda x: random.random() < 0.9),
        IterableWrapper(range(9)).flatmap(inner).concat(inner(0)),
    ],
)
def test_their_harmless_look_alikes_are_not(pipe):
    with as_rank(0, 2):
        assert list(iter(pipe))


@pytest.fixture
def forget_ranks():
    yield
    datapipes.set_data_parallel()
    ranks._warned = False


@pytest.mark.usefixtures("forget_ranks")
@pytest.mark.parametrize(
    "names", ["SLURM_PROCID SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE"]
)
def test_a_launchers_tasks_shard_only_when_asked(names, monkeypatch):
    pipe = IterableWrapper(range(4)).sharding_filter()
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "4")  # as in a batch script, which is one process
    with warned() as caught:
        datapipes.set_data_parallel("launcher")
        assert list(pipe) == [0, 1, 2, 3] and not caught
    for name, value in zip(names.split(), "12", strict=True):
        monkeypatch.setenv(name, value)
    datapipes.set_data_parallel()
    with pytest.warns(UserWarning, match="one of 2 tasks"):
        assert list(pipe) == [0, 1, 2, 3]
    datapipes.set_data_parallel("launcher")
    assert list(pipe) == [1, 3]


@pytest.mark.usefixtures("forget_ranks")
def test_ranks_of_one_model_get_the_same_samples():
    got = []
    for rank in range(4):
        with as_rank(rank, 4):
            datapipes.set_data_parallel(rank=rank // 2, size=2)
            got.append(list(IterableWrapper(range(N)).shuffle().sharding_filter()))
    assert got[0] == got[1] and got[2] == got[3] and sorted(got[0] + got[2]) == list(range(N))
    with pytest.raises(ValueError, match="rank must be below size"):
        datapipes.set_data_parallel(rank=2, size=2)
