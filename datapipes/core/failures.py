"""A sample that has failed, on its way to whatever passes over it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from _native.stages import tallies
from _native.system.errors import pass_on_interrupt
from instrument.base.portable import portable
from instrument.base.text import printable
from instrument.base.topology import SKIPPED
from instrument.base.urls import without_secrets
from instrument.stage import Stage

Kinds = tuple[type[Exception], ...]
LONGEST_KEY, LONGEST_MESSAGE = 200, 300


class Failed:
    def __init__(self, key: str | None, error: BaseException) -> None:
        self.key, self.error = key, error

    def __reduce__(self) -> tuple[Any, ...]:
        from datapipes.core.remote_errors import Failure

        return _received, (self.key, Failure(self.error))


def _received(key: str | None, failure: Any) -> Failed:
    return Failed(key, failure.error)


def key_of(item: Any) -> str | None:
    """What names a sample: itself, the name that it is paired with, or webdataset's key."""
    if type(item) is tuple and item:
        item = item[0]
    elif isinstance(item, Mapping):
        item = item.get("__key__")
    if isinstance(item, str | os.PathLike) or hasattr(type(item), "__index__"):
        return (
            printable(without_secrets(str(item))[:LONGEST_KEY])
            if not getattr(item, "ndim", 0)
            else None
        )
    return None


class Catching:
    """`function`, which gives a `Failed` in place of those errors, and passes one on."""

    def __init__(self, function: Callable[[Any], Any], kinds: Kinds) -> None:
        self.function, self.kinds = function, kinds

    def __call__(self, item: Any) -> Any:
        if type(item) is Failed:
            return item
        try:
            return self.function(item)
        except self.kinds as error:
            pass_on_interrupt(error)
            return Failed(key_of(item), error)

    def __reduce__(self) -> tuple[Any, ...]:
        return Catching, (portable(self.function), self.kinds)


def catching(function: Callable[[Any], Any], kinds: Kinds) -> Callable[[Any], Any]:
    return Catching(function, kinds) if kinds else function


def failed(key: str, error: Exception, kinds: Kinds) -> Failed:
    """For a reader, which raises unless a later stage passes over such errors."""
    if (cause := sys.exc_info()[1]) is not error:
        error.__cause__ = cause
    if not isinstance(error, kinds):
        raise error
    return Failed(printable(without_secrets(key)), error)


class Allowance:
    """How many more samples one pass may pass over."""

    def __init__(self, limit: int, stage: Stage) -> None:
        self.limit, self.stage, self.count = limit, stage, 0

    def spend(self, sample: Failed) -> None:
        import logging

        self.count += 1
        key, log = sample.key or "with no key", logging.getLogger("pipespan")
        if self.count > self.limit:
            log.error("sample %s fails too, and skip_errors allows only %d", key, self.limit)
            raise sample.error
        message = printable(without_secrets(str(sample.error))[:LONGEST_MESSAGE])
        log.warning("skipped sample %s: %s: %s", key, type(sample.error).__name__, message)
        tallies.add(self.stage, SKIPPED, [1], sample.key or "")
