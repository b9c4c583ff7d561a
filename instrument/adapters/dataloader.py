"""torch's DataLoader: the loop's wait, each worker's fetch, and the link from one to the other."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from _native import running
from _native.clock import now_ns
from _native.proxies import call, call_next
from instrument import loaders, origins, place
from instrument.adapters.patches import Patches, require_version
from instrument.stage import Stage

Method = Callable[..., Any]


def install(data: ModuleType, patches: Patches) -> None:
    require_version("torch", (2, 13), (2, 14))
    module, fetchers = data.dataloader, data._utils.fetch
    patches.wrap(module._BaseDataLoaderIter, "__next__", _next)
    patches.wrap(module._MultiProcessingDataLoaderIter, "_next_data", _next_from_workers)
    patches.wrap(module._MultiProcessingDataLoaderIter, "_get_data", _get_data)
    patches.wrap(fetchers._MapDatasetFetcher, "fetch", _fetch)
    patches.wrap(fetchers._IterableDatasetFetcher, "fetch", _fetch)


def _next(original: Method, iterator: Any) -> Any:
    launch = loaders.launch_of(iterator)
    if launch is None:
        return original(iterator)
    launch.stage.calls = iterator._num_yielded
    return call_next(launch.stage, original, iterator)


def _get_data(original: Method, iterator: Any) -> Any:
    received = original(iterator)
    iterator._pipespan_received = received[0]
    return received


def _next_from_workers(original: Method, iterator: Any) -> Any:
    launch = loaders.launch_of(iterator)
    if launch is None or running.running_stage() is not launch.stage:
        return original(iterator)
    ready = sum(len(task) == 2 for task in iterator._task_info.values())
    with contextlib.suppress(NotImplementedError):  # macOS cannot count a queue
        ready += iterator._data_queue.qsize()
    start = now_ns()
    try:
        batch = original(iterator)
    except BaseException:
        running.waited(now_ns() - start)
        raise
    index = iterator._rcvd_idx - 1
    if not iterator._in_order:
        index = getattr(iterator, "_pipespan_received", index)
    running.delivered((-launch.ticket(launch.epoch, index), None), now_ns() - start, ready)
    return batch


def _fetch(original: Method, fetcher: Any, indices: Any) -> Any:
    info, launch = place.loader_worker_info(), place.launch
    if info is None or launch is None or info.dataset is not fetcher.dataset:
        loader = running.running_stage()
        if not isinstance(loader, Stage) or loader.definition.get("queue") != "loader":
            return original(fetcher, indices)
        return _timed_fetch(original, fetcher, indices, loader)

    work, batch = launch.stage.seat_work("DataLoader worker"), _batch_number()
    if batch is not None and batch < info.num_workers:
        work.calls = 0  # this worker's first batch of the epoch

    def fetch(fetcher: Any) -> Any:
        if batch is not None:
            running.set_ticket(launch.ticket(loaders.worker_epoch, batch))
        return _timed_fetch(original, fetcher, indices, launch.stage)

    return call_next(work, fetch, fetcher)


def _batch_number() -> int | None:
    """torch keeps it in a local variable of the worker's loop, and nowhere else."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_worker_loop":
        frame = frame.f_back
    number = None if frame is None else frame.f_locals.get("idx")
    return number if isinstance(number, int) else None


def _timed_fetch(original: Method, fetcher: Any, indices: Any, loader: Stage) -> Any:
    collate = fetcher.collate_fn
    if "_pipespan_collate" not in vars(fetcher):
        stage = fetcher._pipespan_collate = Stage(loader.key)
        stage.seat(
            f"Collate({origins.name_of(collate)})",
            source=origins.source_of(collate) or loader.origin,
            variant=loader.shape,
        )
        stage.quiet, stage.functions = True, (collate,)
    fetcher.collate_fn = lambda samples: call(fetcher._pipespan_collate, collate, (samples,))
    try:
        return original(fetcher, indices)
    finally:
        fetcher.collate_fn = collate
