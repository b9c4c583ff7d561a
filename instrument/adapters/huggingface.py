"""Hugging Face `datasets`: an IterableDataset is a stage, and so is each step that it is made of.

A map-style Dataset needs nothing here: the DataLoader's adapter times it like any other.
"""

from __future__ import annotations

import functools
from collections.abc import Generator, Iterator
from types import ModuleType
from typing import Any

from _native.adapters.examples import awaited, numbered
from _native.stages import running
from _native.stages.proxies import as_stage
from instrument.adapters import stages
from instrument.adapters.patches import Patches, require, subclasses
from instrument.api.context import Handover
from instrument.stage import Stage

Examples = Generator[Any, None, None]
_ONE_TO_ONE = ("Mapped", "Filtered", "Formatted", "SelectColumns", "Step", "Skip", "Take", "Typed")


def install(module: ModuleType, patches: Patches) -> None:
    require(module, "_BaseExamplesIterable", "CyclingMultiSourcesExamplesIterable")
    timed_step = stages.timed_iterators(functools.partial(_describe_step, module), _as_step)
    for cls in set(subclasses(module._BaseExamplesIterable)):
        for name in {"__iter__", "_iter_arrow"}.intersection(vars(cls)):
            patches.replace_method(cls, name, timed_step)
    for name in ("__iter__", "iter"):
        patches.replace_method(module.IterableDataset, name, stages.timed_iterators(_describe))


def _describe(dataset: Any) -> stages.Part:
    """It has no inputs yet: its steps are made anew for each pass."""
    return stages.Part(type(dataset).__name__, type(dataset).__iter__)


def _describe_step(module: ModuleType, step: Any) -> stages.Part:
    kind, own = type(step), stages.attributes(step)
    name = kind.__name__.removesuffix("Iterable")
    inputs = stages.held(step, module._BaseExamplesIterable)
    if own.get("_interleaved") is not None:  # it reads copies of its input, one for each shard
        inputs = [step._interleaved]
    if inputs:
        name = name.removesuffix("Examples")
    function = own.get("mask_function") or own.get("function") or _generator_of(own)
    threaded = issubclass(kind, module.CyclingMultiSourcesExamplesIterable)
    return stages.Part(
        stages.labelled(name, function),
        function or kind.__iter__,
        inputs,
        keeps_keys=name in _ONE_TO_ONE and not (own.get("batched") or _formats_tables(name, own)),
        traits={"queue": "prefetch", "buffer": 1} if threaded else {},
        pools_inputs=threaded and _are_shards(inputs),
    )


def _formats_tables(name: str, own: dict[str, Any]) -> bool:
    """Before release 5, this step splits its source's tables into rows."""
    return name == "Formatted" and "generate_tables_fn" in stages.attributes(own.get("ex_iterable"))


def _are_shards(sources: list[Any]) -> bool:
    """Shards of one dataset are read by one and the same function."""
    readers = set()
    for source in sources:
        while "ex_iterable" in stages.attributes(source):
            source = source.ex_iterable
        readers.add(id(_reader_of(stages.attributes(source)) or source))
    return len(readers) == 1


def _reader_of(own: dict[str, Any]) -> Any:
    return own.get("generate_examples_fn") or own.get("generate_tables_fn")


def _generator_of(own: dict[str, Any]) -> Any:
    """The function that was given to `from_generator`."""
    builder = getattr(_reader_of(own), "__self__", None)
    return stages.attributes(stages.attributes(builder).get("config")).get("generator")


def _as_step(step: object, examples: Examples, stage: Stage) -> Any:
    if "queue" in stage.definition:
        examples = awaited(examples)
    elif _yields_rows_as_read(step, examples, stage):
        examples = numbered(examples)
    timed, consumer = as_stage(examples, stage), running.running_stage()
    if isinstance(consumer, Stage) and "queue" in consumer.definition:
        return _Produced(timed)
    return timed


def _yields_rows_as_read(step: object, examples: Examples, stage: Stage) -> bool:
    own = stages.attributes(step)
    if "generate_tables_fn" in own or _formats_tables(stage.name, own):
        return getattr(examples, "__name__", None) == "__iter__"  # `_iter_arrow` yields tables
    splits_tables = stage.name == "RebatchedArrow" and own.get("batch_size") == 1
    return "generate_examples_fn" in own or (splits_tables and not stage.inputs[0].inputs)


class _Produced:
    """A source of an interleaving step, whose calls are no loop of their own."""

    def __init__(self, examples: Iterator[Any]) -> None:
        self._examples, self._handover = examples, Handover()

    def __iter__(self) -> _Produced:
        return self

    def __next__(self) -> Any:
        return self._handover.run(next, self._examples)
