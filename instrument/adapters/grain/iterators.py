"""Each of grain's iterators is a stage, and those that read ahead are queues.

grain looks into its iterators and their classes, so they are timed in place and not wrapped.
"""

from __future__ import annotations

import collections
import functools
import os
import sys
import threading
import weakref
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from _native.stages import running
from _native.stages.proxies import call_next
from instrument.adapters import stages
from instrument.adapters.grain import lookups, workers
from instrument.adapters.grain.description import Library
from instrument.adapters.patches import Method, Patches, require, subclasses
from instrument.api.context import Handover
from instrument.base import topology
from instrument.base.weak_maps import WeakMap
from instrument.stage import Stage, digest

_locks: dict[int, threading.RLock] = {}  # by process, as a forked child may find its parent's held


def install(grain: ModuleType, patches: Patches) -> None:
    if "grain._src" not in sys.modules:  # a module of the program's own
        return
    library = Library()
    base = library.dataset.DatasetIterator
    require(base, "_parents", "_ctx")
    require(library.Reading, "_map_parent", "_executor", "_buffer", "_allow_nones")
    require(library.Reading, "_target_num_threads", "_target_prefetch_buffer_size")
    require(library.Thread, "_maybe_nonnative_parent", "_buffer", "_target_prefetch_buffer_size")
    require(library.Process, "_worker_init_fn", "_prefetch_process", "_buffer_size")
    require(library.Interleave, "_datasets", "_cycle_length", "_iter_buffer_size")
    require(library.Interleave, "_iterators_in_use", "_prefetch_ds_iter")
    require(library.source.SourceMapDataset, "_source", "_index_mod_len")
    watcher = _Watcher(library, patches)
    patches.wrap(base, "__init__", watcher.born)
    patches.wrap(library.dataset._OutputIterDataset, "__iter__", watcher.opened)
    patches.wrap(library.interleave, "_add_prefetch_and_make_iterator", watcher.interleaved)
    patches.wrap(library.tracebacks, "run_with_traceback_filter", watcher.filter_tracebacks)
    patches.wrap(library.shared_memory, "copy_to_shm", workers.timed_send)
    for kind in (base, library.Reading, library.Thread, library.Process, library.Interleave):
        patches.wrap(kind, "start_prefetch", watcher.start_prefetch)
    patches.replace_method(library.source.SourceMapDataset, "_index_mod_len", lookups.keyed)
    for kind in set(subclasses(base)):
        watcher.time_class(kind)


class _Feed:
    """What joins a queue to the thread or process that fills it."""

    def __init__(self, work: Stage | None, buffer: int = 0, is_worker: bool = False) -> None:
        self.work, self.is_worker, self.handover = work, is_worker, Handover()
        self.origins: collections.deque[tuple[int, Any]] = collections.deque(maxlen=buffer + 2)

    def produce(self, step: Method, iterator: Any) -> Any:
        self.handover.install()
        element = step(iterator) if self.work is None else call_next(self.work, step, iterator)
        self.origins.append((id(element), running.take_origin()))
        return element

    def origin_of(self, element: object) -> Any:
        """`set_state` drops elements, so the oldest origin may be another's."""
        while self.origins:
            identity, origin = self.origins.popleft()
            if identity == id(element):
                return origin
        return None


@dataclass(eq=False)
class _Node:
    """What is known of one iterator. It must not keep that alive: grain stops workers in `del`."""

    stage: Stage | None = None  # None for plumbing
    passes_on: Stage | None = None  # the stage whose items it yields
    pool: Stage | None = None  # what its process, or the iterators that it interleaves, work for
    is_outermost: bool = False
    feeds: _Feed | None = None
    fed_by: _Feed | None = None
    table: lookups.Table = field(default_factory=dict)
    is_attached: bool = False


class _ByIdentity(dict[int, Any]):
    """Values for as long as their objects live, which need not be hashable."""

    def put(self, target: object, value: Any) -> None:
        if id(target) not in self:
            weakref.finalize(target, self.pop, id(target), None).atexit = False
        self[id(target)] = value


# What tells a dataset's loop from others that look alike. It outlasts a profile, as do the tasks
# that were ordered in one and are recorded in the next.
_tokens = _ByIdentity()


