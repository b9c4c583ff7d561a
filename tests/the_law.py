"""Random pipelines, and the law that they are held to.

In an epoch, across all ranks and workers, each sample comes once and unchanged, also across a
resume. Where that cannot be, there is an error that names the fix.
"""

import contextlib
import json
import os
import random
import sys
import traceback
from collections import Counter
from itertools import islice
from typing import NamedTuple
from unittest import mock

from hypothesis import strategies as st

from datapipes import SHARDING_PRIORITIES, IterableWrapper, IterDataPipe, SampleMultiplexer

N = 60


def as_rank(number, total):
    return mock.patch.dict(os.environ, RANK=str(number), WORLD_SIZE=str(total))


def halves(pipe):
    return pipe.demux(2, lambda row: row["n"] % 2, buffer_size=-1)


def copies(pipe):
    return pipe.fork(2, buffer_size=-1)


def in_turn(pipe):
    return pipe.round_robin_demux(2, buffer_size=-1)


def only_one(pair):
    assert pair[0] == pair[1], "the branches are out of step"
    return pair[0]


def nothing_of(pipe):
    return pipe.filter(lambda row: False)


def on(split, join):
    return lambda pipe: join(*split(pipe))


class Own(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


class Step(NamedTuple):
    build: object
    traits: str = ""


# random: it changes the order. plain: a rank's share can move ahead of it. cache: it has one.
STEPS = {
    "batch": Step(lambda p: p.batch(3).in_batch_shuffle().unbatch(), "random"),
    "bucket": Step(lambda p: p.bucketbatch(2, batch_num=3).unbatch(), "random"),
    "cache": Step(lambda p: p.in_memory_cache(), "cache"),
    "cache on a half": Step(on(halves, lambda a, b: a.in_memory_cache().concat(b)), "cache"),
    "cache on a copy": Step(
        on(copies, lambda a, b: a.in_memory_cache().zip(b).map(only_one)), "cache"
    ),
    "cache in turn": Step(on(in_turn, lambda a, b: a.in_memory_cache().mux_longest(b)), "cache"),
    "concat": Step(on(halves, lambda a, b: a.concat(b.shuffle())), "random"),
    "count": Step(lambda p: p.map(lambda count: count + 1, input_col="count"), "plain"),
    "cycle": Step(lambda p: p.cycle(2), "plain twice"),
    "cycle on each half": Step(on(halves, lambda a, b: a.cycle(2).concat(b.cycle(2))), "twice"),
    "cycle on a copy": Step(on(copies, lambda a, b: nothing_of(a.cycle(2)).concat(b))),
    "files": Step(lambda p: p.batch(4).shuffled_flatmap(buffer_size=3), "random"),
    "header": Step(lambda p: p.header(100 * N)),
    "header on a copy": Step(on(copies, lambda a, b: nothing_of(a.header(3)).concat(b))),
    "header in turn": Step(on(in_turn, lambda a, b: a.header(100 * N).concat(b))),
    "inner": Step(lambda p: p.batch(4).flatmap(lambda b: IterableWrapper(b).shuffle()), "random"),
    "mix": Step(on(in_turn, lambda a, b: SampleMultiplexer({a: 1, b: 2})), "random"),
    "own": Step(Own),
    "pairs": Step(on(copies, lambda a, b: a.zip(b).map(only_one))),
    "prefetch": Step(lambda p: p.prefetch(2), "plain"),
    "ranks": Step(lambda p: p.sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED), "filter"),
    "seeded": Step(lambda p: p.shuffle(buffer_size=9, seed=3), "random plain"),
    "shard": Step(lambda p: p.sharding_filter(), "filter"),
    "shuffle": Step(lambda p: p.shuffle(), "random plain"),
}


