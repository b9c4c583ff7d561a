"""Callbacks at the start and end of spans, whether or not a profile is open."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from _native.recording.observation import Observation
from _native.system import changes
from _native.system.errors import pass_on_interrupt
from instrument.base.warning import describe, warn

SCOPES = ("datapipe", "user", "function", "torch")


class ObservedSpan:
    """A span as an observer sees it. The last three attributes are set when it ends."""

    __slots__ = ("duration_ns", "error", "id", "inputs", "name", "outcome", "scope", "tags")

    def __init__(self, seen: Observation, needs_ids: bool, needs_inputs: bool) -> None:
        self.name: str = seen.name
        self.scope: str = seen.scope
        self.tags: Mapping[str, Any] = dict(seen.tags or ())
        self.id: int = seen.id % (1 << 53) if needs_ids else 0  # as readers get it
        self.inputs: list[Any] = list(seen.inputs or ()) if needs_inputs else []
        self.outcome: str | None = None
        self.error: str | None = None
        self.duration_ns: int | None = None

    def __repr__(self) -> str:
        return f"<span {self.name!r} ({self.scope})>"


class Observer:
    def __init__(
        self,
        on_start: Callable[[ObservedSpan], Any] | None,
        on_end: Callable[[ObservedSpan, Any], Any] | None,
        scopes: frozenset[str],
        sampling: float,
        should_run: Callable[[], Any] | None,
        needs_inputs: bool,
        needs_ids: bool,
    ) -> None:
        import random

        self.on_start, self.on_end, self.should_run = on_start, on_end, should_run
        self.scopes, self.sampling = scopes, sampling
        self.needs_inputs, self.needs_ids = needs_inputs, needs_ids
        self.random = random.Random()  # its own, so that the user's draws stay the same
        self.handle = next(_handles)
        self.removed = self.reported = False

    def start(self, seen: Observation) -> tuple[ObservedSpan, Any] | None:
        """The span and its context, or None if this observer lets the span pass."""
        if self.removed or seen.scope not in self.scopes:
            return None
        if self.sampling < 1 and self.random.random() >= self.sampling:
            return None
        try:
            if self.should_run is not None and not self.should_run():
                return None
            span = ObservedSpan(seen, self.needs_ids, self.needs_inputs)
            return span, None if self.on_start is None else self.on_start(span)
        except Exception as error:
            self._report(error)
            return None

    def end(self, seen: Observation, span: ObservedSpan, context: Any) -> None:
        """Every start gets its end, even if the observer was removed in between."""
        span.outcome, span.error, span.duration_ns = seen.outcome, seen.error, seen.duration_ns
        try:
            if self.on_end is not None:
                self.on_end(span, context)
        except Exception as error:
            self._report(error)

    def _report(self, error: Exception) -> None:
        pass_on_interrupt(error)
        if not self.reported:
            self.reported = True
            warn(f"observer {self.handle} raised {describe(error)}; later errors are not shown")


class _OwnThread(threading.local):
    observers: tuple[Observer, ...] = ()


_handles = itertools.count(1)
_global: dict[int, Observer] = {}
# Weak, so that an observer goes when its thread does.
_thread_local: weakref.WeakValueDictionary[int, Observer] = weakref.WeakValueDictionary()
_own_thread = _OwnThread()


def add_observer(
    on_start: Callable[[ObservedSpan], Any] | None = None,
    on_end: Callable[[ObservedSpan, Any], Any] | None = None,
    *,
    scopes: Iterable[str] | str | None = None,
    sampling: float = 1.0,
    should_run: Callable[[], Any] | None = None,
    needs_inputs: bool = False,
    needs_ids: bool = False,
    thread_local: bool = False,
) -> int:
    """Call `on_start(span)` and then `on_end(span, what on_start returned)` around each span.

    >>> import instrument
    >>> handle = add_observer(lambda span: print("start of", span.name), scopes=["user"])
    >>> with instrument.record_function("step"):
    ...     pass
    start of step
    >>> remove_observer(handle)
    """
    for name, callback in (("on_start", on_start), ("on_end", on_end), ("should_run", should_run)):
        if callback is not None and not callable(callback):
            raise TypeError(f"{name} must be callable, not {type(callback).__name__}")
    if not 0 <= sampling <= 1:
        raise ValueError(f"sampling must be between 0 and 1, not {sampling!r}")
    wanted = frozenset(
        SCOPES if scopes is None else [scopes] if isinstance(scopes, str) else scopes
    )
    if unknown := wanted.difference(SCOPES):
        raise ValueError(f"scopes must be among {SCOPES}, not {sorted(map(repr, unknown))}")

    observer = Observer(on_start, on_end, wanted, sampling, should_run, needs_inputs, needs_ids)
    if thread_local:
        _own_thread.observers = (*of_this_thread(()), observer)
        _thread_local[observer.handle] = observer
        weakref.finalize(observer, changes.announce)
    else:
        _global[observer.handle] = observer
    changes.announce()
    return observer.handle


def remove_observer(handle: int) -> None:
    """Remove an observer, from any thread or from a callback. A second call does nothing."""
    observer = _global.pop(handle, None) or _thread_local.pop(handle, None)
    if observer is not None:
        observer.removed = True
        changes.announce()


def clear_observers() -> None:
    """Remove every observer, those of other threads too."""
    for handle in [*_global, *_thread_local]:
        remove_observer(handle)


def exist() -> bool:
    return bool(_global or _thread_local)


def of_this_thread(carried: tuple[Observer, ...]) -> tuple[Observer, ...]:
    both = dict.fromkeys(_own_thread.observers + carried)
    return tuple(observer for observer in both if not observer.removed)


def listening(carried: tuple[Observer, ...]) -> tuple[Observer, ...]:
    return (*_global.values(), *of_this_thread(carried))


def reseed() -> None:
    for observer in [*_global.values(), *_thread_local.values()]:
        observer.random.seed()
