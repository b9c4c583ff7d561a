from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, TypeAlias, final

from _native.pipes.restart_points import RestartPoints
from _native.stages.stage import StageIterator

_Source: TypeAlias = Iterable[Any]
_Function: TypeAlias = Callable[[Any], Any]

class Combinator(StageIterator):
    def close(self) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
    def send(self, value: object) -> Any: ...
    def throw(
        self, error: Any, value: Any = None, traceback: TracebackType | None = None
    ) -> Any: ...

@final
class Wrap(Combinator):
    def __init__(self, source: Callable[[], _Source]) -> None: ...

@final
class Map(Combinator):
    def __init__(self, source: _Source, function: _Function) -> None: ...

@final
class Filter(Combinator):
    def __init__(
        self,
        source: _Source,
        predicate: _Function,
        judge: _Function,
        discard: _Function,
        marks: RestartPoints,
    ) -> None: ...

@final
class Batch(Combinator):
    def __init__(self, source: _Source, size: int, drop_last: bool, wrapper: _Function) -> None: ...

@final
class Unbatch(Combinator):
    def __init__(self, source: _Source, levels: int, marks: RestartPoints) -> None: ...

@final
class Expand(Combinator):
    def __init__(
        self,
        source: _Source,
        expand: _Function,
        marks: RestartPoints | None = None,
        numbered: bool = False,
        enter: _Function | None = None,
    ) -> None: ...

@final
class Concat(Combinator):
    def __init__(self, sources: Sequence[_Source]) -> None: ...

class Lockstep(Combinator): ...

@final
class Zip(Lockstep):
    def __init__(self, sources: Sequence[_Source]) -> None: ...

@final
class Mux(Lockstep):
    def __init__(self, sources: Sequence[_Source]) -> None: ...
