"""The recording switch and tags, which belong to a thread or task, and carrying them to another."""

from __future__ import annotations

import contextvars
import functools
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, ParamSpec, TypeVar

from _native.journal.writer import MAX_TAGS_BYTES
from _native.recording import ambient, recorder
from _native.system import changes
from _native.system.errors import pass_on_interrupt
from instrument.base import compiling
from instrument.base.signatures import passing_for
from instrument.base.warning import warn_once
from instrument.writing import observers, registry
from instrument.writing.listener import as_json

P = ParamSpec("P")
R = TypeVar("R")


class Setting(NamedTuple):
    """The recording switch and the tags, in a form that pickles."""

    enabled: bool = True
    tags_as_json: bytes | None = None

    @classmethod
    def here(cls) -> Setting:
        return cls(ambient.get().enabled, ambient.get().tags_as_json)


_inherited = Setting()  # in a DataLoader worker, its consumer's


@contextmanager
def recording(flag: bool = True) -> Iterator[None]:
    """Turn profiles and observers off, or on again, for this thread or task. Blocks nest."""
    if compiling.is_tracing():
        yield
        return
    before, under = ambient.get(), _inherited
    recorder.set_ambient(ambient.get().with_enabled(bool(flag)))
    try:
        yield
    finally:
        recorder.set_ambient(ambient.get().with_enabled(_rebased(before, under).enabled))


@contextmanager
def tags(**values: Any) -> Iterator[None]:
    """Label the spans begun inside the block.

    >>> with tags(split="train"), tags(epoch=3):
    ...     current_tags()
    {'split': 'train', 'epoch': 3}
    """
    if compiling.is_tracing():
        yield
        return
    before, under = ambient.get(), _inherited
    merged = {**(before.tags or {}), **values}
    recorder.set_ambient(before.with_tags(merged, _encode(merged)))
    try:
        yield
    finally:
        before = _rebased(before, under)
        recorder.set_ambient(ambient.get().with_tags(before.tags, before.tags_as_json))


def inherit(setting: Setting) -> None:
    """Put `setting` beneath this process's own switch and tags, in place of the last one."""
    global _inherited
    if setting != _inherited:
        under, _inherited = _inherited, setting
        recorder.set_ambient(_rebased(ambient.get(), under))


def _rebased(state: ambient.Ambient, under: Setting) -> ambient.Ambient:
    """`state` arose under an inherited setting, which a block in a generator can outlast."""
    if under is _inherited:
        return state
    was, now = (json.loads(each.tags_as_json or "{}") for each in (under, _inherited))
    merged = dict(now)
    for name, value in (state.tags or {}).items():
        is_own = name not in was or was[name] != _plain(value)
        if is_own or (name in now and now[name] == was[name]):
            merged[name] = value
    enabled = _inherited.enabled if state.enabled == under.enabled else state.enabled
    return state.with_enabled(enabled).with_tags(merged, _encode(merged))


def current_tags() -> dict[str, Any]:
    """The tags in force here."""
    return dict(ambient.get().tags or ())


def is_enabled() -> bool:
    """Would a span begun here reach a profile or an observer?"""
    here = ambient.get()
    return here.enabled and bool(
        registry.covering(here.carried)
        or observers.listening(here.carried.observers if here.carried else ())
    )


def propagate(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, made to run on any thread as if it were called here.

    It keeps this thread's recording switch, tags, observers and `threads="current"` profiles,
    and its spans are children of the current span.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    here = ambient.get()
    parent, carried = recorder.current_span_id(), registry.to_carry(here.carried)

    def enter() -> ambient.Ambient:
        before = ambient.get()
        recorder.set_ambient(here.elsewhere(parent, carried, here.background))
        return before

    @passing_for(fn)
    def propagated(*args: P.args, **kwargs: P.kwargs) -> R:
        before = enter()
        try:
            return fn(*args, **kwargs)
        finally:
            recorder.set_ambient(before)

    @passing_for(fn)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        before = enter()
        try:
            return await fn(*args, **kwargs)  # type: ignore[misc]
        finally:
            recorder.set_ambient(before)

    import inspect

    return awaited if inspect.iscoroutinefunction(fn) else propagated  # type: ignore[return-value]


class Handover:
    """This thread's recording switch, tags and profiles, for work that a stage hands to a producer.

    It pickles, less what belongs to the thread.
    """

    def __init__(self) -> None:
        here = ambient.get()
        self.source, self.change_count = here, changes.count()
        self.ambient = here.elsewhere(0, registry.to_carry(here.carried), True)

    def is_current(self) -> bool:
        return ambient.get() is self.source and changes.count() == self.change_count

    def install(self) -> None:
        """Make the calling thread a producer, for good."""
        if ambient.get() is not self.ambient:
            recorder.set_ambient(self.ambient)

    def run(self, function: Callable[..., R], *args: Any) -> R:
        """Call `function` as a producer, on a thread that is not ours to keep."""

        def installed() -> R:
            self.install()
            return function(*args)

        return contextvars.copy_context().run(installed)

    def __reduce__(self) -> tuple[Any, ...]:
        return _handed_over, (self.ambient.enabled, self.ambient.tags_as_json)


@functools.lru_cache(maxsize=1)  # it comes with every task, and seldom changes
def _handed_over(enabled: bool, tags_as_json: bytes | None) -> Handover:
    handover, tags = Handover(), json.loads(tags_as_json or "null")
    here = ambient.Ambient().with_enabled(enabled).with_tags(tags, tags_as_json)
    handover.ambient = here.elsewhere(0, None, True)
    return handover


def _encode(values: dict[str, Any]) -> bytes | None:
    plain = {name: _plain(value) for name, value in values.items()}
    while len(text := as_json(plain)) > MAX_TAGS_BYTES:
        longest = max(plain, key=lambda name: len(name) + len(str(plain[name])))
        warn_once("tags", f"tags over {MAX_TAGS_BYTES} bytes are cut short in profiles")
        if isinstance(plain[longest], str) and len(plain[longest]) > 16:
            plain[longest] = plain[longest][: len(plain[longest]) // 2]
        else:
            del plain[longest]
    return text if plain else None


def _plain(value: Any) -> Any:
    """What JSON can hold stays as it is; the rest becomes text."""
    if value is None or type(value) in (str, bool):
        return value
    if (type(value) is int and value.bit_length() <= 64) or (
        type(value) is float and math.isfinite(value)
    ):
        return value
    try:
        return str(value)
    except Exception as error:
        pass_on_interrupt(error)
        return f"<{type(value).__name__}>"
