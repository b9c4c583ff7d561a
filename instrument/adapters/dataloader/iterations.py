"""What a DataLoader's iterator and its workers know of each other, recording or not.

Three of torch's methods are wrapped for good, as a profile may open while workers already run.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from _native.stages import running
from _native.stages.proxies import call
from _native.system import changes
from _native.system.clock import now_ns
from instrument.adapters.dataloader import worker_updates
from instrument.api.context import Setting
from instrument.base import hooks, topology
from instrument.base.signatures import passing_for
from instrument.base.warning import describe, warn_once
from instrument.base.weak_maps import WeakMap
from instrument.stage import Stage
from instrument.writing import registry

_ATTRIBUTE = "_pipespan_iteration"


class Iteration:
    """One iterator of a DataLoader. Its workers find a copy in `topology.loader_iteration`."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.earlier = 0  # batches of earlier epochs, where a subclass keeps the iterator over them
        self.epoch_is_due = False  # that subclass's `__iter__` has been called since the last batch
        self.watched_at = -1  # the change count at which that `__iter__` was last seen to
        self.start, self.sampler = stage.part("start"), stage.part("sampler")
        self.taken = 0  # calls in this epoch, while recording
        self.epoch = 0  # of these workers, in the parent
        self.worker_epoch = -1  # the same in a worker, which counts for itself
        self.is_first_epoch = False  # of the loader, as its workers start
        self.setting = Setting.here()
        self.change_count = changes.count()  # the workers know of all changes up to this one
        self._first_ticket = int.from_bytes(os.urandom(8), "little") >> 3

    def resume(self, iterator: object) -> None:
        """Persistent workers are about to begin another epoch."""
        self.epoch, self.taken, self.change_count = self.epoch + 1, 0, changes.count()
        self.earlier, self.epoch_is_due = 0, False
        _under_way.add(self)
        if (setting := Setting.here()) != self.setting:
            self.setting = setting
            worker_updates.send_setting(iterator, setting)

    def end(self) -> None:
        _under_way.discard(self)

    def ticket(self, epoch: int, batch: int) -> int:
        """A number for one batch that the parent and the worker both know."""
        return self._first_ticket + (epoch << 32) + batch + 1


class _Beginning(threading.local):
    iteration: Iteration | None = None  # whose `iter()` this thread is in
    loader: object = None  # the same


beginning = _Beginning()
_under_way: weakref.WeakSet[Iteration] = weakref.WeakSet()
_latest: dict[int, weakref.ref[Iteration]] = {}  # by the id of the loader
loader_classes: WeakMap[Iteration, type] = WeakMap()


def expect_epoch(loader: object) -> None:
    """If `loader` goes on with the iterator that it has, its next batch is an epoch's first."""
    if (latest := _latest.get(id(loader))) is not None and (iteration := latest()) is not None:
        iteration.epoch_is_due = True


def iteration_of(iterator: object) -> Iteration | None:
    iteration: Iteration | None = getattr(iterator, _ATTRIBUTE, None)
    return iteration


def _tell(callbacks: list[Callable[..., None]], *args: Any) -> None:
    for callback in callbacks:
        try:
            callback(*args)
        except Exception as error:
            _warn(error)


def _warn(error: Exception) -> None:
    warn_once("iteration", f"profiles may lack a DataLoader's workers: {describe(error)}")


def new_iteration(loader: Any) -> Iteration:
    """Its stage is made before any worker starts, so that one recorded later can name it."""
    from instrument.adapters.dataloader.successors import stage_of

    iteration = Iteration(stage_of(loader, {each.stage for each in list(_under_way)}))
    _under_way.add(iteration)
    loader_classes[iteration] = type(loader)
    if id(loader) not in _latest:
        weakref.finalize(loader, _latest.pop, id(loader), None)
    _latest[id(loader)] = weakref.ref(iteration)
    return iteration


def _begin_epoch(
    iterate: Callable[[Any], Any], loader: Any, iteration: Iteration, starts_workers: bool = False
) -> Any:
    began = time.thread_time_ns()
    if starts_workers:
        _tell(hooks.workers_starting, loader)
    _tell(hooks.epoch_starting, loader)
    _tell(hooks.iteration_starting, loader, iteration)
    running.add(iteration.start, overhead_ns=time.thread_time_ns() - began)
    outer = beginning.iteration, beginning.loader
    beginning.iteration, beginning.loader = iteration, loader
    try:
        return call(iteration.start, iterate, (loader,), None, None, 0)
    finally:
        beginning.iteration, beginning.loader = outer
        _tell(hooks.iteration_started, loader, iteration)


