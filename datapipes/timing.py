"""Wraps a pipe class's `__iter__`, `__next__` and `__getitem__` when the class is created.

Only the wrapper that Python itself would call makes a span. Reached through `super()`, a wrapper
steps aside, so that a call is timed once however many classes share in it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from _native.proxies import as_stage, call_next, timed_lookup
from datapipes.graph import seated
from instrument.writing import lines

Method = Callable[..., Any]
_MARK = "_pipespan_inherits"


def wrap_methods(cls: type, *names: str) -> None:
    for name in names:
        own = vars(cls).get(name)
        if hasattr(own, _MARK):  # dataclass(slots=True) makes a class again from its dictionary
            if getattr(own, _MARK):
                delattr(cls, name)
                own = None
            else:
                continue
        found = getattr(cls, name, None)
        if found is None or (own is None and hasattr(found, _MARK)):
            continue
        method = _inherited(cls, name) if own is None else _bound_late(own)
        wrapper = _WRAPPERS[name](method)
        functools.update_wrapper(wrapper, found)
        setattr(wrapper, _MARK, own is None)
        setattr(cls, name, wrapper)


def _inherited(cls: type, name: str) -> Method:
    """A mixin's method, looked up at each call, as a subclass may put another class between."""
    return lambda self, *args: getattr(super(cls, self), name)(*args)


def _bound_late(member: Any) -> Method:
    if type(member) is type(_bound_late):
        return member
    if not hasattr(type(member), "__get__"):
        return lambda self, *args: member(*args)
    return lambda self, *args: member.__get__(self, type(self))(*args)


def _wrap_iter(method: Method) -> Method:
    def __iter__(self: Any) -> Any:
        if _is_overridden(self, "__iter__", __iter__):
            return method(self)
        stage = seated(self)
        if callable(getattr(type(self), "reset", None)):
            self.reset()
        lines.prepare(stage.functions)
        iterator = method(self)
        if iterator is self:
            stage.calls = 0
            return self
        return as_stage(iterator, stage)

    return __iter__


def _wrap_next(method: Method) -> Method:
    def __next__(self: Any) -> Any:
        if _is_overridden(self, "__next__", __next__):
            return method(self)
        return call_next(seated(self), method, self)

    return __next__


def _wrap_getitem(method: Method) -> Method:
    return timed_lookup(method, seated, _is_overridden)


def _is_overridden(pipe: object, name: str, wrapper: Method) -> bool:
    outermost = getattr(type(pipe), name)
    if outermost is wrapper:
        return False
    # A class decorator may have put its own function in front of this wrapper.
    return hasattr(outermost, _MARK) and getattr(outermost, "__wrapped__", None) is not wrapper


_WRAPPERS = {"__iter__": _wrap_iter, "__next__": _wrap_next, "__getitem__": _wrap_getitem}
