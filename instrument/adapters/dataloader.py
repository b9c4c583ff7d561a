"""torch's DataLoader: the loop's wait, each worker's fetch, and the link from one to the other.

Within a fetch, the dataset, its transforms and the collate function are stages.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from types import FrameType, ModuleType
from typing import Any

from _native import running
from _native.clock import now_ns
from _native.proxies import as_stage, call, call_next
from _native.stage import StageIterator
from instrument import loaders, origins, place
from instrument.adapters import samples, stages, subscribe
from instrument.adapters.interception import Interception
from instrument.adapters.patches import Method, Patches, require_known_torch
from instrument.stage import Stage
from instrument.writing import switchboard


def install(data: ModuleType, patches: Patches) -> None:
    require_known_torch()
    module, fetchers = data.dataloader, data._utils.fetch
    patches.wrap(module._BaseDataLoaderIter, "__next__", _next)
    patches.wrap(module._MultiProcessingDataLoaderIter, "_next_data", _next_from_workers)
    patches.wrap(module._MultiProcessingDataLoaderIter, "_get_data", _get_data)
    patches.wrap(module._MultiProcessingDataLoaderIter, "_next_index", _next_index)
    watcher = _Watcher(data, patches)
    patches.wrap(fetchers._MapDatasetFetcher, "fetch", watcher.fetch)
    patches.wrap(fetchers._IterableDatasetFetcher, "fetch", watcher.fetch)
    subscribe(patches, loaders.before_launch, _collect_before_forking)


_collected = False


def _collect_before_forking(loader: Any) -> None:
    """Once, run a full collection that is due: our allocations would set it off in every worker.

    There it touches every object, and so copies the whole heap, in each epoch.
    """
    global _collected
    if not _collected and gc.isenabled() and gc.get_count()[2] >= gc.get_threshold()[2] - 2:
        _collected = True
        gc.collect()


def _next(original: Method, iterator: Any) -> Any:
    launch = loaders.launch_of(iterator)
    if launch is None:
        return original(iterator)
    launch.stage.calls = iterator._num_yielded
    return call_next(launch.stage, original, iterator)


def _next_index(original: Method, iterator: Any) -> Any:
    indices = original(iterator)
    return indices if loaders.launch_of(iterator) is None else _Order(indices)


class _Order:
    """Indices on their way to a worker, which may have begun its epoch before the profile.

    With a plain Dataset it runs nothing of ours, so unpickling these is what tells it.
    """

    def __init__(self, indices: Any) -> None:
        self.indices = indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.indices,)


def _received(indices: Any) -> Any:
    switchboard.catch_up()
    return indices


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


class _Watcher:
    def __init__(self, data: ModuleType, patches: Patches) -> None:
        self.data, self.patches = data, patches
        self.passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()

    def fetch(self, original: Method, fetcher: Any, indices: Any) -> Any:
        loader = running.running_stage()
        if isinstance(loader, Stage) and loader.definition.get("queue") == "loader":
            return self.timed_fetch(original, fetcher, indices, loader)
        info, launch = place.loader_worker_info(), place.launch
        in_worker = info is not None and launch is not None and info.dataset is fetcher.dataset
        batch = self.batch_number() if in_worker else None
        if batch is None:
            return original(fetcher, indices)

        work = launch.stage.seat_work("DataLoader worker")
        if batch < info.num_workers:
            work.calls = 0  # this worker's first batch of the epoch

        def fetch(fetcher: Any) -> Any:
            running.set_ticket(launch.ticket(loaders.worker_epoch, batch))
            return self.timed_fetch(original, fetcher, indices, launch.stage)

        return call_next(work, fetch, fetcher)

    def batch_number(self) -> int | None:
        """torch keeps it in a local variable of the worker's loop, and nowhere else.

        None under another library's loop, whose workers `place.launch` does not describe.
        """
        worker = vars(self.data._utils.worker)
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code.co_name != "_worker_loop":
            frame = frame.f_back
        number = frame.f_locals.get("idx") if frame and frame.f_globals is worker else None
        return number if isinstance(number, int) else None

    def timed_fetch(self, original: Method, fetcher: Any, indices: Any, loader: Stage) -> Any:
        this_pass = self.passes.get(fetcher)
        if this_pass is None:
            this_pass = self.passes[fetcher] = _Pass(fetcher, loader, Interception(self.patches))
            try:
                samples.find(self.data, fetcher.dataset, loader.key, this_pass.interception)
            except Exception as error:
                stages.step_aside(fetcher.dataset, error)
        return this_pass.fetch(original, fetcher, indices)


class _Pass:
    """The stages of one fetcher, which lasts an epoch. It holds them only during a fetch."""

    def __init__(self, fetcher: Any, loader: Stage, interception: Interception) -> None:
        self.interception, self.loader = interception, loader
        collate = fetcher.collate_fn
        part = stages.Part(stages.labelled("Collate", collate), collate)
        self.collate = stages.stage_at(loader.key, part)
        self.collate.calls = 0
        self.iterator = self.timed_iterator = None

    def fetch(self, original: Method, fetcher: Any, indices: Any) -> Any:
        own = vars(fetcher)
        collate, iterator = own["collate_fn"], own.get("dataset_iter")
        if iterator is not self.iterator:
            self.iterator = iterator
            self.timed_iterator = _timed_iterator(fetcher.dataset, iterator, self.loader)
        try:
            own["collate_fn"] = lambda batch: call(self.collate, collate, (batch,))
            if iterator is not None:
                own["dataset_iter"] = self.timed_iterator
            return self.interception.run(original, fetcher, indices)
        finally:
            own["collate_fn"] = collate
            if iterator is not None:
                own["dataset_iter"] = iterator


def _timed_iterator(dataset: Any, iterator: Any, loader: Stage) -> Any:
    """An IterableDataset's iterator as a stage, unless it is one."""
    own = stages.attributes(dataset)  # torch puts a datapipe in a wrapper that has these two
    inner = own.get("_datapipe_iter", iterator)
    kind = type(own.get("_datapipe", dataset))
    if isinstance(inner, StageIterator) or samples.is_pipe(dataset):
        return iterator
    work = type(inner).__next__
    part = stages.Part(kind.__name__, work if origins.source_of(work) else kind.__iter__)
    return as_stage(iterator, stages.stage_at(loader.key, part))
