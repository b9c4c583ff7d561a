from collections.abc import Callable, Iterable
from typing import Any, final

from _native.pipes.combinators import Combinator
from _native.pipes.restart_points import RestartPoints

@final
class Shuffle(Combinator):
    buffer: list[Any]
    words: int
    def __init__(
        self,
        source: Iterable[Any],
        size: int,
        getrandbits: Callable[[int], int],
        oldest: RestartPoints | None = None,
        draws: RestartPoints | None = None,
        keep: Callable[[int, int, list[int]], None] | None = None,
    ) -> None: ...
    def go_on(
        self, items: Iterable[Any], origins: Iterable[int], given: int, taken: int, words: int
    ) -> Shuffle: ...
