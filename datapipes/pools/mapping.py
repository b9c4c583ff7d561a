"""The consumer's side of a parallel map, and the pools that need no process of their own."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import count
from queue import SimpleQueue
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from _native.stages import running
from _native.stages.proxies import call
from _native.system.errors import add_note
from datapipes.core.pipe import Pipe, is_pipe
from datapipes.core.remote_errors import Failure
from datapipes.pools import seeding
from datapipes.pools.threads import Ended, Stoppable, Unwanted, join_threads, start_thread
from instrument.api.context import Handover
from instrument.base.portable import portable
from instrument.stage import Stage

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

    from datapipes.pools.measuring import AutoPool
    from datapipes.resuming.arrivals import Arrivals
    from datapipes.resuming.place import Input

Origin = tuple[int, Any] | None  # the id of the span that made an item, and the item's key
# Its number in the pass, the item, its origin, its position in the epoch, and the recording state.
Task = tuple[int, Any, Origin, int, Handover]
Result = tuple[int, Any, Origin]
_LINEAGE = os.urandom(8)  # of this process and its forks; on another host, a pid may be the same


class Timed(NamedTuple):
    value: Any
    seconds: float
    cpu: float


class Work:
    """Runs one task, wherever that is. With a `seed`, it seeds any process but its maker's."""

    sending: Stage  # in a pool of processes
    is_timed = False  # for a pool that sizes itself

    def __init__(
        self, function: Callable[[Any], Any], stage: Stage, name: str, seed: int | None = None
    ) -> None:
        self.function, self.stage, self.name = function, stage, name
        self.seed, self.maker = seed, (_LINEAGE, os.getpid())

    def __call__(self, index: int, item: Any, origin: Origin, position: int) -> Result:
        link, key = origin or (0, None)
        function = functools.partial(self._linked, link) if link else self.function
        try:
            is_elsewhere = self.seed is not None and self.maker != (_LINEAGE, os.getpid())
            if self.seed is not None and is_elsewhere:
                seeding.seed_item(self.seed, position)
            if not self.is_timed:
                value = call(self.stage, function, (item,), None, key, index)
            else:
                clock = time.process_time if is_elsewhere else time.thread_time
                wall, cpu = time.perf_counter(), clock()
                value = call(self.stage, function, (item,), None, key, index)
                value = Timed(value, time.perf_counter() - wall, clock() - cpu)
        except BaseException as error:
            add_note(error, self.name, index)
            value = Failure(error)
        return index, value, running.take_origin()

    def _linked(self, link: int, item: Any) -> Any:
        running.set_link(link)
        return self.function(item)

    def __reduce__(self) -> tuple[Any, ...]:
        kept = ("sending", "is_timed", "seed", "maker")
        state = {name: value for name, value in vars(self).items() if name in kept}
        return _rebuild_work, (portable(self.function), self.stage, self.name), state


def _rebuild_work(function: Callable[[Any], Any], stage: Stage, name: str) -> Work:
    stage.functions = (function,)
    return Work(function, stage if stage.key else stage.register("work", scope="function"), name)


class Pool(Protocol):
    results: SimpleQueue[Any]

    def submit(self, task: Task) -> None: ...
    def unpack(self, entry: Any) -> Result: ...
    def close(self) -> None: ...


class _Window:
    """The items that were taken from the source and have not been given to the consumer."""

    auto: AutoPool | None = None

    def __init__(self, source: Input, pool: Pool, size: int, arrivals: Arrivals | None) -> None:
        self.pool, self.size, self.arrivals = pool, size, arrivals
        self.items: Iterator[Any] | None = iter(source)
        self.positions = source.place.demand.positions()
        self.traced, self.handover = is_pipe(source.source), Handover()
        self.done: dict[int, Result] = {}
        self.taken = self.given = self.waited_ns = 0
        self.source_error: BaseException | None = None

    def due(self) -> int | None:
        """The task whose result comes next, or None for whichever is done first."""
        return self.given if self.arrivals is None else self.arrivals.due()

    def add(self) -> bool:
        """Submit one more item, if there is one and there is room."""
        is_full = self.taken - self.given >= self.size and (self.due() or 0) < self.taken
        if self.items is None or is_full:
            return False
        try:
            item = next(self.items)
        except StopIteration:
            self.items = None
        except Unwanted:
            raise
        except (Exception, SystemExit) as error:  # its place is after the items in flight
            self.items, self.source_error = None, error
        else:
            if not self.handover.is_current():
                self.handover = Handover()
            origin = running.take_origin() if self.traced else None
            self.pool.submit((self.taken, item, origin, next(self.positions), self.handover))
            if self.arrivals is not None:
                self.arrivals.took(self.taken)
            self.taken += 1
        return self.items is not None

    def move_to(self, make_pool: Callable[[], Any]) -> Any:
        """Another kind of pool takes over, once this one has finished what it has."""
        while len(self.done) < self.taken - self.given:
            self._receive()
        results, self.pool.results = self.pool.results, SimpleQueue()
        self.pool.close()
        self.pool = make_pool()
        self.pool.results = results  # which is where the pass is told to stop
        return self.pool

    def has_next(self, wait: bool = False) -> bool:
        due = self.due()
        while True:
            ready = bool(self.done) if due is None else due in self.done
            if self.pool.results.empty() and (ready or not wait):
                return ready
            self._receive()

    def _receive(self) -> None:
        start = perf_counter_ns()
        entry = self.pool.results.get()
        self.waited_ns += perf_counter_ns() - start
        if type(entry) is Ended and entry.error is not None:
            raise entry.error
        result = self.pool.unpack(entry)
        if self.auto is not None and type(timed := result[1]) is Timed:
            self.auto.finished(timed.seconds, timed.cpu)
            result = result[0], timed.value, result[2]
        self.done[result[0]] = result

    def take_next(self) -> Result:
        self.has_next(wait=True)
        due = self.due()
        result = self.done.pop(next(iter(self.done)) if due is None else due)
        self.given += 1
        if self.arrivals is not None and type(result[1]) is not Failure:
            self.arrivals.gave(result[0])
        return result


