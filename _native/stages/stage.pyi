from collections.abc import Callable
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

def watch(iterator: Any, stepped: Callable[[bool], object] | None) -> None: ...
def outermost_pipe() -> Any: ...
def forget_outermost() -> None: ...
