"""Changes to another library that can be taken back."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from instrument.base import locations
from instrument.base.signatures import passing_for
from instrument.base.weak_maps import WeakMap

Method = Callable[..., Any]
_ABSENT = object()


class MissingHook(Exception):
    """The library lacks something that the adapter needs, so the adapter steps aside."""


def require(owner: Any, *names: str) -> None:
    """Raise unless `owner` has these attributes, or is a class whose methods use them."""
    used: set[str] = set()
    for base in getattr(owner, "__mro__", ()):
        for function in filter(None, map(locations.python_function, _methods(base))):
            used.update(function.__code__.co_names)
    for name in names:
        if name not in used and not hasattr(owner, name):
            raise MissingHook(f"{owner.__name__} has no {name}")


def _methods(cls: type) -> list[Any]:
    members = vars(cls).values()
    return [each for each in members if type(each) is FunctionType or locations.is_stand_in(each)]


def subclasses(base: type) -> Iterator[type]:
    """`base` and every class derived from it so far, some of them more than once."""
    yield base
    derived: type
    for derived in type.__subclasses__(base):
        yield from subclasses(derived)


def reduce_to(value: object) -> tuple[Any, ...]:
    """A result for `__reduce__` that unpickles as `value`, even where pipespan is absent."""
    return operator.getitem, ((value,), 0)


class Replacement(locations.StandIn):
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
        self._replaced: WeakMap[Replacement, tuple[weakref.ref[type], str]]
        self._replaced = WeakMap()

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a class's method or a module's function with `wrapper(original, *args)`."""
        if not hasattr(owner, name):
            raise MissingHook(f"{owner.__name__} has no {name}")
        original = getattr(owner, name)

        @passing_for(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            # Someone may have wrapped this in turn, and then it outlives `undo`.
            if self.active:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        self.put(owner, name, patched)

    def replace_method(self, cls: type, name: str, make: Callable[[Method], Method]) -> bool:
        """Put `make(original)` in place of a method, once, in the class that defines it.

        For the user's classes, and for calls too frequent for `wrap`. False if the method is not
        a plain Python function.
        """
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        original = None if owner is None else vars(owner)[name]
        if owner is None or type(original) is not FunctionType or not self.active:
            return locations.is_stand_in(original)
        replacement = Replacement(original, passing_for(original)(make(original)))
        setattr(owner, name, replacement)
        # Weakly: a class that is defined in a function holds that function's data.
        self._replaced[replacement] = weakref.ref(owner), name
        return True

    def put(self, owner: Any, name: str, patched: object) -> None:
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
        for replacement, (reference, name) in list(self._replaced.items()):
            if (owner := reference()) is not None and vars(owner).get(name) is replacement:
                setattr(owner, name, replacement.original)
        while self._undo:
            self._undo.pop()()
