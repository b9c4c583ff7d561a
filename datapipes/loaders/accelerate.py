"""Under accelerate, which divides an iterable dataset among the ranks by itself.

Either every rank reads all of the stream and keeps its batches, or rank 0 reads it and sends them
out. Both need all of it, so `sharding_filter` then divides only among workers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from datapipes.epoch import ranks, seeds
from instrument.base.signatures import passing_for

_END = object()


def stand_aside(module: ModuleType) -> None:
    whole, counting = ranks.divided_elsewhere, seeds.counting_on
    shard = module.IterableDatasetShard

    def of_loader(loader: Any) -> list[ContextVar[bool]]:
        if not hasattr(type(loader.dataset), "__iter__"):
            return []
        divides = isinstance(loader.dataset, shard) or hasattr(type(loader), "_fetch_batches")
        return [counting, whole] if divides else [counting]

    _within(shard, lambda dataset: [whole])
    _within(module.DataLoaderShard, of_loader)
    _within(module.DataLoaderDispatcher, of_loader)


def _within(kind: Any, switches: Callable[[Any], list[ContextVar[bool]]]) -> None:
    iterate, length = kind.__iter__, kind.__len__

    @passing_for(iterate)
    def __iter__(self: Any) -> Any:
        on = switches(self)
        return _steps(iterate(self), on) if on else iterate(self)

    @passing_for(length)
    def __len__(self: Any) -> Any:
        return _call(switches(self), length, self)

    kind.__iter__, kind.__len__ = __iter__, __len__


def _steps(items: Any, switches: list[ContextVar[bool]]) -> Iterator[Any]:
    with contextlib.closing(items):
        while (item := _call(switches, next, items, _END)) is not _END:
            yield item


def _call(switches: list[ContextVar[bool]], function: Callable[..., Any], *args: Any) -> Any:
    tokens = [switch.set(True) for switch in switches]
    try:
        return function(*args)
    finally:
        for token in tokens:
            token.var.reset(token)
