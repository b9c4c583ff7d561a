"""MapDatasets, and the threads that read them for `to_iter_dataset`.

Pipelines often share a MapDataset, so its stage depends on the iterator that is reading it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from _native.stages import running
from _native.stages.proxies import call
from _native.system.clock import now_ns
from instrument.adapters import stages
from instrument.adapters.grain.description import Library
from instrument.adapters.patches import Method, Patches
from instrument.api.context import Handover
from instrument.stage import Stage, digest

Table = dict[int, Stage | None]  # by the id of a dataset


class _Current(threading.local):
    table: Table | None = None


_current = _Current()


def register(
    library: Library, patches: Patches, dataset: Any, where: object, table: Table
) -> Stage | None:
    """Add `dataset` and all before it to `table`. Returns the stage whose items it has."""
    if id(dataset) not in table:
        table[id(dataset)] = None
        part = library.lookup(dataset)
        if part is None:
            return register(library, patches, dataset._parent, where, table)
        inputs = [
            register(library, patches, each, digest(where, part.pools_inputs or position), table)
            for position, each in enumerate(part.inputs)
        ]
        table[id(dataset)] = stages.stage_at(where, part, list(dict.fromkeys(filter(None, inputs))))
        patches.replace_method(type(dataset), "__getitem__", _timed_lookup)
    return table[id(dataset)]


def reading(table: Table, function: Callable[..., Any], *args: Any) -> Any:
    before, _current.table = _current.table, table
    try:
        return function(*args)
    finally:
        _current.table = before


def _timed_lookup(original: Method) -> Method:
    def __getitem__(dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
        table = _current.table
        stage = table.get(id(dataset)) if table else None
        if stage is None or stage is running.running_stage():  # as through `super()`
            return original(dataset, *args, **kwargs)
        return call(stage, original, (dataset, *args), kwargs)

    return __getitem__


def keyed(original: Method) -> Method:
    """For the method with which a source turns an index of any epoch into its own."""

    def _index_mod_len(source: Any, index: Any) -> Any:
        index, table = original(source, index), _current.table
        is_plain = type(index) is int or type(index).__module__ == "numpy"
        if is_plain and table and table.get(id(source)) is running.running_stage():
            running.set_key(index)
        return index

    return _index_mod_len


class Readers:
    """Stands in for an iterator's thread pool."""

    def __init__(self, executor: Any, stage: Stage, table: Table, allows_none: bool) -> None:
        self.executor: Any = executor.executor if type(executor) is Readers else executor
        self.stage, self.table, self.allows_none = stage, table, allows_none
        self.work, self.handover = stage.register_work(stage.label), Handover()
        self.backlog = running.Backlog(self.work, stage.definition["workers"])
        self.submitted = self.ready = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.executor, name)

    def submit(self, function: Callable[..., Any], *args: Any) -> Any:
        if not running.is_recording():
            return self.executor.submit(function, *args)
        if not self.handover.is_current():
            self.handover = Handover()
        origin: list[Any] = []  # the thread fills it, if it has an element to deliver
        self.backlog.submitted()
        future = self.executor.submit(self._run, origin, self.submitted, function, args)
        self.submitted += 1
        return Task(self, future, origin)

    def _run(self, origin: list[Any], number: int, *task: Any) -> Any:
        self.backlog.started()
        self.handover.install()
        try:
            element = call(self.work, self._read, task, None, None, number)
        finally:
            self.backlog.finished()
        if element is not None or self.allows_none:
            origin.append(running.take_origin())
            self.ready += 1
        elif number:  # filtered out: its time is part of the cost of those that are kept
            running.add(self.work, items=-1)
        return element

    def _read(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        element = reading(self.table, function, *args)
        running.set_key((running.take_origin() or (0, None))[1])
        return element


class Task:
    """Stands in for a future. The iterator's own work on each element is not waiting."""

    __slots__ = ("done", "future", "origin", "readers")

    def __init__(
        self, readers: Readers, future: Future[Any], origin: list[Any] | None = None
    ) -> None:
        self.readers, self.future, self.origin = readers, future, origin
        self.done = future.done  # grain asks this of the whole buffer, for each element

    def __getattr__(self, name: str) -> Any:
        return getattr(self.future, name)

    def cancel(self) -> bool:
        self.readers.ready -= len(self.origin or ())
        cancelled = self.future.cancel()
        if cancelled and self.origin is not None:
            self.readers.backlog.started()
            self.readers.backlog.finished()
        return cancelled

    def result(self) -> Any:
        readers, start = self.readers, now_ns()
        ready = readers.ready
        try:
            return self.future.result()
        finally:
            if running.running_stage() is readers.stage:
                running.waited(now_ns() - start)
                if self.origin:
                    running.delivered(self.origin[0], 0, max(0, ready))
            readers.ready -= len(self.origin or ())


def time_threads(iterator: Any, stage: Stage, table: Table) -> None:
    """Call it on the thread that reads `iterator`."""
    readers = iterator._executor = Readers(iterator._executor, stage, table, iterator._allow_nones)
    for _ in range(len(iterator._buffer)):  # those ordered earlier have no spans, but are awaited
        earlier = iterator._buffer.popleft()
        future = earlier.future if type(earlier) is Task else earlier
        iterator._buffer.append(Task(readers, future))
