"""One thread's operators, taken from torch's thread-local profiler and put on our clock.

This is the profiler that torch calls legacy. Its successor, Kineto, exists once in a process and
crashes if it is stopped while another thread runs an operator, or restarted inside one of torch's
`record_function` blocks. Profiles that nest, over stages on many threads, would do both.
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from torch._C import _autograd, _profiler

from _native.system.clock import now_ns

_CLOCK_MARK = "pipespan::clock"
_TORCHS_OWN = ("profiler::_record_function", _CLOCK_MARK)

# Records with CUDA events, kept until a section ends, so that a forked child never frees one.
held_records: list[Any] = []


class Operator(NamedTuple):
    name: str
    start: int
    end: int
    tid: int
    thread_name: str
    nests: bool  # False if it ended on another thread
    shapes: list[list[int]]
    cuda_records: tuple[Any, Any] | None  # those of its start and end
    device_ns: int = 0


class Tap:
    """Belongs to one thread. An operator may begin in one stretch of it and end in the next."""

    def __init__(self) -> None:
        self.running = False
        self._begun: dict[int, tuple[Any, int]] = {}
        self._readings: list[tuple[int, int]] = []

    @property
    def inside_operator(self) -> bool:
        """As of the last `stop`."""
        return bool(self._begun)

    def start(self, shapes: bool, cuda: bool) -> bool:
        """False if another profiler has the thread."""
        if _autograd._profiler_enabled():
            return False
        state = _profiler.ProfilerState.CUDA if cuda else _profiler.ProfilerState.CPU
        unused = (False,) * 4  # memory, stacks, FLOPs, modules
        _autograd._enable_profiler_legacy(
            _profiler.ProfilerConfig(state, shapes, *unused, _profiler._ExperimentalConfig())
        )
        self.running, self._cuda = True, cuda
        self._readings = [_mark_clock() for _ in range(3)]
        return True

    def stop(self) -> list[Operator]:
        """The operators that have ended since `start`."""
        records = self.discard()
        marks = [e for e in records if e.name() == _CLOCK_MARK and e.kind() == "push"]
        if not marks:
            return []
        # The tightest of a few readings, as any may have been preempted.
        (_, anchor_ns), anchor = min(zip(self._readings, marks, strict=False), key=lambda p: p[0])
        ours = threading.get_native_id(), threading.current_thread().name
        ended = []
        for record in records:
            time = anchor_ns + round(anchor.cpu_elapsed_us(record) * 1000)
            if record.kind() == "pop":
                ended.append((record, time))
            elif record.kind() == "push" and not record.name().startswith(_TORCHS_OWN):
                self._begun[record.handle()] = record, time
        operators = []
        for last, end in ended:
            if last.handle() not in self._begun:
                continue
            first, start = self._begun.pop(last.handle())
            thread = first.thread_id()
            tid, name = ours if thread == anchor.thread_id() else (thread, f"torch {thread}")
            on_device = (first, last) if first.has_cuda() and last.has_cuda() else None
            nests = thread == last.thread_id()
            operators.append(
                Operator(first.name(), start, end, tid, name, nests, first.shapes(), on_device)
            )
        return operators

    def discard(self) -> list[Any]:
        """Stop, and return torch's records as they are."""
        was_running, self.running = self.running, False
        # torch resets its own threads, such as an RPC server's, after each piece of work.
        if not was_running or not has_legacy_profiler():
            return []
        threads = _autograd._disable_profiler_legacy()
        records = [record for thread in threads for record in thread if not record.is_remote()]
        if self._cuda:
            held_records.extend(records)
        return records


def has_legacy_profiler() -> bool:
    return bool(_autograd._profiler_type() == _profiler.ActiveProfilerType.LEGACY)


def _mark_clock() -> tuple[int, int]:
    """Leave a record among torch's. Returns the margin of error, and its time on our clock."""
    mark = _profiler._RecordFunctionFast(_CLOCK_MARK)
    before = now_ns()
    with mark:
        after = now_ns()
    return after - before, after
