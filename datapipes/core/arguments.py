"""Checks that make a bad argument fail where the pipe is built, under its own name."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
S = TypeVar("S")
# True while pipespan asks for a length itself: no warning, and nothing that a pass has learnt.
asking_quietly: ContextVar[bool] = ContextVar("asking_quietly", default=False)


class BadCount(ValueError, AssertionError):
    """A ValueError; torch raises AssertionError for these, and code may catch that."""


def count(name: str, value: Any, least: int | None = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if least is not None and number < least:
        raise BadCount(f"{name} must be at least {least}, not {number}")
    return number


def amount(name: str, value: Any) -> float:
    if not hasattr(type(value), "__float__"):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= value < float("inf"):
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return float(value)


def choice(name: str, value: S, choices: Iterable[object]) -> S:
    if value not in (choices := tuple(choices)):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; not {value!r}")
    return value


def iterable(name: str, value: S) -> S:
    if not hasattr(type(value), "__iter__") and not hasattr(type(value), "__getitem__"):
        raise TypeError(f"{name} must be iterable, not {type(value).__name__}")
    return value


def pipes(name: str, values: tuple[S, ...], kind: type, least: int = 1) -> tuple[S, ...]:
    if len(values) < least:
        raise ValueError(f"{name} must hold at least one {kind.__name__}")
    for value in values:
        if not isinstance(value, kind):
            raise TypeError(f"{name} must all be {kind.__name__}s, not {type(value).__name__}")
    return values


def function(name: str, value: F, takes: int | None = None) -> F:
    """`value`, if it is callable, and with `takes` positional arguments where that can be known."""
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
    if takes is not None and not _accepts(value, takes):
        called = getattr(value, "func", value) if type(value) is functools.partial else value
        named = type(called) in (FunctionType, MethodType, BuiltinFunctionType, type)
        raise ValueError(
            f"{name} must accept {takes} positional argument{'s' * (takes != 1)} and need no "
            f"others, which {(called if named else type(called)).__name__} does not"
        )
    return value


def _accepts(value: Any, takes: int) -> bool:
    """Without `inspect` where that can be: it takes 10 ms to import."""
    keywords: dict[str, Any] = {}
    while type(value) is not FunctionType:
        if type(value) is functools.partial:
            value, takes, keywords = value.func, takes + len(value.args), value.keywords | keywords
        elif type(value) is MethodType:
            value, takes = value.__func__, takes + 1
        elif type(method := _member(type(value), "__call__")) is FunctionType or (
            type(value) is type and type(method := _member(value, "__init__")) is FunctionType
        ):
            value, takes = method, takes + 1
        else:
            return type(value) is not BuiltinFunctionType or _binds(value, takes, keywords)
    if keywords:
        return _binds(value, takes, keywords)
    code = value.__code__
    fewest = code.co_argcount - len(value.__defaults__ or ())
    too_many = takes > code.co_argcount and not code.co_flags & 0x04  # no *args
    return not (
        takes < fewest or too_many or code.co_kwonlyargcount > len(value.__kwdefaults__ or ())
    )


def _member(kind: type, name: str) -> Any:
    """`getattr` could run the user's code."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def _binds(function: Any, takes: int, keywords: dict[str, Any]) -> bool:
    import inspect

    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(takes), **keywords)
    except ValueError:  # it has no signature
        return True
    except TypeError:
        return False
    return True


def length_of(source: Any, pipe: object) -> int:
    """`len(source)`, or a TypeError that names `pipe`."""
    if not hasattr(type(source), "__len__"):
        raise no_length(pipe)
    return len(source)


def length_if_any(source: Any) -> int | None:
    token = asking_quietly.set(True)
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None
    finally:
        asking_quietly.reset(token)


def no_length(pipe: object) -> TypeError:
    return TypeError(f"{type(pipe).__name__} instance doesn't have valid length")
