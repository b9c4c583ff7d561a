"""Any iterable as a stage."""

from __future__ import annotations

import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sized
from types import AsyncGeneratorType, GeneratorType
from typing import Any, Generic, TypeVar, overload

from _native.recording.span import enter_stage
from _native.stages.proxies import as_stage
from _native.stages.running import is_recording
from _native.system.clock import now_ns
from _native.system.errors import add_note
from instrument.base import locations
from instrument.stage import Stage

T = TypeVar("T")


@overload
def iterate(iterable: Iterable[T], name: str | None = None) -> Iterator[T]: ...
@overload
def iterate(iterable: AsyncIterable[T], name: str | None = None) -> AsyncIterator[T]: ...
def iterate(iterable: Any, name: str | None = None) -> Any:
    """Make each item of `iterable`, plain or async, a span of one stage.

    >>> import instrument
    >>> with instrument.profile() as prof:
    ...     total = sum(instrument.iterate(range(4), "numbers"))
    >>> [(stage.name, stage.items) for stage in prof.stages()]
    [('numbers', 4)]

    What can be iterated again, such as a list or a DataLoader, still can, and keeps its `len()`.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    kind = type(iterable)
    is_generator = kind in (GeneratorType, AsyncGeneratorType)
    label = name or (iterable.__name__ if is_generator else kind.__name__)
    is_plain = not (hasattr(kind, "__aiter__") or hasattr(kind, "__anext__"))
    stage = Stage().register(label, role="iterator" if is_plain else None)
    stage.code_file = _programs_file(iterable)
    if hasattr(kind, "__next__"):
        return as_stage(iterable, stage)
    if hasattr(kind, "__iter__") or hasattr(kind, "__getitem__"):
        return (_SizedRepeatable if isinstance(iterable, Sized) else _Repeatable)(iterable, stage)
    if hasattr(kind, "__anext__"):
        return _AsyncStage(iterable, stage)
    if hasattr(kind, "__aiter__"):
        return _AsyncRepeatable(iterable, stage)
    raise TypeError(f"iterable must be iterable, not {kind.__name__}")


def _programs_file(iterable: Any) -> str | None:
    """The file with its code, unless that is a library's."""
    kind = type(iterable)
    if kind is GeneratorType:
        code = iterable.gi_code
    else:
        methods = (getattr(kind, name, None) for name in ("__next__", "__iter__", "__getitem__"))
        code = getattr(
            locations.python_function(next(filter(None, methods), None)), "__code__", None
        )
    return code.co_filename if code and locations.is_the_programs(code.co_filename) else None


class _Repeatable(Generic[T]):
    """Each `iter()` starts afresh, unless `next()` has begun a pass that is not over."""

    def __init__(self, iterable: Any, stage: Stage) -> None:
        self._iterable, self._stage = iterable, stage
        self._begun: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        begun, self._begun = self._begun, None
        return as_stage(iter(self._iterable), self._stage) if begun is None else begun

    def __next__(self) -> T:
        self._begun = iter(self)
        return next(self._begun)


class _SizedRepeatable(_Repeatable[T]):
    def __len__(self) -> int:
        return len(self._iterable)


class _AsyncRepeatable(Generic[T]):
    def __init__(self, iterable: AsyncIterable[T], stage: Stage) -> None:
        self._iterable, self._stage = iterable, stage

    def __aiter__(self) -> AsyncIterator[T]:
        return _AsyncStage(aiter(self._iterable), self._stage)


def _off_cpu_ns() -> int:
    """Other tasks that compute during an `await` count as the awaiting stage's CPU time."""
    return time.perf_counter_ns() - time.thread_time_ns()


class _AsyncStage(Generic[T]):
    def __init__(self, inner: AsyncIterator[T], stage: Stage) -> None:
        self._inner, self._stage = inner, stage
        self._item = 0
        self._delivered_at: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __aiter__(self) -> AsyncIterator[T]:
        return self

    async def __anext__(self) -> T:
        stage, span = self._stage, None
        if is_recording():
            loop_ns = 0 if self._delivered_at is None else now_ns() - self._delivered_at
            span = enter_stage(stage.get_site(), stage.name, self._item, loop_ns)
        off_cpu = 0 if span is None else _off_cpu_ns()
        try:
            item = await anext(self._inner)
        except BaseException as error:
            if not isinstance(error, StopAsyncIteration):
                add_note(error, stage.name, self._item)
            if span is not None:
                span.__exit__(type(error), error, None)
            raise
        if span is not None:
            span.was_blocked(_off_cpu_ns() - off_cpu)
            span.__exit__(None, None, None)
        self._item += 1
        self._delivered_at = None if span is None else now_ns()
        return item
