"""torchdata.nodes: each node is a stage, and those that read ahead on threads are queues.

A ParallelMapper is two queues in a row: one thread reads its source, and a pool maps. Its
consumer waits for the one and then for the other, so that the diagnosis can tell which is slow.
"""

from __future__ import annotations

import collections
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from _native.recording import ambient
from _native.stages import running
from _native.stages.proxies import call, call_next
from _native.system.clock import now_ns
from instrument.adapters import stages
from instrument.adapters.patches import Method, Patches, require
from instrument.api.context import Handover
from instrument.stage import Stage

_POLL_S = 0.05


def install(nodes: ModuleType, patches: Patches) -> None:
    mapping, watcher = sys.modules["torchdata.nodes.map"], _Watcher(nodes)
    require(mapping._SingleThreadedMapper, "source", "_q")
    require(mapping._ParallelMapperIter, "source", "_out_q", "_max_tasks", "_sem", "_stop")
    patches.replace_method(nodes.BaseNode, "__next__", watcher.timed_next)
    patches.wrap(nodes.BaseNode, "reset", watcher.reset)
    patches.wrap(mapping._ParallelMapperImpl, "_parallel_reset", watcher.start_pool)
    for queue in (mapping._SingleThreadedMapper, mapping._ParallelMapperIter):
        patches.wrap(queue, "__init__", _start_queue)
        patches.wrap(queue, "_maybe_update_snapshot", _note_index)
    patches.wrap(mapping._SingleThreadedMapper, "__next__", _take_prefetched)
    patches.wrap(mapping._ParallelMapperIter, "__next__", _take_mapped)


class _Reader:
    """Stands in the graph for the thread that reads a ParallelMapper's source."""

    def __init__(self, source: object, buffer: int) -> None:
        self.source, self.buffer = source, buffer


class _Starting(threading.local):
    pool: Stage | None = None


_starting = _Starting()


class _Watcher:
    def __init__(self, nodes: ModuleType) -> None:
        self.nodes = nodes
        # Nodes that only pass on what another yields, and the attribute that holds it.
        self.facades = {
            nodes.ParallelMapper: "_it",
            sys.modules["torchdata.nodes.loader"].LoaderIterator: "root",
        }

    def timed_next(self, original: Method) -> Method:
        facades, describe = self.facades, self.describe

        def __next__(node: Any) -> Any:
            stage = None if type(node) in facades else stages.stage_of(node, describe)
            if stage is None:
                return original(node)
            if running.running_stage() is None and not ambient.get().background:
                _adopt_thread()
            return call_next(stage, original, node)

        return __next__

    def reset(self, original: Method, node: Any, *args: Any, **kwargs: Any) -> Any:
        """A pipeline is reset from its end, so this registers it before its threads start."""
        stage = None if type(node) in self.facades else stages.stage_of(node, self.describe)
        if stage is not None:
            stage.calls = 0
        return original(node, *args, **kwargs)

    def start_pool(self, original: Method, node: Any, *args: Any, **kwargs: Any) -> Any:
        _starting.pool = stages.stage_of(node, self.describe)
        return original(node, *args, **kwargs)

    def behind_facades(self, node: Any) -> Any:
        while type(node) in self.facades:
            node = getattr(node, self.facades[type(node)])
        return node

    def describe(self, node: Any) -> stages.Part:
        kind, nodes = type(node), self.nodes
        if kind is _Reader:
            traits = {"queue": "prefetch", "buffer": node.buffer}
            return stages.Part("ParallelMapper reader", None, [node.source], traits=traits)
        inputs = [self.behind_facades(each) for each in stages.held(node, nodes.BaseNode)]
        if kind.__name__ == "_ParallelMapperImpl":
            return _describe_mapper(node, inputs)
        part = stages.Part(kind.__name__, kind.next, inputs)
        if issubclass(kind, nodes.Prefetcher | nodes.PinMemory):
            buffer = int(stages.attributes(node).get("prefetch_factor", 1))
            return part._replace(traits={"queue": "prefetch", "buffer": buffer})
        return part._replace(key_fn=_index) if issubclass(kind, nodes.SamplerWrapper) else part


def _describe_mapper(node: Any, inputs: list[Any]) -> stages.Part:
    function, workers = node.map_fn, int(node.num_workers)
    if type(function).__name__ == "MapOverBatch":
        function = function.map_fn
    if workers < 1:
        return stages.Part(stages.labelled("Mapper", function), function, inputs, keeps_keys=True)
    buffer = int(node.max_concurrent or 2 * workers)
    return stages.Part(
        stages.labelled("ParallelMapper", function),
        function,
        [_Reader(source, buffer) for source in inputs[:1]],
        traits={
            "queue": "pool",
            "processes": node.method == "process",
            "workers": min(workers, buffer),
            "buffer": buffer,
        },
    )


def _index(item: object) -> int | None:
    return item if type(item) is int else None


