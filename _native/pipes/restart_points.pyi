from collections.abc import Callable
from typing import Any, final

@final
class RestartPoints:
    given: int
    taken: int
    def __init__(
        self, given: int = 0, taken: int = 0, extra: Any = None, ring: int = 32
    ) -> None: ...
    def note(self, extra: Any = None, held: int = 0, ahead: int = 0) -> None: ...
    def before(self, position: int) -> tuple[int, int, Any]: ...

@final
class CountedBits:
    words: int
    def __init__(self, getrandbits: Callable[[int], int], words: int) -> None: ...
    def __call__(self, bits: int) -> int: ...
