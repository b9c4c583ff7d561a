"""Changes to another library that can be taken back."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from instrument import origins

Method = Callable[..., Any]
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


def require_known_torch() -> None:
    require_version("torch", (2, 13), (2, 14))


def subclasses(base: type) -> Iterator[type]:
    """`base` and every class derived from it so far, some of them more than once."""
    yield base
    derived: type
    for derived in type.__subclasses__(base):
        yield from subclasses(derived)


def reduce_to(value: object) -> tuple[Any, ...]:
    """A result for `__reduce__` that unpickles as `value`, even where pipespan is absent."""
    return operator.getitem, ((value,), 0)


class _Replacement(origins.StandIn):
    """A method in a class's dictionary. A class that is pickled by value takes the original."""

    def __init__(self, original: Method, function: Any) -> None:
        self.original, self.function = original, function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.function.__get__(instance, owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_to(self.original)


class Patches:
    def __init__(self) -> None:
        self.active = True
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a class's method or a module's function with `wrapper(original, *args)`."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            # Someone may have wrapped this in turn, and then it outlives `undo`.
            if self.active:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        self._set(owner, name, patched)

    def replace_method(self, cls: type, name: str, make: Callable[[Method], Method]) -> bool:
        """Put `make(original)` in place of a method, once, in the class that defines it.

        For the user's classes, and for calls too frequent for `wrap`. False if the method is not
        a plain Python function.
        """
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        original = None if owner is None else vars(owner)[name]
        if type(original) is not FunctionType or not self.active:
            return type(original) is _Replacement
        function = functools.update_wrapper(make(original), original)
        self._set(owner, name, _Replacement(original, function))
        return True

    def _set(self, owner: Any, name: str, patched: object) -> None:
        own = vars(owner).get(name, _ABSENT)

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
