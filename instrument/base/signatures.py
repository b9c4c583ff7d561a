"""Wrappers that look like what they wrap."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def passing_for(original: Callable[..., Any]) -> Callable[[F], F]:
    """`functools.wraps`, and more: `inspect.getfullargspec` ignores `__wrapped__`."""
    import inspect  # slow, so not before it is needed

    def dress(wrapper: F) -> F:
        functools.update_wrapper(wrapper, original)
        with contextlib.suppress(TypeError, ValueError):  # some built-in functions have none
            vars(wrapper)["__signature__"] = inspect.signature(original)
        return wrapper

    return dress
