"""Warnings about profiling itself, which must never break the program being profiled."""

import contextlib
import sys
import warnings

from _native.system.errors import pass_on_interrupt
from instrument.base.urls import without_secrets

_given: set[object] = set()


class ProfilingWarning(RuntimeWarning, UserWarning):
    """Part of a profile could not be recorded or read."""


def warn(message: str) -> None:
    """Warn, or print if the program has turned warnings into errors."""
    from instrument.base.text import printable

    message = printable(without_secrets(message))
    try:
        warnings.warn(f"pipespan: {message}", ProfilingWarning, stacklevel=3)
    except ProfilingWarning:
        with contextlib.suppress(Exception):
            print(f"pipespan: {message}", file=sys.stderr)


def warn_once(topic: object, message: str) -> None:
    if topic not in _given:
        _given.add(topic)
        warn(message)


def describe(error: BaseException) -> str:
    """For an error that the caller is about to swallow. One from a signal handler is raised."""
    pass_on_interrupt(error)
    try:
        return f"{type(error).__name__}: {error}"
    except Exception as failure:
        pass_on_interrupt(failure)
        return type(error).__name__


def left_out(what: str, error: Exception) -> None:
    """Another library is not as an adapter knows it."""
    warn_once(("left out", what), f"profiles leave out {what}: {describe(error)}")
