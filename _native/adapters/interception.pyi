from collections.abc import Callable
from typing import Any, final

from _native.stages.stage import Stage

METHODS: tuple[str, ...]
ABSENT: object

@final
class Targets:
    def add(self, target: object, method: str, stage: Stage) -> None: ...
    def has(self, target: object, method: str) -> bool: ...
    def __len__(self) -> int: ...

def run_timed(
    targets: Targets,
    swaps: dict[Swap, str],
    lists: list[list[Any]],
    stand_ins: dict[int, Any],
    slots: list[tuple[dict[str, Any], str, object, object]],
    function: Callable[..., Any],
    args: tuple[Any, ...],
) -> Any: ...
def stage_of(target: object, method: str) -> Stage | None: ...

@final
class TimedMethod:
    original: Any
    def __init__(self, original: Callable[..., Any], method: str) -> None: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

class TimedFunction:
    __wrapped__: Any
    def __init__(self, function: object) -> None: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

@final
class Swap:
    def __init__(self, owner: type, name: str, original: object, stand_in: object) -> None: ...
    def check(self) -> None: ...
