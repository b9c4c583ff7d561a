"""Each library's loader for a job, and the settings from which its best is taken."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from more_itertools import chunked

from jobs.datasets import Job

Setting = tuple[int, int]  # processes, and threads in each
# Takes a job and a setting, and gives the function that begins an epoch.
Builder = Callable[[Job, int, int], Callable[[], Iterable[Any]]]
COMPUTING: dict[str, list[Setting]] = {
    "DataLoader": [(0, 0), (1, 0), (2, 0), (3, 0), (4, 0)],
    "grain": [(0, 1), (0, 2), (0, 3), (2, 0)],
    "SPDL": [(0, 1), (0, 2), (0, 3), (2, 0)],
    "torchdata.nodes": [(0, 1), (0, 2), (0, 3), (2, 0)],
}
BLOCKING: dict[str, list[Setting]] = {
    "DataLoader": [(32, 0), (2, 32), (4, 32)],
    "grain": [(0, 64), (0, 128), (2, 64)],
    "SPDL": [(0, 64), (0, 128)],
    "torchdata.nodes": [(0, 64), (0, 128), (0, 256)],
}


def _index_lists(job: Job) -> list[list[int]]:
    return list(chunked(range(len(job)), job.batch_size))


def pipespan() -> Builder:
    import instrument
    from datapipes import DataLoader

    def build(job: Job, processes: int, threads: int) -> Callable[[], Iterable[Any]]:
        instrument.enable()
        loader = DataLoader(job, job.batch_size, collate_fn=job.collate, threads=job.blocks)
        return lambda: loader

    return build


def dataloader() -> Builder:
    from torch.utils import data

    class OnThreads:
        def __init__(self, job: Job, threads: int) -> None:
            self.job, self.pool = job, ThreadPoolExecutor(threads)

        def __len__(self) -> int:
            return len(self.job)

        def __getitems__(self, indices: list[int]) -> list[Any]:
            return list(self.pool.map(self.job.sample, indices))

    def build(job: Job, processes: int, threads: int) -> Callable[[], Iterable[Any]]:
        dataset = OnThreads(job, threads) if threads else job
        options = {"num_workers": processes, "persistent_workers": bool(processes)}
        loader = data.DataLoader(dataset, job.batch_size, collate_fn=job.collate, **options)
        return lambda: loader

    return build


def grain() -> Builder:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()

    def build(job: Job, processes: int, threads: int) -> Callable[[], Iterable[Any]]:
        options = grain.ReadOptions(threads, 4 * threads)
        if job.blocks:
            samples = grain.MapDataset.range(len(job)).map(job.sample).to_iter_dataset(options)
            batches = samples.batch(job.batch_size)
        else:
            batches = grain.MapDataset.source(_index_lists(job)).map(job.batch)
            batches = batches.to_iter_dataset(options)
        return lambda: batches.mp_prefetch(grain.MultiprocessingOptions(processes))

    return build


def spdl() -> Builder:
    from spdl.pipeline import PipelineBuilder

    async def source(items: Iterable[Any]) -> AsyncIterator[Any]:  # a plain one gets a thread
        for item in items:
            yield item

    def build(job: Job, processes: int, threads: int) -> Callable[[], Iterable[Any]]:
        executor = ProcessPoolExecutor(processes) if processes else None
        how = {"concurrency": threads or 2 * processes, "executor": executor}

        def epoch() -> Iterator[Any]:
            # Each item costs it a turn of its event loop, so only blocking work goes singly.
            if job.blocks:
                builder = PipelineBuilder().add_source(source(range(len(job))))
                builder.pipe(job.sample, **how).aggregate(job.batch_size).pipe(job.collate)
            else:
                builder = PipelineBuilder().add_source(source(_index_lists(job)))
                builder.pipe(job.batch, **how)
            pipeline = builder.add_sink(4).build(
                num_threads=threads + 1,
                use_thread_output_queue=True,
                task_hook_factory=lambda _: [],
            )
            with pipeline.auto_stop():
                yield from pipeline

        return epoch

    return build


def nodes() -> Builder:
    from torchdata import nodes

    def build(job: Job, processes: int, threads: int) -> Callable[[], Iterable[Any]]:
        how = {"num_workers": processes or threads, "method": "process" if processes else "thread"}
        if job.blocks:
            samples = nodes.ParallelMapper(
                nodes.IterableWrapper(range(len(job))), job.sample, **how
            )
            batches = nodes.Mapper(nodes.Batcher(samples, job.batch_size, False), job.collate)
        else:
            batches = nodes.ParallelMapper(
                nodes.IterableWrapper(_index_lists(job)), job.batch, **how
            )
        loader = nodes.Loader(batches)
        return lambda: loader

    return build


# Each imports its library, and gives the function that builds a loader.
CONTENDERS = {
    "pipespan": pipespan,
    "DataLoader": dataloader,
    "grain": grain,
    "SPDL": spdl,
    "torchdata.nodes": nodes,
}
