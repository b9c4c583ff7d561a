"""Pipes that are iterated, a file for each family."""

from datapipes.base import IterDataPipe
from datapipes.iter.batching import Batcher, UnBatcher
from datapipes.iter.branching import Demultiplexer, Forker
from datapipes.iter.combining import (
    Concater,
    Multiplexer,
    Zipper,
)
from datapipes.iter.mapping import (
    Applier,
    Filter,
    FlatMapper,
    Mapper,
)
from datapipes.iter.sharding import (
    SHARDING_PRIORITIES,
    ShardingFilter,
)
from datapipes.iter.shuffling import Shuffler
from datapipes.iter.wrapping import IterableWrapper

__all__ = [
    "Applier",
    "Batcher",
    "Concater",
    "Demultiplexer",
    "Filter",
    "FlatMapper",
    "Forker",
    "IterDataPipe",
    "IterableWrapper",
    "Mapper",
    "Multiplexer",
    "SHARDING_PRIORITIES",
    "ShardingFilter",
    "Shuffler",
    "UnBatcher",
    "Zipper",
]
