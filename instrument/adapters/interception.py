"""Times the calls of datasets and transforms during a fetch, in the least visible way for each.

An object's method is replaced in its class, so the object stays what it is. A torch module's class
is shared with the model, so the module gets the hook that `compile()` uses. A function has no
class to change: a stand-in takes its place, until the fetch is over.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from _native.proxies import as_stage, call, call_next
from _native.running import current_key, running_stage
from instrument.adapters.patches import Method, Patches, reduce_to
from instrument.adapters.stages import attributes, is_iterator
from instrument.stage import Stage

_MODULE_HOOK = "_compiled_call_impl"  # torch calls it if it is set, and never pickles it
_METHODS = ("__call__", "__getitem__", "__getitems__", "__iter__", "__next__")
Stages = dict[str, dict[int, Stage]]  # by method, then by the id of its object


class _Fetching(threading.local):
    """Two loaders may share a dataset, and each has its own stages for it."""

    stages: Stages = {name: {} for name in _METHODS}  # noqa: RUF012


_fetching = _Fetching()


def is_module(value: object) -> bool:
    return sys.modules["torch.nn"].Module in type(value).__mro__


def _has_torchs_call(module: object) -> bool:
    return str(getattr(type(module).__call__, "__module__", "")).startswith("torch.")


class Interception:
    """What is timed for one fetcher."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._stages: Stages = {name: {} for name in _METHODS}
        self._kept: list[object] = []  # so that their ids stay theirs
        self._stand_ins: dict[int, _StandIn] = {}
        self._lists: list[list[Any]] = []
        self._slots: list[tuple[dict[str, Any], str, object, object]] = []
        self._hooks: list[tuple[dict[str, Any], Method]] = []

    def add_dataset(self, dataset: object, method: str, stage: Stage) -> None:
        self._add(dataset, method, stage)
        self._patches.replace_method(type(dataset), method, _TIMED[method])

    def add_transform(self, transform: Any, stage: Stage) -> None:
        self._add(transform, "__call__", stage)
        if is_module(transform) and _has_torchs_call(transform):
            if attributes(transform).get(_MODULE_HOOK) is None:
                hook = functools.partial(_timed_call(type(transform)._call_impl), transform)
                self._hooks.append((attributes(transform), hook))
        elif not self._patches.replace_method(type(transform), "__call__", _timed_call):
            self._stand_ins[id(transform)] = _StandIn(transform)

    def _add(self, target: object, method: str, stage: Stage) -> None:
        self._kept.append(target)
        self._stages[method][id(target)], stage.calls = stage, 0

    def is_empty(self) -> bool:
        return not self._kept

    def has_transform(self, transform: object) -> bool:
        return id(transform) in self._stages["__call__"]

    def needs_stand_in(self, transform: object) -> bool:
        return id(transform) in self._stand_ins

    def add_list(self, transforms: list[Any]) -> None:
        self._lists.append(transforms)

    def add_slot(self, holder: dict[str, Any], name: str) -> None:
        """`holder[name]` is a transform that needs a stand-in, or a tuple with such."""
        value, stand_ins = holder[name], self._stand_ins
        if type(value) is tuple:
            self._slots.append((holder, name, value, tuple(stand_ins.get(id(t), t) for t in value)))
        else:
            self._slots.append((holder, name, value, stand_ins[id(value)]))

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` with everything timed. What it changes in the objects stays changed."""
        outer, _fetching.stages = _fetching.stages, self._stages
        try:
            self._put_in()
            return function(*args)
        finally:
            _fetching.stages = outer
            self._take_out()

    def _put_in(self) -> None:
        for transforms in self._lists:
            for position, transform in enumerate(transforms):
                if id(transform) in self._stand_ins:
                    transforms[position] = self._stand_ins[id(transform)]
        for holder, name, value, stand_in in self._slots:
            if holder.get(name) is value:
                holder[name] = stand_in
        for holder, hook in self._hooks:
            holder.setdefault(_MODULE_HOOK, hook)

    def _take_out(self) -> None:
        for transforms in self._lists:
            for position, transform in enumerate(transforms):
                if type(transform) is _StandIn:
                    transforms[position] = transform.__wrapped__
        for holder, name, value, stand_in in self._slots:
            if holder.get(name) is stand_in:
                holder[name] = value
        for holder, hook in self._hooks:
            if holder.get(_MODULE_HOOK) is hook:
                del holder[_MODULE_HOOK]


class _StandIn:
    """Passes for a function in everything but `is` and `type()`."""

    __slots__ = ("__weakref__", "__wrapped__")
    __wrapped__: Any

    def __init__(self, function: object) -> None:
        object.__setattr__(self, "__wrapped__", function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = _wrapped(self)
        stage = _fetching.stages["__call__"].get(id(function))
        if stage is None:
            return function(*args, **kwargs)
        return call(stage, function, args, kwargs, current_key())

    def __getattribute__(self, name: str) -> Any:
        if name in ("__wrapped__", "__reduce_ex__", "__call__"):
            return object.__getattribute__(self, name)
        return getattr(_wrapped(self), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_wrapped(self), name, value)

    def __eq__(self, other: object) -> Any:
        return _wrapped(self) == (_wrapped(other) if type(other) is _StandIn else other)

    def __hash__(self) -> int:
        return hash(_wrapped(self))

    def __repr__(self) -> str:
        return repr(_wrapped(self))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return reduce_to(_wrapped(self))


_wrapped = vars(_StandIn)["__wrapped__"].__get__

# In each of these, a stage that is running already was reached again through `super()`.


def _timed_call(original: Method) -> Method:
    def method(*args: Any, **kwargs: Any) -> Any:
        stage = _fetching.stages["__call__"].get(id(args[0]))
        if stage is None or stage is running_stage():
            return original(*args, **kwargs)
        return call(stage, original, args, kwargs, current_key())

    return method


def _timed_lookup(name: str, original: Method) -> Method:
    def method(*args: Any, **kwargs: Any) -> Any:
        stage = _fetching.stages[name].get(id(args[0]))
        if stage is None or stage is running_stage():
            return original(*args, **kwargs)
        index = args[1] if len(args) > 1 else None
        return call(stage, original, args, kwargs, index if type(index) is int else _key(index))

    return method


def _key(index: Any) -> int | str | None:
    """Only from types whose conversion runs none of the user's code."""
    kind = type(index)
    if kind is list:
        keys = [each if type(each) is int else _key(each) for each in index]
        return None if None in keys else ",".join(map(str, keys))
    if kind is sys.modules["torch"].Tensor:  # as in Subset(dataset, torch.randperm(n))
        index = index.item() if index.is_cpu and index.ndim == 0 else None
    elif kind.__module__ == "numpy" and getattr(index, "ndim", None) == 0:
        index = index.item()
    return index if type(index) in (int, str) else None


def _timed_next(original: Method) -> Method:
    def method(dataset: object) -> Any:
        stage = _fetching.stages["__next__"].get(id(dataset))
        return original(dataset) if stage is None else call_next(stage, original, dataset)

    return method


def _timed_iter(original: Method) -> Method:
    def method(dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
        stage = _fetching.stages["__iter__"].get(id(dataset))
        iterator = original(dataset, *args, **kwargs)
        if stage is None or type(dataset).__iter__ is not method or not is_iterator(iterator):
            return iterator
        return as_stage(iterator, stage)

    return method


_TIMED: dict[str, Callable[[Method], Method]] = {
    "__getitem__": functools.partial(_timed_lookup, "__getitem__"),
    "__getitems__": functools.partial(_timed_lookup, "__getitems__"),
    "__iter__": _timed_iter,
    "__next__": _timed_next,
}
