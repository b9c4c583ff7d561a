"""A DataLoader's sampler, which runs on the loop's thread however many workers there are."""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any

from _native.stages import running
from _native.stages.proxies import call, call_next
from instrument.adapters.dataloader import iterations, wrong_data
from instrument.adapters.dataloader.description import index_sampler
from instrument.adapters.patches import Method, Patches, require

_patches: list[Patches] = []


def install(data: ModuleType, patches: Patches) -> None:
    require(data.dataloader._BaseDataLoaderIter, "_next_index")
    _patches[:] = [patches]
    patches.replace_method(data.dataloader._BaseDataLoaderIter, "_next_index", _timed_next_index)


def _timed_next_index(original: Method) -> Method:
    def _next_index(iterator: Any) -> Any:
        iteration = iterations.iteration_of(iterator) or iterations.beginning.iteration
        if iteration is None or running.running_stage() not in (iteration.stage, iteration.start):
            return original(iterator)
        is_a_step = running.running_stage() is iteration.stage
        try:
            indices = call_next(iteration.sampler, original, iterator)
        except StopIteration:
            wrong_data.took_indices(iteration, None, is_a_step)
            raise
        wrong_data.took_indices(iteration, indices, is_a_step)
        return indices

    return _next_index


def before_epoch(loader: Any) -> None:
    """A sampler whose `__iter__` is no generator does its work before the first index is taken."""
    sampler = index_sampler(loader)
    method = getattr(type(sampler), "__iter__", None)
    if inspect.isfunction(method) and not inspect.isgeneratorfunction(method):
        _patches[0].replace_method(type(sampler), "__iter__", _timed_iter)


def _timed_iter(original: Method) -> Method:
    def method(sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
        iteration = iterations.beginning.iteration
        if iteration is None or running.running_stage() is not iteration.start:
            return original(sampler, *args, **kwargs)
        return call(iteration.sampler, functools.partial(original, sampler), args, kwargs)

    return method
