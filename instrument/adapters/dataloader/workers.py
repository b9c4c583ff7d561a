"""A DataLoader's fetch, in a worker or not: the dataset, its transforms and collate are stages.

A batch leaves the caches cold, and then each Python call costs microseconds. So whatever can be
is worked out once an epoch.
"""

from __future__ import annotations

import functools
import sys
import time
import weakref
from types import FrameType, ModuleType
from typing import Any

from _native.adapters.interception import look_up_each
from _native.stages import running
from _native.stages.proxies import as_stage, call, call_next
from _native.stages.stage import StageIterator
from instrument.adapters import stages
from instrument.adapters.dataloader import dataset_search, transfer
from instrument.adapters.dataloader.first_fetches import FirstFetches
from instrument.adapters.dataloader.interception import Interception
from instrument.adapters.dataloader.wrong_data import FetchWatch
from instrument.adapters.loop import signals
from instrument.adapters.patches import Method, MissingHook, Patches, require
from instrument.base import locations, topology
from instrument.base.warning import left_out
from instrument.stage import Stage

_FETCHERS = "torch.utils.data._utils.fetch"
_WORKER_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker")


def install(data: ModuleType, patches: Patches) -> None:
    watcher, fetchers = Watcher(data), data._utils.fetch
    require(fetchers._MapDatasetFetcher, "dataset", "collate_fn")
    require(fetchers._IterableDatasetFetcher, "dataset", "collate_fn", "dataset_iter")
    patches.wrap(fetchers._MapDatasetFetcher, "fetch", watcher.fetch)
    patches.wrap(fetchers._IterableDatasetFetcher, "fetch", watcher.fetch)


class Watcher:
    def __init__(self, data: ModuleType) -> None:
        self.data = data
        self.passes: dict[int, Pass] = {}  # by the id of the fetcher

    def fetch(self, original: Method, fetcher: Any, indices: Any) -> Any:
        this_pass = self.passes.get(id(fetcher)) or self.begin(fetcher)
        if this_pass is None:
            return original(fetcher, indices)
        if this_pass.worker_loop is None:
            return this_pass.fetch(original, indices, fetcher)
        fetch = functools.partial(this_pass.fetch_in_worker, original, indices)
        return call_next(this_pass.work, fetch, fetcher)

    def begin(self, fetcher: Any) -> Pass | None:
        loader, loop = running.running_stage(), None
        if not (isinstance(loader, Stage) and loader.definition.get("queue") == "loader"):
            loop = self.worker_loop(fetcher)
            if loop is None:
                return None
            loader = topology.loader_iteration.stage
        this_pass = begin_pass(self.data, fetcher, loader, loop is not None)
        if loop is not None:
            this_pass.run_within(loop)
        passes, key = self.passes, id(fetcher)
        this_pass.watch = weakref.ref(fetcher, lambda _: passes.pop(key, None))
        passes[key] = this_pass
        return this_pass

    def worker_loop(self, fetcher: Any) -> FrameType | None:
        """The frame of torch's own loop, if this is a worker and `fetcher` is that loop's."""
        info = topology.loader_worker_info()
        if info is None or topology.loader_iteration is None or info.dataset is not fetcher.dataset:
            return None
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code.co_name != "_worker_loop":
            frame = frame.f_back
        return frame if frame and frame.f_globals.get("__name__") in _WORKER_MODULES else None


def begin_pass(data: ModuleType | None, fetcher: Any, loader: Stage, in_a_worker: bool) -> Pass:
    """`data` is None without torch."""
    began, this_pass = time.thread_time_ns(), Pass(fetcher, loader, in_a_worker)
    if in_a_worker:  # it has no loop to find, and its transforms may be modules
        signals.stop_hearing_modules()
    try:
        found = dataset_search.find(data, fetcher.dataset, loader.key, this_pass.interception)
        this_pass.wrong_data = FetchWatch(this_pass.collate, loader, in_a_worker)
        this_pass.wrong_data.begin(fetcher, found)
    except Exception as error:
        stages.step_aside(fetcher.dataset, error)
    running.add(this_pass.collate, overhead_ns=time.thread_time_ns() - began)
    return this_pass


def _variable(worker_loop: FrameType, name: str, otherwise: object) -> Any:
    """torch keeps the batch's number and the queue in local variables, and nowhere else."""
    variables = worker_loop.f_locals
    if type(variables) is dict:  # before Python 3.13 a copy, which would keep the epoch alive
        variables["fetcher"] = None
    if name not in variables:
        left_out("the way of a batch from its worker", MissingHook(f"the worker has no {name}"))
    return variables.get(name, otherwise)


