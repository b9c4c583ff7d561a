"""Pipes that are iterated, a file for each family."""

from datapipes import readers, storage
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
from datapipes.iter.parallel import ParallelMapper, Prefetcher, ThreadPoolMapper
from datapipes.iter.progress import ProgressBar
from datapipes.iter.sharding import (
    SHARDING_PRIORITIES,
    ShardingFilter,
)
from datapipes.iter.shuffling import Shuffler
from datapipes.iter.wrapping import IterableWrapper
from datapipes.readers import *  # noqa: F403
from datapipes.storage import *  # noqa: F403

__all__ = [
    "SHARDING_PRIORITIES",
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
    "ParallelMapper",
    "Prefetcher",
    "ProgressBar",
    "ShardingFilter",
    "Shuffler",
    "ThreadPoolMapper",
    "UnBatcher",
    "Zipper",
]
__all__ += readers.__all__
__all__ += storage.__all__
