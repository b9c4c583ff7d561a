"""Wraps a pipe class's `__iter__`, `__next__` and `__getitem__` when the class is created.

Only the wrapper that Python itself would call makes a span. Reached through `super()`, a wrapper
steps aside, so that a call is timed once however many classes share in it.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from _native.pipes import lookups
from _native.stages.proxies import timed_lookup
from datapipes.bases import passes
from datapipes.core.graph import registered
from datapipes.core.pipe import stage_of
from datapipes.resuming.place import Place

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
        if name == "__iter__":  # for `Input`, which has a place to give
            vars(wrapper).update(wrapper=wrapper, begin=functools.partial(_begin, method))
        setattr(cls, name, wrapper)


def _begin(method: Method, pipe: Any, place: Place, staged: bool) -> Any:
    return passes.begin(pipe, method, place, staged)


def _inherited(cls: type, name: str) -> Method:
    """A mixin's method, looked up at each call, as a subclass may put another class between."""
    return lambda self, *args: getattr(super(cls, self), name)(*args)


def _bound_late(member: Any) -> Method:
    if type(member) in (type(_bound_late), type(lookups.mapped)):
        return member  # type: ignore[no-any-return]
    if not hasattr(type(member), "__get__"):
        return lambda self, *args: member(*args)
    return lambda self, *args: member.__get__(self, type(self))(*args)


def _wrap_iter(method: Method) -> Method:
    def __iter__(self: Any) -> Any:
        if _is_overridden(self, "__iter__", __iter__):
            return method(self)
        return passes.iterate(self, method)

    return __iter__


def _wrap_next(method: Method) -> Method:
    def __next__(self: Any) -> Any:
        if _is_overridden(self, "__next__", __next__):
            return method(self)
        return passes.next_of(self, method)

    return __next__


def _wrap_getitem(method: Method) -> Method:
    return timed_lookup(method, registered, _is_overridden)


def _is_overridden(pipe: object, name: str, wrapper: Method) -> bool:
    outermost = getattr(type(pipe), name)
    if outermost is wrapper:
        return False
    # A class decorator may have put its own function in front of this wrapper.
    return hasattr(outermost, _MARK) and getattr(outermost, "__wrapped__", None) is not wrapper


_WRAPPERS = {"__iter__": _wrap_iter, "__next__": _wrap_next, "__getitem__": _wrap_getitem}


def note_calls_by_hand(cls: type) -> None:
    """A share or a seed that the user has set is not replaced by a loader's."""
    for name, mark in ("apply_sharding", "sharded_by_hand"), ("set_seed", "seeded_by_hand"):
        method = vars(cls).get(name)
        if type(method) is type(_noting) and not cls.__module__.startswith("datapipes."):
            setattr(cls, name, _noting(method, mark))


def _noting(method: Method, mark: str) -> Method:
    @functools.wraps(method)
    def noting(self: Any, *args: Any, **kwargs: Any) -> Any:
        setattr(stage_of(self), mark, os.getpid())
        return method(self, *args, **kwargs)

    return noting
