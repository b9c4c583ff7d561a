from collections.abc import Callable, Iterable
from typing import Any, final

from _native.pipes.combinators import Combinator
from _native.pipes.restart_points import RestartPoints

@final
class Counted(Combinator):
    def __init__(self, source: Iterable[Any], marks: RestartPoints, output: bool) -> None: ...

@final
class Select(Combinator):
    def __init__(
        self,
        source: Iterable[Any],
        first: int,
        wanted: Iterable[int],
        start: int,
        discard: Callable[[Any], object],
        too_short: Callable[[int], object],
    ) -> None: ...