def begin_own_epoch(begin: Callable[[Any], Any], loader: Any, iteration: Iteration) -> None:
    """For `datapipes.DataLoader`, which tells its workers and times its steps itself."""
    _begin_epoch(begin, loader, iteration, starts_workers=True)


def _start_workers(
    iterate: Callable[[Any], Any], loader: Any, iteration: Iteration, tells: bool
) -> Any:
    outer = topology.starting.iteration  # a sampler may run a loader
    topology.starting.iteration = iteration
    try:
        iterator = _begin_epoch(iterate, loader, iteration, tells)
    finally:
        topology.starting.iteration = outer
    running.add(iteration.start, worker_starts=1)
    return iterator


def _watch_epochs(kind: Any, starts_workers: bool) -> None:
    iterate = kind.__iter__

    @passing_for(iterate)
    def __iter__(loader: Any) -> Any:
        resumed = iteration_of(getattr(loader, "_iterator", None))
        if resumed is not None and getattr(loader, "_initial_iter_for_state_dict", False):
            return _begin_epoch(iterate, loader, resumed)
        if resumed is not None and loader.persistent_workers:
            resumed.resume(loader._iterator)
            return _begin_epoch(iterate, loader, resumed)
        return _make_iterator(iterate, loader, starts_workers)

    kind.__iter__ = __iter__


def _make_iterator(make: Callable[[Any], Any], loader: Any, starts_workers: bool) -> Any:
    try:
        iteration = new_iteration(loader)
    except Exception as error:
        _warn(error)
        return make(loader)
    if loader.num_workers:
        iterator = _start_workers(make, loader, iteration, starts_workers)
    else:
        iterator = _begin_epoch(make, loader, iteration)
    getattr(iterator, "__dict__", {})[_ATTRIBUTE] = iteration
    _tell(hooks.iterator_made, iterator)
    return iterator


def _watch_kept_iterators(kind: Any) -> None:
    """A subclass may get its iterator without torch's `__iter__`, to keep it over epochs."""
    if (get_iterator := getattr(kind, "_get_iterator", None)) is None:
        return

    @passing_for(get_iterator)
    def _get_iterator(loader: Any) -> Any:
        if beginning.loader is loader:
            return get_iterator(loader)
        return _make_iterator(get_iterator, loader, starts_workers=True)

    kind._get_iterator = _get_iterator


def watch_stateful(module: ModuleType) -> None:
    """It also starts workers in `state_dict()`, and begins an epoch after a finished state."""
    kind = module.StatefulDataLoader
    get_iterator = kind._get_iterator
    _watch_epochs(kind, starts_workers=False)  # `_get_iterator` does

    @passing_for(get_iterator)
    def _get_iterator(loader: Any) -> Any:
        outer = topology.starting.iteration
        if not loader.num_workers:
            if beginning.iteration is None:
                _tell(hooks.epoch_starting, loader)
            return get_iterator(loader)
        iteration = topology.starting.iteration = outer or new_iteration(loader)
        try:
            _tell(hooks.workers_starting, loader)
            iterator = get_iterator(loader)
        finally:
            topology.starting.iteration = outer
        if outer is None:
            vars(iterator)[_ATTRIBUTE] = iteration
            _tell(hooks.iterator_made, iterator)
        return iterator

    kind._get_iterator = _get_iterator


def watch(data: ModuleType) -> None:
    _watch_epochs(data.DataLoader, starts_workers=True)
    _watch_kept_iterators(data.DataLoader)
    create_fetcher = data._DatasetKind.create_fetcher

    @passing_for(create_fetcher)
    def _create_fetcher(kind: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        info = topology.loader_worker_info()
        if info is None or info.dataset is not dataset:
            return create_fetcher(kind, dataset, *args, **kwargs)
        began = now_ns()
        if (iteration := topology.loader_iteration) is not None:
            iteration.worker_epoch += 1
            if iteration.worker_epoch == 0:
                worker_updates.follow(iteration.setting)
        registry.catch_up()  # a plain Dataset runs nothing else of ours
        fetcher = create_fetcher(kind, dataset, *args, **kwargs)
        _tell(hooks.worker_opened_dataset, began)
        return fetcher

    data._DatasetKind.create_fetcher = staticmethod(_create_fetcher)
