"""Lets pipes go straight into torch's DataLoader, whichever of the two is imported first."""

from __future__ import annotations

import functools
import warnings
from types import ModuleType
from typing import Any

from _native.stages import running
from datapipes import epochs, peeks, protocols
from datapipes.bases.classes import IterDataPipe
from datapipes.core.graph import own_methods, registered, sources_first
from datapipes.core.pipe import Pipe, is_pipe, pipes_in
from datapipes.epoch import ranks
from datapipes.epoch.seeds import EpochSeeds
from datapipes.resuming.upstream import upstream_of
from instrument.adapters.dataloader import worker_updates
from instrument.base import locations, topology
from instrument.base.signatures import passing_for

_COUNTING = ("Header", "Multiplexer", "Packer", "WhileTaker", "Zipper")
_SIGNS_OF_SHARDING = {"get_worker_info", "sharding_filter", "ShardingFilter"}


def roots_of(loader: Any) -> list[Pipe]:
    return [loader.dataset] if is_pipe(loader.dataset) else list(pipes_in(loader.dataset))


def seeds_of(loader: Any) -> list[EpochSeeds]:
    return _seeds_in(loader.dataset)


def _seeds_in(dataset: Any) -> list[EpochSeeds]:
    roots = [dataset] if is_pipe(dataset) else list(pipes_in(dataset))
    for root in roots:
        registered(root)  # here, so that every worker has the same stages
        upstream_of(root)  # which gives seeds to a user's pipe that wants them
    values = (value for pipe, _ in sources_first(roots) for value in vars(pipe).values())
    return [value for value in values if type(value) is EpochSeeds]


def _shards(pipe: Pipe) -> bool:
    functions = filter(None, map(locations.python_function, own_methods(pipe)))
    return (
        getattr(pipe, "_shards_workers", False)
        or protocols.shards_by_itself(pipe)
        or any(
            _SIGNS_OF_SHARDING.intersection(function.__code__.co_names) for function in functions
        )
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


def divides_among_workers(dataset: Any) -> bool | None:
    """A stage that counts its items, such as `header`, would do so in each worker."""
    if not is_pipe(dataset):
        return None
    pipes = [pipe for pipe, _ in sources_first([dataset])]
    counts = any(
        upstream_of(pipe).shards
        and (type(pipe).__name__ in _COUNTING or vars(pipe).get("drop_last"))
        for pipe in pipes
    )
    return _unsharded_part(dataset) is None and not counts


def prepare_for_workers(loader: Any, for_workers: dict[str, Any]) -> None:
    for seeds in seeds_of(loader):
        seeds.counted_by_loader, seeds.was_set = True, False
    for pipe, _ in sources_first(roots_of(loader)):
        if running.is_recording():
            registered(pipe).get_site()  # once, and not in each worker of each epoch
        if hasattr(type(pipe), "_check_for_workers"):
            pipe._check_for_workers(loader.num_workers)  # type: ignore[attr-defined]
    dataset = loader.dataset
    if loader.num_workers < 2 or not isinstance(dataset, IterDataPipe):
        return
    if "_checked_sharding" not in vars(dataset):
        vars(dataset)["_checked_sharding"] = True
        if part := _unsharded_part(dataset):
            warnings.warn(
                f"{part} has no sharding stage, so each of the {loader.num_workers} workers yields "
                "every sample of it. Add .sharding_filter() before the costly stages.",
                stacklevel=5,
            )


def advance_seeds(loader: Any) -> None:
    for seeds in seeds_of(loader):
        seeds.epoch += 1


def tell_running_workers(loader: Any, iterator: Any) -> None:
    """Of `set_epoch`, before they begin the next."""
    seeds = seeds_of(loader)
    if any(each.was_set for each in seeds):
        worker_updates.send(
            iterator, functools.partial(_set_epochs, [each.epoch for each in seeds])
        )
    for each in seeds:
        each.was_set = False
    if type(steps := vars(iterator).get("_next_data")) is peeks.LoaderSteps:
        steps.new_epoch()


def _set_epochs(upcoming: list[int]) -> None:
    for seeds, epoch in zip(
        _seeds_in(topology.loader_worker_info().dataset), upcoming, strict=False
    ):
        seeds.epoch = epoch - epochs.in_this_worker - 1


def count_steps(iterator: Any) -> None:
    dataset = getattr(iterator, "_dataset", None)
    if getattr(iterator, "_num_workers", 0) and ranks.are_several():
        root = dataset if is_pipe(dataset) else next(pipes_in(dataset), None)
        if root is not None and upstream_of(root).counters and "_next_data" not in vars(iterator):
            iterator._next_data = peeks.LoaderSteps(iterator, upstream_of(root))


def begin_in_process(loader: Any) -> None:
    if not loader.num_workers and is_pipe(loader.dataset):
        protocols.begin_epoch(loader.dataset)


def begin_in_worker() -> None:
    if is_pipe(dataset := topology.loader_worker_info().dataset):
        protocols.begin_epoch(dataset)


def accept_pipes(data: ModuleType) -> None:
    data.IterableDataset.register(IterDataPipe)
    accept_shuffle(data.DataLoader)


def accept_shuffle(kind: Any) -> None:
    initialise = kind.__init__

    @passing_for(initialise)
    def __init__(loader: Any, *args: Any, **kwargs: Any) -> None:
        """torch allows `shuffle=True` for its own pipes, but for no other iterable dataset."""
        dataset = args[0] if args else kwargs.get("dataset")
        if is_pipe(dataset) and isinstance(dataset, IterDataPipe):
            kwargs.update(zip(("dataset", "batch_size", "shuffle"), args, strict=False))
            if type(shuffle := kwargs.get("shuffle")) is bool:
                if not protocols.set_shuffle(dataset, shuffle) and shuffle:
                    kwargs["dataset"] = dataset.shuffle()
                kwargs["shuffle"] = None
            first = [kwargs.pop(name) for name in ("dataset", "batch_size", "shuffle")[: len(args)]]
            args = (*first, *args[3:])
        initialise(loader, *args, **kwargs)

    kind.__init__ = __init__
