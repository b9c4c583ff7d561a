"""`record_function` as a decorator. The wrapper is the same kind of function as the original."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from _native.recording import ambient
from _native.recording.span import Span, enter
from _native.stages.running import is_recording
from instrument.base import compiling
from instrument.base.signatures import passing_for
from instrument.writing import lines, registry

Function = Callable[..., Any]
Opener = Callable[[tuple[Any, ...], dict[str, Any]], Span]


def decorate(name: str, args: Any, function: Function) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate(name, args, function.__func__))
    if not callable(function):
        raise TypeError(f"record_function can decorate functions, not {type(function).__name__}")

    may_await = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)

    def open_span(positional: tuple[Any, ...], named: dict[str, Any]) -> Span:
        return enter("function", name, args, (*positional, *named.values()), may_await)

    wrap = _wrap_function
    if inspect.isasyncgenfunction(function):
        wrap = _wrap_async_generator
    elif inspect.iscoroutinefunction(function):
        wrap = _wrap_coroutine
    elif inspect.isgeneratorfunction(function):
        wrap = _wrap_generator
    return passing_for(function)(wrap(function, open_span))


class _Entered:
    """A `with` block for a span whose block has been entered already."""

    __slots__ = ("span",)

    def __init__(self, span: Span) -> None:
        self.span = span

    def __enter__(self) -> Span:
        return self.span

    def __exit__(self, *error: Any) -> None:
        self.span.__exit__(*error)


_NOTHING = nullcontext()


def _lines(function: Function) -> AbstractContextManager[None]:
    return _time_lines(function) if lines.wanted and ambient.get().enabled else _NOTHING


@contextmanager
def _time_lines(function: Function) -> Iterator[None]:
    sessions = registry.covering(ambient.get().carried)
    timers = [s.lines for s in sessions if s.lines is not None and s.lines.add(function)]
    for timer in timers:
        timer.switch_on()
    try:
        yield
    finally:
        for timer in timers:
            timer.switch_off()


def _wrap_function(function: Function, open_span: Opener) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if compiling.is_tracing() or not is_recording():
            return function(*args, **kwargs)
        with _Entered(open_span(args, kwargs)), _lines(function):
            return function(*args, **kwargs)

    return wrapper


def _wrap_coroutine(function: Function, open_span: Opener) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _Entered(open_span(args, kwargs)), _lines(function):
            return await function(*args, **kwargs)

    return wrapper


def _wrap_generator(function: Function, open_span: Opener) -> Function:
    """One span, whose clock stops while the consumer has the turn."""

    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if compiling.is_tracing():
            return (yield from function(*args, **kwargs))
        with _Entered(open_span(args, kwargs)) as span:
            with _lines(function):
                generator = function(*args, **kwargs)
            resume, value = generator.send, None
            while True:
                try:
                    with _lines(function):
                        item = resume(value)
                except StopIteration as stop:
                    return stop.value
                span.suspend()
                try:
                    resume, value = generator.send, (yield item)
                except GeneratorExit:
                    span.resume()
                    generator.close()
                    raise
                except BaseException as error:
                    resume, value = generator.throw, error
                span.resume()

    return wrapper


def _wrap_async_generator(function: Function, open_span: Opener) -> Function:
    """A span for each item, as the task that takes the next one may be another."""

    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with _lines(function):
            generator = function(*args, **kwargs)
        resume, value = generator.asend, None
        while True:
            try:
                with _Entered(open_span(args, kwargs)), _lines(function):
                    item = await resume(value)
            except StopAsyncIteration:
                return
            try:
                resume, value = generator.asend, (yield item)
            except GeneratorExit:
                await generator.aclose()
                raise
            except BaseException as error:
                resume, value = generator.athrow, error

    return wrapper
