"""`with_torch` and `use_cuda`: when each thread's operators are taken, and for which profiles.

Only a thread itself can start and stop its profiler. So the thread that enables a profile is
tapped for the whole section, and any other for as long as it is in a stage or decorated function.
"""

from __future__ import annotations

import importlib
import re
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from _native.recording import ambient
from _native.recording.observation import Observation
from _native.system.clock import now_ns
from instrument.adapters.patches import Patches, require
from instrument.adapters.torch import device, nesting
from instrument.adapters.torch.operators import Operator, Tap
from instrument.base.warning import describe, warn_once
from instrument.writing import registry
from instrument.writing.session import Session

_RPC = re.compile(r"rpc_\w+#.*\(.* -> .*\)")
_TAKEN = "torch's profiler is running on this thread, so with_torch leaves its operators to it"


class _Section(NamedTuple):
    session: Session
    since: int
    thread: int
    operators: list[Operator]


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.tap = Tap()
        self.audience: list[_Section] = []  # whom the tap runs for
        self.in_span = False
        self.gave_way_at = 0


_sections: dict[str, _Section] = {}
_here = _ThisThread()


def install(profiler: ModuleType, patches: Patches) -> None:
    core = importlib.import_module("torch._C")
    require(core._autograd, "_enable_profiler_legacy", "_disable_profiler_legacy", "_profiler_type")
    require(core._profiler, "ProfilerConfig", "_ExperimentalConfig", "_RecordFunctionFast")
    legacy = importlib.import_module("torch.autograd.profiler_legacy")
    patches.wrap(profiler, "_prepare_profiler", _give_way)
    patches.wrap(profiler, "_enable_profiler", _give_way)
    patches.wrap(legacy, "_enable_profiler_legacy", _give_way)
    device.install(patches)
    patches.on_undo(device.release)


def begin_section(session: Session) -> None:
    if session.options.with_torch or session.options.use_cuda:
        _sections[session.id] = _Section(session, now_ns(), threading.get_ident(), [])
        _stop_tap()
        _start_tap()


def finish_section(session: Session) -> None:
    section = _sections.pop(session.id, None)
    if section is None:
        return
    if section.thread != threading.get_ident():
        session.warn_once(
            "torch thread",
            "with_torch loses the operators of the thread that enabled the profile, and leaves "
            "torch's profiler running there, unless the same thread disables it",
        )
    _stop_tap()
    try:
        operators = list(section.operators)
        if session.options.use_cuda:
            operators = device.timed(operators)
        nesting.write(session, operators)
    finally:
        if not any(each.session.options.use_cuda for each in list(_sections.values())):
            device.release()
        _start_tap()


def _start_tap() -> None:
    covering = registry.covering(ambient.get().carried) if _here.in_span else []
    audience = [
        section
        for section in list(_sections.values())
        if section.thread == threading.get_ident() or section.session in covering
    ]
    if not audience:
        _here.tap = Tap()  # forget the operators that never ended
    # Never again after a user's profiler: torch crashes if its spans end under ours.
    if all(section.since < _here.gave_way_at for section in audience):
        return
    options = [section.session.options for section in audience]
    if _here.tap.start(any(o.record_shapes for o in options), any(o.use_cuda for o in options)):
        _here.audience = audience
    else:
        _note_taken()


def _stop_tap() -> None:
    audience, _here.audience = _here.audience, []
    # Under this profiler torch times RPCs itself; they have a span of ours already.
    operators = [each for each in _here.tap.stop() if not _RPC.fullmatch(each.name)]
    for section in audience:
        section.operators.extend(each for each in operators if each.start >= section.since)


def _note_taken() -> None:
    _here.gave_way_at = now_ns()
    for section in list(_sections.values()):
        section.session.warn_once("torch taken", _TAKEN)


def _give_way(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The user starts a torch profiler, and a thread can have only one."""
    if _here.tap.running:
        _stop_tap()
        if _here.tap.inside_operator:
            _start_tap()
            raise RuntimeError(
                "torch's profiler cannot start inside a torch record_function that "
                "with_torch=True is timing. Use show_in_torch=True in place of with_torch."
            )
        _note_taken()
    return original(*args, **kwargs)


class _Visit:
    """Taps the thread for the length of one span."""

    def __init__(self) -> None:
        self._thread: int | None = threading.get_ident()
        _here.in_span = True
        _attempt(_start_tap)

    def end(self) -> None:
        if self._thread == threading.get_ident():
            self._thread, _here.in_span = None, False
            _attempt(_stop_tap)
            _attempt(_start_tap)  # for a section begun inside the span


class _OtherThreads:
    """Leaves out user spans: one from `begin` may never end on this thread."""

    def start(self, span: Observation) -> _Visit | None:
        is_call = span.stage is not None or span.scope == "function"
        return _Visit() if is_call and not (_here.in_span or _here.tap.running) else None

    def end(self, span: Observation, visit: _Visit | None) -> None:
        if visit is not None:
            visit.end()


def _attempt(action: Callable[[], None]) -> None:
    try:
        action()
    except Exception as error:
        warn_once("torch events", f"torch's operators were not recorded: {describe(error)}")


def probe_for(sessions: Sequence[Session]) -> _OtherThreads | None:
    asked = any(each.options.with_torch or each.options.use_cuda for each in sessions)
    return _OtherThreads() if asked else None


def after_fork() -> None:
    """A child's operators would pile up in its copy of the tap, which nobody reads."""
    _sections.clear()
    _here.audience, _here.in_span = [], False
    _here.tap.discard()
    device.abandon()