def parallel_map(
    pipe: Pipe,
    source: Input,
    make_pool: Callable[[AutoPool | None], Any],
    size: int | Callable[[], AutoPool],
    arrivals: Arrivals | None,
) -> Generator[Any, None, None]:
    """The source is read on the consumer's thread, so it need not be thread-safe or picklable.

    With no `arrivals`, results keep their order.
    """
    auto = size() if callable(size) else None
    pool = make_pool(auto)
    try:
        with Stoppable(pipe, pool.results):
            window = _Window(source, pool, auto.in_flight if auto else size, arrivals)  # type: ignore[arg-type]
            window.auto = auto
            while True:
                # A result that is ready waits for two reads at most, however slow the source.
                while window.add() and not window.has_next():
                    pass
                if window.taken == window.given or (window.due() or 0) >= window.taken:
                    break
                occupancy = len(window.done) + pool.results.qsize()
                _, value, origin = window.take_next()
                waited, window.waited_ns = window.waited_ns, 0
                if type(value) is not Failure:
                    window.add()  # so that the window is full while the consumer is away
                    if auto is not None and auto.delivered(value, waited / 1e9):
                        if auto.has_processes == isinstance(pool, ThreadPool):
                            pool = window.move_to(functools.partial(make_pool, auto))
                        pool.resize(auto.workers)
                        window.size = auto.in_flight
                        while window.taken - window.given < auto.workers and window.add():
                            pass
                running.delivered(origin, waited, occupancy)
                if type(value) is Failure:
                    raise value.error
                yield value
        start = perf_counter_ns()
        pool.close()
        running.waited(perf_counter_ns() - start)  # no part of an item's cost
        if window.source_error is not None:
            raise window.source_error
    finally:
        window = value = None  # type: ignore[assignment]  # a traceback keeps this frame alive
        pool.close()
        if auto is not None:
            auto.close()


class ThreadPool:
    """Takes `ThreadPoolExecutor`'s keywords. That class waits at exit for every call to end."""

    def __init__(
        self,
        work: Work,
        workers: int,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
    ) -> None:
        self.results: SimpleQueue[Result | Ended] = SimpleQueue()
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._work, self._workers = work, workers
        self._name = f"{thread_name_prefix}_" if thread_name_prefix else "parallel_map "
        self._initializer, self._initargs = initializer, initargs
        self._threads: list[threading.Thread] = []
        self._stopped, self._serving = False, 0
        self._backlog = running.Backlog(work.stage, workers)

    def submit(self, task: Task) -> None:
        if self._serving < self._workers:
            self._add_thread()
        self._backlog.submitted()
        self._tasks.put(task)

    def _add_thread(self) -> None:
        self._threads = [each for each in self._threads if each.is_alive()]
        taken = {each.name for each in self._threads}
        name = next(name for n in count() if (name := f"{self._name}{n}") not in taken)
        if not self._stopped:
            self._serving += 1
            self._threads.append(start_thread(name, self._serve, self._stop))

    def resize(self, workers: int) -> None:
        self._backlog.resized(workers - self._workers)
        self._workers = workers
        for _ in range(min(workers - self._serving, self._tasks.qsize())):
            self._add_thread()
        while self._serving > workers:
            self._serving -= 1
            self._tasks.put(None)

    def unpack(self, entry: Result) -> Result:
        return entry

    def close(self) -> None:
        self._stop(Unwanted())
        join_threads(self._threads)

    def _stop(self, error: BaseException) -> None:
        if not self._stopped:
            self._stopped = True
            self.results.put(Ended(error))
            for _ in range(self._workers + len(self._threads)):
                self._tasks.put(None)

    def _serve(self) -> None:
        self._initialize()
        while (task := self._tasks.get()) is not None and not self._stopped:
            self._backlog.started()
            task[4].install()
            result = self._work(task[0], task[1], task[2], task[3])
            self._backlog.finished()
            self.results.put(result)
            del task, result

    def _initialize(self) -> None:
        try:
            if self._initializer is not None:
                self._initializer(*self._initargs)
        except BaseException as error:
            from concurrent.futures.thread import BrokenThreadPool

            broken = BrokenThreadPool(f"a thread's initializer raised {type(error).__name__}")
            broken.__cause__ = error
            self._stop(broken)


class ExecutorPool:
    """The executor stays open."""

    def __init__(self, work: Work, executor: Executor) -> None:
        self.results: SimpleQueue[tuple[int, Future[Result]]] = SimpleQueue()
        self._work, self._executor = work, executor
        self._pending: dict[int, Future[Result]] = {}

    def submit(self, task: Task) -> None:
        from concurrent.futures import Future

        index, item, origin, position, handover = task
        try:
            future = self._executor.submit(handover.run, self._work, index, item, origin, position)
        except Exception as error:  # a broken pool: the results before this one still count
            future = Future()
            future.set_exception(error)
        self._pending[index] = future
        future.add_done_callback(functools.partial(_report, self.results, index))

    def unpack(self, entry: tuple[int, Future[Result]]) -> Result:
        index, future = entry
        del self._pending[index]
        try:
            return future.result()
        except Exception as error:
            return index, Failure(error), None

    def close(self) -> None:
        for future in self._pending.values():
            future.cancel()


def _report(results: SimpleQueue[Any], index: int, future: Future[Result]) -> None:
    results.put((index, future))
