"""The user's generators and iterators between a loader and its loop, timed in a sample of steps."""

from __future__ import annotations

import weakref
from types import CodeType, FrameType

from _native.adapters.stopwatch import Stopwatch, is_hook_free
from _native.stages import running
from _native.system.clock import now_ns
from instrument.base import locations
from instrument.stage import Stage

_GENERATOR = 0x20  # inspect.CO_GENERATOR
MOST_WRAPPERS = 8
WARM_UP_GAPS = 2  # a model's first steps are unlike the others
# The first gaps are timed one after another, to catch work that comes every few steps.
FEWEST_GAPS, MOST_GAPS, FIRST_GAPS_NS = 8, 64, 1_000_000_000
# Then one at a time, with rests this many times as long, as the hook slows Python code down.
REST = 100
HOOK_LIMIT_NS = 2_000_000_000


def around(frame: FrameType | None) -> tuple[CodeType, ...]:
    """The user's wrappers that lead to `frame`, outermost first."""
    found: list[CodeType] = []
    while frame is not None and len(found) < MOST_WRAPPERS:
        code = frame.f_code
        if _wraps(code):
            if locations.is_the_programs(code.co_filename):
                found.append(code)
        elif not (locations.is_ours(code.co_filename) or _serves_next(frame)):
            break
        frame = frame.f_back
    return tuple(reversed(found))


def _wraps(code: CodeType) -> bool:
    return bool(code.co_flags & _GENERATOR) or code.co_name in ("__next__", "next")


def _serves_next(frame: FrameType) -> bool:
    """Such as the `preload` of a prefetcher."""
    return frame.f_back is not None and frame.f_back.f_code.co_name in ("__next__", "next")


class Sampler:
    """Chooses the gaps between one stage's calls to time, and adds up what they show."""

    def __init__(self) -> None:
        self.gaps = self.spent_ns = self.rest_until = 0
        self.open: tuple[weakref.ref[Stage], tuple[CodeType, ...], Stopwatch] | None = None

    def wanted(self, caller: FrameType) -> tuple[CodeType, ...]:
        """The wrappers to time after this call. Another profiler's hook is left in place."""
        return around(caller) if now_ns() >= self.rest_until and is_hook_free() else ()

    def begin_gap(self, stage: Stage, wrappers: tuple[CodeType, ...]) -> None:
        self.gaps += 1
        if self.gaps > WARM_UP_GAPS and is_hook_free():
            self.open = weakref.ref(stage), wrappers, Stopwatch(wrappers, HOOK_LIMIT_NS)

    def end_gap(self, by: Stage | None) -> None:
        """A gap counts if a stage's call ends it: otherwise the loop was left."""
        opened, self.open = self.open, None
        if opened is None:
            return
        reference, wrappers, stopwatch = opened
        stage, times = reference(), stopwatch.stop()
        if stage is None or times is None or by is None or by.aside:
            return
        gap_ns, inside = times
        self.spent_ns += gap_ns
        if self.gaps >= MOST_GAPS or (self.gaps >= FEWEST_GAPS and self.spent_ns > FIRST_GAPS_NS):
            self.rest_until = now_ns() + REST * gap_ns
        for code in dict.fromkeys(wrappers):  # one function may wrap a loader twice
            ns = sum(ns for each, ns in zip(wrappers, inside, strict=True) if each is code)
            running.add(
                stage.register_part("wrapper", *locations.name_and_source(code)),
                gaps=1,
                gaps_ns=gap_ns,
                wrapper_ns=ns,
                gaps_with_training=stopwatch.trained,
                gaps_with_a_module=stopwatch.ran_a_module,
            )
