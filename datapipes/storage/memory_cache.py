"""Keeping items in memory for later epochs."""

from __future__ import annotations

import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from datapipes import arguments
from datapipes.base import IterDataPipe, functional_datapipe
from datapipes.graph import sources_first
from datapipes.iter.sharding import ShardingFilter
from datapipes.seeds import EpochSeeds
from datapipes.streams import StreamWrapper
from instrument import set_key

T = TypeVar("T")
_FLAT = frozenset({int, float, str, bytes, bool, type(None)})
_BOOKKEEPING_BYTES = 16  # an item's place in each of two queues


class _Kept(NamedTuple):
    skipped: int  # the items before these, for which there was no room
    items: deque[Any]
    shares: list[object]  # of the sharding filters that they came through


@functional_datapipe("in_memory_cache")
class InMemoryCacheHolder(IterDataPipe[T]):
    """Keeps the items of the first complete pass, and serves later passes from memory.

    >>> from datapipes import IterableWrapper
    >>> pipe = IterableWrapper("a").map(print).in_memory_cache()
    >>> list(pipe), list(pipe)
    a
    ([None], [None])

    With `size`, in MiB, it keeps the last items that fit, and later passes take only the ones
    before them from the source. Items are not copied: change one, and it stays changed.
    """

    _keeps_keys = True

    def __init__(self, source_dp: Iterable[T], size: float | None = None) -> None:
        self.source_dp = arguments.iterable("source_dp", source_dp)
        if size is not None and not isinstance(size, int | float):
            raise TypeError(f"size must be a number of MiB, not {type(size).__name__}")
        if size is not None and not size >= 0:
            raise ValueError(f"size must be at least 0, not {size}")
        self.size = None if size is None else size * 2**20
        self._kept: _Kept | None = None

    def __iter__(self) -> Iterator[T]:
        kept = self._usable()
        if kept is None:
            yield from self._fill()
            return
        if kept.skipped:
            yield from islice(self.source_dp, kept.skipped)
            set_key(None)  # or the rest would go by the key of the source's last item
        yield from kept.items

    def __len__(self) -> int:
        try:
            return arguments.length_of(self.source_dp, self)
        except TypeError:
            if (kept := self._usable()) is None:
                raise TypeError(f"{arguments.no_length(self)} until the cache is loaded") from None
            return kept.skipped + len(kept.items)

    def _fill(self) -> Iterator[T]:
        items: deque[T] = deque()
        sizes: deque[int] = deque()
        shares, room, skipped = self._shares(), self.size, 0
        for item in self.source_dp:
            if not items and not skipped and _holds_stream(item):
                warnings.warn(
                    "in_memory_cache is given open streams, which will be spent by the second "
                    "epoch. Read them first, for example with .read_from_stream().",
                    stacklevel=2,
                )
            items.append(item)
            if room is not None:
                sizes.append(size := _footprint(item) + _BOOKKEEPING_BYTES)
                room -= size
                while room < 0 and items:
                    items.popleft()
                    room, skipped = room + sizes.popleft(), skipped + 1
            yield item
        if skipped and self._source_is_random():
            warnings.warn(
                "in_memory_cache keeps nothing: the items do not all fit, and part of a shuffled "
                "epoch cannot complete another. Shuffle after the cache, or raise its size.",
                stacklevel=2,
            )
        else:
            self._kept = _Kept(skipped, items, shares)

    def _usable(self) -> _Kept | None:
        """Not what was kept for another share, as by the parent of a DataLoader's workers."""
        kept = self._kept
        return kept if kept is not None and kept.shares == self._shares() else None

    def _shares(self) -> list[object]:
        pipes = sources_first([self])
        return [pipe._share() for pipe, _ in pipes if isinstance(pipe, ShardingFilter)]

    def _source_is_random(self) -> bool:
        return any(
            getattr(pipe, "_enabled", True) and EpochSeeds in map(type, vars(pipe).values())
            for pipe, _ in sources_first([self])
        )


def _holds_stream(item: object) -> bool:
    parts = item if type(item) is tuple else (item,)
    return StreamWrapper in map(type, parts)


def _footprint(item: Any, depth: int = 4) -> int:
    """An estimate of the bytes that `item` keeps alive."""
    size = sys.getsizeof(item)
    if type(item) in _FLAT or not depth:
        return size
    if isinstance(item, dict):
        item = item.values()  # keys are shared among items
    elif not isinstance(item, tuple | list | set):
        if isinstance(held := getattr(item, "nbytes", None), int):  # an array or a tensor
            return max(size, held)
        item = getattr(item, "__dict__", {}).values()
    for part in item:
        size += sys.getsizeof(part) if type(part) in _FLAT else _footprint(part, depth - 1)
    return size
