"""Jobs that were broken off. A release stores each one's state with the rest of its epoch."""

import random
from itertools import islice

from released.orders import rank

from datapipes import (
    SHARDING_PRIORITIES,
    FileLister,
    IterableWrapper,
    IterDataPipe,
    SampleMultiplexer,
    SequenceWrapper,
)

ENOUGH = 60  # steps, of an epoch that has no end
FILES = {
    f"{name}.jsonl": "".join(f"{100 * n + row}\n" for row in range(30))
    for n, name in enumerate("abc")
}


class Noisy(IterDataPipe):
    def __init__(self, source):
        self.source, self.epoch, self.random = source, 0, random.Random(0)

    def __iter__(self):
        self.epoch += 1
        for _ in range(2):
            for item in self.source:
                yield item + 1000 * self.epoch + 10_000 * self.random.randrange(9)


class SeededByTheLoader(IterDataPipe):
    seed, total, number = 0, 1, 0

    def set_seed(self, seed):
        self.seed = seed

    def apply_sharding(self, total, number):
        self.total, self.number = total, number

    def __iter__(self):
        return iter(random.Random(self.seed).sample(range(90), 90)[self.number :: self.total])


def numbers(count=90, first=0):
    return IterableWrapper(range(first, first + count))


def is_odd(number):
    return number % 2 == 1


def tens(number):
    return numbers(10, 10 * number).shuffle(seed=number)


def tens_with_no_seed(number):
    return numbers(10, 10 * number).shuffle()


def mix():
    small = numbers(8, 500).shuffle(seed=1).sharding_filter().cycle()
    large = numbers(20).shuffle().cycle().sharding_filter()
    return SampleMultiplexer({small: 1, large: 2}, seed=2).shuffle(buffer_size=6, seed=3)


def forked():
    left, right = numbers().shuffle(seed=1).fork(2)
    return left.zip(right.shuffle(buffer_size=3, seed=2)).map(list).sharding_filter()


def twice():
    shuffled = numbers().shuffle(seed=1)
    return shuffled.zip(shuffled).map(list).sharding_filter()


def records():
    files = FileLister("shards").shuffle(seed=0).sharding_filter()
    return files.open_files().parse_jsonl().shuffle(buffer_size=4, seed=1)


def two_filters():
    mine = numbers().shuffle(seed=0).sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED)
    return mine.shuffle(buffer_size=5).sharding_filter().filter(is_odd)


PIPELINES = {
    "seeded": lambda: numbers().shuffle(buffer_size=20, seed=0).sharding_filter().batch(2),
    "no seed": lambda: numbers().map(abs).shuffle().sharding_filter().shuffle(buffer_size=4),
    "texts": lambda: IterableWrapper([f"{n}.jpg" for n in range(90)]).sharding_filter(),
    "by index": lambda: SequenceWrapper(range(90)).shuffle(seed=4).sharding_filter(),
    "mix": mix,
    "cycles": lambda: numbers(12).shuffle(seed=5).sharding_filter().cycle(3).header(8).cycle(9),
    "forked": forked,
    "twice": twice,
    "records": records,
    "two filters": two_filters,
    "inner": lambda: numbers(9).shuffle(seed=0).sharding_filter().flatmap(tens),
    "inner, no seed": lambda: numbers(9).sharding_filter().flatmap(tens_with_no_seed),
    "cached": lambda: numbers().shuffle(seed=6).sharding_filter().in_memory_cache(),
    "own": lambda: Noisy(numbers(45).shuffle(seed=7).sharding_filter()).map(abs),
    "own seed": lambda: SeededByTheLoader().map(abs),
}
# Ranks, and the loader's options. With None, the pipe is iterated by itself.
JOBS = {
    "alone": (1, None),
    "two ranks": (2, None),
    "a loader": (1, {}),
    "two workers": (1, {"num_workers": 2}),
    "two ranks, persistent workers": (2, {"num_workers": 2, "persistent_workers": True}),
}


def source(name, job, loader_class):
    pipe, options = PIPELINES[name](), JOBS[job][1]
    return pipe if options is None else loader_class(pipe, None, collate_fn=as_it_is, **options)


def as_it_is(item):
    return item


def taken(job, loader_class):
    """Each rank's state in its second epoch, and what came after it."""
    found = {}
    for name in PIPELINES:
        for number in range(ranks := JOBS[job][0]):
            with rank(number, of=ranks):
                list(islice(iterable := source(name, job, loader_class), 999))
                items = iter(iterable)
                list(islice(items, 13))
                state = (items if JOBS[job][1] is None else iterable).state_dict()
                found[f"{name}: {number}"] = {"state": state, "rest": list(islice(items, ENOUGH))}
    return found
