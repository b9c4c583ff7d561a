"""The orders that a seed gives, on which the repeatability of an experiment rests."""

import os
from unittest import mock

from released.pipelines import numbers, pair, sharded_by_hand

from datapipes import SampleMultiplexer, SequenceWrapper, Zipper
from datapipes.iter import SHARDING_PRIORITIES

RANKS, WORKERS = SHARDING_PRIORITIES.DISTRIBUTED, SHARDING_PRIORITIES.MULTIPROCESSING


def mixed():
    return SampleMultiplexer({numbers(16): 3, numbers(8).map(str): 1}, seed=7)


def split(target):
    return numbers(24).random_split({"train": 0.75, "valid": 0.25}, seed=7, target=target)


SEEDED = {
    "shuffle": lambda: numbers(24).shuffle(seed=7),
    "shuffle with seed 0": lambda: numbers(24).shuffle(seed=0),
    "shuffle in a small buffer": lambda: numbers(24).shuffle(buffer_size=5, seed=7),
    "shuffle twice": lambda: numbers(24).shuffle(seed=7).shuffle(buffer_size=4, seed=7),
    "shuffle in a cycle": lambda: numbers().shuffle(seed=7).cycle(3),
    "shuffle and shard": lambda: numbers(24).shuffle(seed=7).sharding_filter().shuffle(seed=8),
    "a shuffle in two cycles": lambda: numbers(4).shuffle(seed=7).cycle(2).cycle(3),
    "shuffle and fork": lambda: Zipper(*numbers().shuffle(seed=7).fork(2)),
    "inner shuffles": lambda: numbers(3).flatmap(lambda n: numbers().shuffle(seed=n)),
    "shuffle and cache": lambda: numbers().shuffle(seed=7).in_memory_cache(),
    "set_seed": lambda: numbers(24).shuffle().set_seed(3),
    "map-style shuffle": lambda: SequenceWrapper(range(24)).shuffle(seed=7),
    "in_batch_shuffle": lambda: numbers(24).batch(6).in_batch_shuffle(seed=7),
    "shuffled_flatmap": lambda: numbers(12).shuffled_flatmap(pair, buffer_size=3, seed=7),
    "bucketbatch": lambda: numbers(24).bucketbatch(3, batch_num=2, seed=7),
    "sorted bucketbatch": lambda: numbers(24).bucketbatch(3, False, 2, 2, sorted, seed=7),
    "random_split train": lambda: split("train"),
    "random_split valid": lambda: split("valid"),
    "weighted mixing": mixed,
    "sharding by hand": lambda: sharded_by_hand((3, 1)),
    "sharding by rank and worker": lambda: sharded_by_hand((2, 1, RANKS), (3, 1, WORKERS)),
}


def in_one_process():
    with rank(0, of=1):
        return {name: epochs(build()) for name, build in SEEDED.items()}


def rank(number, of):
    return mock.patch.dict(os.environ, RANK=str(number), WORLD_SIZE=str(of))


def epochs(iterable):
    return [repr(list(iter(iterable))) for _ in range(3)]
