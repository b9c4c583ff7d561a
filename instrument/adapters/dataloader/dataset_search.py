"""Finds the datasets and transforms behind a DataLoader, and runs none of their code to do so."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from instrument.adapters.dataloader.bytecode import names_read
from instrument.adapters.dataloader.interception import Interception, is_module
from instrument.adapters.dataloader.randomness import is_generator
from instrument.adapters.stages import Part, attributes, stage_at
from instrument.base import locations
from instrument.base.transform_names import transform_name
from instrument.stage import Stage

MOST_OBJECTS = 300  # looked at for one dataset, which may hold anything
MOST_ROWS = 8  # more datasets than this in one list share a stage for each class
_DATA = (str, bytes, int, float, bool, type(None))


class Randomness(NamedTuple):
    generators: dict[str, Any]  # by where they are held
    reseeds: bool  # some of the program's code that was met sets a seed


def find(
    data: ModuleType | None, dataset: object, where: object, interception: Interception
) -> Randomness:
    """Give a stage to `dataset`, the datasets within it, and their transforms.

    An iterable `dataset` itself is left out, as its iterator has been made already.
    """
    search = _Search(data, interception)
    search.dataset(dataset, where, outermost=True)
    if search.met_compiled_code:  # it may call any of them, and must find them as they are
        interception.leave_transforms_alone()
    return Randomness(search.generators, search.reseeds)


def is_pipe(value: object) -> bool:
    """Is it one of pipespan's, which is a stage already?"""
    return issubclass(type(attributes(value).get("_stage")), Stage)


class _Scope:
    """The search within one dataset."""

    def __init__(self, where: object, dataset: object) -> None:
        self.where = where
        self.pending = collections.deque([dataset])
        self.labels: collections.Counter[str] = collections.Counter()


class _Search:
    def __init__(self, data: ModuleType | None, interception: Interception) -> None:
        self.interception = interception
        self.base: Any = data and data.Dataset
        self.iterable: Any = data and data.IterableDataset
        self.seen: set[int] = set()
        self.generators: dict[str, Any] = {}
        self.reseeds = self.met_compiled_code = False
        # These only pass an index on, and what they pass on is the better key.
        self.plumbing: set[type] = set()
        if data is not None:
            self.plumbing = {data.Subset, data.ConcatDataset, data.StackDataset, data.ChainDataset}
            self.plumbing.add(data.datapipes.datapipe._MapDataPipeSerializationWrapper)

    def dataset(self, dataset: object, where: object, outermost: bool = False) -> None:
        if not self.is_new(dataset):
            return
        kind = type(dataset)
        iterable = self.iterable in kind.__mro__ or (
            not hasattr(kind, "__getitem__") and hasattr(kind, "__iter__")
        )
        methods = ["__getitem__", "__getitems__"]
        if iterable:
            methods = ["__next__" if hasattr(kind, "__next__") else "__iter__"]
        plumbing = kind in self.plumbing
        scope = _Scope(where, dataset)
        for name in methods:
            method = getattr(kind, name, None)
            if method is None or plumbing or is_pipe(dataset):
                continue
            scope.pending.append(locations.python_function(method))
            if not (iterable and outermost):
                label = kind.__name__ + (".__getitems__" if name == "__getitems__" else "")
                self.interception.add_dataset(dataset, name, stage_at(where, Part(label, method)))
        self.explore(scope)

    def explore(self, scope: _Scope) -> None:
        """Search breadth first, in the same order in every process."""
        for _ in range(MOST_OBJECTS):
            if not scope.pending:
                return
            holder = scope.pending.popleft()
            self.met_compiled_code |= _is_compiled(holder)
            if type(holder) is FunctionType:  # its variables lead too far to follow any others
                self.function(holder, scope)
                continue
            self.members(holder, scope)
            self.contents(holder, scope)

    def function(self, function: FunctionType, scope: _Scope) -> None:
        for name, value in variables_of(function):
            self.met_compiled_code |= _is_compiled(value)
            if _is_composite(value):
                self.transform(value, scope)
            elif is_generator(value) and self.is_new(value):
                self.generators[name] = value
        self.reseeds |= _reseeds(function)

    def members(self, holder: object, scope: _Scope) -> None:
        members = _members(holder)
        stand_ins = [self.transform(each, scope) for each in members or ()]
        if any(stand_ins) and type(members) is list:
            self.interception.add_list(members)
        elif any(stand_ins):
            self.interception.add_slot(attributes(holder), "transforms")

    def contents(self, holder: Any, scope: _Scope) -> None:
        named = holder if type(holder) is dict else attributes(holder)
        values = list(itertools.islice(named.items(), MOST_OBJECTS))
        if type(holder) in (list, tuple):
            values = [("", each) for each in holder[:MOST_OBJECTS]]
        elif type(holder) is functools.partial:
            values = [("", holder.func), ("", holder.args), ("", holder.keywords)]
        elif type(holder) is MethodType:
            values = [("", holder.__func__), ("", holder.__self__)]
        for position, (name, value) in enumerate(values):
            name = name if type(name) is str else ""
            self.met_compiled_code |= _is_compiled(value)
            if self.is_dataset(value, name):
                self.dataset(value, (scope.where, position))
            elif type(value) in (list, tuple) and value and self.is_dataset(value[0], name):
                for index, each in enumerate(value):
                    self.dataset(
                        each, (scope.where, position, index if len(value) <= MOST_ROWS else -1)
                    )
            elif is_generator(value):
                if self.is_new(value):
                    self.generators[f"{type(holder).__name__}.{name or position}"] = value
            elif _is_chain(value):
                for each in filter(_is_callable_object, value):
                    self.transform(each, scope)
            elif _is_composite(value) or (callable(value) and "transform" in name):
                if self.transform(value, scope):
                    self.interception.add_slot(named, name)
            elif _may_hold_transforms(value) and self.is_new(value):
                scope.pending.append(value)

    def transform(self, transform: Any, scope: _Scope) -> bool:
        """True if it is timed through a stand-in, which has to be put in its place."""
        if issubclass(type(transform), type):
            return False
        if self.is_new(transform):
            scope.pending.append(transform)
        if callable(transform) and not self.interception.has_transform(transform):
            label = transform_name(transform)
            scope.labels[label] += 1
            stage = stage_at((scope.where, scope.labels[label]), Part(label, transform))
            self.interception.add_transform(transform, stage)
            self.reseeds |= _reseeds(locations.python_function(transform))
        return self.interception.needs_stand_in(transform)

    def is_dataset(self, value: object, name: str) -> bool:
        kind = type(value)
        return self.base in kind.__mro__ or (
            type(getattr(kind, "__getitem__", None)) is FunctionType
            and (hasattr(kind, "__getitems__") or name.lstrip("_") in ("dataset", "datasets"))
        )

    def is_new(self, value: object) -> bool:
        count = len(self.seen)
        self.seen.add(id(value))
        return len(self.seen) > count


