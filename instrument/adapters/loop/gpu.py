"""Whether the GPU still had work while the loop waited for data.

An event is reached when the GPU has done all that came before it. So the time between one that is
recorded as a wait begins and one that is recorded as it ends is the time that the GPU was idle.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable
from typing import Any

from _native.recording import ambient
from _native.stages import running
from _native.system.clock import now_ns
from instrument.stage import Stage
from instrument.writing import registry

_unread: collections.deque[tuple[Stage, int, Any, Any]] = collections.deque(maxlen=256)


def is_in_use() -> bool:
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return is_initialized is not None and bool(is_initialized())


def begin_check(stage: Stage) -> Callable[[], None] | None:
    """A function for the end of the wait, if a profile has `check_gpu`. Neither one blocks."""
    if not is_in_use():
        return None
    if not any(each.options.check_gpu for each in registry.covering(ambient.get().carried)):
        return None
    cuda = sys.modules["torch.cuda"]
    if cuda.is_current_stream_capturing():
        return None
    while _unread and _unread[0][3].query():
        waiter, waited_ns, before, after = _unread.popleft()
        idle_ns = min(waited_ns, round(before.elapsed_time(after) * 1e6))
        running.add(waiter, gpu_checked_ns=waited_ns, gpu_idle_ns=idle_ns)
    stream = cuda.current_stream()
    before, after = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    before.record(stream)
    start = now_ns()

    def end() -> None:
        after.record(stream)
        _unread.append((stage, now_ns() - start, before, after))

    return end
