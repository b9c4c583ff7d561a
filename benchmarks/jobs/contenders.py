"""Each library's loader for a job, and the settings from which its best is taken."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from more_itertools import chunked

from jobs import work
from jobs.work import BATCH

Setting = tuple[int, int]  # processes, and threads in each
_CPU: dict[str, list[Setting]] = {
    "DataLoader": [(2, 0), (3, 0), (4, 0)],
    "grain": [(0, 2), (0, 4), (2, 0)],
    "SPDL": [(0, 2), (0, 3), (0, 4), (2, 0)],
    "torchdata.nodes": [(0, 2), (0, 3), (0, 4), (2, 0)],
}
GRIDS: dict[str, dict[str, list[Setting]]] = {
    "JPEG": _CPU,
    "tokens": _CPU,
    "objects": {
        "DataLoader": [(32, 0), (2, 32), (4, 32)],
        "grain": [(0, 64), (0, 128), (2, 64)],
        "SPDL": [(0, 64), (0, 128), (0, 256)],
        "torchdata.nodes": [(0, 64), (0, 128), (0, 256)],
    },
}


class Job(NamedTuple):
    """With `is_stream`, `items` are shards, and `function` takes a batch of their records."""

    items: list[Any]
    function: Callable[[Any], Any]
    is_stream: bool = False
    blocks: bool = False


def job_named(name: str, folder: Path, port: int) -> Job:
    if name == "JPEG":
        return Job(work.pictures(folder), work.augment)
    if name == "tokens":
        work.tokenizer(folder)
        return Job(work.shards(folder), functools.partial(work.tokenize, folder), is_stream=True)
    return Job(list(range(work.OBJECTS)), functools.partial(work.fetch, port), blocks=True)


def pipespan() -> Callable[..., Iterable[Any]]:
    import instrument
    from datapipes import IterableWrapper

    def batches(job: Job, processes: int, threads: int) -> Iterable[Any]:
        instrument.enable()
        source = IterableWrapper(job.items)
        if job.is_stream:
            records = source.open_files("b").decompress().parse_jsonl()
            return records.batch(BATCH).parallel_map(job.function, "auto")
        return source.parallel_map(job.function, "auto").batch(BATCH).map(numpy.stack)

    return batches


def dataloader() -> Callable[..., Iterable[Any]]:
    from torch.utils import data

    class Shards(data.IterableDataset):
        def __init__(self, paths: list[str]) -> None:
            self.paths = paths

        def __iter__(self) -> Iterator[Any]:
            worker = data.get_worker_info()
            return work.records(self.paths[worker.id :: worker.num_workers])

    class Samples(data.Dataset):
        def __init__(self, job: Job, threads: int) -> None:
            self.job, self.map = job, ThreadPoolExecutor(threads).map if threads else map

        def __len__(self) -> int:
            return len(self.job.items)

        def __getitems__(self, indices: list[int]) -> list[Any]:
            return list(self.map(self.job.function, (self.job.items[n] for n in indices)))

    def batches(job: Job, processes: int, threads: int) -> Iterable[Any]:
        dataset = Shards(job.items) if job.is_stream else Samples(job, threads)
        collate = job.function if job.is_stream else None
        return data.DataLoader(dataset, BATCH, num_workers=processes, collate_fn=collate)

    return batches


def _shard_in_batches(path: str) -> list[list[Any]]:
    return list(chunked(work.records([path]), BATCH))


def grain() -> Callable[..., Iterable[Any]]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()

    def batches(job: Job, processes: int, threads: int) -> Iterable[Any]:
        options = grain.ReadOptions(threads, 4 * threads)
        source = grain.MapDataset.source(job.items)

        def shard(path: str) -> Any:
            records = grain.MapDataset.source(_shard_in_batches(path))
            return records.map(job.function).to_iter_dataset(options)

        if job.is_stream:
            dataset = grain.experimental.InterleaveIterDataset(source.map(shard), cycle_length=1)
        else:
            dataset = source.map(job.function).to_iter_dataset(options).batch(BATCH)
        return dataset.mp_prefetch(grain.MultiprocessingOptions(processes))

    return batches


def _stacked(function: Callable[[Any], Any], items: list[Any]) -> Any:
    return numpy.stack([function(item) for item in items])


def spdl() -> Callable[..., Iterable[Any]]:
    from spdl.pipeline import PipelineBuilder

    async def source(items: Iterable[Any]) -> AsyncIterator[Any]:  # a plain one gets a thread
        for item in items:
            yield item

    def batches(job: Job, processes: int, threads: int) -> Iterator[Any]:
        executor = ProcessPoolExecutor(processes) if processes else None
        how = {"concurrency": threads or 2 * processes, "executor": executor}
        items = work.records(job.items) if job.is_stream else job.items
        # Each item costs it a turn of its event loop, so only blocking work goes singly.
        if job.blocks:
            builder = PipelineBuilder().add_source(source(items)).pipe(job.function, **how)
            builder.aggregate(BATCH).pipe(numpy.stack)
        else:
            whole = job.function if job.is_stream else functools.partial(_stacked, job.function)
            builder = PipelineBuilder().add_source(source(chunked(items, BATCH))).pipe(whole, **how)
        pipeline = builder.add_sink(8).build(
            num_threads=threads + 1, use_thread_output_queue=True, task_hook_factory=lambda _: []
        )
        with pipeline.auto_stop():
            yield from pipeline

    return batches


def nodes() -> Callable[..., Iterable[Any]]:
    from torchdata import nodes

    def batches(job: Job, processes: int, threads: int) -> Iterable[Any]:
        workers = processes or threads
        how = {"method": "process" if processes else "thread"}
        if job.is_stream:
            source = nodes.Batcher(nodes.IterableWrapper(work.records(job.items)), BATCH, False)
            return nodes.Loader(nodes.ParallelMapper(source, job.function, workers, **how))
        items = nodes.ParallelMapper(nodes.IterableWrapper(job.items), job.function, workers, **how)
        return nodes.Loader(nodes.Mapper(nodes.Batcher(items, BATCH, False), numpy.stack))

    return batches


# Each imports its library, and gives the function that builds a loader.
CONTENDERS = {
    "pipespan": pipespan,
    "DataLoader": dataloader,
    "grain": grain,
    "SPDL": spdl,
    "torchdata.nodes": nodes,
}
