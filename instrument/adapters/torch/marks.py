"""`show_in_torch`: our spans, as events of a torch profile that the user runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler as torch_profiler

from _native.recording.observation import Observation
from instrument.adapters.patches import Patches, require
from instrument.adapters.torch.operators import has_legacy_profiler
from instrument.writing.session import Session

_open: dict[int, Any] = {}


def install(profiler: ModuleType, patches: Patches) -> None:
    require(profiler, "_is_profiler_enabled")
    patches.wrap(profiler, "_disable_profiler", _disable)
    patches.on_undo(_end_all)


class _Marks:
    def start(self, span: Observation) -> None:
        # A legacy profiler is `with_torch`'s, which would hand the span back to us.
        if torch_profiler._is_profiler_enabled and not has_legacy_profiler():
            name = span.name.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
            mark = _open[span.id] = _RecordFunctionFast(name)
            mark.__enter__()

    def end(self, span: Observation, context: None) -> None:
        _end(span.id)


def probe_for(sessions: Sequence[Session]) -> _Marks | None:
    return _Marks() if any(session.options.show_in_torch for session in sessions) else None


def _end(id: int) -> None:
    if (mark := _open.pop(id, None)) is not None:
        with contextlib.suppress(RuntimeError):  # it began on a thread that torch does not watch
            mark.__exit__(None, None, None)


def _end_all() -> None:
    for id in reversed(list(_open)):
        _end(id)


def _disable(original: Callable[[], Any]) -> Any:
    """torch writes to freed memory if an event of one profile ends during the next."""
    _end_all()
    return original()
