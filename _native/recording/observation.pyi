from typing import Any, final

from _native.stages.stage import Stage

OUTCOMES: tuple[str, ...]

@final
class Observation:
    name: str
    scope: str
    id: int
    tags: dict[str, Any] | None
    stage: Stage | None
    inputs: tuple[Any, ...] | None
    result: Any
    outcome: str | None
    error: str | None
    duration_ns: int
    notes: dict[str, Any]
    memory: tuple[int, int] | None
    state: Any
