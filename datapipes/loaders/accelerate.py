"""accelerate, which divides an iterable dataset among the ranks by itself.

Either every rank reads all of the stream and keeps its batches, or rank 0 reads it and sends them
out. Both need all of it, so `sharding_filter` then divides only among workers.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from datapipes.core import peers
from datapipes.epoch import jobs
from datapipes.loaders import turns
from datapipes.loaders.torch import Method

_END = object()
_steps_taken: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by loader


def _fields(dataset: Any) -> dict[str, Any]:
    if not peers.is_instance(dataset, "torch.utils.data", "IterableDataset"):
        return {}
    is_shard = peers.is_instance(dataset, "accelerate.data_loader", "IterableDatasetShard")
    return {"is_prepared": True, "all_ranks_read": is_shard, "initial_seed": _initial_seed()}


def _initial_seed() -> int:
    """A worker's own differs from its siblings'."""
    job = jobs.current()
    return job.initial_seed if job.in_worker else int(sys.modules["torch"].initial_seed())


def build(initialise: Method, loader: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
    """With a StatefulDataLoader, this begins the first pass."""
    with jobs.assuming(**_fields(dataset)):
        initialise(loader, dataset, *args, **kwargs)


def length(original: Method, holder: Any) -> Any:
    with jobs.assuming(**_fields(holder.dataset)):
        return original(holder)


def set_epoch(original: Method, loader: Any, epoch: int) -> None:
    """Its `__iter__` calls this too, with a count that stands still after a broken-off pass."""
    every = turns.seeds_in(loader) if _fields(loader.dataset) else []
    before = [each.to_state() for each in every]
    original(loader, epoch)
    for seeds, state in zip(every, before, strict=True):
        if jobs.current().is_prepared:
            seeds.load(state)
        else:
            seeds.tell(epoch)


def iterate(original: Method, loader: Any) -> Any:
    fields = _fields(loader.dataset)
    if fields.get("all_ranks_read"):
        _agree_on_epoch(loader)
    return _steps(original(loader), fields, loader) if fields else original(loader)


def iterate_shard(original: Method, shard: Any) -> Any:
    return _steps(original(shard), _fields(shard), shard)


def _agree_on_epoch(loader: Any) -> None:
    """Ranks finish an epoch together. One may have looked at a batch, and then it begins again."""
    for seeds in turns.seeds_in(loader):
        if not seeds.is_told and getattr(loader, "end_of_dataloader", False):
            seeds.tell(seeds.told + 1)
        elif not seeds.is_told and _steps_taken.get(loader, 0) < 2:
            seeds.tell(seeds.told)


def _steps(items: Any, fields: dict[str, Any], holder: Any) -> Iterator[Any]:
    _steps_taken[holder] = 0
    with contextlib.closing(items):
        while True:
            with jobs.assuming(**fields):
                item = next(items, _END)
            if item is _END:
                return
            _steps_taken[holder] += 1
            yield item
