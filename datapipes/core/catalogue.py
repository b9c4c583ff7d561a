"""Every built-in pipe: its module, its name, and the chained methods that make it.

A pipe's module is imported when the pipe is first used, so that a new process starts quickly.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

Table = dict[str, dict[str, str]]

ITERABLE: Table = {
    "iter.batch_mapping": {"BatchAsyncMapper": "async_map_batches", "BatchMapper": "map_batches"},
    "iter.batching": {"Batcher": "batch", "UnBatcher": "unbatch"},
    "iter.branching": {"Demultiplexer": "demux", "Forker": "fork"},
    "iter.bucketing": {
        "BucketBatcher": "bucketbatch",
        "InBatchShuffler": "in_batch_shuffle",
        "MaxTokenBucketizer": "max_token_bucketize",
    },
    "iter.collating": {"Collator": "collate", "Rows2Columnar": "rows2columnar"},
    "iter.combining": {"Concater": "concat", "Multiplexer": "mux", "Zipper": "zip"},
    "iter.converting": {"MapToIterConverter": "to_iter_datapipe"},
    "iter.fields": {"Dropper": "drop", "Flattener": "flatten", "Slicer": "slice"},
    "iter.grouping": {
        "Grouper": "groupby",
        "ParagraphAggregator": "lines_to_paragraphs",
        "SeparatorSplitter": "split_at",
        "Windower": "windowed",
    },
    "iter.interleaving": {
        "MultiplexerLongest": "mux_longest",
        "ShuffledFlatMapper": "shuffled_flatmap",
    },
    "iter.joining": {
        "IterKeyZipper": "zip_with_iter",
        "MapKeyZipper": "zip_with_map",
        "ZipperLongest": "zip_longest",
    },
    "iter.mapping": {
        "Applier": "apply",
        "Filter": "filter",
        "FlatMapper": "flatmap",
        "Mapper": "map",
    },
    "iter.mixing": {"SampleMultiplexer": ""},
    "iter.numbering": {"Enumerator": "enumerate", "IndexAdder": "add_index"},
    "iter.packing": {"Packer": "pack"},
    "iter.parallel": {
        "ParallelMapper": "parallel_map",
        "Prefetcher": "prefetch",
        "ThreadPoolMapper": "threadpool_map",
    },
    "iter.patterns": {"ShardExpander": "shard_expand"},
    "iter.pinning": {"PinMemory": "pin_memory"},
    "iter.progress": {"ProgressBar": "progress"},
    "iter.repeating": {"Cycler": "cycle", "LengthSetter": "set_length", "Repeater": "repeat"},
    "iter.selecting": {
        "Deduplicator": "unique_everseen",
        "Header": "header",
        "Sampler": "",
        "WhileTaker": "takewhile take_while",
    },
    "epoch.shares": {"SHARDING_PRIORITIES": ""},
    "iter.sharding": {"ShardingFilter": "sharding_filter"},
    "iter.shuffling": {"Shuffler": "shuffle"},
    "iter.skipping": {"ErrorSkipper": "skip_errors"},
    "iter.splitting": {
        "RandomSplitter": "random_split",
        "RoundRobinDemultiplexer": "round_robin_demux",
        "UnZipper": "unzip",
    },
    "iter.syncing": {"FullSync": "fullsync"},
    "iter.wrapping": {"IterableWrapper": ""},
    "readers.archives": {
        "Bz2FileLoader": "load_from_bz2",
        "Decompressor": "decompress extract",
        "Extractor": "",
        "TarArchiveLoader": "load_from_tar",
        "XzFileLoader": "load_from_xz",
        "ZipArchiveLoader": "load_from_zip",
    },
    "readers.csv_rows": {"CSVDictParser": "parse_csv_as_dict", "CSVParser": "parse_csv"},
    "readers.decoding": {
        "ImageHandler": "",
        "RoutedDecoder": "routed_decode",
        "basichandlers": "",
        "handle_extension": "",
        "imagehandler": "",
    },
    "readers.errors": {"FileFormatError": ""},
    "readers.files": {
        "FileLister": "list_files",
        "FileOpener": "open_files",
        "StreamReader": "read_from_stream",
    },
    "readers.json_values": {"JsonLinesParser": "parse_jsonl", "JsonParser": "parse_json_files"},
    "readers.lines": {"LineReader": "readlines"},
    "readers.parquet": {"ParquetReader": "read_parquet"},
    "readers.tfrecord": {"TFRecordLoader": "load_from_tfrecord"},
    "readers.webdataset": {"WebDataset": "webdataset"},
    "storage.disk_cache": {
        "EndOnDiskCacheHolder": "end_caching",
        "OnDiskCacheHolder": "on_disk_cache",
    },
    "storage.filesystems": {
        "FSSpecFileLister": "list_files_by_fsspec",
        "FSSpecFileOpener": "open_files_by_fsspec",
        "FSSpecSaver": "save_by_fsspec",
    },
    "storage.gdrive": {"GDriveReader": "read_from_gdrive", "OnlineReader": "read_from_remote"},
    "storage.hashing": {"HashChecker": "check_hash"},
    "storage.http": {"HttpReader": "read_from_http"},
    "storage.memory_cache": {"InMemoryCacheHolder": "in_memory_cache"},
    "storage.saving": {"Saver": "save_to_disk"},
}
MAP_STYLE: Table = {
    "map.converting": {"IterToMapConverter": "to_map_datapipe"},
    "map.indexed": {
        "Batcher": "batch",
        "Concater": "concat",
        "Mapper": "map",
        "SequenceWrapper": "",
        "Zipper": "zip",
    },
    "map.shuffling": {"Shuffler": "shuffle"},
    "map.splitting": {"UnZipper": "unzip"},
    "storage.indexed_cache": {"InMemoryCacheHolder": "in_memory_cache"},
}

# These are methods of the other kind of pipe than the one that they make.
_CONVERTERS = ("to_iter_datapipe", "to_map_datapipe")


def modules_by_name(table: Table, package: str = "") -> dict[str, str]:
    """The module of each name in `table`, or of those in one of its packages."""
    return {
        name: f"datapipes.{module}"
        for module, names in table.items()
        if module.startswith(package)
        for name in names
    }


def built_in(table: Table, name: str) -> Any:
    return getattr(import_module(modules_by_name(table)[name]), name)


def methods_of(table: Table) -> Iterator[tuple[str, str, str]]:
    """Each chained method of the pipes in `table`, with the module and name of what it makes."""
    for each in (ITERABLE, MAP_STYLE):
        for module, names in each.items():
            for name, methods in names.items():
                for method in methods.split():
                    if (each is table) != (method in _CONVERTERS):
                        yield method, f"datapipes.{module}", name


def on_first_use(
    package: str, modules: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A `__getattr__` and a `__dir__` by which `package` has these names and its own modules."""
    namespace = vars(sys.modules[package])

    def __getattr__(name: str) -> Any:
        if name in modules:
            return namespace.setdefault(name, getattr(import_module(modules[name]), name))
        if name.isidentifier() and not name.startswith("_"):
            try:
                return import_module(f"{package}.{name}")
            except ModuleNotFoundError as error:
                if error.name != f"{package}.{name}":
                    raise
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return __getattr__, lambda: sorted({*namespace, *modules})
