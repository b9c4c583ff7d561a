"""Spans that end on a future or by their handle."""

from __future__ import annotations

from typing import Any

from _native.recording.span import Span, from_handle
from _native.system.errors import pass_on_interrupt

_awaited: dict[object, tuple[Span, Any]] = {}


def end(handle: int) -> None:
    """End the span with this `handle`, if it is still open."""
    if (span := _find(handle)) is not None:
        span.end()


def end_on(handle: int, future: Any) -> Any:
    """`span.end_on(future)` for the span with this `handle`. Returns the future."""
    span = _find(handle)
    return future if span is None else span.end_on(future)


def settle_done_futures() -> None:
    """A future wakes its waiters before its callbacks, so a reader may get here first."""
    for token, (_, future) in list(_awaited.items()):
        if hasattr(future, "done") and future.done():
            _settle(token)


def _find(handle: int) -> Span | None:
    if not isinstance(handle, int):
        raise TypeError(f"handle must be a span's handle, not {type(handle).__name__}")
    return from_handle(handle)


def await_future(span: Span, future: Any) -> None:
    token = object()
    _awaited[token] = (span, future)
    if hasattr(future, "done") and future.done():  # asyncio would wait for the loop's next turn
        _settle(token)
    else:
        future.add_done_callback(lambda _: _settle(token))


def _settle(token: object) -> None:
    if (awaited := _awaited.pop(token, None)) is not None:
        span, future = awaited
        span.settle(*_outcome(future))


def _outcome(future: Any) -> tuple[str, str | None]:
    if hasattr(future, "cancelled") and future.cancelled():
        return "cancelled", None
    try:
        if hasattr(future, "_exception"):  # exception() would silence asyncio's "never retrieved"
            error = future._exception
        elif hasattr(future, "exception"):
            error = future.exception()
        else:
            future.value()  # torch
            error = None
    except Exception as raised:
        pass_on_interrupt(raised)
        error = raised
    return ("ok", None) if error is None else ("error", type(error).__name__)


def decorate(name: str, args: Any, function: Any) -> Any:
    from instrument.api import decorating  # brings in `inspect`, which is slow to import

    return decorating.decorate(name, args, function)
