"""torch's DataLoader: the loop's wait for a batch, and its link to the worker's fetch."""

from __future__ import annotations

import functools
import gc
import sys
from types import ModuleType
from typing import Any

from _native import bell, running
from _native.clock import now_ns
from _native.proxies import call_next
from instrument import briefing, loaders
from instrument.adapters import pinning, subscribe
from instrument.adapters.fetching import Watcher
from instrument.adapters.patches import Method, Patches, require_known_torch


def install(data: ModuleType, patches: Patches) -> None:
    require_known_torch()
    module, fetchers = data.dataloader, data._utils.fetch
    parallel = module._MultiProcessingDataLoaderIter
    patches.wrap(module._BaseDataLoaderIter, "__next__", functools.partial(_next, parallel))
    watcher = Watcher(data, patches)
    patches.wrap(fetchers._MapDatasetFetcher, "fetch", watcher.fetch)
    patches.wrap(fetchers._IterableDatasetFetcher, "fetch", watcher.fetch)
    pinning.install(data, patches)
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
        pinning.brief(iterator, launch.stage, iterator._num_yielded)
    if running.running_stage() is not launch.stage:
        return original(iterator)
    tasks = iterator._task_info
    ready = sum(map(len, tasks.values())) - len(tasks)  # a task that is done has its batch too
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
