"""`use_cuda`: the time between the CUDA events that torch's profiler puts around an operator.

They are read only when a section ends, since reading one waits for the GPU.
"""

from __future__ import annotations

import ctypes
import math
from typing import Any

import torch

from _native.system.clock import now_ns
from instrument.adapters.patches import Method, Patches
from instrument.adapters.torch.operators import Operator, held_records

_captures: list[list[float]] = []  # when each CUDA graph's capture began and ended


def install(patches: Patches) -> None:
    patches.wrap(torch.cuda.CUDAGraph, "capture_begin", _begin_capture)
    patches.wrap(torch.cuda.CUDAGraph, "capture_end", _end_capture)


def _begin_capture(original: Method, *args: Any, **kwargs: Any) -> Any:
    began = now_ns()
    result = original(*args, **kwargs)
    _captures.append([began, math.inf])
    return result


def _end_capture(original: Method, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    finally:
        if not _is_capturing():  # it began before the profile
            _captures.append([0, math.inf])
        _captures[-1][1] = now_ns()


def _is_capturing() -> bool:
    return bool(_captures) and _captures[-1][1] == math.inf


def timed(operators: list[Operator]) -> list[Operator]:
    """The same operators, with their device time where they have one."""
    if _is_capturing() or torch.cuda.is_current_stream_capturing():
        return operators  # waiting for the GPU would break the capture
    torch.cuda.synchronize()  # unlike reading an event, this releases the GIL
    return [each._replace(device_ns=_device_ns(each)) for each in operators]


def _device_ns(operator: Operator) -> int:
    if operator.cuda_records is None:
        return 0
    # A captured event never happens. Asking for it would fail the program's next kernel too.
    if any(a <= operator.start <= b or a <= operator.end <= b for a, b in _captures):
        return 0
    first, last = operator.cuda_records
    return round(first.cuda_elapsed_us(last) * 1000) if first.device() == last.device() else 0


def release() -> None:
    held_records.clear()
    _captures.clear()


def abandon() -> None:
    """In a forked child, where freeing a CUDA event aborts the process, even at its exit."""
    if held_records:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(tuple(held_records)))
    release()
