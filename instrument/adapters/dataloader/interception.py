"""Times the calls of datasets and transforms during a fetch, in the least visible way for each.

An object's method is replaced in its class, so the object stays what it is. A torch module's class
is shared with the model, so the module gets the hook that `compile()` uses. A function has no
class to change: a stand-in takes its place. All of it is undone when the fetch is over.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from _native.adapters.interception import (
    ABSENT,
    Swap,
    Targets,
    TimedFunction,
    TimedMethod,
    run_timed,
    stage_of,
)
from _native.stages.proxies import as_stage
from instrument.adapters.patches import Method, Replacement, reduce_to
from instrument.adapters.stages import attributes, is_iterator
from instrument.base import locations
from instrument.base.signatures import passing_for
from instrument.stage import Stage

_swaps: weakref.WeakValueDictionary[tuple[int, str, int], Swap] = weakref.WeakValueDictionary()
_MODULE_HOOK = "_compiled_call_impl"  # torch calls it if it is set, and never pickles it


def is_module(value: object) -> bool:
    return getattr(sys.modules.get("torch.nn"), "Module", None) in type(value).__mro__


def _has_torchs_call(module: object) -> bool:
    return str(getattr(type(module).__call__, "__module__", "")).startswith("torch.")


class Interception:
    """What is timed for one fetcher."""

    def __init__(self) -> None:
        self._swaps: dict[Swap, str] = {}  # with their methods
        self._targets = Targets()
        self._stand_ins: dict[int, _StandIn] = {}
        self._lists: list[list[Any]] = []
        self._slots: list[tuple[dict[str, Any], str, object, object]] = []

    def add_dataset(self, dataset: object, method: str, stage: Stage) -> None:
        self._add(dataset, method, stage)
        self._replace(dataset, method)

    def add_transform(self, transform: Any, stage: Stage) -> None:
        self._add(transform, "__call__", stage)
        if is_module(transform) and _has_torchs_call(transform):
            if attributes(transform).get(_MODULE_HOOK) is None:
                hook = functools.partial(
                    TimedMethod(type(transform)._call_impl, "__call__"), transform
                )
                self._slots.append((attributes(transform), _MODULE_HOOK, ABSENT, hook))
        elif not self._replace(transform, "__call__"):
            self._stand_ins[id(transform)] = _StandIn(transform)

    def _add(self, target: object, method: str, stage: Stage) -> None:
        self._targets.add(target, method, stage)
        stage.calls, stage.definition["intercepted"] = 0, True
        if method != "__iter__":
            stage.definition["role"] = "transform" if method == "__call__" else "lookup"

    def _replace(self, target: object, method: str) -> bool:
        """False if it is no plain Python function."""
        owner = next((base for base in type(target).__mro__ if method in vars(base)), object)
        original = found = vars(owner).get(method)
        if locations.is_stand_in(original):  # another thread's, or another adapter's
            original = vars(owner)[method].original
        if type(original) is not FunctionType:
            return False
        # grain's adapter times a lookup only within grain's own iterators, so it gives way.
        # That of torch's datapipes times every lookup, and stays.
        gives_way = type(found) is Replacement and method == "__getitem__"
        gives_way = gives_way and not issubclass(owner, sys.modules["torch.utils.data"].MapDataPipe)
        replaced = found if gives_way else original
        swap = _swaps.get(key := (id(owner), method, id(replaced)))
        if swap is None:
            stand_in = (
                _timed_iter(original) if method == "__iter__" else TimedMethod(original, method)
            )
            swap = _swaps.setdefault(key, Swap(owner, method, replaced, stand_in))
        swap.check()
        self._swaps[swap] = method
        return True

    def leave_transforms_alone(self) -> None:
        self._swaps = {swap: name for swap, name in self._swaps.items() if name != "__call__"}
        self._lists, self._slots = [], []

    def is_empty(self) -> bool:
        return not self._targets

    def has_transform(self, transform: object) -> bool:
        return self._targets.has(transform, "__call__")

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
        return run_timed(
            self._targets, self._swaps, self._lists, self._stand_ins, self._slots, function, args
        )


class _StandIn(TimedFunction):
    """Passes for a function in everything but `is` and `type()`."""

    __slots__ = ("__weakref__",)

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


_wrapped = vars(TimedFunction)["__wrapped__"].__get__


def _timed_iter(original: Method) -> Replacement:
    @passing_for(original)
    def method(dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
        stage = stage_of(dataset, "__iter__")
        iterator = original(dataset, *args, **kwargs)
        if stage is None or type(dataset).__iter__ is not method or not is_iterator(iterator):
            return iterator
        return as_stage(iterator, stage)

    return Replacement(original, method)
