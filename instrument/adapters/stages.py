"""Stages for other libraries' objects, which are the same in every worker and epoch.

Nothing is stored in the objects, as they get pickled and compared. A stage follows from its
place instead: the loader or stage that it works for, and the way from there.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple

from _native.stages import running
from _native.stages.proxies import as_stage
from instrument.adapters.patches import Method
from instrument.base import locations, topology
from instrument.base.warning import describe, warn_once
from instrument.stage import Stage, digest


class Part(NamedTuple):
    """What an adapter says of one object in a pipeline."""

    label: str
    function: Any  # the code that does its work
    inputs: Sequence[object] = ()
    keeps_keys: bool = False
    key_fn: Callable[[Any], object] | None = None
    traits: Mapping[str, Any] = {}
    pools_inputs: bool = False  # inputs that are alike share their stages


Describe = Callable[[Any], Part]

_by_place: weakref.WeakValueDictionary[str, Stage] = weakref.WeakValueDictionary()
_by_id: dict[int, tuple[Stage, object, Stage | None]] = {}
after_fork = _by_id.clear  # in a worker they have another place


def stage_at(where: object, part: Part, inputs: Sequence[Stage] = ()) -> Stage:
    """The stage of `part` at `where`, which must print the same in every process."""
    function = locations.python_function(part.function)
    source = locations.source_of(function)
    input_keys = [each.key for each in inputs]
    variant = digest(where, part.label, os.path.basename(source or ""), part.traits, *input_keys)
    stage = _by_place.get(variant)
    if stage is None:
        stage = Stage("").register(
            part.label, inputs, source=source, variant=variant, **part.traits
        )
        stage.quiet, stage.keeps_keys, stage.key_fn = True, part.keeps_keys, part.key_fn
        _by_place[variant] = stage
    # Held weakly: a closure may lead back to the object whose death frees this stage.
    functions: Any = weakref.WeakSet([function] if function else [])
    stage.functions = functions
    return stage


def stage_of(target: object, describe_part: Describe) -> Stage | None:
    """The stage of a pipeline's object, registered with all before it. None if that fails."""
    known = _by_id.get(id(target))
    if known is not None:
        return known[0]
    try:
        consumer, token = running.running_stage(), None
        if (
            consumer is None
            and topology.loader_worker_info() is not None
            and topology.loader_iteration
        ):
            consumer = topology.loader_iteration.stage
        if consumer is None:  # a loop of its own, told from others as one of our pipes would be
            consumer = token = Stage().register(describe_part(target).label)
        return _register(target, describe_part, getattr(consumer, "key", ""), token, set())
    except Exception as error:
        step_aside(target, error)
        return None


def _register(
    target: object, describe_part: Describe, where: object, token: Stage | None, path: set[int]
) -> Stage:
    key = id(target)
    if key not in _by_id:
        part = describe_part(target)
        path.add(key)
        inputs = [
            _register(each, describe_part, digest(where, part.pools_inputs or position), None, path)
            for position, each in enumerate(part.inputs)
            if id(each) not in path
        ]
        path.remove(key)
        watch = weakref.ref(target, lambda _, forget=_by_id.pop: forget(key, None))  # type: ignore[misc]
        _by_id[key] = stage_at(where, part, list(dict.fromkeys(inputs))), watch, token
    return _by_id[key][0]


def step_aside(target: object, error: Exception) -> None:
    name = type(target).__name__
    warn_once(("stages", name), f"the stages of {name} are not profiled: {describe(error)}")


def timed_iterators(
    describe_part: Describe, wrap: Callable[[Any, Any, Stage], Any] | None = None
) -> Callable[[Method], Method]:
    """For `Patches.replace_method`: the iterator that the method returns is its object's stage.

    `wrap(object, iterator, stage)` takes the place of `as_stage`.
    """

    def make(original: Method) -> Method:
        def method(self: object, /, *args: Any, **kwargs: Any) -> Any:
            # Reached through `super()`, or from another of the object's methods, it is timed.
            outermost = getattr(type(self), original.__name__, None) is method
            stage = stage_of(self, describe_part) if outermost else None
            iterator = original(self, *args, **kwargs)
            if stage is None or stage is running.running_stage():
                return iterator
            if iterator is self or not is_iterator(iterator):
                return iterator
            return as_stage(iterator, stage) if wrap is None else wrap(self, iterator, stage)

        return method

    return make


def is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__")


def attributes(target: object) -> dict[str, Any]:
    """An object's own dictionary, past any `__getattribute__`; empty if it has none."""
    try:
        found = object.__getattribute__(target, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def held(target: object, kinds: type | tuple[type, ...]) -> list[Any]:
    """The attributes of these kinds. A container whose first item is of another kind is data."""
    found = []
    for value in list(attributes(target).values()):
        groups: Iterable[Iterable[object]] = ([value],)
        if type(value) in (list, tuple):
            groups = (value,)
        elif type(value) is dict:
            groups = (value, value.values())
        for group in groups:
            if issubclass(type(next(iter(group), None)), kinds):
                found += [each for each in group if issubclass(type(each), kinds)]
    return found


def labelled(name: str, function: object) -> str:
    """`Mapper(decode)`. A dataset's bound `__getitem__` goes by the dataset's class."""
    if type(function) is MethodType and locations.name_of(function) == "__getitem__":
        return f"{name}({type(function.__self__).__name__})"
    return name if function is None else f"{name}({locations.name_of(function)})"
