"""Changes to another library that can be taken back."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class UnknownVersion(Exception):
    """The library is not as the adapter knows it, so the adapter steps aside."""


def require_version(package: str, oldest: tuple[int, ...], newest: tuple[int, ...]) -> None:
    """Raise unless the imported `package` is in this range, both ends included."""
    version = str(getattr(sys.modules[package], "__version__", "unknown"))
    numbers = tuple(int(part) for part in version.split("+")[0].split(".")[:2] if part.isdigit())
    if not oldest <= numbers[: len(oldest)] or not numbers[: len(newest)] <= newest:
        known = " to ".join(".".join(map(str, end)) for end in dict.fromkeys((oldest, newest)))
        raise UnknownVersion(f"{package} {version} is not among the versions known ({known})")


class Patches:
    def __init__(self) -> None:
        self.active = True
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a class's method or a module's function with `wrapper(original, *args)`."""
        original = getattr(owner, name)
        own = vars(owner).get(name, _ABSENT)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            # Someone may have wrapped this in turn, and then it outlives `undo`.
            if self.active:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        def restore() -> None:
            if vars(owner).get(name) is not patched:
                return
            if own is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, own)

        setattr(owner, name, patched)
        self.on_undo(restore)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self.active = False
        while self._undo:
            self._undo.pop()()
