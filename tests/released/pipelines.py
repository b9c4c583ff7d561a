"""A user's pipelines, one for each pipe, and a cache in each of its layouts."""

import hashlib
import os
import pickle
from functools import partial
from itertools import accumulate
from operator import neg

import file_server

import instrument
from datapipes import (
    FileLister,
    FSSpecFileLister,
    IterableWrapper,
    SampleMultiplexer,
    Sampler,
    SequenceWrapper,
    Zipper,
)
from datapipes.iter import SHARDING_PRIORITIES
from datapipes.readers import basichandlers, handle_extension, imagehandler


def pair(number):
    return number, str(number)


def is_odd(number):
    return number % 2 == 1


def is_small(number):
    return number < 5


def as_dict(number):
    return {"x": number}


def line(number):
    return "file", str(number) if number % 4 else ""


def with_content(name):
    return str(name), b"content"


def pinned(item, device):
    return item, device


def url(number):
    return file_server.shared().url(f"echo/{number}")


async def negated(number):
    return -number


def numbers(count=8):
    return IterableWrapper(range(count))


def opened(mask):
    return FileLister("files", mask).open_files("b")


def sharded_by_hand(*shares):
    pipe = numbers(24).sharding_filter()
    for share in shares:
        pipe.apply_sharding(*share)
    return pipe


def catalogue():
    """A pipeline for each pipe class. They read and write under the working directory."""
    pairs, table = numbers().map(pair), SequenceWrapper([pair(number) for number in range(6)])
    contents, saved = numbers(2).map(with_content), partial(os.path.join, "saved")
    digests = dict.fromkeys("01", hashlib.sha256(b"content").hexdigest())
    missing = IterableWrapper("ab").on_disk_cache(partial(os.path.join, "made"))
    handlers = handle_extension("txt", bytes.upper), basichandlers, imagehandler("pil")
    built = {
        "Applier": numbers().apply(accumulate),
        "BatchAsyncMapper": numbers().async_map_batches(negated, 3),
        "BatchMapper": numbers().map_batches(reversed, 3),
        "Batcher": numbers().batch(3, drop_last=True),
        "BucketBatcher": numbers(20).bucketbatch(3, batch_num=2, bucket_num=2, seed=1),
        "Collator": numbers().batch(3).collate(),
        "Concater": numbers().concat(numbers(2)),
        "Cycler": numbers(3).cycle(2),
        "Deduplicator": numbers().unique_everseen(is_odd),
        "Demultiplexer": Zipper(*numbers().demux(2, is_odd)),
        "Dropper": pairs.drop(0),
        "Enumerator": numbers().enumerate(3),
        "Filter": numbers().filter(is_odd),
        "FlatMapper": numbers().flatmap(pair),
        "Flattener": pairs.batch(3).flatten(),
        "Forker": Zipper(*numbers().fork(2)),
        "FullSync": numbers().fullsync(),
        "Grouper": numbers().groupby(is_odd, buffer_size=5),
        "Header": numbers().header(3),
        "InBatchShuffler": numbers().batch(4).in_batch_shuffle(seed=1),
        "IndexAdder": numbers().map(as_dict).add_index(),
        "IterKeyZipper": numbers().zip_with_iter(numbers(9), neg),
        "IterableWrapper": numbers().named("source").with_key(str),
        "LengthSetter": numbers().filter(is_odd).set_length(4),
        "MapKeyZipper": numbers().zip_with_map(table, is_odd),
        "MapToIterConverter": table.to_iter_datapipe([3, 1]),
        "Mapper": pairs.map(neg, input_col=0, output_col=-1),
        "MaxTokenBucketizer": numbers(14).map(str).max_token_bucketize(5, buffer_size=5),
        "Multiplexer": numbers().mux(numbers(3)),
        "MultiplexerLongest": numbers().mux_longest(numbers(3)),
        "ParagraphAggregator": numbers().map(line).lines_to_paragraphs(),
        "ParallelMapper": numbers().parallel_map(pair, workers=2),
        "PinMemory": numbers().pin_memory(0, pinned),
        "Prefetcher": numbers().prefetch(2),
        "ProgressBar": numbers().progress(disable=True),
        "RandomSplitter": numbers().random_split({"a": 1, "b": 1}, 1, target="b"),
        "Repeater": numbers(3).repeat(2),
        "RoundRobinDemultiplexer": Zipper(*numbers().round_robin_demux(2)),
        "Rows2Columnar": pairs.batch(3).rows2columnar(["x", "y"]),
        "SampleMultiplexer": SampleMultiplexer({numbers(): 1, numbers().map(str): 2}, seed=1),
        "Sampler": Sampler(numbers()),
        "SeparatorSplitter": numbers().split_at(is_odd),
        "ShardExpander": IterableWrapper(["a-{08..10}.tar"]).shard_expand(),
        "ShardingFilter": sharded_by_hand((3, 1, SHARDING_PRIORITIES.DISTRIBUTED)),
        "ShuffledFlatMapper": numbers().shuffled_flatmap(pair, buffer_size=3, seed=1),
        "Shuffler": numbers().shuffle(buffer_size=5, seed=1),
        "Slicer": pairs.slice(1),
        "ThreadPoolMapper": numbers().threadpool_map(pair, None, None, 4, 2),
        "UnBatcher": numbers().batch(3).unbatch(),
        "UnZipper": Zipper(*pairs.unzip(2)),
        "WhileTaker": numbers().takewhile(is_small),
        "Windower": numbers().windowed(3, step=2),
        "Zipper": numbers().zip(numbers(3)),
        "ZipperLongest": numbers().zip_longest(numbers(3), fill_value=-1),
        "map.Batcher": table.batch(4),
        "map.Concater": table.concat(SequenceWrapper("ab")),
        "map.InMemoryCacheHolder": table.in_memory_cache(),
        "map.IterToMapConverter": pairs.to_map_datapipe(),
        "map.Mapper": table.map(str),
        "map.SequenceWrapper": table,
        "map.Shuffler": table.shuffle(seed=1),
        "map.UnZipper": table.unzip(2)[1],
        "map.Zipper": table.zip(SequenceWrapper("abcdef")),
        "Bz2FileLoader": opened("*.bz2").load_from_bz2(),
        "CSVDictParser": opened("*.csv").parse_csv_as_dict(),
        "CSVParser": opened("*.csv").parse_csv(skip_lines=1),
        "Decompressor": opened("*.gz").decompress(),
        "FileLister": FileLister("files", "a.*"),
        "FileOpener": FileLister("files", "*.txt").open_files(encoding="utf-8"),
        "JsonLinesParser": opened("*.jsonl").parse_jsonl(),
        "JsonParser": opened("*.json").parse_json_files(),
        "LineReader": opened("*.txt").readlines(decode=True),
        "ParquetReader": opened("*.parquet").read_parquet(),
        "RoutedDecoder": opened(["*.txt", "*.json"]).routed_decode(*handlers),
        "StreamReader": opened("*.txt").read_from_stream(4),
        "TFRecordLoader": opened("*.tfrecord").load_from_tfrecord(),
        "TarArchiveLoader": opened("*.tar").load_from_tar(),
        "WebDataset": opened("*.tar").load_from_tar().read_from_stream().webdataset(),
        "XzFileLoader": opened("*.xz").load_from_xz(),
        "ZipArchiveLoader": opened("*.zip").load_from_zip(),
        "EndOnDiskCacheHolder": missing.map(with_content).end_caching(same_filepath_fn=True),
        "FSSpecFileLister": FSSpecFileLister("files", "*.txt").map(os.path.basename),
        "FSSpecFileOpener": FileLister("files", "*.txt").open_files_by_fsspec("rb"),
        "FSSpecSaver": contents.save_by_fsspec("wb", saved),
        "HashChecker": contents.check_hash(digests),
        "HttpReader": numbers(2).map(url).read_from_http(timeout=60).read_from_stream().drop(0),
        "InMemoryCacheHolder": numbers().in_memory_cache(),
        "Saver": contents.save_to_disk("wb", saved),
    }
    # Copies, so that no two of them share a source.
    return {name: pickle.loads(pickle.dumps(pipe)) for name, pipe in built.items()}


