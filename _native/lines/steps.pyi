from collections.abc import Callable
from enum import IntFlag
from types import CodeType, FrameType
from typing import Any

class Kind(IntFlag):
    LOADS = 1
    FORWARD = 2
    BACKWARD = 4
    OPTIMIZER = 8
    COLLECTIVE = 16
    COMPILED = 32
    GAVE_A_NUMBER = 64
    CLOSED = 128

class Timed:
    ns: int
    slowed_ns: int
    count: int
    kinds: int
    ran_at: int

class Line(Timed):
    number: int
    calls: dict[CodeType, Call]
    model_at: int

class Call(Timed):
    code: CodeType
    namespace: dict[str, Any]
    lines: dict[int, Line]
    enters: bool
    is_leaf: bool
    is_wanted: bool

class StepTracer:
    root: Call
    timed: list[Timed]
    changes: int
    awaited: CodeType | None
    cost_ns: int
    gap_ns: int
    kinds: int
    on_model: Callable[[Line, Call | None], None] | None
    on_generator: Callable[[FrameType], object] | None
    count_gradients: Callable[[], int] | None
    def __init__(self, classify: Callable[[FrameType], int]) -> None: ...
    @property
    def is_running(self) -> bool: ...
    def start(
        self, frame: FrameType, kinds: int, looks_inside: bool = False, takes_over: bool = False
    ) -> bool: ...
    def stop(self, keep: bool) -> bool: ...
    def check(self, frame: FrameType) -> None: ...
    def note_loader(self) -> None: ...
    def note_model(self) -> None: ...
