"""Stages that work ahead of their consumer, on threads or in processes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments, columns, failures
from datapipes.core.graph import registered
from datapipes.epoch.seeds import mix
from datapipes.epoch.upstream import RANKS
from datapipes.resuming.place import Input, Place
from instrument.base import locations, machine

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from datapipes.pools.mapping import Pool, Work
    from datapipes.pools.measuring import AutoPool

T = TypeVar("T")
AUTO = "auto"


def _size(name: str, value: Any) -> Any:
    if isinstance(value, str) and value != AUTO:
        raise TypeError(f'{name} must be an integer or "auto", not {value!r}')
    return value if isinstance(value, str) else arguments.count(name, value)


@functional_datapipe("prefetch")
class Prefetcher(Resumable[T]):
    """Reads up to `buffer_size` items ahead on a thread.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(range(3)).prefetch(2))
    [0, 1, 2]

    With `"auto"` the buffer grows to cover bursts, as far as there is memory, and shrinks again.

    If the thread is blocked in your code, `close()` returns after 0.5 s, and the thread ends when
    that code returns. At exit, threads get 2 s to finish their item.

    Closing it also stops the parallel stages before it. If a fork or a pipe of your own lies
    between, they stop after their next item, or go on for the fork's other reader. A forked child
    that goes on with its parent's iterator gets a RuntimeError.
    """

    _holds_items = _leaves_items_alone = _passes_failures = True
    _one_for_one = True
    _free_settings = ("buffer_size",)

    def __init__(
        self, source_datapipe: Iterable[T], buffer_size: int | Literal["auto"] = 10
    ) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.buffer_size = _size("buffer_size", buffer_size)

    def _open_pass(self, at: Place) -> Iterator[T]:
        from datapipes.pools.prefetching import prefetch

        return prefetch(self, at.input(self.source_datapipe), self.buffer_size)

    def __len__(self) -> int:
        return arguments.length_of(self.source_datapipe, self)

    def _stage_traits(self) -> dict[str, Any]:
        if self.buffer_size == AUTO:
            return {"queue": "prefetch", "buffer": 2, "auto": True}
        return {"queue": "prefetch", "buffer": self.buffer_size}


@functional_datapipe("parallel_map")
class ParallelMapper(Resumable[T]):
    """Applies `fn` on `workers` threads or processes, or on any `executor`.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(range(4)).parallel_map(lambda x: x * x, workers=2, kind="process"))
    [0, 1, 4, 9]

    At most `buffer_size` items, by default two for each worker, are in flight. Without `ordered`,
    results come as they finish. An error comes in its item's place. Threads and processes last
    for one pass; an executor is left open. `start_method` is multiprocessing's.

    With `workers="auto"` the pool sizes itself as it runs, and has four items for each in flight.
    With `kind="auto"` too, it moves from threads to processes if those are faster.

    In a process, each call finds the global generators of Python, numpy and torch seeded from
    `seed`, the epoch and its item's position, so it draws the same for any number of workers. With
    no `seed`, that of a shuffle in the pipeline is used, or else one is drawn as for a shuffle.

    Lambdas and closures reach the processes through cloudpickle. Each process limits torch to one
    thread. A view of a tensor or a slice of an array is sent without the rest of its base. Items of
    128 KiB or more go through shared memory outside `/dev/shm`, or through a socket if there is no
    room. An `executor` pickles items in its own way.

    A forked worker renews the locks of the global generators, the standard streams, logging and
    tqdm. For any other lock that `fn` shares with a thread, use `start_method="forkserver"`.

    The processes end if their parent is killed. On systems other than Linux, that happens only once
    their work releases the GIL. Under gevent's monkey-patching, `kind="process"` is refused.

    In a profile, the calls are spans of scope `function`, named after `fn`. The `link_id` of each
    delivered item is the span that made it.
    """

    _holds_items = _catches_errors = _passes_failures = True
    _one_for_one = True
    _function_attribute = "fn"
    _free_settings: ClassVar[tuple[str, ...]] = (
        "workers",
        "kind",
        "buffer_size",
        "start_method",
        "executor",
        "device",
    )

    def __init__(
        self,
        datapipe: Iterable[Any],
        fn: Callable[[Any], Any],
        workers: int | Literal["auto"] | None = None,
        kind: Literal["thread", "process", "auto"] = "thread",
        executor: Executor | None = None,
        ordered: bool = True,
        *,
        buffer_size: int | None = None,
        start_method: str | None = None,
        seed: int | None = None,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.fn = arguments.function("fn", fn, takes=1)
        self.kind = arguments.choice("kind", kind, ("thread", "process", AUTO))
        if kind == AUTO and workers not in (None, AUTO):
            raise ValueError('kind="auto" needs workers="auto"')
        workers = "auto" if kind == AUTO else workers
        self.start_method = arguments.choice(
            "start_method", start_method, (None, "fork", "spawn", "forkserver")
        )
        if executor is not None and not hasattr(executor, "submit"):
            raise TypeError(f"executor must be an Executor, not {type(executor).__name__}")
        self.executor, self.ordered = executor, ordered
        self.seed = None if seed is None else arguments.count("seed", seed, least=None)
        if workers is None:
            cores = math.ceil(machine.cores())
            usual = cores if kind == "process" else min(32, cores + 4)
            workers = getattr(executor, "_max_workers", usual)
        self.workers = _size("workers", workers)
        if self.workers == AUTO and executor is not None:
            raise ValueError('workers="auto" cannot resize an executor')
        if buffer_size is None and self.workers != AUTO:
            buffer_size = 2 * self.workers
        self.buffer_size: Any = (
            None if buffer_size is None else arguments.count("buffer_size", buffer_size)
        )

    def _open_pass(self, at: Place) -> Iterator[T]:
        from datapipes.pools.mapping import Work, parallel_map

        stage = registered(self)
        calls = stage.register_work(locations.name_of(self.fn))
        seed = self._seed_of(at) if self._has_processes() else None
        work = Work(failures.catching(self._function(), at.catches), calls, stage.name, seed)
        if self.kind != "thread" and self.executor is None:
            work.sending = stage.register_part("send", f"{stage.label} send")
        size = self.buffer_size
        if self.workers == AUTO:
            from datapipes.pools.measuring import AutoPool

            size = functools.partial(AutoPool, stage, self.kind, self.buffer_size)
            work.is_timed = True
        make_pool = functools.partial(self._pool, work)
        if self.ordered:
            return parallel_map(self, at.input(self.datapipe), make_pool, size, None)
        from datapipes.resuming.arrivals import Arrivals

        arrivals = Arrivals(at)
        items = Input(self.datapipe, arrivals.input, arrivals.demand)
        return parallel_map(self, items, make_pool, size, arrivals)

    def __len__(self) -> int:
        return arguments.length_of(self.datapipe, self)

    def _has_one_order(self) -> bool:
        return self.ordered or self.workers == 1

    def _seed_of(self, at: Place) -> int:
        epoch, whole = at.epoch, at.whole
        seed = whole.given_seed() if self.seed is None else self.seed
        rank = 0 if epoch.alike & RANKS else epoch.job.rank.number
        where = whole.number_of(self), epoch.side, rank, epoch.job.worker.number
        base = whole.base_seed(epoch) if seed is None else seed
        return mix(base, epoch.number, epoch.real_laps, *where)

    def _seeds_users_code(self) -> bool:
        return self.seed is None and self._has_processes()

    def _has_processes(self) -> bool:
        if self.executor is None:
            return self.kind != "thread"
        return not any("Thread" in base.__name__ for base in type(self.executor).__mro__)

    def _function(self) -> Callable[[Any], Any]:
        return self.fn

    def _pool(self, work: Work, auto: AutoPool | None) -> Pool:
        from datapipes.pools.mapping import ExecutorPool, ThreadPool

        if self.executor is not None:
            return ExecutorPool(work, self.executor)
        workers = auto.workers if auto else self.workers
        if not (auto.has_processes if auto else self.kind == "process"):
            return ThreadPool(work, workers)
        from datapipes.pools.processes import ProcessPool

        return ProcessPool(work, workers, self.ordered, self.start_method)

    def _stage_traits(self) -> dict[str, Any]:
        return {
            "function": locations.name_of(self.fn),
            "queue": "pool",
            "processes": self._has_processes() and self.kind != AUTO,
        } | (
            {"workers": 1, "buffer": 4, "auto": True}
            if self.workers == AUTO
            else {"workers": min(self.workers, self.buffer_size), "buffer": self.buffer_size}
        )


@functional_datapipe("threadpool_map")
class ThreadPoolMapper(ParallelMapper[T]):
    """`map` on up to `max_workers` threads, in order, with `scheduled_tasks` items in flight.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper([("a", -1)]).threadpool_map(abs, input_col=1))
    [('a', 1)]

    `thread_name_prefix`, `initializer` and `initargs` are as for `ThreadPoolExecutor`.
    """

    _free_settings = (*ParallelMapper._free_settings, "threadpool_kwargs")

    def __init__(
        self,
        source_datapipe: Iterable[Any],
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
        scheduled_tasks: int = 128,
        max_workers: int | None = None,
        **threadpool_kwargs: Any,
    ) -> None:
        self.input_col, self.output_col = input_col, columns.check("fn", fn, input_col, output_col)
        if unknown := threadpool_kwargs.keys() - {"thread_name_prefix", "initializer", "initargs"}:
            raise TypeError(f"ThreadPoolExecutor has no argument {', '.join(sorted(unknown))}")
        if threadpool_kwargs.get("initializer") is not None:
            arguments.function("initializer", threadpool_kwargs["initializer"])
        self.threadpool_kwargs = threadpool_kwargs
        super().__init__(
            arguments.iterable("source_datapipe", source_datapipe),
            columns.reading(fn, input_col),
            None if max_workers is None else arguments.count("max_workers", max_workers),
            buffer_size=arguments.count("scheduled_tasks", scheduled_tasks),
        )
        self.fn = fn

    def _function(self) -> Callable[[Any], Any]:
        return columns.rewriting(self.fn, self.input_col, self.output_col)

    def _pool(self, work: Work, auto: AutoPool | None) -> Pool:
        from datapipes.pools.mapping import ThreadPool

        return ThreadPool(work, self.workers, **self.threadpool_kwargs)
