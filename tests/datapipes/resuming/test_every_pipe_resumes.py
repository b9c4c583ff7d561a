"""The law of resuming, for the whole catalogue and for random pipelines made of it."""

import functools
import random

import pytest
from every_case import CASES, plain
from hypothesis import given, settings
from hypothesis import strategies as st
from resumed import assert_resumes

from datapipes import IterableWrapper, IterDataPipe, SampleMultiplexer, SequenceWrapper

# A stage that holds items back asks the pipe under test about earlier positions.
FOLLOWERS = {
    "alone": lambda pipe: pipe,
    "shuffled": lambda pipe: pipe.shuffle(buffer_size=3, seed=2),
    "read ahead": lambda pipe: pipe.prefetch(3).concat(IterableWrapper("z")),
}


@pytest.mark.parametrize("follower", FOLLOWERS)
@pytest.mark.parametrize("name", sorted(CASES))
def test_each_pipe(name, follower, tmp_path):
    def build():
        pipe = CASES[name](tmp_path, 12)
        if follower == "alone":
            return pipe
        pipe = pipe if isinstance(pipe, IterDataPipe) else IterableWrapper(pipe)
        return FOLLOWERS[follower](pipe.map(read))

    read = functools.partial(plain, folder=tmp_path)
    cuts = None if follower == "alone" else {1, 4, 7, 9}
    assert assert_resumes(build, cuts, epoch=follower == "shuffled", read=read)


class Doubling(IterDataPipe):
    def __init__(self, source):
        self.source, self.epoch = source, 0

    def __iter__(self):
        self.epoch += 1
        return (2 * each + self.epoch for each in self.source)


class Keeping(IterDataPipe):
    """Opts in, and leaves its input to keep its own state."""

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return KeepingIterator(iter(self.source))


class KeepingIterator:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.items) + 1

    def state_dict(self):
        return {"input": self.items.state_dict()}

    def load_state_dict(self, state):
        self.items.load_state_dict(state["input"])


def number(thing):
    """One number for whatever a pipe has made of numbers."""
    if isinstance(thing, list | tuple):
        return sum(at * number(each) for at, each in enumerate(thing, 1)) % 9973
    return thing or 0


def other(n):
    return IterableWrapper(range(500, 500 + 3 * n)).shuffle(buffer_size=n, seed=n)


def sharded(pipe, n):
    pipe = pipe.sharding_filter()
    pipe.apply_sharding(2, n % 2)
    return pipe


def forked(pipe, n, change):
    left, right = pipe.fork(2, buffer_size=-1)
    return left.zip(change(right))


def demuxed(pipe, n, join):
    return join(*pipe.demux(2, lambda x: int(x % (n + 1) == 0), buffer_size=-1))