class Pass:
    """The stages of one fetcher, which lasts an epoch. It holds them only during a fetch."""

    watch: object
    wrong_data: FetchWatch | None = None
    worker_loop: FrameType | None = None

    def __init__(self, fetcher: Any, loader: Stage, in_a_worker: bool) -> None:
        self.interception, self.loader = Interception(), loader
        collate = fetcher.collate_fn
        part = stages.Part(stages.labelled("Collate", collate), collate)
        self.collate = stages.stage_at(loader.key, part)
        self.collate.calls = 0
        self.iterator = self.timed_iterator = None
        self.is_plain = _looks_up_each_sample(fetcher)
        self.first_fetches = FirstFetches.begin(loader, in_a_worker)

    def run_within(self, worker_loop: FrameType) -> None:
        self.worker_loop, self.work = worker_loop, self.loader.register_work("DataLoader worker")
        self.batches = _variable(worker_loop, "data_queue", None)
        if _variable(worker_loop, "idx", 0) < self.loader.definition["workers"]:
            self.work.calls = 0  # this worker's first batch of the epoch

    def fetch_in_worker(self, original: Method, indices: Any, fetcher: Any) -> Any:
        assert self.worker_loop is not None
        iteration, number = topology.loader_iteration, _variable(self.worker_loop, "idx", -1)
        running.set_ticket(iteration.ticket(iteration.worker_epoch, number))
        if self.batches is not None:
            transfer.time_sending(self.batches, self.loader)
        return self.fetch(original, indices, fetcher)

    def _collate(self, collate: Method, batch: Any) -> Any:
        if self.wrong_data is not None:
            self.wrong_data.note_samples(batch)
        if self.first_fetches is not None:
            self.first_fetches.note_samples(batch)
        return call(self.collate, collate, (batch,))

    def fetch(self, original: Method, indices: Any, fetcher: Any) -> Any:
        own = vars(fetcher)
        collate, iterator = own["collate_fn"], own.get("dataset_iter")
        if iterator is not self.iterator:
            self.iterator = iterator
            self.timed_iterator = _timed_iterator(fetcher.dataset, iterator, self.loader)
        try:
            if self.wrong_data is not None:
                self.wrong_data.before_batch()
            if self.first_fetches is not None:
                self.first_fetches.before(fetcher.dataset)
            own["collate_fn"] = functools.partial(self._collate, collate)
            if iterator is not None:
                own["dataset_iter"] = self.timed_iterator
            if self.interception.is_empty():
                return original(fetcher, indices)
            if self.is_plain and type(indices) is list and _is_torchs(original):
                original = _fetch_samples
            return self.interception.run(original, fetcher, indices)
        finally:
            own["collate_fn"] = collate
            if iterator is not None:
                own["dataset_iter"] = iterator
            if self.first_fetches is not None and self.first_fetches.after(fetcher.dataset):
                self.first_fetches = None
            if self.wrong_data is not None and not self.wrong_data.after_batch(fetcher):
                self.wrong_data = None


def _looks_up_each_sample(fetcher: Any) -> bool:
    if type(fetcher).__name__ != "_MapDatasetFetcher" or not fetcher.auto_collation:
        return False
    holders = stages.attributes(fetcher.dataset), *map(vars, type(fetcher.dataset).__mro__[:-1])
    names = "__getitems__", "__getattr__", "__getattribute__"
    return not any(name in each for each in holders for name in names)


def _is_torchs(fetch: Method) -> bool:
    """And no other library's wrapper, which `functools.wraps` gives the same `__module__`."""
    return bool(getattr(fetch, "__globals__", {}).get("__name__") == _FETCHERS)


def _fetch_samples(fetcher: Any, indices: list[Any]) -> Any:
    """What torch's fetcher does with such a dataset, at half the cost of recording."""
    return fetcher.collate_fn(look_up_each(fetcher.dataset, indices))


def _timed_iterator(dataset: Any, iterator: Any, loader: Stage) -> Any:
    """An IterableDataset's iterator as a stage, unless it is one."""
    own = stages.attributes(dataset)  # torch puts a datapipe in a wrapper that has these two
    inner = own.get("_datapipe_iter", iterator)
    kind = type(own.get("_datapipe", dataset))
    if isinstance(inner, StageIterator) or dataset_search.is_pipe(dataset):
        return iterator
    work = type(inner).__next__
    part = stages.Part(kind.__name__, work if locations.source_of(work) else kind.__iter__)
    return as_stage(iterator, stages.stage_at(loader.key, part))