class _Watcher:
    def __init__(self, library: Library, patches: Patches) -> None:
        self.library, self.patches = library, patches
        self.nodes = _ByIdentity()
        self.inner = _ByIdentity()  # the iterators that another one reads
        self.datasets = _ByIdentity()  # what each outermost iterator was made of
        self.timed: WeakMap[Method, weakref.ref[Method]]
        self.timed = WeakMap()

    def time_class(self, kind: type) -> None:
        if not getattr(getattr(kind, "__next__", None), "__isabstractmethod__", False):
            self.patches.replace_method(kind, "__next__", self.timed_next)

    def born(self, original: Method, iterator: Any, /, *args: Any, **kwargs: Any) -> None:
        self.time_class(type(iterator))
        original(iterator, *args, **kwargs)
        for parent in iterator._parents:
            if isinstance(parent, self.library.dataset.DatasetIterator):
                self.inner.put(parent, True)

    def filter_tracebacks(self, original: Method, function: Method) -> Any:
        """grain stores the result in a class for good, so ours must not be in it."""
        untimed = self.timed.get(function) if type(function) is FunctionType else None
        return original(function if untimed is None else untimed())

    def opened(self, original: Method, output: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The program has called `iter()` on the end of a pipeline."""
        iterator = original(output, *args, **kwargs)
        try:
            if isinstance(iterator, self.library.dataset.DatasetIterator):
                self.time_class(type(iterator))  # again, after `filter_tracebacks`
                # A MapDataset makes its IterDataset anew for each pass.
                is_map = isinstance(iterator, self.library.Reading)
                dataset = iterator._map_parent if is_map else output._parent
                self.datasets.put(iterator, weakref.ref(dataset))
        except Exception as error:
            stages.step_aside(iterator, error)
        return iterator

    def node_of(self, iterator: Any) -> _Node | None:
        """The outermost iterator is used first, and registers all before it."""
        node: _Node | None = self.nodes.get(id(iterator))
        if node is not None:
            return node
        consumer = running.running_stage()
        # `set_state` may read an inner iterator, and so does a thread older than the profile.
        if consumer is None and (id(iterator) in self.inner or _is_grains_thread()):
            return None
        return self._guarded(iterator, self._register_outermost, consumer)

    def _guarded(self, iterator: Any, register: Method, *args: Any) -> _Node:
        with _locks.setdefault(os.getpid(), threading.RLock()):
            try:
                if id(iterator) not in self.nodes:
                    register(iterator, *args)
            except Exception as error:
                stages.step_aside(iterator, error)
                self._leave_out(iterator)
            node: _Node = self.nodes[id(iterator)]
            return node

    def _leave_out(self, iterator: Any) -> None:
        pending = [iterator]
        while pending:
            self.nodes.put(each := pending.pop(), _Node())
            pending += stages.attributes(each).get("_parents", ())

    def _register_outermost(self, iterator: Any, consumer: Stage | None) -> None:
        if consumer is None and (assigned := workers.assignment()) is not None:
            node = self._register(iterator, assigned.work.key)
            node.feeds = _Feed(assigned.work, is_worker=True)
            return
        if consumer is None and topology.loader_worker_info() and topology.loader_iteration:
            consumer = topology.loader_iteration.stage
        if consumer is not None:
            self._register(iterator, consumer.key, "")
            return
        # A loop of its own. All passes over one dataset have the same stages.
        known = self.datasets.get(id(iterator))
        owner = iterator if known is None or known() is None else known()
        if id(owner) not in _tokens:
            _tokens.put(owner, Stage().register("grain"))
        token = _tokens[id(owner)]
        _tokens.put(iterator, token)
        self._register(iterator, token.key, os.path.basename(token.origin))

    def _register(self, iterator: Any, where: object, line: str | None = None) -> _Node:
        """`line` is given for an outermost iterator: where the program reads it, if known."""
        library, node = self.library, _Node(is_outermost=line is not None)
        self.time_class(type(iterator))
        part = library.iterator(iterator)
        if part is None:
            node.passes_on = self._register(iterator._parent, where, line).passes_on
            self.nodes.put(iterator, node)
            return node
        before = [
            self._register(each, digest(where, part.pools_inputs or position))
            for position, each in enumerate(part.inputs)
        ]
        inputs, queue = [each.passes_on for each in before], part.traits.get("queue")
        if isinstance(iterator, library.Reading):
            place = digest(where, part.traits)
            read = lookups.register(library, self.patches, iterator._map_parent, place, node.table)
            inputs = [] if queue else [read]  # a pool's inputs would be on its consumer's thread
        if isinstance(iterator, library.Interleave) and not part.inputs:
            self._leave_out(iterator._prefetch_ds_iter)  # it only starts the workers
        if line:
            part = part._replace(traits={**part.traits, "line": line})
        stage = stages.stage_at(where, part, list(dict.fromkeys(filter(None, inputs))))
        node.stage = node.passes_on = node.pool = stage
        if node.is_outermost:
            stage.calls = 0
        if queue == "prefetch" and before:
            node.fed_by = before[0].feeds = _Feed(None, part.traits["buffer"])
        self.nodes.put(iterator, node)
        return node

    def interleaved(
        self, original: Method, dataset: Any, interleave_iterator: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """An iterator is made for an interleaving. It needs its stages before it starts."""
        owner = self.nodes.get(id(interleave_iterator()))
        if owner is None or owner.pool is None or args or set(kwargs) != {"start_prefetch"}:
            return original(dataset, interleave_iterator, *args, **kwargs)
        iterator = original(dataset, interleave_iterator, start_prefetch=False)
        self._guarded(iterator, self._register_interleaved, owner.pool)
        if kwargs["start_prefetch"]:
            iterator.start_prefetch()
        return iterator

    def _register_interleaved(self, iterator: Any, pool: Stage) -> None:
        """The threads that grain adds are the pool's, and no stages."""
        if not isinstance(iterator, self.library.Thread) or not pool.definition["buffer"]:
            self._register(iterator, pool.key)
            return
        parent = iterator._maybe_nonnative_parent
        if pool.definition["processes"] and isinstance(parent, self.library.Process):
            feed = _Feed(None)
            self.nodes.put(parent, _Node(pool=pool, feeds=feed))
        else:
            feed = _Feed(pool.register_work(pool.label))
            for each in self.library.inputs(iterator):
                self._register(each, (pool.key, "work")).feeds = feed
        self.nodes.put(iterator, _Node(fed_by=feed))

    def _attach(self, iterator: Any, node: _Node) -> None:
        """Prepare a queue, on the thread that reads it."""
        node.is_attached = True
        try:
            if node.stage is not None and "queue" in node.stage.definition:
                if isinstance(iterator, self.library.Reading):
                    lookups.time_threads(iterator, node.stage, node.table)
                elif isinstance(iterator, self.library.Interleave):
                    for each in filter(None, iterator._iterators_in_use):
                        self._guarded(each, self._register_interleaved, node.stage)
        except Exception as error:
            stages.step_aside(iterator, error)

    def start_prefetch(self, original: Method, iterator: Any) -> Any:
        node = self.node_of(iterator)
        if node is None:
            return original(iterator)
        if not node.is_attached:
            self._attach(iterator, node)
        is_process = isinstance(iterator, self.library.Process)
        if is_process and node.pool is not None and iterator._prefetch_process is None:
            return workers.start(original, iterator, node.pool)
        return original(iterator)

    def timed_next(self, original: Method) -> Method:
        def __next__(iterator: Any) -> Any:
            node = self.node_of(iterator) if self.patches.active else None
            if node is None:
                return original(iterator)
            if node.is_outermost or running.is_in_a_stage():
                return self._step(original, node, iterator)
            feed = node.feeds
            if feed is not None and (feed.is_worker or _is_grains_thread()):
                return feed.produce(functools.partial(self._step, original, node), iterator)
            return original(iterator)

        self.timed[__next__] = weakref.ref(original)
        return __next__

    def _step(self, original: Method, node: _Node, iterator: Any) -> Any:
        if not node.is_attached:
            self._attach(iterator, node)
        if node.fed_by is not None and not node.fed_by.handover.is_current():
            node.fed_by.handover = Handover()
        if node.stage is None:
            return original(iterator)
        if node.table:
            return lookups.reading(node.table, call_next, node.stage, original, iterator)
        if "queue" in node.stage.definition:
            original = functools.partial(self._take, original, node)
        return call_next(node.stage, original, iterator)

    def _take(self, original: Method, node: _Node, iterator: Any) -> Any:
        ready = self._ready(iterator, node)
        try:
            element = original(iterator)
        finally:
            running.waited(running.own_ns())
        running.delivered(node.fed_by.origin_of(element) if node.fed_by else None, 0, ready)
        return element

    def _ready(self, iterator: Any, node: _Node) -> int:
        """How many elements a queue holds, as far as this process can tell."""
        queues = [iterator]
        if isinstance(iterator, self.library.Interleave):
            queues = list(filter(None, iterator._iterators_in_use))
            for each in (each for each in queues if id(each) not in self.nodes):
                self._guarded(each, self._register_interleaved, node.stage)
        return sum(each._buffer.qsize() for each in queues if isinstance(each, self.library.Thread))


def _is_grains_thread() -> bool:
    return threading.current_thread().name.startswith("grain-")
