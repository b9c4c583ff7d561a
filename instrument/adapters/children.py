"""How a process that multiprocessing started has died, which only its parent can learn."""

from __future__ import annotations

import contextlib
import os
import resource
import sys
from types import ModuleType
from typing import Any

from instrument.adapters.patches import Method, Patches
from instrument.base.weak_maps import WeakMap
from instrument.reading.tallies import DIED
from instrument.writing import registry

_sent: WeakMap[Any, int] = WeakMap()  # by the parent itself


def install(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.Popen, "poll", _poll)
    patches.wrap(module.Popen, "_send_signal", _send_signal)


def from_server(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.Popen, "poll", _poll)


def look_for_deaths(session: object) -> None:
    """Of children that the program has not waited for. They are left for it to find."""
    if sys.platform == "linux":
        for child in list(getattr(sys.modules["multiprocessing.process"], "_children", ())):
            with contextlib.suppress(ChildProcessError, AttributeError):
                flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
                if ended := os.waitid(os.P_PID, child._popen.pid, flags):
                    sign = 1 if ended.si_code == os.CLD_EXITED else -1
                    _note(child._popen, sign * ended.si_status, 0)


def _poll(original: Method, child: Any, *args: Any, **kwargs: Any) -> Any:
    if child.returncode is not None:
        return original(child, *args, **kwargs)
    before = _peak_of_children()
    if status := original(child, *args, **kwargs):
        peak = _peak_of_children()
        _note(child, status, peak if peak > before else 0)
    return status


def _send_signal(original: Method, child: Any, number: int) -> Any:
    _sent[child] = number
    return original(child, number)


def _note(child: Any, status: int, peak: int) -> None:
    if status and -status != _sent.get(child):
        registry.put_tally(f"{DIED}{child.pid}", (status, peak))


def _peak_of_children() -> int:
    """The most memory that any child had which has been waited for."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit
