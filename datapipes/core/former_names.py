"""torch's and torchdata's module paths and long class names, so that only a prefix changes."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The modules that each of their packages has. Any of them gives any name of its kind of pipe.
_MODULES = {
    "": "datapipe _decorator dataloader2 graph graph_settings utils",
    ".dataloader2": "graph",
    ".dataloader2.graph": "utils",
    ".iter": "callable combinatorics filelister fileopener load routeddecoder streamreader "
    "transform util utils",
    ".iter.load": "fsspec online",
    ".iter.transform": "bucketbatcher callable",
    ".iter.util": "bz2fileloader cacheholder combining converter cycler decompressor distributed "
    "hashchecker header indexadder jsonparser mux_longest paragraphaggregator plain_text_reader "
    "prefetcher randomsplitter rows2columnar samplemultiplexer saver shardexpander "
    "tararchiveloader tfrecordloader webdataset xzfileloader zip_longest ziparchiveloader",
    ".map": "callable combinatorics combining grouping util utils",
    ".map.util": "cacheholder converter unzipper",
    ".utils": "common decoder janitor pin_memory",
}
_RENAMED = {"HTTPReader": "HttpReader", "Slice": "Slicer", "Flatten": "Flattener"}
_ELSEWHERE = {
    "CompressionType": "readers.archives.CompressionType",
    "SplitterIterator": "iter.splitting.SplitterIterator",
    "extension_extract_fn": "readers.decoding.extension_extract_fn",
    "janitor": "core.streams.janitor",
    "match_masks": "readers.files.matches",
    "pin_memory_fn": "iter.pinning.pin",
    "validate_input_col": "core.columns.validate_input_col",
    "validate_pathname_binary_tuple": "core.streams.named",
}


def find(name: str, kind: str = "iter") -> Any:
    """A module's `__getattr__`."""
    if name in _ELSEWHERE:
        module, _, name = f"datapipes.{_ELSEWHERE[name]}".rpartition(".")
        return getattr(import_module(module), name)
    short = name.removesuffix("DataPipe").removesuffix("Iter").removesuffix("Map")
    if not name.startswith("_"):
        for each in (name, _RENAMED.get(short, short) if name.endswith("DataPipe") else name):
            for package in map(import_module, (f"datapipes.{kind}", "datapipes")):
                if each in package._modules or (each in package.__all__):
                    return getattr(package, each)
        if name in vars(rewiring := import_module("datapipes.loaders.rewiring")).get("__all__", ()):
            return getattr(rewiring, name)
    raise AttributeError(f"pipespan has no {name!r}. docs/migration.md says what to use instead")


class Finder:
    """The last on `sys.meta_path`, so that it is asked only for what does not exist."""

    @classmethod
    def find_spec(cls, name: str, path: object, target: object = None) -> ModuleSpec | None:
        top, dot, rest = name.partition(".")
        package, _, module = (dot + rest).rpartition(".")
        if top != "datapipes" or module not in _MODULES.get(package, "").split():
            return None
        return ModuleSpec(name, cls, is_package=dot + rest in _MODULES)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        kind = "map" if module.__name__.startswith("datapipes.map.") else "iter"
        vars(module)["__getattr__"] = lambda name: find(name, kind)
        if module.__name__ == "datapipes.utils":  # here the name is the function, as in torchdata
            sys.modules.setdefault("datapipes.utils.janitor", module)
