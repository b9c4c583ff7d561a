from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from typing_extensions import Self

from _native.journal.writer import Site

class Stage:
    name: str
    scope: str
    inputs: tuple[Any, ...]
    key_fn: Callable[[Any], object] | None
    keeps_keys: bool
    quiet: bool
    aside: bool
    marks_passes: bool
    code_file: str | None
    calls: int
    def get_site(self) -> Site: ...
    def reset_site(self) -> None: ...

class StageIterator:
    def __iter__(self) -> Self: ...
    def __next__(self) -> Any: ...

enclosing: ContextVar[Any]

def watch(iterator: Any, scope: object, tap: Callable[..., int] | None) -> None: ...