def _adopt_thread() -> None:
    """A queue's thread that was started before the profile is no loop of its own either."""
    if threading.current_thread() is not threading.main_thread():
        target = getattr(threading.current_thread(), "_target", None)
        if str(getattr(getattr(target, "func", target), "__module__", "")).startswith("torchdata."):
            Handover().install()


class _Feed:
    """A queue's source, as the thread that reads it sees it. It notes where each item came from."""

    def __init__(self, source: Any, buffer: int) -> None:
        self.source, self.handover = source, Handover()
        self.origins: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self.buffer, self.count, self.taken_index = buffer, 0, -1
        self.reading = self.ended = False
        self.progress = threading.Event()
        self.first_ticket = int.from_bytes(os.urandom(8), "little") >> 3

    def reset(self, *args: Any) -> Any:
        return self.source.reset(*args)

    def state_dict(self) -> Any:
        return self.source.state_dict()

    def __next__(self) -> Any:
        self.reading = True
        self.handover.install()
        try:
            item = next(self.source)
        except BaseException:
            self.ended = True
            raise
        else:
            self.origins[self.count] = running.take_origin()
            self.count += 1
            if len(self.origins) > 2 * self.buffer:
                self.origins.popitem(last=False)
            return item
        finally:
            self.reading = False
            if not self.progress.is_set():
                self.progress.set()


class _Work:
    """A ParallelMapper's function, as its threads or processes call it."""

    def __init__(self, function: Callable[[Any], Any], stage: Stage, feed: _Feed) -> None:
        self.function, self.stage = function, stage
        self.handover, self.first_ticket = feed.handover, feed.first_ticket
        self.origins: dict[int, Any] = feed.origins

    def __call__(self, item: Any) -> Any:
        if not running.is_recording():
            return self.function(item)
        self.handover.install()
        # The library keeps the item's number in a local variable of the worker's loop.
        index = sys._getframe(1).f_locals.get("idx", 0)
        link, key = self.origins.get(index) or (0, _index(item))
        return call(self.stage, self._apply, (item, index, link), None, key, index)

    def _apply(self, item: Any, index: int, link: int) -> Any:
        running.set_link(link)
        running.set_ticket(self.first_ticket + index)
        return self.function(item)


def _start_queue(original: Method, queue: Any, *args: Any, **options: Any) -> None:
    pool, _starting.pool = _starting.pool, None
    if "source" not in options:  # not the library's own call
        original(queue, *args, **options)
        return
    buffer = options.get("prefetch_factor") or (pool.definition["buffer"] if pool else 1)
    feed = options["source"] = _Feed(options["source"], buffer)
    if pool is not None and "map_fn" in options:
        work = options["map_fn"] = _Work(options["map_fn"], pool.register_work(pool.label), feed)
        if options["method"] == "process":
            work.origins = {}  # they are filled in this process only
    original(queue, **options)


def _note_index(original: Method, queue: Any, index: int) -> None:
    if type(queue.source) is _Feed:
        queue.source.taken_index = index
    original(queue, index)


def _running_queue() -> Stage | None:
    stage = running.running_stage()
    return stage if isinstance(stage, Stage) and "queue" in stage.definition else None


def _take(original: Method, queue: Any, ready: int, origin: Callable[[_Feed], Any]) -> Any:
    start = now_ns()
    try:
        item = original(queue)
    except BaseException:
        running.waited(now_ns() - start)
        raise
    feed = queue.source
    running.delivered(origin(feed) if type(feed) is _Feed else None, now_ns() - start, ready)
    return item


def _origin_in_source(feed: _Feed) -> Any:
    return feed.origins.get(feed.taken_index)


def _origin_in_pool(feed: _Feed) -> Any:
    _, key = _origin_in_source(feed) or (0, None)
    return -(feed.first_ticket + feed.taken_index), key


def _take_prefetched(original: Method, queue: Any) -> Any:
    if _running_queue() is None:
        return original(queue)
    return _take(original, queue, queue._q.qsize(), _origin_in_source)


def _take_mapped(original: Method, queue: Any) -> Any:
    pool = _running_queue()
    if pool is None or pool.definition["queue"] != "pool":
        return original(queue)
    if type(queue.source) is _Feed and pool.inputs:
        call(pool.inputs[0], _await_source, (queue, queue.source))
    try:
        ready = queue._out_q.qsize()
    except NotImplementedError:  # macOS cannot count a queue between processes
        ready = 0
    return _take(original, queue, ready, _origin_in_pool)


def _await_source(queue: Any, feed: _Feed) -> None:
    """Wait until some item has left the source, as the library's own wait would have to."""

    def under_way() -> int:
        # The reading thread takes the semaphore before each item, and the consumer returns it.
        return max(0, int(queue._max_tasks - queue._sem._value) - feed.reading)

    start, ready = now_ns(), under_way()
    while not under_way() and not feed.ended and not queue._stop.is_set():
        feed.progress.clear()
        if not under_way() and not feed.ended:
            feed.progress.wait(_POLL_S)
    running.delivered(None, now_ns() - start, ready)
