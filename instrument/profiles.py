"""The Profile: starting and stopping it, and the questions that it answers."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from typing import IO, TYPE_CHECKING, Any

from instrument import adapters
from instrument.api import spans
from instrument.base import hooks
from instrument.base.warning import describe, warn_once
from instrument.writing import bounds, lines, registry
from instrument.writing.options import Options
from instrument.writing.session import Session

if TYPE_CHECKING:
    from instrument.analysis.averages import Average, Averages
    from instrument.analysis.events import Event, Events
    from instrument.analysis.stages import StageRow
    from instrument.diagnosis.metrics import Meter, Reading
    from instrument.diagnosis.results import Diagnosis, Window
    from instrument.reading.capture import Capture

StrPath = str | os.PathLike[str]


class Profile:
    """The spans begun while it was enabled, on every thread and in every child process.

    >>> import instrument
    >>> prof = instrument.profile()
    >>> for _ in range(2):
    ...     with prof, instrument.record_function("step"):
    ...         pass
    >>> [(row.key, row.count) for row in prof.key_averages()]
    [('step', 2)]

    docs/profiling.md describes the options. It can be read while it runs, and it pickles.
    """

    _meter: Meter | None = None
    _shared_id: str | None = None  # processes with the same one take turns at the same files

    def __init__(
        self,
        enabled: bool = True,
        *,
        directory: StrPath | None = None,
        schedule: Callable[[int], Any] | None = None,
        on_trace_ready: Callable[[Profile], object] | None = None,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - set(Options._fields):
            raise TypeError(f"profile() has no option {', '.join(sorted(unknown))}")
        for name, callback in (("schedule", schedule), ("on_trace_ready", on_trace_ready)):
            if callback is not None and not callable(callback):
                raise TypeError(f"{name} must be callable, not {type(callback).__name__}")
        if directory is not None and not isinstance(directory, str | os.PathLike):
            raise TypeError(f"directory must be a path, not {type(directory).__name__}")
        self.enabled = bool(enabled)
        self.options = Options(**options).checked()
        self.step_num = 0
        self._directory = directory
        self._schedule, self._on_trace_ready = schedule, on_trace_ready
        self._lock = threading.RLock()
        self._entered = self._recording = self._window_done = False
        self._session: Session | None = None
        self._capture: Capture | None = None
        self._events: Events | None = None
        self._windows: list[str] = []
        self._lines = ""
        self._read_only = False

    @classmethod
    def from_capture(cls, capture: Capture, lines: str = "") -> Profile:
        """A finished profile over stored data."""
        profile = cls()
        profile._capture, profile._lines, profile._read_only = capture, lines, True
        return profile

    def __enter__(self) -> Profile:
        return self.enable()

    def __exit__(self, *error: object) -> None:
        self.disable()

    def __reduce__(self) -> tuple[Any, ...]:
        return Profile.from_capture, (self.capture(), self._lines)

    def enable(self) -> Profile:
        """Begin a section. Sections add up."""
        with self._lock:
            if self._read_only:
                raise RuntimeError("a profile that was loaded cannot record")
            if self._entered:
                raise RuntimeError("this profile is enabled already; open another to nest them")
            if self.enabled:
                adapters.check(self.options)
                if self._action().startswith("RECORD"):
                    self._start()
                self._entered = True
        return self

    def disable(self) -> Profile:
        """End the section, if one is open."""
        with self._lock:
            window_open = self._recording
            self._entered = False
            self._stop()
        if window_open and self._on_trace_ready is not None:
            self._on_trace_ready(self)
        return self

    start, stop = enable, disable

    def step(self) -> None:
        """Move the `schedule` on. Each window replaces the last, after `on_trace_ready(self)`."""
        with self._lock:
            was, self.step_num = self._action(), self.step_num + 1
            record = self._entered and self._action().startswith("RECORD")
            ready = self._recording and (was == "RECORD_AND_SAVE" or not record)
            if ready:
                self._stop()
                self._window_done = True
        if ready and self._on_trace_ready is not None:
            self._on_trace_ready(self)
        with self._lock:
            if record and self._entered and not self._recording:
                self._start()

    def _action(self) -> str:
        return "RECORD" if self._schedule is None else str(self._schedule(self.step_num).name)

    def _start(self) -> None:
        if self._session is None or self._window_done or self._session.pid != os.getpid():
            self._session = Session.create(self.options, self._directory, self._shared_id)
            self._window_done = False
        self._capture = self._events = None
        registry.start(self._session)
        self._recording = True
        adapters.tell(hooks.section_started, self._session)

    def _stop(self) -> None:
        if self._recording and self._session is not None:
            self._recording = False
            spans.settle_done_futures()
            try:
                adapters.tell(hooks.section_stopping, self._session)
            finally:
                registry.stop(self._session)
            if self._schedule is not None:
                self._windows[:] = dict.fromkeys([*self._windows, self._session.id])
                bounds.drop_old_windows(self._windows, self._session)

    @property
    def directory(self) -> str | None:
        """The run directory, once recording has begun."""
        return None if self._session is None else self._session.directory

    def capture(self) -> Capture:
        """The totals and spans as of now, for exporters. Once stopped, it is read only once."""
        from instrument.reading.capture import Capture
        from instrument.reading.runs import capture_session

        with self._lock:
            if self._capture is not None:
                return self._capture
            if self._session is None:
                return Capture([])
            spans.settle_done_futures()
            if self._recording:
                lines.store(self._session)
            capture = capture_session(self._session)
            if not self._recording:
                for process in capture.processes:  # it is finished, whatever other threads do
                    process.waits = ()
                self._capture = capture
            return capture

    @property
    def dropped(self) -> int:
        """Spans that the totals count but the journal has lost."""
        return self.capture().dropped

    def events(self) -> Events:
        """Every span, in start order."""
        from instrument.analysis.events import Events

        with self._lock:
            events = Events(self.capture()) if self._events is None else self._events
            if self._capture is not None:
                self._events = events
            return events

    @property
    def function_events(self) -> Events:
        return self.events()

    @property
    def process_global_function_events(self) -> list[list[Event]]:
        """The events, a list for each thread."""
        return self.events().by_thread()

    def key_averages(
        self, group_by_input_shape: bool = False, group_by_stack_n: int = 0
    ) -> Averages:
        """A row for each name; `.table()` formats them."""
        from instrument.analysis.averages import key_averages

        return key_averages(self.capture(), group_by_input_shape, group_by_stack_n)

    def table(self, sort_by: str | None = None, row_limit: int = 100, **layout: Any) -> str:
        return self.key_averages().table(sort_by, row_limit, **layout)

    def total_average(self) -> Average:
        return self.key_averages().total_average()

    @property
    def self_cpu_time_total(self) -> float:
        return self.key_averages().self_cpu_time_total

    def __str__(self) -> str:
        return self.report()

    def stages(self) -> list[StageRow]:
        """A row for each stage, in the order in which they were built."""
        from instrument.analysis.stages import StageRow

        return [StageRow.of(stage) for stage in self.capture().catalog.stages]

    def diagnose(self) -> Diagnosis:
        """Whether the loop is starved, by what, and what a change would gain."""
        from instrument.diagnosis.notebook import ShownDiagnosis

        return ShownDiagnosis(self.capture())

    def _repr_html_(self) -> str:
        from instrument.diagnosis.notebook import ShownDiagnosis

        return ShownDiagnosis(self.capture())._repr_html_()

    def metrics(self) -> dict[str, float]:
        """Numbers for a logger, of the time since the last call. docs/watching.md lists them.

        >>> import instrument
        >>> with instrument.profile() as prof:
        ...     items = list(instrument.iterate(range(3)))
        >>> prof.metrics()["pipespan/steps"], prof.metrics()["pipespan/steps"]
        (3.0, 0.0)
        """
        if self._meter is None:
            from instrument.diagnosis.metrics import Meter

            self._meter = Meter()
        return self._read(self._meter).flat()

    def _read(self, meter: Meter) -> Reading:
        from instrument.diagnosis.metrics import Reading, reading_of

        try:
            if self._session is not None:
                return meter.read(self._session)
            if self._read_only and not meter.has_read:
                meter.has_read = True
                return reading_of(self.capture().processes)
        except Exception as error:
            warn_once("metrics", f"the metrics are empty: {describe(error)}")
        return Reading()

    def history(self) -> list[Window]:
        """How the wait of the loop that waited longest went, in windows of time."""
        return self.diagnose().history()

    def report(self) -> str:
        """The diagnosis on one screen."""
        from instrument.diagnosis.report import report

        return report(self.capture())

    def dump_string(self) -> str:
        """The table of `with_lines`; "" when nothing ran."""
        from instrument.analysis.every_line import table

        return self._lines or table(self.capture().processes)

    def export_chrome_trace(self, path: StrPath | IO[Any]) -> None:
        from export import to_chrome_trace

        to_chrome_trace(self, path)


_enabled: list[Profile] = []


def enable(**options: Any) -> Profile:
    """Start a profile and return it."""
    profile = Profile(**options).enable()
    _enabled.append(profile)
    return profile


def disable() -> Profile | None:
    """Stop the latest profile that `enable()` started, and return it; None if there is none."""
    while _enabled:
        profile = _enabled.pop()
        if profile._entered or not profile.enabled or not any(p._entered for p in _enabled):
            return profile.disable()
    return None


def load(path: StrPath | Iterable[StrPath], *more: StrPath) -> Profile:
    """The profile in one or more run directories, and in those under them.

    The run may be finished, still going or crashed. It is read as it stands now.
    """
    from instrument.reading.runs import capture_directories

    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not paths and not more:
        raise ValueError("path names no run directory")
    return Profile.from_capture(capture_directories(os.fspath(each) for each in [*paths, *more]))
