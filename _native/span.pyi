from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, final

from _native.journal import Journal, Site
from _native.stage import Stage

_F = TypeVar("_F", bound=Callable[..., Any])
_Future = TypeVar("_Future")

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

@final
class Span:
    name: str
    def __init__(self, name: str, args: object = None) -> None: ...
    def __enter__(self) -> Span: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...
    def __call__(self, function: _F) -> _F: ...
    def end(self) -> None: ...
    def end_on(self, future: _Future) -> _Future: ...
    def settle(self, outcome: str, error: str | None) -> None: ...
    def was_blocked(self, ns: int) -> None: ...
    def suspend(self) -> None: ...
    def resume(self) -> None: ...
    @property
    def handle(self) -> int: ...
    @property
    def id(self) -> int: ...

def begin(name: str, *inputs: object) -> Span: ...
def enter(
    scope: str, name: str, args: object, inputs: tuple[Any, ...], may_await: bool = True
) -> Span: ...
def enter_stage(site: Site, name: str, item: int, loop_ns: int) -> Span: ...
def from_handle(handle: int) -> Span | None: ...
def record_finished(
    journal: Journal,
    scope: str,
    name: str,
    start: int,
    duration: int,
    self_ns: int,
    *,
    parent: int = 0,
    tid: int = 0,
    thread_name: str = "",
    step: int = -1,
    notes: dict[str, Any] | None = None,
) -> int: ...
