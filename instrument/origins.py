"""Names and source lines of the user's code, found without running any of it."""

from __future__ import annotations

import functools
import os
import sys
from types import BuiltinFunctionType, FrameType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_PACKAGES = tuple(os.path.join(_ROOT, name, "") for name in ("instrument", "datapipes", "export"))
_LIBRARIES = ("datasets", "torch", "torchdata", "typing", "webdataset")


class StandIn:
    """What an adapter has put in place of the user's method."""

    original: Any


def is_ours(filename: str) -> bool:
    return filename.startswith(_PACKAGES)


def caller() -> str:
    """`file:line` of the innermost frame that is neither pipespan's nor a loading library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        is_ours(frame.f_code.co_filename)
        or str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES
    ):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _unwrapped(function: Any) -> Any:
    for _ in range(100):
        kind = type(function)
        if kind is functools.partial:
            function = function.func
        elif issubclass(kind, StandIn):
            function = function.original
        elif kind is MethodType:
            function = function.__func__
        elif kind is FunctionType and "__wrapped__" in function.__dict__:
            function = function.__dict__["__wrapped__"]
        else:
            break
    return function


def python_function(function: Any) -> FunctionType | None:
    """The Python function that a call of `function` runs, if there is one."""
    function = _unwrapped(function)
    if type(function) is not FunctionType:
        methods = [vars(base) for base in type(function).__mro__]
        # A torch module's `__call__` is torch's own.
        for name in ("forward", "__call__"):
            found = next((each[name] for each in methods if name in each), None)
            if found is not None:
                function = _unwrapped(found)
                break
    return function if type(function) is FunctionType else None


def source_of(function: Any) -> str | None:
    """`file:line` of the definition, unless it is built in or pipespan's."""
    found = python_function(function)
    if found is None or is_ours(found.__code__.co_filename):
        return None
    return f"{found.__code__.co_filename}:{found.__code__.co_firstlineno}"


def name_of(function: Any) -> str:
    """`decode`, `<lambda> train.py:31`, or the class of a callable object."""
    function = _unwrapped(function)
    kind = type(function)
    if kind is FunctionType and function.__name__ == "<lambda>":
        code = function.__code__
        return f"<lambda> {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    if kind in (FunctionType, BuiltinFunctionType, MethodDescriptorType) or issubclass(kind, type):
        return str(function.__name__)
    if kind.__name__ in ("ufunc", "cython_function_or_method", "_lru_cache_wrapper"):
        return str(getattr(function, "__name__", kind.__name__))
    return kind.__name__


def is_users(function: Any) -> bool:
    """False for pipespan's own defaults, which need no mention."""
    found = python_function(function)
    return found is None or not is_ours(found.__code__.co_filename)
