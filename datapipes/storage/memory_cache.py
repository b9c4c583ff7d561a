"""Keeping items in memory for later epochs."""

from __future__ import annotations

import json
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from datapipes import epochs
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.core.footprints import footprint
from datapipes.core.graph import sources_first
from datapipes.core.streams import StreamWrapper
from datapipes.epoch.seeds import EpochSeeds, SeedCounter
from datapipes.iter.sharding import ShardingFilter
from datapipes.resuming import own
from datapipes.resuming.place import Place
from datapipes.resuming.upstream import upstream_of
from instrument import set_key
from instrument.base import topology

T = TypeVar("T")
_BOOKKEEPING_BYTES = 16  # an item's place in each of two queues


class _Kept(NamedTuple):
    skipped: int  # the items before these, for which there was no room
    items: deque[Any]
    shares: list[object]  # of the sharding filters that they came through


class _Filling:
    """The epoch that a cache is filled from, once its items must not change any more."""

    def __init__(self) -> None:
        self.value: dict[str, Any] | None = None

    def read(self) -> Any:
        return self.value and json.dumps(self.value)

    def restore(self, value: Any) -> None:
        self.value = value and json.loads(value)


@functional_datapipe("in_memory_cache")
class InMemoryCacheHolder(Resumable[T]):
    """Keeps the items of the first complete pass, and serves later passes from memory.

    >>> from datapipes import IterableWrapper
    >>> pipe = IterableWrapper("a").map(print).in_memory_cache()
    >>> list(pipe), list(pipe)
    a
    ([None], [None])

    With `size`, in MiB, it keeps the last items that fit, and later passes take only the ones
    before them from the source. Items are not copied: change one, and it stays changed.
    """

    _keeps_keys = _opens_inputs_itself = True
    _free_settings = ("size",)

    def __init__(self, source_dp: Iterable[T], size: float | None = None) -> None:
        self.source_dp = arguments.iterable("source_dp", source_dp)
        if size is not None and not isinstance(size, int | float):
            raise TypeError(f"size must be a number of MiB, not {type(size).__name__}")
        if size is not None and not size >= 0:
            raise ValueError(f"size must be at least 0, not {size}")
        self.size = None if size is None else size * 2**20
        self._kept: _Kept | None = None

    def _open_pass(self, at: Place) -> Iterator[T]:
        return own.begin(self, lambda cache: cache._items(), at)  # type: ignore[no-any-return]

    def _own_counters(self) -> list[Any]:
        return [vars(self).setdefault("_filling", _Filling())]

    def _items(self) -> Iterator[T]:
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
        is_shared_out = self._source_is_random() and self._is_sharded()
        if self._wind_back() and is_shared_out and vars(self).get("_was_broken_off"):
            warnings.warn(
                "in_memory_cache comes after a shuffle in a sharded pipeline, so every epoch has "
                "the first one's share and order, and a loop that stops early sees the same "
                "samples again. Shard first, and shuffle after the cache.",
                stacklevel=2,
            )
        began = [counter.read() for counter in self._counters()]
        if is_shared_out:  # other workers and ranks may get to the end, and keep theirs for good
            if self._pinned() is None and topology.loader_worker() is not None:
                for counter, count in zip(self._counters(), began, strict=True):
                    if type(counter) is SeedCounter:  # the others began with their life too
                        count[:] = count[0] - epochs.in_this_worker, 0
            self._pin(began)
            self._wind_back()
        self._was_broken_off = True
        for item in self.source_dp:
            if not items and not skipped and _holds_stream(item):
                warnings.warn(
                    "in_memory_cache is given open streams, which will be spent by the second "
                    "epoch. Read them first, for example with .read_from_stream().",
                    stacklevel=2,
                )
            items.append(item)
            if room is not None:
                sizes.append(size := footprint(item) + _BOOKKEEPING_BYTES)
                room -= size
                while room < 0 and items:
                    items.popleft()
                    room, skipped = room + sizes.popleft(), skipped + 1
            yield item
        self._was_broken_off = False
        if skipped and self._source_is_random():
            warnings.warn(
                "in_memory_cache keeps nothing: the items do not all fit, and part of a shuffled "
                "epoch cannot complete another. Shuffle after the cache, or raise its size.",
                stacklevel=2,
            )
        else:
            self._kept = _Kept(skipped, items, shares)
            self._pin(began)

    def _counters(self) -> list[Any]:
        return [each for each in upstream_of(self).counters if each is not self._own_counters()[0]]

    def _is_sharded(self) -> bool:
        return "_feeds_a_share" in vars(self) or any(
            upstream_of(pipe).shards_at_random and pipe._share().total > 1
            if isinstance(pipe, ShardingFilter)
            else "_sharded_by_loader" in vars(pipe)
            for pipe, _ in sources_first([self])
        )

    def _whose(self) -> str:
        return repr([self._shares(), topology.loader_worker()])

    def _pin(self, began: list[Any]) -> None:
        if counters := self._counters():
            drawn = [
                each.drawn_since(count) if type(each) is SeedCounter else None
                for each, count in zip(counters, began, strict=True)
            ]
            self._own_counters()[0].value = {
                "whose": self._whose(),
                "epochs": began,
                "drawn": drawn,
            }

    def _pinned(self) -> dict[str, Any] | None:
        value = self._own_counters()[0].value
        return value if value and value["whose"] == self._whose() else None

    def _wind_back(self) -> bool:
        if (pinned := self._pinned()) is None:
            return False
        for counter, count, drawn in zip(
            self._counters(), pinned["epochs"], pinned["drawn"], strict=True
        ):
            counter.restore(count)
            if drawn is not None:
                counter.draw_again(drawn)
        return True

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
