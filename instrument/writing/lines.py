"""`with_lines`: the time of each source line of the user's stage code, by line_profiler."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CodeType
from typing import Any

from _native.journal import tally_rows
from _native.journal.writer import Journal
from _native.recording.observation import Observation
from _native.stages import running
from _native.system.locking import BoundedWait, HeldUp
from instrument.base.locations import is_ours, python_function

EVERY_LINE = "every line:"  # begins the names of its tally_rows

wanted = False  # by any open profile


def follow(sessions: Iterable[Any]) -> None:
    global wanted
    wanted = any(session.lines is not None for session in sessions)


def store(session: Any) -> None:
    if session.lines is not None:
        session.lines.store()


def line_profiler_class() -> Any:
    try:
        from line_profiler import LineProfiler
    except ImportError as error:
        raise ImportError(
            "with_lines=True needs line_profiler: install pipespan[line_profiler]"
        ) from error
    return LineProfiler


class LineTimer:
    """One profile's line timings. It is on only inside that profile's spans, on any thread.

    They go into the last of `journals`. A child process may end at any time, and so stores often.
    """

    def __init__(self, profile: str, journals: dict[str, Journal], in_child: bool) -> None:
        self._profile, self._journals, self._in_child = profile, journals, in_child
        self._profiler = line_profiler_class()()
        self._added: set[CodeType] = set()
        self._stored: dict[str, tuple[int, int]] = {}
        self._lock = threading.RLock()
        self._lock_if_free = BoundedWait(self._lock)
        _timers.add(self)

    def add(self, candidate: Callable[..., Any]) -> bool:
        """Time `candidate` if it is the user's Python code."""
        function = python_function(candidate)
        if function is None or is_ours(function.__code__.co_filename):
            return False
        if function.__code__ not in self._added:
            with suppress(HeldUp), self._lock_if_free:
                self._profiler.add_function(function)
                self._added.add(function.__code__)
        return True

    def switch_on(self) -> None:
        self._profiler.enable_by_count()

    def switch_off(self) -> None:
        self._profiler.disable_by_count()
        self._store_if_due()

    def start(self, span: Observation) -> bool:
        timed = sum(self.add(function) for function in getattr(span.stage, "functions", ())) > 0
        if timed:
            self.switch_on()
        return timed

    def end(self, span: Observation, context: bool) -> None:
        if context:
            self.switch_off()
        else:
            self._store_if_due()

    def _store_if_due(self) -> None:
        if self._in_child and not running.is_in_a_stage():
            with suppress(HeldUp), self._lock_if_free:
                self.store()

    def store(self) -> None:
        """Add what is new to the journal."""
        with self._lock:
            journal = next(reversed(self._journals.values()), None)
            if journal is None or not self._added:
                return
            stats = self._profiler.get_stats()
            for (file, first, function), lines in stats.timings.items():
                for number, hits, time in lines:
                    name = f"{EVERY_LINE}{self._profile}:{number}:{first}:{function}:{file}"
                    ns, before = round(time * stats.unit * 1e9), self._stored.get(name, (0, 0))
                    tally_rows.add_to_process(journal, name, (hits - before[0], ns - before[1]))
                    self._stored[name] = hits, ns


_timers: weakref.WeakSet[LineTimer] = weakref.WeakSet()


def prepare(functions: Iterable[Callable[..., Any]]) -> None:
    """Call before making a generator: line_profiler sees only those made after it has the code."""
    for timer in list(_timers) if _timers else ():
        for function in functions:
            timer.add(function)
