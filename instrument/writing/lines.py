"""`with_lines`: the time of each source line of the user's stage code, by line_profiler."""

from __future__ import annotations

import io
import threading
import weakref
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from _native.observation import Observation
from instrument.origins import is_ours, python_function


def line_profiler_class() -> Any:
    try:
        from line_profiler import LineProfiler
    except ImportError as error:
        raise ImportError(
            "with_lines=True needs line_profiler: install pipespan[line_profiler]"
        ) from error
    return LineProfiler


class LineTimer:
    """One profile's line timings. It is on only inside that profile's spans, on any thread."""

    def __init__(self) -> None:
        self._profiler = line_profiler_class()()
        self._added: set[CodeType] = set()
        self._lock = threading.RLock()
        _timers.add(self)

    def add(self, candidate: Callable[..., Any]) -> bool:
        """Time `candidate` if it is the user's Python code."""
        function = python_function(candidate)
        if function is None or is_ours(function.__code__.co_filename):
            return False
        if function.__code__ not in self._added:
            with self._lock:
                self._profiler.add_function(function)
                self._added.add(function.__code__)
        return True

    def switch_on(self) -> None:
        self._profiler.enable_by_count()

    def switch_off(self) -> None:
        self._profiler.disable_by_count()

    def start(self, span: Observation) -> bool:
        timed = sum(self.add(function) for function in getattr(span.stage, "functions", ())) > 0
        if timed:
            self.switch_on()
        return timed

    def end(self, span: Observation, context: bool) -> None:
        if context:
            self.switch_off()

    def table(self) -> str:
        if not any(self._profiler.get_stats().timings.values()):
            return ""
        text = io.StringIO()
        self._profiler.print_stats(stream=text, output_unit=1e-6, stripzeros=True)
        return text.getvalue()


_timers: weakref.WeakSet[LineTimer] = weakref.WeakSet()


def prepare(functions: Iterable[Callable[..., Any]]) -> None:
    """Call before making a generator: line_profiler sees only those made after it has the code."""
    for timer in list(_timers) if _timers else ():
        for function in functions:
            timer.add(function)
