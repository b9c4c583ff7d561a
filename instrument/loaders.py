"""Tells a DataLoader's workers which epoch it is, recording or not.

torch gives a worker no way to know: a persistent worker's seed never changes, and a new worker
knows nothing of those before it. Two private methods are wrapped for good to count epochs.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from instrument import place
from instrument.importing import when_imported
from instrument.notices import describe, warn_once
from instrument.writing import switchboard

# Each gets the DataLoader, just before or after it starts its workers.
before_launch: list[Callable[[Any], None]] = []
after_launch: list[Callable[[Any], None]] = []
worker_epoch = -1  # within this worker's life

_launches: dict[int, int] = {}


def _count_launch(loader: Any) -> int:
    """How often workers were started for this dataset before."""
    owner = loader.dataset if type(loader.dataset).__weakrefoffset__ else loader
    if id(owner) not in _launches:
        weakref.finalize(owner, _launches.pop, id(owner), None)
    _launches[id(owner)] = _launches.get(id(owner), -1) + 1
    return _launches[id(owner)]


def _tell(callbacks: list[Callable[[Any], None]], loader: Any) -> None:
    for callback in callbacks:
        try:
            callback(loader)
        except Warning:  # the program has made warnings errors
            raise
        except Exception as error:
            warn_once("launch", f"a DataLoader's pipes were not prepared: {describe(error)}")


def _watch(data: ModuleType) -> None:
    get_iterator, create_fetcher = data.DataLoader._get_iterator, data._DatasetKind.create_fetcher

    @functools.wraps(get_iterator)
    def _get_iterator(loader: Any) -> Any:
        if not loader.num_workers:
            return get_iterator(loader)
        place.earlier_launches = _count_launch(loader)
        _tell(before_launch, loader)
        iterator = get_iterator(loader)
        _tell(after_launch, loader)
        return iterator

    @functools.wraps(create_fetcher)
    def _create_fetcher(kind: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        global worker_epoch
        info = place.loader_worker_info()
        if info is not None and info.dataset is dataset:
            worker_epoch += 1
            switchboard.catch_up()  # a plain Dataset runs nothing else of ours
        return create_fetcher(kind, dataset, *args, **kwargs)

    data.DataLoader._get_iterator = _get_iterator
    data._DatasetKind.create_fetcher = staticmethod(_create_fetcher)


when_imported("torch.utils.data", _watch)
