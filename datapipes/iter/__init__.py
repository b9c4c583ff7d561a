"""Pipes that are iterated, a file for each family."""

from typing import TYPE_CHECKING

from datapipes.base import IterDataPipe as IterDataPipe
from datapipes.iter.batch_mapping import BatchAsyncMapper as BatchAsyncMapper
from datapipes.iter.batch_mapping import BatchMapper as BatchMapper
from datapipes.iter.batching import Batcher as Batcher
from datapipes.iter.batching import UnBatcher as UnBatcher
from datapipes.iter.branching import Demultiplexer as Demultiplexer
from datapipes.iter.branching import Forker as Forker
from datapipes.iter.bucketing import BucketBatcher as BucketBatcher
from datapipes.iter.bucketing import InBatchShuffler as InBatchShuffler
from datapipes.iter.bucketing import MaxTokenBucketizer as MaxTokenBucketizer
from datapipes.iter.collating import Collator as Collator
from datapipes.iter.collating import Rows2Columnar as Rows2Columnar
from datapipes.iter.combining import Concater as Concater
from datapipes.iter.combining import Multiplexer as Multiplexer
from datapipes.iter.combining import Zipper as Zipper
from datapipes.iter.converting import MapToIterConverter as MapToIterConverter
from datapipes.iter.fields import Dropper as Dropper
from datapipes.iter.fields import Flattener as Flattener
from datapipes.iter.fields import Slicer as Slicer
from datapipes.iter.grouping import Grouper as Grouper
from datapipes.iter.grouping import ParagraphAggregator as ParagraphAggregator
from datapipes.iter.grouping import SeparatorSplitter as SeparatorSplitter
from datapipes.iter.grouping import Windower as Windower
from datapipes.iter.interleaving import MultiplexerLongest as MultiplexerLongest
from datapipes.iter.interleaving import SampleMultiplexer as SampleMultiplexer
from datapipes.iter.interleaving import ShuffledFlatMapper as ShuffledFlatMapper
from datapipes.iter.joining import IterKeyZipper as IterKeyZipper
from datapipes.iter.joining import MapKeyZipper as MapKeyZipper
from datapipes.iter.joining import ZipperLongest as ZipperLongest
from datapipes.iter.mapping import Applier as Applier
from datapipes.iter.mapping import Filter as Filter
from datapipes.iter.mapping import FlatMapper as FlatMapper
from datapipes.iter.mapping import Mapper as Mapper
from datapipes.iter.numbering import Enumerator as Enumerator
from datapipes.iter.numbering import IndexAdder as IndexAdder
from datapipes.iter.parallel import ParallelMapper as ParallelMapper
from datapipes.iter.parallel import Prefetcher as Prefetcher
from datapipes.iter.parallel import ThreadPoolMapper as ThreadPoolMapper
from datapipes.iter.patterns import ShardExpander as ShardExpander
from datapipes.iter.pinning import PinMemory as PinMemory
from datapipes.iter.progress import ProgressBar as ProgressBar
from datapipes.iter.repeating import Cycler as Cycler
from datapipes.iter.repeating import LengthSetter as LengthSetter
from datapipes.iter.repeating import Repeater as Repeater
from datapipes.iter.selecting import Deduplicator as Deduplicator
from datapipes.iter.selecting import Header as Header
from datapipes.iter.selecting import Sampler as Sampler
from datapipes.iter.selecting import WhileTaker as WhileTaker
from datapipes.iter.sharding import SHARDING_PRIORITIES as SHARDING_PRIORITIES
from datapipes.iter.sharding import ShardingFilter as ShardingFilter
from datapipes.iter.shuffling import Shuffler as Shuffler
from datapipes.iter.splitting import RandomSplitter as RandomSplitter
from datapipes.iter.splitting import RoundRobinDemultiplexer as RoundRobinDemultiplexer
from datapipes.iter.splitting import UnZipper as UnZipper
from datapipes.iter.syncing import FullSync as FullSync
from datapipes.iter.wrapping import IterableWrapper as IterableWrapper
from datapipes.readers import *  # noqa: F403
from datapipes.storage import *  # noqa: F403

# A type checker cannot follow a computed list, and would hide every name. It goes by the imports.
if not TYPE_CHECKING:
    __all__ = sorted(name for name in dir() if name[0].isupper() and name != "TYPE_CHECKING")
