"""torch's own datapipes, the user's subclasses among them: each pipe is a stage."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from _native.stages import running
from _native.stages.proxies import call
from instrument.adapters import stages
from instrument.adapters.patches import Method, Patches, subclasses

_FUNCTION_ATTRIBUTES = ("fn", "filter_fn", "group_key_fn", "classifier_fn")


def install(data: ModuleType, patches: Patches) -> None:
    describe = functools.partial(_describe, data)
    carrier = data.datapipes.datapipe._DataPipeSerializationWrapper  # a DataLoader adds it

    def watch(cls: type) -> None:
        if issubclass(cls, carrier):
            return
        if data.IterDataPipe in cls.__mro__:
            patches.replace_method(cls, "__iter__", stages.timed_iterators(describe))
        elif data.MapDataPipe in cls.__mro__ and "__getitem__" in vars(cls):
            patches.replace_method(cls, "__getitem__", functools.partial(_timed_item, describe))

    def define(original: Method, cls: type, *args: Any, **kwargs: Any) -> None:
        original(cls, *args, **kwargs)
        watch(cls)

    for cls in {*subclasses(data.IterDataPipe), *subclasses(data.MapDataPipe)}:
        watch(cls)
    patches.wrap(type(data.MapDataPipe), "__init__", define)  # the metaclass of both kinds


def _describe(data: ModuleType, pipe: object) -> stages.Part:
    kind, own = type(pipe), stages.attributes(pipe)
    name = kind.__name__.removesuffix("IterDataPipe").removesuffix("MapDataPipe") or kind.__name__
    if name == "_ChildDataPipe":  # a branch does the work of its fork or demux
        own = stages.attributes(own.get("main_datapipe"))
    function = next((own[each] for each in _FUNCTION_ATTRIBUTES if callable(own.get(each))), None)
    method = getattr(kind, "__iter__", None) or getattr(kind, "__getitem__", None)
    return stages.Part(
        stages.labelled(name, function),
        getattr(kind, "__next__", method) if function is None else function,
        stages.held(pipe, (data.IterDataPipe, data.MapDataPipe)),
        keeps_keys=name in ("Mapper", "Filter", "ShardingFilter"),
    )


def _timed_item(describe: stages.Describe, original: Method) -> Method:
    def __getitem__(pipe: object, /, *args: Any, **kwargs: Any) -> Any:
        stage = stages.stage_of(pipe, describe)
        if stage is None or stage is running.running_stage():
            return original(pipe, *args, **kwargs)
        return call(stage, original, (pipe, *args), kwargs, args[0] if args else None)

    return __getitem__
