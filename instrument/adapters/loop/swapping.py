"""Takes over the calls of a function, whoever holds it and by whatever name."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from instrument.adapters.loop.calls import GENERATOR, stand_ins
from instrument.adapters.patches import reduce_to

_PLACEHOLDER = "the function that takes over"
_originals: weakref.WeakSet[FunctionType] = weakref.WeakSet()


class _Around(functools.partial[Any]):
    """A constant of the stand-in's code. A function that is pickled by value gets the original."""

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_to(self.args[-1])


def take_over(function: FunctionType, around: Callable[..., Any]) -> Callable[[], None]:
    """Calls go to `around(original, *args, **kwargs)`, until the returned function is called."""
    code = function.__code__
    original = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__, original.__qualname__ = function.__kwdefaults__, function.__qualname__
    original.__annotations__ = function.__annotations__
    stand_in = function.__code__ = _stand_in(code, _Around(around, original))
    stand_ins.add(stand_in)
    _originals.add(original)
    vars(function).setdefault("__wrapped__", original)  # for `inspect`

    reference = weakref.ref(function)  # a closure may hold an epoch's data

    def give_back() -> None:
        if (function := reference()) is None:
            return
        if function.__code__ in stand_ins:
            function.__code__ = code
        if vars(function).get("__wrapped__") in _originals:
            del function.__wrapped__  # type: ignore[attr-defined]

    return give_back


def _stand_in(code: CodeType, around: _Around) -> CodeType:
    """It has the original's name and place, and as many free variables."""
    free = [f"free{number}" for number in range(len(code.co_freevars))]
    result = "around(*args, **kwargs)"
    result = f"(yield from {result})" if code.co_flags & GENERATOR else result
    unused = f"nonlocal {', '.join(free)}; " if free else ""
    source = (
        f"def outer({', '.join(free)}):\n"
        f" def inner(*args, **kwargs): {unused}around = {_PLACEHOLDER!r}; return {result}"
    )
    made = compile(source, code.co_filename, "exec", dont_inherit=True)
    for _ in range(2):
        made = next(each for each in made.co_consts if type(each) is CodeType)
    names = {
        name: getattr(code, name) for name in ("co_name", "co_qualname") if hasattr(code, name)
    }
    constants = tuple(around if each == _PLACEHOLDER else each for each in made.co_consts)
    return made.replace(co_consts=constants, co_firstlineno=code.co_firstlineno, **names)


def functions_of(code: CodeType, namespace: dict[str, Any]) -> list[FunctionType]:
    """By name if possible, as a search of the heap is slow and misses what was frozen."""

    def matching(values: Any) -> list[FunctionType]:
        return [each for each in values if type(each) is FunctionType and each.__code__ is code]

    found = matching(_named(code.co_name, namespace)) or matching(gc.get_referrers(code))
    return [each for each in dict.fromkeys(found) if each not in _originals]


def _named(name: str, namespace: dict[str, Any]) -> Iterator[Any]:
    classes = [each for each in list(namespace.values()) if issubclass(type(each), type)]
    for value in (namespace.get(name), *(vars(each).get(name) for each in classes)):
        if isinstance(value, staticmethod | classmethod):
            value = value.__func__
        for _ in range(8):
            yield value
            value = vars(value).get("__wrapped__") if type(value) is FunctionType else None
