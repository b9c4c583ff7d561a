"""The first batch after resuming on another number of ranks, beside Zephon and litdata.

One rank has read a part of an epoch. Each loader then goes on as the only rank, and as the first of
four. None has workers. Only pipespan reads the compressed shards as they are.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gzip
import json
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

from harness import Results, heading, table, target, timed
from jobs import work
from jobs.work import BATCH

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"

import litdata
import zephon
from litdata.streaming.cache import Cache
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from datapipes import DataLoader, FileLister, merge_states

PERCENTS, SIZES = (1, 50, 95), (1, 4)
Job = tuple[Iterator[Any], Callable[[], Any]]  # its batches, and what takes its state


def ours(folder: Path, tokenize: Any, ranks: int, state: Any) -> Job:
    files = FileLister(folder, "*.gz").shuffle().sharding_filter()
    records = files.open_files("b").decompress().parse_jsonl()
    with mock.patch.dict(os.environ, RANK="0", WORLD_SIZE=str(ranks)):
        loader = DataLoader(records, BATCH, collate_fn=tokenize, num_workers=0, seed=0)
        if state:
            loader.load_state_dict(state)
        return iter(loader), loader.state_dict


def with_zephon(folder: Path, tokenize: Any, ranks: int, state: Any) -> Job:
    dataset = Dataset.from_path("text", str(folder / "plain"))
    source = StaticMixtureWorkSource([dataset], {"text": 1.0}, chunk_size=8 * BATCH)
    pipeline = zephon.Pipeline(source).batch(BATCH)
    meeting = {"aggregate_dir": str(folder / "meeting")} if ranks > 1 else {}
    pipeline.options(canonical_replicas=8, world_size=ranks, mtp_mode=False, **meeting)
    if state:
        pipeline.restore(state)
    batches = (tokenize([each.payload for each in batch.records]) for batch in pipeline)
    return batches, pipeline.checkpoint


def with_litdata(folder: Path, tokenize: Any, ranks: int, state: Any) -> Job:
    world = litdata.utilities.env._DistributedEnv(ranks, 0, 1)
    with mock.patch.object(type(world), "detect", lambda: world):
        dataset = litdata.StreamingDataset(str(folder / "chunks"), shuffle=True, drop_last=True)
        loader = litdata.StreamingDataLoader(dataset, batch_size=BATCH, collate_fn=tokenize)
        if state:
            loader.load_state_dict(state)
        return iter(loader), loader.state_dict


def convert(folder: Path) -> int:
    """For the peers. Returns the number of records."""
    (folder / "plain").mkdir()
    for path in map(Path, work.shards(folder)):
        (folder / "plain" / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    index = [sys.executable, "-m", "zephon.build_index", "jsonl", folder / "plain"]
    subprocess.run(index, check=True, capture_output=True)
    records = list(work.records(work.shards(folder)))
    chunks = Cache(str(folder / "chunks"), chunk_size=len(records) // len(work.shards(folder)))
    for number, record in enumerate(records):
        chunks[number] = record
    chunks.done()
    chunks.merge()
    return len(records)


def resizing(folder: Path) -> Any:
    """Returns one of our states."""
    total, states = convert(folder) // BATCH, {}
    builds = {"pipespan": ours, "Zephon": with_zephon, "litdata": with_litdata}
    for name, build in builds.items():
        (batches, state), taken = build(folder, len, 1, None), 0
        for percent in PERCENTS:
            taken += sum(1 for _ in islice(batches, total * percent // 100 - taken))
            states[name, percent] = copy.deepcopy(state())

    def first(name: str, percent: int, ranks: int) -> float:
        kept, state = [], copy.deepcopy(states[name, percent])
        job = folder, functools.partial(work.tokenize, folder), ranks, state
        return timed(lambda: kept.append(j := builds[name](*job)) or next(j[0]))

    trials = {}
    for case in ((*each, ranks) for each in states for ranks in SIZES):
        with contextlib.suppress(ValueError):  # litdata's count must fit one new rank's length
            first(*case)
            trials[json.dumps(case)] = functools.partial(first, *case)
    results = Results(trials, 7)

    def shown(*case: Any) -> str:
        key = json.dumps(case)
        return f"{results.median(key) / 1e6:.0f}" if key in trials else "refused"

    heading(f"ms to the first batch after resuming, of {total * BATCH:,} records")
    rows = [[n, size, *(shown(n, p, size) for p in PERCENTS)] for n in builds for size in SIZES]
    table(["", "ranks", *(f"at {each}%" for each in PERCENTS)], rows)

    def ratio(one: tuple[int, int], other: tuple[int, int]) -> float:
        return results.ratio(*(json.dumps(("pipespan", *each)) for each in (one, other)))

    target("on four ranks, over one", max(ratio((p, 4), (p, 1)) for p in PERCENTS), at_most=2)
    target("late in the epoch, over early", ratio((PERCENTS[-1], 4), (PERCENTS[0], 4)), at_most=1.5)
    return states["pipespan", 50]


def many_ranks(folder: Path, state: Any) -> None:
    """Each made-up rank has a copy of the same eight shares, under its own number."""
    rows, costs = [], {}
    for ranks in (16, 128, 1024):
        states = [pickle.loads(pickle.dumps(state)) for _ in range(ranks)]
        for rank, each in enumerate(states):
            each["ranks"][0].update(rank=rank, ranks=ranks)
            for piece in each["ranks"][0]["progress"]:
                piece["job"][0] = [rank, ranks]
        fresh = (pickle.loads(pickle.dumps(states)) for _ in range(5))  # as from a file
        merging = min(timed(functools.partial(merge_states, each)) for each in fresh)
        whole, files = merge_states(states), FileLister(folder, "*.gz").shuffle().sharding_filter()
        with mock.patch.dict(os.environ, RANK="5", WORLD_SIZE=str(ranks * 3 // 4)):
            loader = DataLoader(files.open_files("b").decompress().parse_jsonl(), BATCH, seed=0)
            load = functools.partial(loader.load_state_dict, whole)
            loading = min(timed(load) for _ in range(5))
        costs[ranks] = len(pickle.dumps(whole)), merging, loading
        rows.append([f"{8 * ranks:,}", *(f"{each / 1e6:.2f}" for each in costs[ranks])])
    heading("A job's state")
    table(["shares", "MB", "merging, ms", "loading on fewer ranks, ms"], rows)
    growth = max(many / few for few, many in zip(costs[128], costs[1024], strict=True))
    target("the most that eight times the shares cost", growth, at_most=10)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*mid-window")
    with tempfile.TemporaryDirectory() as scratch:
        work.write_shards(Path(scratch), copies=8)
        many_ranks(Path(scratch), resizing(Path(scratch)))
