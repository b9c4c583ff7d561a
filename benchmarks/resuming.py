"""Resuming in compressed JSONL shards with a tokenizer, beside grain and torchdata.nodes.

Neither has a reader for such files, so each gets one written by hand, which skips finished files
and does not parse the lines that it passes over.
"""

from __future__ import annotations

import copy
import functools
import gzip
import json
import pickle
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from harness import Results, heading, table, target, timed
from jobs import work
from jobs.work import BATCH

import grain  # isort: skip (after `work`, which switches its telemetry off)
from torch.utils.data import datapipes as torch_pipes
from torchdata import nodes

from datapipes import IterableWrapper


class Reader:
    def __init__(self, paths: list[str]) -> None:
        self.paths, self.file, self.line = paths, 0, 0

    def __iter__(self) -> Iterator[Any]:
        while self.file < len(self.paths):
            with gzip.open(self.paths[self.file], "rb") as lines:
                for line in islice(lines, self.line, None):
                    self.line += 1
                    yield json.loads(line)
            self.file, self.line = self.file + 1, 0

    def state_dict(self) -> dict[str, int]:
        return {"file": self.file, "line": self.line}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.file, self.line = state["file"], state["line"]


class GrainIterator(grain.DatasetIterator):
    def __init__(self, paths: list[str]) -> None:
        super().__init__()
        self.reader = Reader(paths)
        self.records = iter(self.reader)

    def __next__(self) -> Any:
        return next(self.records)

    def get_state(self) -> dict[str, int]:
        return self.reader.state_dict()

    def set_state(self, state: dict[str, int]) -> None:
        self.reader.load_state_dict(state)


class GrainReader(grain.IterDataset):
    def __init__(self, paths: list[str]) -> None:
        super().__init__()
        self.paths = paths

    def __iter__(self) -> GrainIterator:
        return GrainIterator(self.paths)


def ours(paths: list[str], function: Any, state: Any = None, shuffle: bool = False) -> Any:
    records = IterableWrapper(paths).open_files("b").decompress().parse_jsonl()
    records = records.shuffle(buffer_size=1000, seed=0) if shuffle else records
    batches = iter(records.batch(BATCH).map(function))
    if state:
        batches.load_state_dict(state)
    return batches, batches.state_dict


def with_grain(paths: list[str], function: Any, state: Any = None) -> Any:
    batches = iter(GrainReader(paths).batch(BATCH, batch_fn=list).map(function))
    if state:
        batches.set_state(state)
    return batches, batches.get_state


def with_nodes(paths: list[str], function: Any, state: Any = None) -> Any:
    node = nodes.Mapper(nodes.Batcher(nodes.IterableWrapper(Reader(paths)), BATCH), function)
    node.reset(state)
    return node, node.state_dict


def state_after(build: Any, count: int) -> Any:
    batches, state = build()
    for _ in range(count):
        next(batches)
    return copy.deepcopy(state())


def resuming(folder: Path) -> None:
    paths, is_on = work.shards(folder), [False]

    def tokenize(batch: list[Any]) -> Any:
        return work.tokenize(folder, batch) if is_on[0] else None

    builds = {
        name: functools.partial(build, paths, tokenize)
        for name, build in {
            "pipespan": ours,
            "pipespan, shuffled": functools.partial(ours, shuffle=True),
            "grain": with_grain,
            "torchdata.nodes": with_nodes,
        }.items()
    }
    total = sum(1 for _ in builds["pipespan"]()[0])
    states = {
        (name, share): state_after(build, total * share // 100)
        for name, build in builds.items()
        for share in (1, 99)
    }
    is_on[0] = True

    def first(name: str, share: int) -> Any:
        return next(builds[name](states[name, share])[0])

    for peer in ("grain", "torchdata.nodes"):
        assert (first("pipespan", 99) == first(peer, 99)).all()
    trials = {f"{n} {s}": functools.partial(timed, lambda n=n, s=s: first(n, s)) for n, s in states}
    results, sizes = Results(trials, 21), {n: len(pickle.dumps(states[n, 99])) for n in builds}
    heading(f"The first batch after resuming, of {total * BATCH:,} records in {len(paths)} shards")
    table(
        ["", "ms at 1%", "ms at 99%", "state, bytes"],
        [
            [name, *(f"{results.median(f'{name} {s}') / 1e6:.1f}" for s in (1, 99)), sizes[name]]
            for name in builds
        ],
    )
    peers = (results.ratio("pipespan 99", f"{peer} 99") for peer in ("grain", "torchdata.nodes"))
    target("our time over the faster peer's", max(peers), at_most=1)
    target("kB of state", sizes["pipespan, shuffled"] / 1000, at_most=20)
    batches, state = builds["pipespan, shuffled"]()
    pairs = [(timed(functools.partial(next, batches)), timed(state)) for _ in range(300)]
    making, taking = map(sum, zip(*pairs, strict=True))
    target("% for a state after each batch", 100 * taking / making, at_most=2)


def copying() -> None:
    def chain(source: Any) -> Any:
        pipe = source(list(range(1000))).shuffle().sharding_filter().map(abs).batch(8)
        return functools.partial(timed, lambda: copy.deepcopy(pipe))

    trials = {"ours": chain(IterableWrapper), "torch": chain(torch_pipes.iter.IterableWrapper)}
    target("deepcopy, over torch's", Results(trials, 51).ratio("ours", "torch"), at_most=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        work.write_shards(Path(scratch), copies=32)
        resuming(Path(scratch))
    copying()
