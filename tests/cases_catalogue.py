"""A small pipeline that ends in each in-memory pipe, for the sweep of all pipes.

Buffers are small, so that a short stream fills them. Random pipes have a seed.
"""

from itertools import accumulate

from datapipes import (
    IterableWrapper,
    IterDataPipe,
    SampleMultiplexer,
    Sampler,
    SequenceWrapper,
    Zipper,
)


class Numbers(IterDataPipe):
    """`n` integers, from a generator that holds a file open: a pipe that clings to it shows."""

    def __init__(self, folder, n):
        self.path, self.n = folder / "held", n
        self.path.touch()

    def __iter__(self):
        with open(self.path, "rb", buffering=0):
            yield from range(1000, 1000 + self.n)

    def __len__(self):
        return self.n


def same(item):
    return item


def pair(number):
    return number, str(number)


def is_odd(number):
    return number % 2 == 1


async def negated(number):
    return -number


def line(number):
    return "file", str(number) if number % 4 else ""


def after(*steps):
    """The case that applies each step in turn to `Numbers`."""

    def case(folder, n):
        pipe = Numbers(folder, n)
        for step in steps:
            pipe = step(pipe)
        return pipe

    return case


def with_second(method, *args):
    """The case that combines `Numbers` with a longer one."""
    return lambda folder, n: getattr(Numbers(folder, n), method)(Numbers(folder, n + 2), *args)


def pairs(pipe):
    return pipe.map(pair)


def batches(pipe):
    return pipe.batch(3)


def table(n):
    return SequenceWrapper([pair(number) for number in range(n)])


def sample_multiplexer(folder, n):
    return SampleMultiplexer({Numbers(folder, n): 1, Numbers(folder, n // 2): 2}, seed=1)


def in_step(branches):
    return Zipper(*branches)


CASES = {
    "Applier": after(lambda pipe: pipe.apply(accumulate)),
    "BatchAsyncMapper": after(lambda pipe: pipe.async_map_batches(negated, 5)),
    "BatchMapper": after(lambda pipe: pipe.map_batches(reversed, 5)),
    "Batcher": after(batches),
    "BucketBatcher": after(lambda pipe: pipe.bucketbatch(3, batch_num=2, bucket_num=2, seed=1)),
    "Collator": after(pairs, batches, lambda pipe: pipe.collate()),
    "Concater": with_second("concat"),
    "Cycler": after(lambda pipe: pipe.cycle(2)),
    "Deduplicator": after(lambda pipe: pipe.unique_everseen(lambda number: number % 7)),
    "Demultiplexer": after(lambda pipe: in_step(pipe.demux(2, is_odd))),
    "Dropper": after(pairs, lambda pipe: pipe.drop(0)),
    "Enumerator": after(lambda pipe: pipe.enumerate()),
    "Filter": after(lambda pipe: pipe.filter(is_odd)),
    "FlatMapper": after(lambda pipe: pipe.flatmap(pair)),
    "Flattener": after(pairs, batches, lambda pipe: pipe.flatten()),
    "Forker": after(lambda pipe: in_step(pipe.fork(2))),
    "FullSync": after(lambda pipe: pipe.fullsync()),
    "Grouper": after(lambda pipe: pipe.groupby(is_odd, buffer_size=5)),
    "Header": lambda folder, n: Numbers(folder, n).header(n - 2),
    "InBatchShuffler": after(batches, lambda pipe: pipe.in_batch_shuffle(seed=1)),
    "IndexAdder": after(lambda pipe: pipe.map(lambda number: {"x": number}).add_index()),
    "IterKeyZipper": with_second("zip_with_iter", same),
    "IterableWrapper": lambda folder, n: IterableWrapper(range(n)),
    "LengthSetter": lambda folder, n: Numbers(folder, n).filter(bool).set_length(n),
    "MapKeyZipper": after(lambda pipe: pipe.zip_with_map(table(2), is_odd)),
    "MapToIterConverter": lambda folder, n: table(n).to_iter_datapipe(),
    "Mapper": after(pairs),
    "MaxTokenBucketizer": after(lambda pipe: pipe.map(str).max_token_bucketize(12, buffer_size=5)),
    "Multiplexer": with_second("mux"),
    "MultiplexerLongest": with_second("mux_longest"),
    "Packer": after(batches, lambda pipe: pipe.pack(5, separator=0, pad=1)),
    "ParagraphAggregator": after(lambda pipe: pipe.map(line).lines_to_paragraphs()),
    "ParallelMapper": after(lambda pipe: pipe.parallel_map(pair, workers=2)),
    "PinMemory": after(lambda pipe: pipe.pin_memory(0, lambda item, device: (item, device))),
    "ErrorSkipper": after(lambda pipe: pipe.map(lambda n: 6 // (n != 3) * n).skip_errors()),
    "Prefetcher": after(lambda pipe: pipe.prefetch(2)),
    "ProgressBar": after(lambda pipe: pipe.progress(disable=True)),
    "RandomSplitter": after(lambda pipe: pipe.random_split({"a": 1, "b": 1}, 1, target="b")),
    "Repeater": after(lambda pipe: pipe.repeat(2)),
    "RoundRobinDemultiplexer": after(lambda pipe: in_step(pipe.round_robin_demux(2))),
    "Rows2Columnar": after(pairs, batches, lambda pipe: pipe.rows2columnar(["x", "y"])),
    "SampleMultiplexer": sample_multiplexer,
    "Sampler": after(Sampler),
    "SeparatorSplitter": after(lambda pipe: pipe.split_at(lambda number: number % 4 == 0)),
    "ShardExpander": after(lambda pipe: pipe.map("{}-{{08..10}}".format).shard_expand()),
    "ShardingFilter": after(lambda pipe: pipe.sharding_filter()),
    "ShuffledFlatMapper": after(lambda pipe: pipe.shuffled_flatmap(pair, buffer_size=3, seed=1)),
    "Shuffler": after(lambda pipe: pipe.shuffle(buffer_size=5, seed=1)),
    "Slicer": after(pairs, lambda pipe: pipe.slice(1)),
    "ThreadPoolMapper": after(lambda pipe: pipe.threadpool_map(pair, None, None, 4, 2)),
    "UnBatcher": after(batches, lambda pipe: pipe.unbatch()),
    "UnZipper": after(pairs, lambda pipe: in_step(pipe.unzip(2))),
    "WhileTaker": lambda folder, n: Numbers(folder, n).takewhile(lambda number: number < 998 + n),
    "Windower": after(lambda pipe: pipe.windowed(3, step=2)),
    "Zipper": with_second("zip"),
    "ZipperLongest": with_second("zip_longest"),
    # Those of datapipes.map:
    "map.Batcher": lambda folder, n: table(n).batch(5),
    "map.Concater": lambda folder, n: table(n).concat(table(2)),
    "map.InMemoryCacheHolder": lambda folder, n: table(n).in_memory_cache(),
    "map.IterToMapConverter": after(lambda pipe: pipe.enumerate().to_map_datapipe()),
    "map.Mapper": lambda folder, n: table(n).map(str),
    "map.SequenceWrapper": lambda folder, n: table(n),
    "map.Shuffler": lambda folder, n: table(n).shuffle(seed=1),
    "map.UnZipper": lambda folder, n: table(n).unzip(2)[1],
    "map.Zipper": lambda folder, n: table(n).zip(table(n + 2)),
}
