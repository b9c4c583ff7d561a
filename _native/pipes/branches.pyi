from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, final

from _native.pipes.combinators import Combinator
from _native.pipes.restart_points import RestartPoints

@final
class Progress:
    marks: list[RestartPoints]
    starts: list[Any]
    opened: list[bool]
    left: list[bool]
    taken: int
    reached: int
    def __init__(self, starts: list[Any], taken: int = 0, reached: int = 0) -> None: ...

@final
class Pass:
    queues: list[deque[Any] | None]
    readers: list[int]
    source: Any
    abandoned: bool
    successor: Callable[[], Pass | None] | None
    def __init__(
        self,
        source: Iterable[Any],
        progress: Progress,
        limit: int,
        route: Callable[[Any], Any] | None,
        overflow: Callable[[Pass, int], None],
    ) -> None: ...
    def leave(self, branch: int) -> int: ...

@final
class Branch(Combinator):
    def __init__(
        self,
        shared: Pass,
        branch: int,
        copy: Callable[[Any], Any] | None,
        follow: Callable[[Pass], Pass],
    ) -> None: ...
