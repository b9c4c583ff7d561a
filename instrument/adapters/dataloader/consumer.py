"""torch's DataLoader: the loop's wait for a batch, and its link to the worker's fetch."""

from __future__ import annotations

import functools
import gc
import sys
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

from _native.adapters.garbage import objects_until_full_collection
from _native.stages import running
from _native.stages.proxies import call_next
from _native.system import changes
from _native.system.clock import now_ns
from instrument.adapters import stages
from instrument.adapters.dataloader import (
    iterations,
    kept_iterators,
    pinning,
    places,
    transfer,
    worker_updates,
)
from instrument.adapters.dataloader.first_batches import TIMED, FirstBatches
from instrument.adapters.patches import Method, Patches
from instrument.base.warning import left_out

OURS_IN_A_WORKER = 10_000  # objects that recording may keep there, generously

_installed: list[tuple[Patches, list[type], Callable[..., Any]]] = []


def install(data: ModuleType, patches: Patches) -> None:
    """It needs only what is public. Knowing the base class, it sees passes that have begun."""
    _installed[:] = [(patches, [], functools.partial(_next, defaultdict(FirstBatches)))]
    patches.wrap(data.DataLoader, "__init__", places.note_where_built)
    if (base := getattr(data.dataloader, "_BaseDataLoaderIter", None)) is not None:
        _time(base)


def time_its_class(iterator: object) -> None:
    if not isinstance(iterator, tuple(_installed[0][1])):
        _time(type(iterator))


def _time(kind: type) -> None:
    patches, timed, timed_next = _installed[0]
    timed.append(kind)
    if kind.__module__ != "builtins":
        patches.wrap(kind, "__next__", timed_next)


def collect_garbage(loader: Any) -> None:
    """Runs a full collection that our allocations might otherwise set off in every worker.

    There it would touch every object, and so copy the whole heap, in each epoch.
    """
    has_its_turn = gc.isenabled() and gc.get_count()[2] >= gc.get_threshold()[2] - 2
    if has_its_turn and objects_until_full_collection() < OURS_IN_A_WORKER:
        gc.collect()


def _next(firsts: dict[str | None, FirstBatches], original: Method, iterator: Any) -> Any:
    iteration = iterations.iteration_of(iterator)
    if iteration is None:
        return original(iterator)
    if iteration.watched_at != changes.count():
        _watch_epochs(iteration, iterator)
    taken = getattr(iterator, "_num_yielded", iteration.taken)
    if iteration.epoch_is_due or taken < iteration.earlier:
        kept_iterators.begin_epoch(iteration, taken)
    iteration.stage.calls = taken - iteration.earlier
    iteration.taken += 1
    if iteration.stage.definition["workers"]:
        original = functools.partial(_next_from_workers, original, iteration)
    first = firsts[iteration.stage.key]
    asked_at = first.count < TIMED and now_ns()
    try:
        batch = call_next(iteration.stage, original, iterator)
    except StopIteration:
        iteration.end()
        raise
    if asked_at:
        try:
            first.add(iteration.stage, batch, asked_at, taken == iteration.earlier)
        except Exception as error:
            stages.step_aside(batch, error)
    return batch


def _watch_epochs(iteration: iterations.Iteration, iterator: object) -> None:
    iteration.watched_at = changes.count()
    try:
        kept_iterators.watch(iteration, _installed[0][0])
    except Exception as error:
        stages.step_aside(iterator, error)


def _next_from_workers(original: Method, iteration: iterations.Iteration, iterator: Any) -> Any:
    number = iteration.stage.calls + iteration.earlier
    if iteration.change_count != changes.count():  # a profile may have opened since the epoch began
        iteration.change_count = changes.count()
        worker_updates.send_setting(iterator, iteration.setting)
        pinning.follow_consumer(iterator, iteration.stage, number)
    if running.running_stage() is not iteration.stage:
        return original(iterator)
    ready, ordered = _state_of_queues(iterator)
    transfer.time_receiving(iterator, iteration.stage)
    try:
        batch = original(iterator)
    except BaseException:
        running.waited(running.own_ns())
        raise
    waited = running.own_ns()
    if number < iteration.stage.definition["workers"] and not running.is_in_first_step():
        running.add(iteration.stage, early_wait_ns=waited, early_calls=1)
    if ordered is not None:
        number = _overtaker(iterator, ordered)
    else:
        number = getattr(iterator, "_rcvd_idx", number + 1) - 1
    running.delivered((-iteration.ticket(iteration.epoch, number), None), waited, ready)
    return batch


def _state_of_queues(iterator: Any) -> tuple[int, dict[int, tuple[int, ...]] | None]:
    """The batches that are ready, and those on order if they may come in any order."""
    try:
        tasks = iterator._task_info
        ready = sum(map(len, tasks.values())) - len(tasks)  # a task that is done has its batch too
        if sys.platform != "darwin":  # which cannot count a queue
            ready += iterator._data_queue.qsize()
    except (AttributeError, TypeError) as error:
        left_out("how full a DataLoader's queue is", error)
        return 0, None
    return ready, None if getattr(iterator, "_in_order", True) else dict(tasks)


def _overtaker(iterator: Any, ordered: dict[int, tuple[int, ...]]) -> int:
    """The batch that was just delivered out of order. The orders of finished workers lapse too."""
    tasks, active = iterator._task_info, iterator._workers_status
    gone = (n for n, (worker, *_) in ordered.items() if n not in tasks and active[worker])
    return next(gone, -1)