class Trial(NamedTuple):
    steps: list
    ranks: int
    is_told: bool  # the loop calls `set_epoch`
    look: object  # how many items rank 0 takes before the first epoch; None for all
    epoch: int  # which is broken off
    cut: float  # after this part of it

    def build(self):
        pipe = IterableWrapper([{"n": n, "count": 0} for n in range(N)], deepcopy=False)
        for step in self.steps:
            pipe = STEPS[step].build(pipe)
        return pipe.map(lambda row: row["n"] + N * row["count"])

    def places(self, trait):
        return [at for at, step in enumerate(self.steps) if trait in STEPS[step].traits]

    def samples(self):
        first = N * self.steps.count("count")
        return dict.fromkeys(range(first, first + N), 2 ** len(self.places("twice")))

    def fixes(self):
        """Those that an error may ask for. With none, the pipeline has to run."""
        first = min(self.places("random"), default=sys.maxsize)
        if any(at > first for at in self.places("cache")):
            yield "huffle after the"
        between = range(first, min(self.places("filter")))
        if self.ranks > 1 and not self.is_told and set(between) - set(self.places("plain")):
            yield "set_epoch"


@st.composite
def trials(draw):
    steps = draw(st.lists(st.sampled_from(sorted(STEPS)), max_size=4))
    steps.insert(draw(st.integers(0, len(steps))), "shard")
    cuts = st.sampled_from([0, 1]) | st.floats(0, 1)
    looks = st.sampled_from([0, 1, 7, None])
    rest = st.integers(1, 3), st.booleans(), looks, st.integers(0, 1), cuts
    return Trial(steps, *map(draw, rest))


class Alone:
    """Reads a pipe with no loader."""

    def __init__(self, pipe):
        self.pipe, self.state = pipe, None

    def __iter__(self):
        self.items, state, self.state = iter(self.pipe), self.state, None
        if state is not None:
            self.items.load_state_dict(state)
        return self.items

    def state_dict(self):
        return self.items.state_dict()

    def load_state_dict(self, state):
        self.state = state


class Rank:
    def __init__(self, trial, number, reader):
        self.trial, self.number, self.pipe = trial, number, trial.build()
        self.reader = reader(self.pipe)

    def begin(self, epoch):
        """A job that resumes has to restore the global generators, which its ranks do not share."""
        seed_globally(100 * epoch + self.number)
        if self.trial.is_told:
            self.pipe.set_epoch(epoch)
        items = iter(self.reader)
        seed_globally(100 * epoch + self.number + 10)
        return items


def seed_globally(seed):
    random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def run_rank(trial, number, reader):
    """Its epochs, once it is known that a job which was broken off has the same."""
    first = Rank(trial, number, reader)
    if number == 0 and trial.look != 0:
        list(islice(first.begin(0), trial.look))
    epochs, states = [], []
    for epoch in range(trial.epoch + 3):
        items = first.begin(epoch)
        epochs.append([])
        while True:
            if epoch == trial.epoch:
                states.append(json.dumps(first.reader.state_dict()))
            if (item := next(items, None)) is None:
                break
            epochs[-1].append(item)
    cut = round(trial.cut * (len(states) - 1))
    second = Rank(trial, number, reader)
    second.reader.load_state_dict(json.loads(states[cut]))
    later = [list(iter(second.begin(epoch))) for epoch in range(trial.epoch, len(epochs))]
    assert later == [epochs[trial.epoch][cut:], *epochs[trial.epoch + 1 :]]
    return epochs


def assert_the_law_holds(trial, reader=Alone):
    """Returns whether the pipeline ran."""
    by_rank = []
    try:
        for number in range(trial.ranks):
            with as_rank(number, trial.ranks) if trial.ranks > 1 else contextlib.nullcontext():
                by_rank.append(run_rank(trial, number, reader))
    except ValueError as error:
        if not any(fix in str(error) for fix in trial.fixes()):
            raise
        traceback.clear_frames(error.__traceback__)  # worker_errors.py says why
        return False
    epochs = [sum(shares, []) for shares in zip(*by_rank, strict=True)]  # noqa: RUF017
    assert all(Counter(epoch) == trial.samples() for epoch in epochs)
    shuffles = {*trial.places("random")} & {*trial.places("plain")}
    if max(shuffles, default=-1) > max(trial.places("cache"), default=-1):
        assert epochs[-1] != epochs[-2]
    return True
