"""Applying the user's function to a batch of items at a time."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from _native.pipes import combinators
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments, columns
from datapipes.iter.batching import batch_count
from datapipes.iter.mapping import identity
from datapipes.resuming.place import Place

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


@functional_datapipe("map_batches")
class BatchMapper(Resumable[T]):
    """Calls `fn` with lists of `batch_size` items, or of their `input_col`, and yields its items.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(range(5)).map_batches(reversed, 2))
    [1, 0, 3, 2, 4]

    `fn` may return more or fewer items than it gets, so there is no `len()`.
    """

    _takes_any_items = _holds_items = True
    _function_attribute = "fn"

    def __init__(
        self,
        datapipe: Iterable[Any],
        fn: Callable[[list[Any]], Iterable[T]],
        batch_size: int,
        input_col: Any = None,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.fn = arguments.function("fn", fn, takes=1)
        self.batch_size = arguments.count("batch_size", batch_size)
        self.input_col = input_col

    def _open_pass(self, at: Place) -> Iterator[T]:
        items, marks = at.follow(self.datapipe, scale=self.batch_size)
        batches = combinators.Batch(items, self.batch_size, False, self._inputs)
        return at.select(combinators.Expand(batches, self.fn, marks), marks.given)

    def _inputs(self, rows: list[Any]) -> list[Any]:
        if self.input_col is None:
            return rows
        if isinstance(self.input_col, list | tuple):
            return [[row[column] for column in self.input_col] for row in rows]
        return [row[self.input_col] for row in rows]


@functional_datapipe("async_map_batches")
class BatchAsyncMapper(Resumable[Any]):
    """`map` for an `async def`: awaits up to `max_concurrency` items of each batch at once.

    >>> from datapipes import IterableWrapper
    >>> async def double(number):
    ...     return 2 * number
    >>> list(IterableWrapper(range(3)).async_map_batches(double, batch_size=2))
    [0, 2, 4]

    Results keep their order; without `flatten` they come as a list for each batch. Each pass has
    one event loop of its own. An error cancels the rest of its batch.
    """

    _holds_items = True
    _function_attribute = "async_fn"
    _one_for_one = True
    _free_settings = ("max_concurrency",)

    def __init__(
        self,
        source_datapipe: Iterable[Any],
        async_fn: Callable[..., Awaitable[Any]],
        batch_size: int,
        input_col: Any = None,
        output_col: Any = None,
        max_concurrency: int = 32,
        flatten: bool = True,
    ) -> None:
        from inspect import iscoroutinefunction

        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.output_col = columns.check("async_fn", async_fn, input_col, output_col)
        if not any(map(iscoroutinefunction, (async_fn, type(async_fn).__call__))):
            raise ValueError("async_fn must be defined with `async def`; map takes other functions")
        self.async_fn, self.input_col = async_fn, input_col
        self.batch_size = arguments.count("batch_size", batch_size)
        self.max_concurrency = arguments.count("max_concurrency", max_concurrency)
        self._flatten = flatten  # `flatten` is a chained method

    def _open_pass(self, at: Place) -> Iterator[Any]:
        source, size = self.source_datapipe, self.batch_size
        return self._results(at.input(source) if self._flatten else at.batches(source, size))

    def _other_settings(self) -> dict[str, Any]:
        return {"flatten": self._flatten}

    def _results(self, items: Iterable[Any]) -> Iterator[Any]:
        with _event_loop() as loop:
            for rows in combinators.Batch(items, self.batch_size, False, identity):
                _run(loop, self._rewrite(rows))
                if self._flatten:
                    yield from rows
                else:
                    yield rows

    def __len__(self) -> int:
        items = arguments.length_of(self.source_datapipe, self)
        return items if self._flatten else batch_count(items, self.batch_size, drop_last=False)

    async def _rewrite(self, rows: list[Any]) -> None:
        """Replace each row with its result."""
        import asyncio

        call, waiting = columns.reading(self.async_fn, self.input_col), enumerate(rows)

        async def work() -> None:
            for index, row in waiting:
                result = await call(row)
                if self.input_col is not None:
                    result = columns.store(row, result, self.input_col, self.output_col)
                rows[index] = result

        await asyncio.gather(*[work() for _ in range(min(self.max_concurrency, len(rows)))])


@contextlib.contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Unlike `asyncio.run`, it lasts for many calls and leaves the thread's own loop in place."""
    import asyncio

    async def wind_up() -> None:
        unfinished = asyncio.all_tasks() - {asyncio.current_task()}
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        await loop.shutdown_asyncgens()

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        try:
            yield loop
        finally:
            _run(loop, wind_up())


def _run(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, None]) -> None:
    import asyncio

    if asyncio._get_running_loop() is None:
        return loop.run_until_complete(coroutine)
    # A thread runs one loop at a time, and in a notebook this thread has one running.
    from concurrent.futures import ThreadPoolExecutor

    context = contextvars.copy_context()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(context.run, lambda: loop.run_until_complete(coroutine)).result()
