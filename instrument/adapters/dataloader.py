"""torch's DataLoader: the loop's wait, each worker's fetch, and the link from one to the other.

Within a fetch, the dataset, its transforms and the collate function are stages.
"""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from types import FrameType, ModuleType
from typing import Any

from _native import bell, running
from _native.clock import now_ns
from _native.proxies import as_stage, call, call_next
from _native.stage import StageIterator
from instrument import briefing, loaders, origins, place
from instrument.adapters import samples, stages, subscribe
from instrument.adapters.interception import Interception
from instrument.adapters.patches import Method, Patches, require_known_torch
from instrument.stage import Stage

WORK = "DataLoader worker"

# A batch leaves the caches cold, and then each Python call costs microseconds. So whatever can be
# is worked out once an epoch.


def install(data: ModuleType, patches: Patches) -> None:
    require_known_torch()
    module, fetchers = data.dataloader, data._utils.fetch
    parallel = module._MultiProcessingDataLoaderIter
    patches.wrap(module._BaseDataLoaderIter, "__next__", functools.partial(_next, parallel))
    watcher = _Watcher(data, patches)
    patches.wrap(fetchers._MapDatasetFetcher, "fetch", watcher.fetch)
    patches.wrap(fetchers._IterableDatasetFetcher, "fetch", watcher.fetch)
    subscribe(patches, loaders.before_launch, watcher.before_launch)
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


def _next(parallel: type, original: Method, iterator: Any) -> Any:
    launch = loaders.launch_of(iterator)
    if launch is None:
        return original(iterator)
    launch.stage.calls = iterator._num_yielded
    if isinstance(iterator, parallel):
        original = functools.partial(_next_from_workers, original, launch)
    return call_next(launch.stage, original, iterator)


def _next_from_workers(original: Method, launch: loaders.Launch, iterator: Any) -> Any:
    if launch.rings != bell.count():  # a profile may have opened since the epoch began
        launch.rings = bell.count()
        briefing.brief(iterator, launch.setting)
    if running.running_stage() is not launch.stage:
        return original(iterator)
    tasks = iterator._task_info
    ready = len(tasks) - iterator._tasks_outstanding
    if sys.platform != "darwin":  # which cannot count a queue
        ready += iterator._data_queue.qsize()
    ordered = None if iterator._in_order else dict(tasks)
    start = now_ns()
    try:
        batch = original(iterator)
    except BaseException:
        running.waited(now_ns() - start)
        raise
    number = iterator._rcvd_idx - 1 if ordered is None else _overtaker(iterator, ordered)
    running.delivered((-launch.ticket(launch.epoch, number), None), now_ns() - start, ready)
    return batch


def _overtaker(iterator: Any, ordered: dict[int, tuple[int, ...]]) -> int:
    """The batch that was just delivered out of order. The orders of finished workers lapse too."""
    tasks, active = iterator._task_info, iterator._workers_status
    gone = (n for n, (worker, *_) in ordered.items() if n not in tasks and active[worker])
    return next(gone, -1)


class _Watcher:
    def __init__(self, data: ModuleType, patches: Patches) -> None:
        self.data, self.patches = data, patches
        self.passes: dict[int, _Pass] = {}  # by the id of the fetcher
        self.plain_pipes: weakref.WeakSet[Stage] = weakref.WeakSet()  # nothing was found in them

    def before_launch(self, loader: Any) -> None:
        """Once in the parent, what every forked worker would otherwise do in every epoch."""
        stage = loaders.stage_of(loader)
        stage.seat_work(WORK).get_site()
        if samples.is_pipe(loader.dataset) and loader.worker_init_fn is None:
            self.search(loader.dataset, stage)

    def search(self, dataset: object, loader: Stage) -> Interception:
        """A dataset may change between epochs, but a pipeline is a definition."""
        interception = Interception(self.patches)
        pipe = stages.attributes(dataset)["_stage"] if samples.is_pipe(dataset) else None
        if pipe is not None and pipe in self.plain_pipes:
            return interception
        try:
            samples.find(self.data, dataset, loader.key, interception)
        except Exception as error:
            stages.step_aside(dataset, error)
        if pipe is not None and interception.is_empty():
            self.plain_pipes.add(pipe)
        return interception

    def fetch(self, original: Method, fetcher: Any, indices: Any) -> Any:
        this_pass = self.passes.get(id(fetcher)) or self.begin(fetcher)
        if this_pass is None:
            return original(fetcher, indices)
        if this_pass.worker_loop is None:
            return this_pass.fetch(original, indices, fetcher)
        fetch = functools.partial(this_pass.fetch_in_worker, original, indices)
        return call_next(this_pass.work, fetch, fetcher)

    def begin(self, fetcher: Any) -> _Pass | None:
        loader, loop = running.running_stage(), None
        if not (isinstance(loader, Stage) and loader.definition.get("queue") == "loader"):
            loop = self.worker_loop(fetcher)
            if loop is None:
                return None
            loader = place.launch.stage
        this_pass = _Pass(fetcher, loader, loop)
        this_pass.interception = self.search(fetcher.dataset, loader)
        passes, key = self.passes, id(fetcher)
        this_pass.watch = weakref.ref(fetcher, lambda _: passes.pop(key, None))
        passes[key] = this_pass
        return this_pass

    def worker_loop(self, fetcher: Any) -> FrameType | None:
        """The frame of torch's own loop, if this is a worker and `fetcher` is that loop's."""
        info = place.loader_worker_info()
        if info is None or place.launch is None or info.dataset is not fetcher.dataset:
            return None
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code.co_name != "_worker_loop":
            frame = frame.f_back
        return frame if frame and frame.f_globals is vars(self.data._utils.worker) else None


def _batch_number(worker_loop: FrameType) -> int:
    """torch keeps it in a local variable, and nowhere else."""
    variables = worker_loop.f_locals
    if type(variables) is dict:  # before Python 3.13 a copy, which would keep the epoch alive
        variables["fetcher"] = None
    number: int = variables.get("idx", -1)
    return number


class _Pass:
    """The stages of one fetcher, which lasts an epoch. It holds them only during a fetch."""

    interception: Interception
    watch: object

    def __init__(self, fetcher: Any, loader: Stage, worker_loop: FrameType | None) -> None:
        self.loader, self.worker_loop = loader, worker_loop
        collate = fetcher.collate_fn
        part = stages.Part(stages.labelled("Collate", collate), collate)
        self.collate = stages.stage_at(loader.key, part)
        self.collate.calls = 0
        self.iterator = self.timed_iterator = None
        if worker_loop is not None:
            self.work = loader.seat_work(WORK)
            if _batch_number(worker_loop) < loader.definition["workers"]:
                self.work.calls = 0  # this worker's first batch of the epoch

    def fetch_in_worker(self, original: Method, indices: Any, fetcher: Any) -> Any:
        assert self.worker_loop is not None
        number = _batch_number(self.worker_loop)
        running.set_ticket(place.launch.ticket(loaders.worker_epoch, number))
        return self.fetch(original, indices, fetcher)

    def fetch(self, original: Method, indices: Any, fetcher: Any) -> Any:
        own = vars(fetcher)
        collate, iterator = own["collate_fn"], own.get("dataset_iter")
        if iterator is not self.iterator:
            self.iterator = iterator
            self.timed_iterator = _timed_iterator(fetcher.dataset, iterator, self.loader)
        try:
            own["collate_fn"] = lambda batch: call(self.collate, collate, (batch,))
            if iterator is not None:
                own["dataset_iter"] = self.timed_iterator
            if self.interception.is_empty():
                return original(fetcher, indices)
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