def behaviours():
    return {name: behaviour(pipe) for name, pipe in catalogue().items()}


def behaviour(pipe):
    """Two epochs, of which the second is recorded: a pipe takes another path then."""
    first = items(pipe)
    with instrument.profile(mode="summary") as prof:
        second = items(pipe)
    # As text, so that an item with a new key does not pass as an addition.
    epochs = [repr(first), repr(second)]
    return {"epochs": epochs, "stages": {row.name: True for row in prof.stages()}}


def items(pipe):
    return [plain(item) for item in pipe]


def plain(item):
    if hasattr(item, "read"):
        return item.read()
    if hasattr(item, "tolist"):  # an array, or a tensor once torch has been imported
        return item.tolist()
    if isinstance(item, dict):
        return {key: plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return (tuple if isinstance(item, tuple) else list)(map(plain, item))
    return item


def cached(make):
    """Each layout of a cache entry: one file, files beside the entry, and files elsewhere."""

    def cache(names, filepath_fn, **checks):
        missing = IterableWrapper(names).on_disk_cache(partial(os.path.join, "cache"), **checks)
        return missing.flatmap(make).end_caching(filepath_fn=filepath_fn)

    inside = partial(os.path.join, "cache")
    digests = {"cache/hashed": hashlib.sha256(b"hashed").hexdigest()}
    return {
        "one file": cache(["a", "b"], inside),
        "hashed": cache(["hashed"], inside, hash_dict=digests),
        "several files": cache(["d+c", "sub/e+sub/f"], inside),
        "another folder": cache(["g+h"], partial(os.path.join, "extracted")),
    }


def parts(name):
    return [(part, part.encode()) for part in name.split("+")]
