"""Ray Data: a span for each call of a mapped function, and its tasks under the consumer's span."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from instrument.adapters.patches import Patches
from instrument.adapters.ray import entry
from instrument.api.context import propagate
from instrument.base import locations

Function = Callable[..., Any]


def install(data: ModuleType, patches: Patches) -> None:
    planner = importlib.import_module("ray.data._internal.planner.plan_udf_map_op")
    streaming = importlib.import_module("ray.data._internal.execution.streaming_executor")
    patches.wrap(planner, "_get_udf", _get_udf)
    patches.wrap(streaming.StreamingExecutor, "start", _start)


class _TimedOnArrival(functools.partial[Any]):
    """A partial, as Ray looks through one to see whether the function is async."""

    name: str
    yields: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return entry.timed, (self.func, self.name, self.yields)


def _get_udf(original: Function, users: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    function, initializer = original(users, *args, **kwargs)
    timed = _TimedOnArrival(function)
    timed.name = locations.name_of(users)
    timed.yields = inspect.isgeneratorfunction(users.__call__ if inspect.isclass(users) else users)
    return timed, initializer


def _start(original: Function, executor: Any) -> None:
    """The executor is a thread, and it is the one that submits the tasks."""
    run = propagate(executor.run)

    def run_once() -> None:
        del executor.run  # a cycle would delay the executor's clean-up
        run()

    executor.run = run_once
    original(executor)
