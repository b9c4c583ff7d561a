"""Lets pipes go straight into torch's DataLoader, whichever of the two is imported first."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from _native import running
from datapipes.base import IterDataPipe
from datapipes.graph import own_methods, seated, sources_first
from datapipes.pipe import Pipe, is_pipe, pipes_in
from datapipes.seeds import EpochSeeds
from instrument import loaders, origins
from instrument.importing import when_imported

_SIGNS_OF_SHARDING = {"get_worker_info", "sharding_filter", "ShardingFilter"}


def _roots(loader: Any) -> list[Pipe]:
    return [loader.dataset] if is_pipe(loader.dataset) else list(pipes_in(loader.dataset))


def _seeds_in(roots: list[Pipe]) -> Iterator[EpochSeeds]:
    for pipe, _ in sources_first(roots):
        yield from (value for value in vars(pipe).values() if type(value) is EpochSeeds)


def _shards(pipe: Pipe) -> bool:
    functions = filter(None, map(origins.python_function, own_methods(pipe)))
    return getattr(pipe, "_shards_workers", False) or any(
        _SIGNS_OF_SHARDING.intersection(function.__code__.co_names) for function in functions
    )


def _unsharded_part(dataset: Pipe) -> str | None:
    sharded: set[int] = set()
    for pipe, inputs in sources_first([dataset]):
        enough = all if pipe._merges else any  # another pipe may only look its other inputs up
        if _shards(pipe) or (inputs and enough(id(each) in sharded for each in inputs)):
            sharded.add(id(pipe))
    if id(dataset) in sharded:
        return None
    return "a source of this pipeline" if sharded else "this pipeline"


def _before_launch(loader: Any) -> None:
    for root in _roots(loader):
        seated(root)  # here, so that every worker has the same stages
    if running.is_recording():
        for pipe, _ in sources_first(_roots(loader)):
            seated(pipe).get_site()  # once, and not in each worker of each epoch
    for seeds in _seeds_in(_roots(loader)):
        seeds.counted_by_loader = True
    dataset = loader.dataset
    if loader.num_workers < 2 or not isinstance(dataset, IterDataPipe):
        return
    if "_checked_sharding" not in vars(dataset):
        vars(dataset)["_checked_sharding"] = True
        if part := _unsharded_part(dataset):
            warnings.warn(
                f"{part} has no sharding stage, so each of the {loader.num_workers} workers yields "
                "every sample of it. Add .sharding_filter() before the costly stages.",
                stacklevel=6,
            )


def _after_launch(loader: Any) -> None:
    for seeds in _seeds_in(_roots(loader)):
        seeds.epoch += 1


def _register(data: ModuleType) -> None:
    data.IterableDataset.register(IterDataPipe)
    initialise = data.DataLoader.__init__

    @functools.wraps(initialise)
    def __init__(loader: Any, *args: Any, **kwargs: Any) -> None:
        """torch allows `shuffle=True` for its own pipes, but for no other iterable dataset."""
        dataset = args[0] if args else kwargs.get("dataset")
        if is_pipe(dataset) and isinstance(dataset, IterDataPipe):
            kwargs.update(zip(("dataset", "batch_size", "shuffle"), args, strict=False))
            if kwargs.get("shuffle") is True and not any(_seeds_in([dataset])):
                kwargs["dataset"] = dataset.shuffle()
            if kwargs.get("shuffle") is True:
                kwargs["shuffle"] = None
            first = [kwargs.pop(name) for name in ("dataset", "batch_size", "shuffle")[: len(args)]]
            args = (*first, *args[3:])
        initialise(loader, *args, **kwargs)

    data.DataLoader.__init__ = __init__


loaders.before_launch.append(_before_launch)
loaders.after_launch.append(_after_launch)
when_imported("torch.utils.data", _register)
