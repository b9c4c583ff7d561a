"""The stage of a function or generator that has been found to give a loop its data."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, GeneratorType
from typing import Any

from _native.adapters import generators
from _native.stages import running, tallies
from _native.stages.proxies import call, call_next
from instrument.adapters.loop import calls
from instrument.adapters.loop.calls import GENERATOR
from instrument.base import locations
from instrument.reading.evidence import OBSTACLE
from instrument.stage import Stage

found: weakref.WeakSet[Stage] = weakref.WeakSet()


def new_stage(label: str, source: str, variant: object = "", role: str | None = None) -> Stage:
    found.add(stage := Stage(source).register(label, source=source, variant=variant, role=role))
    stage.quiet = True  # the program has not asked for notes on its exceptions
    return stage


class Stages:
    """Of one source for one caller. That may train and validate, so gradients tell them apart."""

    def __init__(self, code: CodeType, caller: CodeType) -> None:
        self.code, self.caller = code, caller
        self._by_mode: dict[bool, Stage] = {}

    def now(self) -> Stage:
        mode = getattr(sys.modules.get("torch"), "is_grad_enabled", bool)()
        if mode not in self._by_mode:
            variant = calls.name_of(self.caller), mode
            iterates = self.code.co_flags & GENERATOR or self.code.co_name == "__next__"
            role = "iterator" if iterates else "function"
            self._by_mode[mode] = new_stage(*locations.name_and_source(self.code), variant, role)
        return self._by_mode[mode]

    def begin_pass(self) -> None:
        for stage in self._by_mode.values():
            stage.calls = 0

    @property
    def calls(self) -> int:
        return sum(stage.calls for stage in self._by_mode.values())


ByCaller = dict[CodeType, Stages]


def timed(by_caller: ByCaller, original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """Takes over a function's calls. Only those from a known loop are spans."""
    if original.__code__.co_flags & GENERATOR:
        return _Items(original(*args, **kwargs), by_caller)
    if (stages := _of_the_caller(by_caller)) is None:
        return original(*args, **kwargs)
    if original.__name__ != "__next__":
        return call(stages.now(), original, args, kwargs)
    try:
        return call_next(stages.now(), original, *args)
    except StopIteration:
        stages.begin_pass()
        raise


def _of_the_caller(by_caller: ByCaller) -> Stages | None:
    caller = sys._getframe(2).f_back  # of the stand-in
    return None if caller is None or running.is_in_a_stage() else by_caller.get(caller.f_code)


class _Items:
    """A new generator is timed from the first item that a known loop asks it for."""

    def __init__(self, generator: Any, by_caller: ByCaller) -> None:
        self._items, self._by_caller = generator, by_caller
        self._stage: Stage | None = None

    def __iter__(self) -> _Items:
        return self

    def __next__(self) -> Any:
        if self._stage is None:
            if (stages := _of_the_caller(self._by_caller)) is None:
                return next(self._items)
            self._stage = stages.now()
            self._stage.calls = 0
        return call_next(self._stage, next, self._items)

    def send(self, value: Any) -> Any:
        if self._stage is None:
            return self._items.send(value)
        return call_next(self._stage, functools.partial(_send, value), self._items)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._items, name)


def time_generator(generator: Any, stages: Stages) -> Callable[[], None]:
    """For one that has begun. The returned function gives it its class back."""

    def send(items: Any, value: Any) -> Any:
        return call_next(stages.now(), functools.partial(_send, value), items)

    def __next__(items: Any) -> Any:
        return call_next(stages.now(), GeneratorType.__next__, items)

    generators.set_class(generator, generators.subclass({"__next__": __next__, "send": send}))
    reference = weakref.ref(generator)

    def give_back() -> None:
        if (alive := reference()) is not None:
            generators.set_class(alive, GeneratorType)

    return give_back


def _send(value: Any, generator: Any) -> Any:
    stage = None if value is None else running.running_stage()
    if isinstance(stage, Stage) and stage.calls < 3:
        tallies.add(stage, OBSTACLE + "steered", [1], "send()")
    return GeneratorType.send(generator, value)
