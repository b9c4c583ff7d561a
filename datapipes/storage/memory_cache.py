"""Keeping items in memory for later epochs."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.core.footprints import footprint
from datapipes.core.graph import own_methods, readers_of, sources_first, streams_of
from datapipes.core.pipe import is_pipe
from datapipes.core.streams import holds_stream
from datapipes.epoch import jobs
from datapipes.epoch.jobs import Job
from datapipes.epoch.upstream import upstream_of
from datapipes.epoch.value import Refill
from datapipes.iter.sharding import ShardingFilter
from datapipes.resuming import own
from datapipes.resuming.demand import EVERYTHING
from datapipes.resuming.place import Input, Place
from instrument import set_key

T = TypeVar("T")
_BOOKKEEPING_BYTES = 16  # an item's place in each of two queues


class _Kept(NamedTuple):
    skipped: int  # the items before these, for which there was no room
    items: deque[Any]
    whose: str


class _Filling:
    """The epoch that a cache was filled in, so that a resumed job fills it alike."""

    value: dict[str, Any] | None = None

    def read(self) -> Any:
        return self.value

    def restore(self, value: Any) -> None:
        self.value = value

    def has_changed(self) -> bool:
        return True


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

    Sizes are estimates, which count containers, arrays and tensors. If not everything fits, the
    source must repeat its order. After a shuffle, a cache that overflows keeps nothing and warns.

    It raises an error where the kept items would be wrong in a later epoch. That is so if they are
    open streams, if a loop keeps stopping early in the one cached order, or if they must line up
    with another branch whose source changes between epochs. The cache fills again if its share of
    the data changes.
    """

    _keeps_keys = _opens_inputs_itself = _takes_any_items = True
    _free_settings = ("size",)

    def __init__(self, source_dp: Iterable[T], size: float | None = None) -> None:
        self.source_dp = arguments.iterable("source_dp", source_dp)
        if size is not None and not isinstance(size, int | float):
            raise TypeError(f"size must be a number of MiB, not {type(size).__name__}")
        if size is not None and not size >= 0:
            raise ValueError(f"size must be at least 0, not {size}")
        self.size = None if size is None else size * 2**20
        self._kept: _Kept | None = None
        self._filling = _Filling()
        self._early_stops = 0  # in a row, of passes that were served from memory

    def _open_pass(self, at: Place) -> Iterator[T]:
        return own.begin(self, lambda cache: cache._items(at), at)  # type: ignore[no-any-return]

    def _own_counters(self) -> list[Any]:
        return [self._filling]

    def __len__(self) -> int:
        try:
            return arguments.length_of(self.source_dp, self)
        except TypeError:
            kept = None if arguments.asking_quietly.get() else self._kept
            if kept is None or kept.whose != self._whose(jobs.current()):
                raise TypeError(f"{arguments.no_length(self)} until the cache is loaded") from None
            return kept.skipped + len(kept.items)

    def _whose(self, job: Job, is_old: bool = False) -> str:
        """What was kept for another share, as by the parent of a loader's workers, is of no use."""
        pipes = [pipe for pipe, _ in sources_first([self])]
        shares = [pipe._division(job).share for pipe in pipes if isinstance(pipe, ShardingFilter)]
        is_own = job.in_worker or upstream_of(self).divided_in(job, partly=True)
        return repr([shares, is_own and job.is_shared and job.reader, is_old])

    def _items(self, at: Place) -> Iterator[T]:
        kept, whose = self._kept, self._whose(at.epoch.job, at.epoch.old is not None)
        if kept is None or kept.whose != whose:
            yield from self._fill(at, whose)
            return
        self._check_serving(at, kept)
        if kept.skipped:
            yield from islice(self._source(at, at.epoch), kept.skipped)
            set_key(None)  # or the rest would go by the key of the source's last item
        self._early_stops += 1
        yield from islice(kept.items, max(0, len(kept.items) - 1))
        self._early_stops = 0
        if kept.items:
            yield kept.items[-1]

    def _source(self, at: Place, epoch: Any) -> Input:
        place = at.hand(Place(), epoch._replace(is_cached=True))
        return Input(self.source_dp, place, EVERYTHING)

    def _fill(self, at: Place, whose: str) -> Iterator[T]:
        upstream, epoch, earlier = upstream_of(self), at.epoch, self._filling.value
        counters = [each for each in upstream.counters if each is not self._filling]
        if earlier is not None and earlier["whose"] == whose:
            refill = Refill(upstream, earlier["seed"], {})
            epoch = epoch.as_in(earlier["epoch"], upstream.random)._replace(refill=refill)
            pairs = zip(counters, earlier["counters"], strict=True)
            at.whole.to_restore |= {counter: value for counter, value in pairs if value is not None}
        junctions = list(self._junctions_to_fit(at))
        for each in junctions:
            if is_pipe(each.datapipe) and _is_shuffled(each.datapipe):
                raise each.unfit_for_a_cache()
        began = [at.whole.read(each) for each in counters]
        items: deque[T] = deque()
        sizes: deque[int] = deque()
        room, skipped = self.size, 0
        source = _with_ends(self._source(at, epoch), arguments.length_if_any(self.source_dp))
        last = []
        for item, is_last in source:
            items.append(item)
            if room is not None:
                sizes.append(size := footprint(item) + _BOOKKEEPING_BYTES)
                room -= size
                while room < 0 and items:
                    items.popleft()
                    room, skipped = room + sizes.popleft(), skipped + 1
            if is_last:
                last.append(item)
                break
            yield item
        if skipped and _is_shuffled(self):
            warnings.warn(
                "in_memory_cache keeps nothing: the items do not all fit, and part of a shuffled "
                "epoch cannot complete another. Shuffle after the cache, or raise its size.",
                stacklevel=2,
            )
        else:
            self._kept, self._early_stops = _Kept(skipped, items, whose), 0
            began = [v if c.has_changed() else None for c, v in zip(counters, began, strict=True)]
            filled_in = epoch.to_state(upstream.random)
            seed = at.whole.seed if epoch.refill is None else epoch.refill.seed
            self._filling.value = {
                "whose": whose,
                "epoch": filled_in,
                "seed": seed,
                "counters": began,
            }
            for each in junctions:
                each.pin(epoch.job)
        yield from last

    def _check_serving(self, at: Place, kept: _Kept) -> None:
        if kept.items and holds_stream(kept.items[0]):
            raise ValueError(
                "in_memory_cache holds open streams, which the first epoch has spent. Read them "
                "before the cache, for example with .read_from_stream()."
            )
        if self._early_stops < 2 or not _is_shuffled(self):
            return
        if not any(pipe._is_random() for pipe in readers_of(self, at.whole.root_or(self))):
            raise ValueError(
                "in_memory_cache repeats the order of the shuffle before it, so a loop that stops "
                "early sees the same samples in every epoch. Shuffle after the cache."
            )

    def _junctions_to_fit(self, at: Place) -> Iterator[Any]:
        """A cached branch stays in one epoch, while its siblings move on."""
        for junction in upstream_of(self).open_junctions():
            is_paired = junction in at.whole.upstream.open_junctions() or any(
                own_methods(each) or (len(streams_of(each)) > 1 and not each._merges)
                for each in readers_of(self, at.whole.root_or(self))
            )
            if junction.is_by_position or (junction.are_pairs and is_paired):
                yield junction


def _is_shuffled(root: Any) -> bool:
    return any(pipe._is_random() for pipe, _ in sources_first([root]))


def _with_ends(source: Iterable[T], length: int | None) -> Iterator[tuple[T, bool]]:
    """A loop that takes `len()` items never asks for the end, so look for it before the last."""
    for count, item in enumerate(items := iter(source), 1):
        more = list(islice(items, 1)) if count == length else None
        yield item, more == []
        if more:
            yield more.pop(), False
