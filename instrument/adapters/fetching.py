"""A DataLoader's fetch, in a worker or not: the dataset, its transforms and collate are stages.

A batch leaves the caches cold, and then each Python call costs microseconds. So whatever can be
is worked out once an epoch.
"""

from __future__ import annotations

import functools
import sys
import weakref
from types import FrameType, ModuleType
from typing import Any

from _native import running
from _native.proxies import as_stage, call, call_next
from _native.stage import StageIterator
from instrument import loaders, origins, place
from instrument.adapters import samples, stages
from instrument.adapters.interception import Interception
from instrument.adapters.patches import Method, Patches
from instrument.stage import Stage


class Watcher:
    def __init__(self, data: ModuleType, patches: Patches) -> None:
        self.data, self.patches = data, patches
        self.passes: dict[int, _Pass] = {}  # by the id of the fetcher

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
        this_pass = _Pass(fetcher, loader, Interception(self.patches), loop)
        try:
            samples.find(self.data, fetcher.dataset, loader.key, this_pass.interception)
        except Exception as error:
            stages.step_aside(fetcher.dataset, error)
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

    watch: object

    def __init__(
        self, fetcher: Any, loader: Stage, interception: Interception, worker_loop: FrameType | None
    ) -> None:
        self.interception, self.loader, self.worker_loop = interception, loader, worker_loop
        collate = fetcher.collate_fn
        part = stages.Part(stages.labelled("Collate", collate), collate)
        self.collate = stages.stage_at(loader.key, part)
        self.collate.calls = 0
        self.iterator = self.timed_iterator = None
        if worker_loop is not None:
            self.work = loader.seat_work("DataLoader worker")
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
