"""What `record_shapes`, `with_stack` and `profile_memory` add to a span."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

from _native.recording.observation import Observation
from _native.system.errors import pass_on_interrupt
from instrument.base.locations import is_ours
from instrument.writing.session import Session

MAX_FRAMES = 64
MAX_VALUES = 64


def shape_of(value: Any) -> list[int]:
    """`[]` for anything that has no shape, lists of arrays included, as in torch."""
    kind = type(value)
    try:
        if hasattr(kind, "shape") or "shape" in getattr(value, "__dict__", ()):
            return [int(size) for size in _plain_shape(value)]
        if kind.__module__.startswith("pyarrow") and hasattr(kind, "null_count"):
            return [len(value)]
    except Exception as error:
        pass_on_interrupt(error)
    return []


def _plain_shape(value: Any) -> Any:
    """A tensor subclass or a mode would otherwise see our look at `.shape` as a call of its own."""
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(type(value), torch.Tensor):
        with torch._C.DisableTorchFunction():
            return value.shape
    return value.shape


class Shapes:
    def start(self, span: Observation) -> None:
        if span.scope != "datapipe" and span.stage is None:
            span.notes["input_shapes"] = [shape_of(value) for value in span.inputs or ()]

    def end(self, span: Observation, context: None) -> None:
        if "input_shapes" not in span.notes and span.outcome == "ok":
            item = span.result
            values = item if isinstance(item, tuple) else (item,)
            if type(item) is dict:
                values = tuple(item.values())
            span.notes["input_shapes"] = [shape_of(value) for value in values[:MAX_VALUES]]


class Stacks:
    def start(self, span: Observation) -> None:
        stack: list[str] = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and len(stack) < MAX_FRAMES:
            code = frame.f_code
            if not is_ours(code.co_filename):
                stack.append(f"{code.co_filename}({frame.f_lineno}): {code.co_name}")
            frame = frame.f_back
        span.notes["stack"] = stack

    def end(self, span: Observation, context: None) -> None:
        pass


class _Allocation:
    __slots__ = ("before", "children", "outer")

    def __init__(self, outer: _Allocation | None) -> None:
        self.outer, self.children, self.before = outer, 0, 0


_innermost: ContextVar[_Allocation | None] = ContextVar("pipespan.allocation", default=None)


class Memory:
    """Net bytes by tracemalloc, which counts the whole process: see docs/limits.md."""

    def __init__(self) -> None:
        import tracemalloc

        self.traced = tracemalloc.get_traced_memory

    def start(self, span: Observation) -> _Allocation:
        allocation = _Allocation(_innermost.get())
        _innermost.set(allocation)
        allocation.before = self.traced()[0]
        return allocation

    def end(self, span: Observation, context: _Allocation) -> None:
        net = self.traced()[0] - context.before
        span.memory = (net, net - context.children)
        context.before = -1
        outer, context.outer = context.outer, None
        while outer is not None and outer.before < 0:
            outer = outer.outer
        if _innermost.get() is context:
            _innermost.set(outer)
            if outer is not None:
                outer.children += net


_started_tracing = False


def trace_allocations(sessions: Sequence[Session]) -> None:
    """Keep tracemalloc on for as long as a profile wants it, unless it is the user's."""
    global _started_tracing
    wanted = any(session.options.profile_memory for session in sessions)
    if wanted or _started_tracing:
        import tracemalloc

        if wanted and not tracemalloc.is_tracing():
            tracemalloc.start()
            _started_tracing = True
        elif not wanted:
            tracemalloc.stop()
            _started_tracing = False