def _members(holder: object) -> list[Any] | tuple[Any, ...] | None:
    """The transforms of a Compose or a Sequential."""
    own = attributes(holder)
    if is_module(holder):
        if own.get("_compiled_call_impl") is not None:  # timing its parts would compile it again
            return None
        if any(base.__name__ == "Sequential" for base in type(holder).__mro__):
            return _submodules(holder)
        if "transforms" in own.get("_modules", ()):
            return _submodules(own["_modules"]["transforms"])
    members = own.get("transforms")
    return members if type(members) in (list, tuple) and members and callable(members[0]) else None


def _submodules(module: object) -> list[Any] | None:
    found = attributes(module).get("_modules")
    return list(found.values()) if isinstance(found, dict) else None


def _is_compiled(value: object) -> bool:
    if not callable(value):
        return False
    own = attributes(value)
    return (
        "_torchdynamo_orig_callable" in own
        or "dynamo_ctx" in own
        or bool(is_module(value) and type(own.get("_compiled_call_impl")) is FunctionType)
    )


def _is_composite(value: object) -> bool:
    return _members(value) is not None


def _is_chain(value: Any) -> bool:
    """A short list with callable objects, under whatever name."""
    short = type(value) in (list, tuple) and len(value) <= 32
    return short and any(map(_is_callable_object, value))


def _is_callable_object(value: object) -> bool:
    """Unlike a function, it is timed with no stand-in."""
    methods = (vars(base)["__call__"] for base in type(value).__mro__ if "__call__" in vars(base))
    method = next(methods, None)
    return type(method) is FunctionType or locations.is_stand_in(method)


def _may_hold_transforms(value: Any) -> bool:
    """A container that begins with plain data is data, and is not touched further."""
    kind = type(value)
    if kind is dict:
        return 0 < len(value) <= 32
    if kind in (list, tuple):
        return 0 < len(value) <= 32 and type(value[0]) not in _DATA
    if issubclass(kind, type | ModuleType | Stage) or is_module(value):
        return False
    return kind in (FunctionType, MethodType, functools.partial) or bool(attributes(value))


def _reseeds(function: FunctionType | None) -> bool:
    if function is None or not locations.is_the_programs(function.__code__.co_filename):
        return False
    return not {"seed", "manual_seed"}.isdisjoint(itertools.chain(*names_read(function.__code__)))


def variables_of(function: FunctionType) -> Iterator[tuple[str, object]]:
    """`self.epoch` does not read a global `epoch`."""
    names = names_read(function.__code__).variables
    yield from ((name, function.__globals__.get(name)) for name in names)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents
