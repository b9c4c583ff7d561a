from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from _native.stages.stage import Stage

_T = TypeVar("_T")
_R = TypeVar("_R")

def as_stage(iterator: Iterator[_T], stage: Stage) -> Iterator[_T]: ...
def as_pass(
    iterator: Iterator[_T], stage: Stage | None, pipe: object, place: object
) -> Iterator[_T]: ...
def position_of(iterator: object) -> int: ...
def call(
    stage: Stage,
    function: Callable[..., _R],
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    key: object = None,
    item: int | None = None,
) -> _R: ...
def call_next(stage: Stage, function: Callable[[_T], _R], iterator: _T) -> _R: ...
def timed_lookup(
    method: Callable[..., _R],
    registered: Callable[[Any], Stage],
    is_overridden: Callable[[object, str, Callable[..., Any]], bool],
) -> Callable[..., _R]: ...
