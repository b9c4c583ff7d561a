from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, final

from _native.combinators import Combinator

@final
class Pass:
    queues: list[deque[Any] | None]
    readers: list[int]
    def __init__(
        self,
        source: Iterable[Any],
        count: int,
        limit: int,
        route: Callable[[Any], Any] | None,
        overflow: Callable[[Pass, int], None],
    ) -> None: ...

@final
class Passes:
    def open(self, fresh: Pass, branch: int, copy: Callable[[Any], Any] | None) -> Combinator: ...
