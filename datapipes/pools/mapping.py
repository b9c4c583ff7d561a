"""The consumer's side of a parallel map, and the pools that need no process of their own."""

from __future__ import annotations

import functools
import pickle
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from queue import SimpleQueue
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, Protocol

from _native import running
from _native.proxies import call
from _native.stage import add_note
from datapipes.pipe import Pipe, is_pipe
from datapipes.pools.threads import Ended, Stoppable, Unwanted, join_threads, start_thread
from instrument.ambient import Handover
from instrument.portable import portable
from instrument.stage import Stage

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

Origin = tuple[int, Any] | None  # the id of the span that made an item, and the item's key
Task = tuple[int, Any, Origin, Handover]
Result = tuple[int, Any, Origin]


class RemoteTraceback(Exception):
    """The cause of an error raised in another process: its traceback there."""


class Failure:
    """Travels apart from data, so that an exception that is an item stays one."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        text = "".join(traceback.format_exception(self.error))
        try:
            data = cloudpickle.dumps(self.error)
        except Exception:
            data = b""
        return _remote_failure, (data, text)


def _remote_failure(data: bytes, text: str) -> Failure:
    try:
        error = pickle.loads(data)
    except Exception:
        error = RuntimeError(f"a worker raised an error that cannot be pickled:\n{text}")
    error.__cause__ = RemoteTraceback(f"\n{text}")
    return Failure(error)


class Work:
    """Runs one task, wherever that is."""

    def __init__(self, function: Callable[[Any], Any], stage: Stage, name: str) -> None:
        self.function, self.stage, self.name = function, stage, name

    def __call__(self, index: int, item: Any, origin: Origin) -> Result:
        link, key = origin or (0, None)
        function = functools.partial(self._linked, link) if link else self.function
        try:
            value = call(self.stage, function, (item,), None, key, index)
        except BaseException as error:
            add_note(error, self.name, index)
            value = Failure(error)
        return index, value, running.take_origin()

    def _linked(self, link: int, item: Any) -> Any:
        running.set_link(link)
        return self.function(item)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_work, (portable(self.function), self.stage, self.name)


def _rebuild_work(function: Callable[[Any], Any], stage: Stage, name: str) -> Work:
    return Work(function, stage if stage.key else stage.seat("work", scope="function"), name)


class Pool(Protocol):
    results: SimpleQueue[Any]

    def submit(self, task: Task) -> None: ...
    def unpack(self, entry: Any) -> Result: ...
    def close(self) -> None: ...


class _Window:
    """The items that were taken from the source and have not been given to the consumer."""

    def __init__(self, source: Iterable[Any], pool: Pool, size: int, ordered: bool) -> None:
        self.pool, self.size, self.ordered = pool, size, ordered
        self.items: Iterator[Any] | None = iter(source)
        self.traced, self.handover = is_pipe(source), Handover()
        self.done: dict[int, Result] = {}
        self.taken = self.given = 0
        self.source_error: BaseException | None = None

    def add(self) -> bool:
        """Submit one more item, if there is one and there is room."""
        if self.items is None or self.taken - self.given >= self.size:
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
            self.pool.submit((self.taken, item, origin, self.handover))
            self.taken += 1
        return self.items is not None

    def has_next(self, wait: bool = False) -> bool:
        while True:
            ready = self.given in self.done if self.ordered else bool(self.done)
            if self.pool.results.empty() and (ready or not wait):
                return ready
            entry = self.pool.results.get()
            if type(entry) is Ended and entry.error is not None:
                raise entry.error
            result = self.pool.unpack(entry)
            self.done[result[0]] = result

    def take_next(self) -> Result:
        self.has_next(wait=True)
        self.given += 1
        return self.done.pop(self.given - 1 if self.ordered else next(iter(self.done)))


def parallel_map(
    pipe: Pipe, source: Iterable[Any], make_pool: Callable[[], Pool], size: int, ordered: bool
) -> Generator[Any, None, None]:
    """The source is read on the consumer's thread, so it need not be thread-safe or picklable."""
    pool = make_pool()
    try:
        with Stoppable(pipe, pool.results):
            window = _Window(source, pool, size, ordered)
            while True:
                # A result that is ready waits for two reads at most, however slow the source.
                while window.add() and not window.has_next():
                    pass
                if window.taken == window.given:
                    break
                occupancy, start = len(window.done) + pool.results.qsize(), perf_counter_ns()
                _, value, origin = window.take_next()
                waited = perf_counter_ns() - start
                if type(value) is not Failure:
                    window.add()  # so that the window is full while the consumer is away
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
        self._stopped = False
        self._backlog = running.Backlog(work.stage, workers)

    def submit(self, task: Task) -> None:
        if len(self._threads) < self._workers and not self._stopped:
            name = f"{self._name}{len(self._threads)}"
            self._threads.append(start_thread(name, self._serve, self._stop))
        self._backlog.submitted()
        self._tasks.put(task)

    def unpack(self, entry: Result) -> Result:
        return entry

    def close(self) -> None:
        self._stop(Unwanted())
        join_threads(self._threads)

    def _stop(self, error: BaseException) -> None:
        if not self._stopped:
            self._stopped = True
            self.results.put(Ended(error))
            for _ in range(self._workers):
                self._tasks.put(None)

    def _serve(self) -> None:
        self._initialize()
        while (task := self._tasks.get()) is not None and not self._stopped:
            self._backlog.started()
            task[3].install()
            result = self._work(task[0], task[1], task[2])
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

        index, item, origin, handover = task
        try:
            future = self._executor.submit(handover.run, self._work, index, item, origin)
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
