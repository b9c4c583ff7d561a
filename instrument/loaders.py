"""Tells a DataLoader's workers which epoch it is, and under which tags, recording or not.

torch gives a worker no way to know: a persistent worker's seed never changes, and a new worker
knows nothing of those before it. Two methods are wrapped for good to count epochs.
"""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from _native import bell
from instrument import briefing, place
from instrument.ambient import Setting
from instrument.importing import when_imported
from instrument.notices import describe, warn_once
from instrument.stage import Stage
from instrument.writing import switchboard

# Each gets the DataLoader: just before it starts workers, and once they have begun any epoch.
before_launch: list[Callable[[Any], None]] = []
after_launch: list[Callable[[Any], None]] = []
worker_epoch = -1  # within this worker's life

_epochs: dict[int, int] = {}
_stages: dict[int, Stage] = {}
_ATTRIBUTE = "_pipespan_launch"


class Launch:
    """One iterator of a DataLoader. Its workers find a copy in `place.launch`."""

    def __init__(self, stage: Stage, earlier: int) -> None:
        self.stage = stage
        self.earlier = earlier  # epochs that other workers have run on the dataset
        self.epoch = 0  # in the parent; a worker has `worker_epoch`
        self.setting = Setting.here()
        self.rings = bell.count()  # the workers know of all that it had rung for by then
        self._first_ticket = int.from_bytes(os.urandom(8), "little") >> 3

    def resume(self, iterator: object) -> None:
        """Persistent workers are about to begin another epoch."""
        self.epoch, self.rings = self.epoch + 1, bell.count()
        if (setting := Setting.here()) != self.setting:
            self.setting = setting
            briefing.brief(iterator, setting)

    def ticket(self, epoch: int, batch: int) -> int:
        """A number for one batch that the parent and the worker both know."""
        return self._first_ticket + (epoch << 32) + batch + 1


def launch_of(iterator: object) -> Launch | None:
    launch: Launch | None = getattr(iterator, _ATTRIBUTE, None)
    return launch


def _count_epoch(loader: Any) -> int:
    """How many epochs workers have begun on this dataset before."""
    owner = loader.dataset if type(loader.dataset).__weakrefoffset__ else loader
    if id(owner) not in _epochs:
        weakref.finalize(owner, _epochs.pop, id(owner), None)
    _epochs[id(owner)] = _epochs.get(id(owner), -1) + 1
    return _epochs[id(owner)]


def _tell(callbacks: list[Callable[[Any], None]], loader: Any) -> None:
    for callback in callbacks:
        try:
            callback(loader)
        except Warning:  # the program has made warnings errors
            raise
        except Exception as error:
            _warn(error)


def _warn(error: Exception) -> None:
    warn_once("launch", f"a DataLoader's epochs are not counted: {describe(error)}")


def _stage_of(loader: Any) -> Stage:
    """Made before any worker starts, so that one which is recorded later can name it."""
    workers, pins = int(loader.num_workers), bool(loader.pin_memory)
    stage = _stages.get(id(loader))
    if stage is None or (stage.definition["workers"], bool(stage.inputs)) != (workers, pins):
        weakref.finalize(loader, _stages.pop, id(loader), None)
        variant = type(loader.dataset).__name__
        inputs = [Stage().seat("pin_memory", variant=variant, relay=True)] if pins else []
        stage = _stages[id(loader)] = Stage().seat(
            "DataLoader",
            inputs,
            variant=variant,
            queue="loader",
            processes=True,
            shards=not loader._dataset_kind,  # a map-style dataset's indices are dealt out
            workers=workers,
            buffer=workers * int(loader.prefetch_factor or 0),
        )
        for each in (stage, *inputs):
            each.quiet = True
    return stage


def _start_workers(iterate: Callable[[Any], Any], loader: Any, launch: Launch) -> Any:
    _tell(before_launch, loader)
    outer, place.starting.launch = place.starting.launch, launch  # a sampler may run a loader
    try:
        iterator = iterate(loader)
    finally:
        place.starting.launch = outer
    _tell(after_launch, loader)
    return iterator


def _watch(data: ModuleType) -> None:
    iterate, create_fetcher = data.DataLoader.__iter__, data._DatasetKind.create_fetcher

    @functools.wraps(iterate)
    def __iter__(loader: Any) -> Any:
        resumed = launch_of(getattr(loader, "_iterator", None))
        if resumed is not None and loader.persistent_workers:
            resumed.resume(loader._iterator)
            _count_epoch(loader)
            _tell(after_launch, loader)
            return iterate(loader)
        try:
            launch = Launch(_stage_of(loader), _count_epoch(loader) if loader.num_workers else 0)
        except Exception as error:
            _warn(error)
            return iterate(loader)
        if loader.num_workers:
            iterator = _start_workers(iterate, loader, launch)
        else:
            iterator = iterate(loader)
        getattr(iterator, "__dict__", {})[_ATTRIBUTE] = launch
        return iterator

    @functools.wraps(create_fetcher)
    def _create_fetcher(kind: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        global worker_epoch
        info = place.loader_worker_info()
        if info is not None and info.dataset is dataset:
            worker_epoch += 1
            if worker_epoch == 0 and place.launch is not None:
                briefing.follow(place.launch.setting)
            switchboard.catch_up()  # a plain Dataset runs nothing else of ours
        return create_fetcher(kind, dataset, *args, **kwargs)

    data.DataLoader.__iter__ = __iter__
    data._DatasetKind.create_fetcher = staticmethod(_create_fetcher)


when_imported("torch.utils.data", _watch)
