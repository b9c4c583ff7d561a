"""Every in-memory pipe beside torchdata 0.9's, not recording. An argument sets the size."""

from __future__ import annotations

import gc
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from harness import Results, Trial, heading, table, target, timed

import datapipes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from oracle import torchdata_iter, torchdata_map

ITEMS = int(sys.argv[1]) if len(sys.argv) > 1 else 4000
ROUNDS = 7

warnings.simplefilter("ignore")
gc.freeze()  # or each collection between trials would walk all of torch


class Library:
    """One library's sources. None copies its data, so that the pipe after it is what is timed."""

    def __init__(self, iter_pipes: Any, map_pipes: Any) -> None:
        def wrap(data: Any) -> Callable[[], Any]:
            return lambda: iter_pipes.IterableWrapper(data, deepcopy=False)

        numbers = range(ITEMS)
        rows = [(number, (1, 2), "text") for number in numbers]
        self.iter = iter_pipes
        self.numbers, self.rows = wrap(numbers), wrap(rows)
        self.dicts = wrap([{"x": number} for number in numbers])
        self.words = wrap(["x" * (number * 7 % 31) for number in numbers])
        self.lines = wrap([("file", "text" * (number % 5)) for number in numbers])
        self.batches = wrap([[(number, 0.5)] * 8 for number in range(ITEMS // 8)])
        self.patterns = wrap(["shard-{000..007}.tar"] * (ITEMS // 8))
        self.table = lambda: map_pipes.SequenceWrapper(rows, deepcopy=False)


LIBRARIES = {
    "pipespan": Library(datapipes.iter, datapipes.map),
    "torchdata": Library(torchdata_iter, torchdata_map),
}


def identity(item: Any) -> Any:
    return item


def parity(number: int) -> int:
    return number % 2


def is_odd(number: int) -> bool:
    return number % 2 == 1


def unpinned(item: Any, device: Any) -> Any:
    return item


async def echo(item: Any) -> Any:
    return item


def pin_memory(lib: Library) -> Any:
    """The pipe's own cost, with no GPU: torchdata asks for one even if nothing is pinned."""
    with mock.patch("torch.cuda.is_available", return_value=True):
        return lib.numbers().pin_memory(0, unpinned)


PIPES: dict[str, Callable[[Library], Any]] = {
    "IterableWrapper": lambda lib: lib.numbers(),
    "IterableWrapper, copying": lambda lib: lib.iter.IterableWrapper(lib.dicts().iterable),
    "map": lambda lib: lib.numbers().map(identity),
    "map, input_col": lambda lib: lib.rows().map(identity, input_col=0),
    "filter": lambda lib: lib.numbers().filter(is_odd),
    "flatmap": lambda lib: lib.batches().flatmap(),
    "shuffled_flatmap": lambda lib: lib.batches().shuffled_flatmap(),
    "map_batches": lambda lib: lib.numbers().map_batches(identity, 32),
    "async_map_batches": lambda lib: lib.numbers().async_map_batches(echo, 32),
    "threadpool_map": lambda lib: lib.numbers().threadpool_map(identity, max_workers=2),
    "prefetch": lambda lib: lib.numbers().prefetch(100),
    "drop": lambda lib: lib.rows().drop(1),
    "slice": lambda lib: lib.rows().slice(0, 2),
    "slice, list": lambda lib: lib.rows().slice([0, 2]),
    "flatten": lambda lib: lib.rows().flatten(),
    "enumerate": lambda lib: lib.numbers().enumerate(),
    "add_index": lambda lib: lib.dicts().add_index(),
    "header": lambda lib: lib.numbers().header(ITEMS),
    "cycle": lambda lib: lib.numbers().cycle(2),
    "repeat": lambda lib: lib.numbers().repeat(2),
    "set_length": lambda lib: lib.numbers().set_length(ITEMS),
    "shard_expand": lambda lib: lib.patterns().shard_expand(),
    "Sampler": lambda lib: lib.iter.Sampler(lib.numbers()),
    "batch": lambda lib: lib.numbers().batch(32),
    "unbatch": lambda lib: lib.batches().unbatch(),
    "collate": lambda lib: lib.batches().collate(),
    "rows2columnar": lambda lib: lib.batches().rows2columnar(["x", "y"]),
    "groupby": lambda lib: lib.numbers().groupby(parity, group_size=8),
    "groupby, evicting": lambda lib: lib.numbers().groupby(identity, buffer_size=50),
    "lines_to_paragraphs": lambda lib: lib.lines().lines_to_paragraphs(),
    "bucketbatch": lambda lib: lib.numbers().bucketbatch(8, False, 10, 2, sorted),
    "max_token_bucketize": lambda lib: lib.words().max_token_bucketize(100),
    "shuffle": lambda lib: lib.numbers().shuffle(buffer_size=100),
    "in_batch_shuffle": lambda lib: lib.batches().in_batch_shuffle(),
    "sharding_filter": lambda lib: lib.numbers().sharding_filter(),
    "concat": lambda lib: lib.numbers().concat(lib.numbers()),
    "mux": lambda lib: lib.numbers().mux(lib.numbers()),
    "mux_longest": lambda lib: lib.numbers().mux_longest(lib.numbers()),
    "SampleMultiplexer": lambda lib: lib.iter.SampleMultiplexer({lib.rows(): 1, lib.words(): 2}),
    "zip": lambda lib: lib.numbers().zip(lib.numbers()),
    "zip_longest": lambda lib: lib.numbers().zip_longest(lib.numbers()),
    "zip_with_iter": lambda lib: lib.numbers().zip_with_iter(lib.numbers(), identity),
    "zip_with_map": lambda lib: lib.numbers().zip_with_map(lib.table(), identity),
    "fork": lambda lib: lib.numbers().fork(2),
    "demux": lambda lib: lib.numbers().demux(2, parity),
    "unzip": lambda lib: lib.rows().unzip(3),
    "round_robin_demux": lambda lib: lib.numbers().round_robin_demux(2),
    "random_split": lambda lib: lib.numbers().random_split({"a": 1, "b": 1}, 0, target="a"),
    "pin_memory, the hand-over only": pin_memory,
    "to_iter_datapipe": lambda lib: lib.table().to_iter_datapipe(),
    "to_map_datapipe": lambda lib: lib.numbers().enumerate().to_map_datapipe(),
    "map-style SequenceWrapper": lambda lib: lib.table(),
    "map-style map": lambda lib: lib.table().map(identity),
    "map-style batch": lambda lib: lib.table().batch(32),
    "map-style concat": lambda lib: lib.table().concat(lib.table()),
    "map-style zip": lambda lib: lib.table().zip(lib.table()),
    "map-style unzip": lambda lib: lib.table().unzip(3)[0],
    "map-style shuffle": lambda lib: lib.table().shuffle(),
}


def items_of(pipe: Any) -> Any:
    if isinstance(pipe, list):
        return zip(*pipe, strict=False)
    if isinstance(pipe, datapipes.MapDataPipe | torchdata_map.MapDataPipe):
        return (pipe[index] for index in range(len(pipe)))
    return pipe


def compare(build: Callable[[Library], Any], items: int = ITEMS) -> tuple[float, float, float]:
    """Our cost and torchdata's for each item of the source, and their ratio."""

    def trial(library: Library) -> Trial:
        def run() -> float:
            pipe = build(library)
            return timed(lambda: deque(items_of(pipe), maxlen=0), items)

        return run

    results = Results({name: trial(library) for name, library in LIBRARIES.items()}, ROUNDS)
    ours, theirs = LIBRARIES
    return results.median(ours), results.median(theirs), results.ratio(ours, theirs)


def fullsync(rank: int, store: str) -> tuple[float, float, float]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    items = ITEMS // 40
    pipes = {lib: lib.numbers().header(items).fullsync() for lib in LIBRARIES.values()}
    costs = compare(pipes.__getitem__, items)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return costs


def main() -> None:
    costs = {name: compare(build) for name, build in PIPES.items()}
    with tempfile.TemporaryDirectory() as folder:
        store = os.path.join(folder, "store")
        other = multiprocessing.get_context("spawn").Process(target=fullsync, args=(1, store))
        other.start()
        costs["fullsync, two ranks"] = fullsync(0, store)
        other.join()

    heading("In-memory pipes with their source, ns for each item of the source")
    table(
        ["pipe", "pipespan", "torchdata 0.9", "times faster"],
        [(name, f"{a:,.0f}", f"{b:,.0f}", f"{1 / r:,.1f}") for name, (a, b, r) in costs.items()],
    )
    ratios = {name: ratio for name, (_, _, ratio) in costs.items()}
    for name in [name for name in ratios if ratios[name] > 1] or [max(ratios, key=ratios.get)]:
        target(f"{name}, over torchdata's time", ratios[name], at_most=1.0)


if __name__ == "__main__":
    main()
