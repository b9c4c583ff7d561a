"""Names and source lines of the user's code, found without running any of it."""

from __future__ import annotations

import functools
import os
import sys
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
)
from typing import Any

import _native
from _native.lines import codes
from _native.system.errors import pass_on_interrupt
from instrument.base import installed

ROOT = os.path.dirname(os.path.abspath(_native.__path__[0]))  # the folder that has our packages
_PACKAGES = tuple(os.path.join(ROOT, name, "") for name in ("instrument", "datapipes", "export"))
_NATIVE_STAND_IN = "_native.adapters.interception", "TimedMethod"  # by name, as it is loaded late
LONGEST_LINE = 160
_LIBRARIES = ("datasets", "grain", "torch", "torchdata", "typing", "webdataset")


class StandIn:
    """What an adapter has put in place of the user's method."""

    original: Any


def is_stand_in(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, StandIn) or (kind.__module__, kind.__name__) == _NATIVE_STAND_IN


def is_ours(filename: str) -> bool:
    return filename.startswith(_PACKAGES)


def foreign_beginnings() -> tuple[str, ...]:
    """How the names of pipespan's, Python's and installed packages' files begin.

    The line tracer is told whenever that changes, as a program may add to `sys.path`.
    """
    return _foreign_beginnings(*[entry for entry in sys.path if type(entry) is str])


@functools.lru_cache(maxsize=1)
def _foreign_beginnings(*path: str) -> tuple[str, ...]:
    import site

    folders = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
    found = [*_PACKAGES, *(os.path.join(folder, "") for folder in folders), "<frozen "]
    found += [each for entry in path for each in installed.beginnings_in(entry)]
    beginnings = tuple(dict.fromkeys(found))
    codes.set_foreign(beginnings)
    return beginnings


def is_the_programs(filename: str) -> bool:
    return not filename.startswith(foreign_beginnings())


def source_line(filename: str, number: int) -> str:
    """As it may be stored: with no string or comment. Empty if the file cannot be read."""
    return indented_line(filename, number).strip()[:LONGEST_LINE]


def indented_line(filename: str, number: int) -> str:
    lines = _bare_lines(tuple(lines_of(filename)))
    return lines[number - 1] if 0 < number <= len(lines) else ""


def lines_of(filename: str) -> list[str]:
    """linecache would swallow a `TimeoutError` from a signal handler, so it reads no file here."""
    import linecache
    import tokenize

    if filename not in linecache.cache:  # a notebook's cells are there
        try:
            with tokenize.open(filename) as file:
                lines, found = file.readlines(), os.fstat(file.fileno())
        except (OSError, SyntaxError, ValueError) as error:
            pass_on_interrupt(error)
            return []
        linecache.cache[filename] = found.st_size, found.st_mtime, lines, filename
    return linecache.getlines(filename)


@functools.lru_cache(maxsize=16)
def _bare_lines(lines: tuple[str, ...]) -> list[str]:
    """Of the whole file, as a line alone does not show that it lies within a string."""
    from _native.lines.literals import without_literals

    return without_literals("".join(lines)).split("\n")


def programs_frame(innermost: FrameType) -> FrameType:
    """The first frame of the program's own from there outwards, if there is one."""
    frame: FrameType | None = innermost
    while frame is not None and not is_the_programs(frame.f_code.co_filename):
        frame = frame.f_back
    return frame or innermost


def name_and_source(code: CodeType) -> tuple[str, str]:
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return name, f"{code.co_filename}:{code.co_firstlineno}"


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
        elif is_stand_in(function):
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
