"""webdataset: a pipeline is a stage, and so is each of its steps. A sample's key is `__key__`."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from _native.adapters.examples import webdataset_key
from _native.stages.proxies import as_stage
from _native.stages.stage import StageIterator
from instrument.adapters import stages
from instrument.adapters.dataloader import iterations
from instrument.adapters.patches import Method, Patches, require
from instrument.base import locations
from instrument.stage import Stage

# These may yield tuples, which have no `__key__`, but each comes from the sample read last.
_ONE_TO_ONE = ("map", "map_dict", "map_tuple", "select", "to_tuple", "extract_keys")


def install(wds: ModuleType, patches: Patches) -> None:
    require(wds.DataPipeline, "pipeline", "invoke")
    require(wds.filters, "FilterFunction", "default_collation_fn")
    patches.wrap(wds.DataPipeline, "iterator1", functools.partial(_chain_steps, wds))
    patches.replace_method(wds.DataPipeline, "__iter__", stages.timed_iterators(_describe))


def _describe(pipeline: Any) -> stages.Part:
    return stages.Part(type(pipeline).__name__.removesuffix("_Length"), type(pipeline).__iter__)


def _chain_steps(wds: ModuleType, original: Method, pipeline: Any) -> Any:
    whole = stages.stage_of(pipeline, _describe)
    if whole is None or not pipeline.pipeline:
        return original(pipeline)
    source: tuple[Any, ...] = ()
    inputs: list[Stage] = []
    for position, step in enumerate(list(pipeline.pipeline)):
        samples = pipeline.invoke(step, *source)
        if stages.is_iterator(samples) and (source or not _is_a_stage(samples)):
            inputs = [stages.stage_at((whole.key, position), _describe_step(wds, step), inputs)]
            samples = as_stage(samples, inputs[0])
        source = (samples,)
    return samples


def _is_a_stage(iterator: object) -> bool:
    return isinstance(iterator, StageIterator) or iterations.iteration_of(iterator) is not None


def _describe_step(wds: ModuleType, step: Any) -> stages.Part:
    kind = type(step)
    if kind is not wds.filters.FilterFunction:
        work = getattr(kind, "run", None) or (step if callable(step) else kind.__iter__)
        return stages.Part(locations.name_of(step), work, key_fn=webdataset_key)
    name = locations.name_of(step.f).lstrip("_")
    given = [*step.args, *(value for option, value in step.kw.items() if option != "handler")]
    functions = [each for each in given if callable(each)]
    # Of several, as in map_tuple(identity, augment), the user's own is the one to name.
    function = min(functions, key=_is_the_librarys, default=None)
    if function is wds.filters.default_collation_fn:
        function = None
    return stages.Part(
        stages.labelled(name, function),
        step.f if function is None else function,
        keeps_keys=name in _ONE_TO_ONE,
        key_fn=None if name in _ONE_TO_ONE else webdataset_key,
    )


def _is_the_librarys(function: object) -> bool:
    return str(getattr(locations.python_function(function), "__module__", "")).startswith(
        "webdataset."
    )