STEPS = {
    "enumerate": lambda p, n: p.batch(n).map(number).enumerate(),
    "batch": lambda p, n: p.batch(n, drop_last=n == 2),
    "bucketbatch": lambda p, n: p.bucketbatch(2, False, n, 2, sorted, n != 3, seed=1),
    "cache": lambda p, n: p.in_memory_cache(),
    "concat": lambda p, n: other(n).concat(p, other(n + 1)),
    "cycle": lambda p, n: p.cycle(2),
    "deal": lambda p, n: SampleMultiplexer(dict.fromkeys(p.round_robin_demux(2, -1), 1), seed=n),
    "demux and concat": lambda p, n: demuxed(p, n, lambda a, b: a.concat(b.shuffle(seed=1))),
    "demux and mux": lambda p, n: demuxed(p, n, lambda a, b: a.mux_longest(b)),
    "filter": lambda p, n: p.filter(lambda x: x % (n + 1) != 0),
    "flatmap": lambda p, n: p.flatmap(lambda x: range(x, x + x % 3)),
    "flatmap to pipes": lambda p, n: p.flatmap(lambda x: other(1 + x % 2)).header(90),
    "fork and cycle": lambda p, n: forked(p, n, lambda b: b.header(9).map(abs)).cycle(2),
    "fork and own": lambda p, n: forked(p, n, Doubling),
    "fork and shuffle": lambda p, n: forked(p, n, lambda b: b.shuffle(buffer_size=n, seed=3)),
    "groupby": lambda p, n: p.groupby(lambda x: x % 4, buffer_size=2 * n),
    "header": lambda p, n: p.header(9 * n),
    "in_batch_shuffle": lambda p, n: p.batch(n).in_batch_shuffle(seed=4).unbatch(),
    "map_batches": lambda p, n: p.map_batches(lambda batch: batch[1:] * 2, n),
    "max_tokens": lambda p, n: p.max_token_bucketize(9, lambda x: x % 5, buffer_size=n),
    "mix": lambda p, n: SampleMultiplexer({p: 2, other(n): 1}, seed=n),
    "mux": lambda p, n: p.mux(other(3 * n)),
    "mux_longest": lambda p, n: other(1).mux_longest(p, other(n)),
    "own": lambda p, n: Doubling(p),
    "own with a state": lambda p, n: Keeping(p).map(abs),
    "pack": lambda p, n: p.map(lambda x: [x] * (x % 7)).pack(n + 1, split=n % 2, pad=0),
    "parallel": lambda p, n: p.parallel_map(abs, n),
    "prefetch": lambda p, n: p.prefetch(n),
    "repeat": lambda p, n: p.repeat(2),
    "shard": sharded,
    "shuffle": lambda p, n: p.shuffle(buffer_size=n * n, seed=n),
    "shuffled_flatmap": lambda p, n: p.shuffled_flatmap(lambda x: range(x % 4), None, n, seed=5),
    "split_at": lambda p, n: p.split_at(lambda x: x % 5 == 0, 2 * n - 3, n % 2),
    "takewhile": lambda p, n: p.takewhile(lambda x: x % 53 != 50),
    "twice": lambda p, n: p.zip(p),
    "windowed": lambda p, n: p.windowed(3, 0, n),
    "zip_longest": lambda p, n: p.zip_longest(other(n)),
    "zip_with_iter": lambda p, n: (
        p.enumerate()
        .zip_with_iter(
            IterableWrapper(range(999)).shuffle(buffer_size=n, seed=6), lambda x: x[0], abs
        )
        .header(200)
    ),
}
SOURCES = [lambda n: IterableWrapper(range(n)), lambda n: SequenceWrapper(range(n)).shuffle(seed=1)]


def pipeline(source, size, steps):
    pipe = source(size)
    for name, n in steps:
        pipe = STEPS[name](pipe, n).map(number)
    return pipe


def can_run(steps):
    """Two passes over one pipe have no fixed order on threads, nor within a fork or a cache."""
    names = [name for name, _ in steps]
    if "twice" not in names:
        return True
    before = " ".join(names[: len(names) - names[::-1].index("twice") - 1])
    return not any(word in before for word in ("prefetch", "fork", "demux", "deal", "cache"))


@settings(max_examples=150)
@given(
    st.sampled_from(SOURCES),
    st.integers(0, 60),
    st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(1, 5)), max_size=4).filter(
        can_run
    ),
    st.sets(st.integers(1, 70), min_size=3, max_size=3),
    st.integers(0, 1),
)
def test_random_pipelines(source, size, steps, cuts, epoch):
    assert_resumes(lambda: pipeline(source, size, steps), cuts, epoch)


@pytest.mark.parametrize("step", sorted(set(STEPS) - {"zip_with_iter", "cache"}))
def test_from_far_back_in_a_long_stream(step):
    """Old landmarks are sparse, and a large shuffle asks for old ones."""
    steps = [("filter", 3), (step, 4), ("flatmap", 1), ("shuffle", 12)]
    cuts = set(random.Random(0).sample(range(1, 4000), 5))
    assert_resumes(lambda: pipeline(SOURCES[0], 4000, steps), cuts)


@pytest.mark.parametrize("follower", FOLLOWERS)
def test_an_unordered_map_gives_each_remaining_sample_once(follower):
    def uneven(x):
        return x + 0 * sum(range(200_000 * (x % 5 == 0)))

    def build():
        pipe = IterableWrapper(range(40)).shuffle(seed=0).parallel_map(uneven, 3, ordered=False)
        return FOLLOWERS[follower](pipe.batch(2).unbatch())

    assert_resumes(build, {1, 6, 17, 33, 39}, same=lambda items: sorted(items, key=str))
