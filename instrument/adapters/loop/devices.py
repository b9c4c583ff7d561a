"""Whether the model's device still had work while the loop waited. Nothing here blocks.

An event is reached when the device has done all that came before it. So the time between one that
is recorded as a wait begins and one that is recorded as it ends is the time that it was idle.
"""

from __future__ import annotations

import _thread
import collections
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from _native.recording import ambient
from _native.stages import running
from _native.system.clock import now_ns
from _native.system.errors import pass_on_interrupt
from instrument.reading.tallies import AROUND as AROUND
from instrument.reading.tallies import OPENING as OPENING
from instrument.stage import Stage
from instrument.writing import registry

REST_NS = 20_000_000  # between two checks of one kind of wait
POLL_EVERY_NS, LEAST_PAUSE_S = 500_000_000, 0.0003
_ACCELERATORS = ("cuda", "xpu")  # that can tell where memory is in use

_unread: collections.deque[tuple[Stage, int, Any, Any]] = collections.deque(maxlen=256)
_due: dict[str | None, int] = {}
_refusing: set[str] = set()
_model_device: Any = None
_last_result: Callable[[], Any] | None = None  # of JAX, weakly
_busy_ns: collections.deque[int] = collections.deque(maxlen=4)  # how far into a wait JAX worked
_poll_due = 0


def forget() -> None:
    global _model_device, _last_result, _poll_due
    _model_device, _last_result, _poll_due = None, None, 0
    for each in (_unread, _due, _refusing, _busy_ns):
        each.clear()


def note_model_on(device: Any) -> None:
    """A small model on the CPU may run beside the main one."""
    global _model_device
    if _model_device is None or device.type != "cpu":
        _model_device = device


def note_result(array: Any) -> None:
    """An array that is ready once JAX has done the model's last call."""
    global _last_result
    _last_result = weakref.ref(array)


def in_use() -> bool:
    return _last_result is not None or _device() is not None


def _device() -> tuple[str, int | None] | None:
    """The one that holds the model, unless that is the CPU."""
    if _model_device is not None:
        kind = _model_device.type
        return None if kind in ("cpu", "meta") else (kind, _model_device.index)
    for kind in _ACCELERATORS:  # a compiled function shows no model, but its memory does
        module = sys.modules.get(f"torch.{kind}")
        if getattr(module, "is_initialized", bool)():
            sizes = [module.memory_allocated(at) for at in range(module.device_count())]  # type: ignore[union-attr]
            if any(sizes):
                return kind, sizes.index(max(sizes))
    return None


def begin_check(stage: Stage, wait: str | None = None) -> Callable[[], None] | None:
    """A function for the end of the wait, if this one is checked. `wait` is its kind."""
    if now_ns() < _due.get(wait, 0) or not in_use():
        return None
    if not any(each.options.check_gpu for each in registry.covering(ambient.get().carried)):
        return None
    _due[wait] = now_ns() + REST_NS
    waiter = stage if wait is None else stage.register_part(wait, f"the device, {wait}")
    device = _device()
    return _ask_jax(waiter) if device is None else _guarded(device[0], _ask_torch, waiter, *device)


def _guarded(kind: str, action: Callable[..., Any], *args: Any) -> Any:
    try:
        return None if kind in _refusing else action(*args)
    except Exception as error:  # it has no timed events, and the report says so
        pass_on_interrupt(error)
        _refusing.add(kind)
        return None


def _ask_torch(waiter: Stage, kind: str, index: int | None) -> Callable[[], None] | None:
    torch, module = sys.modules.get("torch"), sys.modules[f"torch.{kind}"]
    is_capturing = getattr(module, "is_current_stream_capturing", bool)
    if not getattr(module, "is_initialized", lambda: True)() or is_capturing():
        return None
    while _unread and _unread[0][3].query():
        stage, waited_ns, before, after = _unread.popleft()
        idle_ns = min(waited_ns, round(before.elapsed_time(after) * 1e6))
        running.add(stage, gpu_checked_ns=waited_ns, gpu_idle_ns=idle_ns)
    accelerator: Any = getattr(torch, "accelerator", None)
    if accelerator and getattr(accelerator.current_accelerator(), "type", None) == kind:
        stream = accelerator.current_stream(index)
        before, after = (torch.Event(stream.device, enable_timing=True) for _ in "ab")  # type: ignore[union-attr]
    else:
        stream = module.current_stream(index)
        before, after = (module.Event(enable_timing=True) for _ in "ab")
    before.record(stream)
    start = now_ns()

    def end() -> None:
        if not is_capturing():
            after.record(stream)
            _unread.append((waiter, now_ns() - start, before, after))

    return lambda: _guarded(kind, end)


def _ask_jax(waiter: Stage) -> Callable[[], None] | None:
    """JAX says only whether a result is ready. In a few waits, a thread finds out when."""
    global _poll_due
    result = _last_result

    def is_ready() -> bool | None:
        array = result and result()
        return None if array is None or array.is_deleted() else bool(array.is_ready())

    if (at_first := is_ready()) is None:
        return None
    start = now_ns()
    if not at_first and start > _poll_due:
        _poll_due = start + POLL_EVERY_NS
        _guarded("jax", _thread.start_new_thread, _guarded, ("jax", _poll, is_ready, start))

    def end() -> None:
        waited_ns = now_ns() - start
        if (at_last := at_first or is_ready()) is not None:
            usual_ns = sum(seen) // len(seen) if (seen := list(_busy_ns)) else waited_ns // 2
            busy_ns = min(waited_ns, usual_ns) if at_last else waited_ns
            idle_ns = waited_ns if at_first else waited_ns - busy_ns
            running.add(waiter, gpu_checked_ns=waited_ns, gpu_idle_ns=idle_ns)

    return end


def _poll(is_ready: Callable[[], bool | None], start: int) -> None:
    busy_at = start
    while (ready := is_ready()) is False and busy_at < start + POLL_EVERY_NS:
        busy_at = now_ns()
        time.sleep(max(LEAST_PAUSE_S, (busy_at - start) / 5e9))
    if ready is not None:
        _busy_ns.append((busy_at + now_ns()) // 2 - start)
