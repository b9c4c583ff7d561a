from collections.abc import Callable, Iterable
from typing import Any, final

from _native.combinators import Combinator
from _native.landmarks import Landmarks

@final
class Shuffle(Combinator):
    buffer: list[Any]
    words: int
    def __init__(
        self,
        source: Iterable[Any],
        size: int,
        getrandbits: Callable[[int], int],
        oldest: Landmarks | None = None,
        draws: Landmarks | None = None,
    ) -> None: ...
    def go_on(
        self, items: Iterable[Any], origins: Iterable[int], given: int, taken: int, words: int
    ) -> Shuffle: ...
