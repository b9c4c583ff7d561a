"""Warnings about profiling itself, which must never break the program being profiled."""

import contextlib
import sys
import warnings

_given: set[object] = set()


class ProfilingWarning(RuntimeWarning, UserWarning):
    """Part of a profile could not be recorded or read."""


def warn(message: str) -> None:
    """Warn, or print if the program has turned warnings into errors."""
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
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
