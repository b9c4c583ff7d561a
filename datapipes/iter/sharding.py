"""Giving each sample to one worker of one rank."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import chain, islice
from typing import Any, TypeVar

from _native.pipes import combinators
from _native.stages import tallies
from datapipes import agreement, unseeded
from datapipes.bases import passes
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments, former_names
from datapipes.core.graph import registered, sources_first
from datapipes.core.pipe import Pipe, is_pipe
from datapipes.epoch import ranks
from datapipes.resuming.demand import Demand
from datapipes.resuming.place import Place
from instrument.base import topology
from instrument.base.topology import EMPTY_SHARD, Share

T = TypeVar("T")


class SHARDING_PRIORITIES(IntEnum):
    DEFAULT = 1
    DISTRIBUTED = 2  # among ranks
    MULTIPROCESSING = 3  # among a DataLoader's workers


DEFAULT, RANKS, WORKERS = SHARDING_PRIORITIES
_WHOLE = Share(0, 1)


@functional_datapipe("sharding_filter")
class ShardingFilter(Resumable[T]):
    """Keeps this worker's and rank's share of the items, which it finds out by itself.

    >>> from datapipes import IterableWrapper
    >>> pipe = IterableWrapper(range(7)).sharding_filter()
    >>> pipe.apply_sharding(3, 1)  # by hand, to show it in one process
    >>> list(pipe)
    [1, 4]

    `sharding_group_filter` limits it to ranks or to workers. Filters compose: none divides again
    at a level that an earlier one has covered.
    """

    _keeps_keys = True

    def __init__(
        self, source_datapipe: Iterable[T], sharding_group_filter: SHARDING_PRIORITIES | None = None
    ) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.sharding_group_filter = arguments.choice(
            "sharding_group_filter", sharding_group_filter, (None, *SHARDING_PRIORITIES)
        )
        self.groups: dict[SHARDING_PRIORITIES, Share] = {}

    def apply_sharding(
        self,
        num_of_instances: int,
        instance_id: int,
        sharding_group: SHARDING_PRIORITIES = SHARDING_PRIORITIES.DEFAULT,
    ) -> None:
        """Set a share by hand. The default group stands for the rank; in a worker, for both."""
        total = arguments.count("num_of_instances", num_of_instances)
        if arguments.count("instance_id", instance_id, least=0) >= total:
            raise ValueError(f"instance_id must be below {total}, not {instance_id}")
        if any((group == DEFAULT) != (sharding_group == DEFAULT) for group in self.groups):
            raise RuntimeError("sharding_group cannot be DEFAULT in one call and not in another")
        self.groups[sharding_group] = Share(instance_id, total)
        self._covers_workers = sharding_group == DEFAULT and topology.loader_worker() is not None

    def _open_pass(self, at: Place) -> Iterator[T]:
        number, total = self._share()
        if total > 1:
            self._check(self._levels())
            for pipe in agreement.before(self):
                if pipe._own_counters():  # a cache
                    vars(pipe)["_feeds_a_share"] = True

        def taken_for(position: int) -> int:
            return (position - 1) * total + number + 1 if position else 0

        wanted, start = at.demand
        mine = [each * total + number for each in wanted]
        items = at.input(self.source_datapipe, Demand(mine, taken_for(start)))
        before = items.place
        at.mark = lambda position: ({}, [(before, taken_for(position))])

        def share() -> Iterator[T]:
            if total == 1:
                return iter(items)
            watched = self._first_watched(items)
            later = islice(watched, total - 1 if start else number, None, total)
            return chain(islice(watched, len(mine)), later, self._after(before, number, total))

        return combinators.Wrap(share)

    def _other_settings(self) -> dict[str, Any]:
        return {"share": "{} of {}".format(*self._share())}

    def _first_watched(self, source: Iterable[T]) -> Iterator[T]:
        """Reads the first item at once, if that would show a use of a global generator."""
        suspect = None if self._has_warned else agreement.suspect(self)
        if suspect is None or not self._levels():
            return iter(source)
        before = unseeded.global_states()
        first = list(islice(items := iter(source), 1))
        if unseeded.global_states()[: len(before)] != before:
            self._warn(agreement.unseeded_in(suspect))
        return chain(first, items)

    def _after(self, source: Place, number: int, total: int) -> Iterator[T]:
        if source.length and source.length <= number:
            tallies.put(registered(self), EMPTY_SHARD, [source.length, total])
            self._warn_of_empty_shares(source.length, total)
        yield from ()

    def __len__(self) -> int:
        number, total = self._share()
        return len(range(number, arguments.length_of(self.source_datapipe, self), total))

    _covers_workers = _has_warned = _has_warned_of_empty_shares = False
    _compared_with_ranks = False

    @property
    def _shards_workers(self) -> bool:
        return self._handles(WORKERS)

    def _stage_traits(self) -> dict[str, Any]:
        return {"shards": self._shards_workers}

    def _check_for_workers(self, workers: int) -> None:
        """In the parent, where a warning is seen once and can be caught."""
        levels, total = self._levels(), self._share().total
        if workers > 1 and self._at(WORKERS, None, Share(0, workers)) != _WHOLE:
            levels, total = levels | {WORKERS}, total * workers
        if levels and "_checked_for_workers" not in vars(self):
            vars(self)["_checked_for_workers"] = True
            self._check(levels)
            count = agreement.known_count(self.source_datapipe)
            if count and count < total:
                self._warn_of_empty_shares(count, total)

    def _check(self, levels: set[SHARDING_PRIORITIES]) -> None:
        """Every worker and rank must see the same items in the same order, to divide them."""
        if self._has_warned and topology.loader_worker() is not None:
            return
        fault = agreement.fault(self) or self._sharded_twice(levels)
        if fault is None and RANKS in levels and not self._compared_with_ranks:
            self._compared_with_ranks = True
            fault = agreement.other_order_on_another_rank(self)
        if fault:
            self._warn(fault)

    def _sharded_twice(self, levels: set[SHARDING_PRIORITIES]) -> str | None:
        for pipe in agreement.before(self):
            if isinstance(pipe, ShardingFilter) and levels & pipe._levels():
                return "only some of its inputs are sharded already. Shard each of them, once."
            loaded: Any = getattr(vars(pipe).get("iterable"), "__dict__", {}).get("dataset")
            if RANKS in levels and is_pipe(loaded) and _is_sharded([loaded], RANKS):
                return "the DataLoader before it is sharded already. Shard once."
        outer = passes.enclosing_pipe()
        if outer is None or any(each is self for each, _ in sources_first([outer])):
            return None
        if any(_is_sharded([outer], level) for level in levels):
            return "it runs within a pipeline that is sharded already. Shard once."
        return None

    def _warn(self, fault: str) -> None:
        self._has_warned = True
        warnings.warn(f"sharding_filter() will lose samples: {fault}", stacklevel=3)

    def _warn_of_empty_shares(self, items: int, total: int) -> None:
        if not self._has_warned_of_empty_shares:
            self._has_warned_of_empty_shares = True
            warnings.warn(
                f"sharding_filter() has fewer items ({items}) than there are workers and ranks "
                f"({total}), so {total - items} of them get an empty shard. They idle, and a mix "
                "has less of this source than its weight says. Split the files, or shard "
                "their rows.",
                stacklevel=3,
            )

    def _levels(self) -> set[SHARDING_PRIORITIES]:
        """Those at which it divides the items by itself."""
        found = {RANKS: ranks.share(quiet=True), WORKERS: topology.loader_worker()}
        return {level for level in found if self._at(level, None, found[level]) != _WHOLE}

    def _handles(self, level: SHARDING_PRIORITIES) -> bool:
        return self.sharding_group_filter in (None, DEFAULT, level)

    def _share(self) -> Share:
        by_hand = self.groups.get(RANKS) or self.groups.get(DEFAULT)
        rank = self._at(
            RANKS, by_hand, ranks.share(quiet=bool(by_hand) or not self._handles(RANKS))
        )
        given = _WHOLE if self._covers_workers else self.groups.get(WORKERS)
        worker = self._at(WORKERS, given, topology.loader_worker())
        total = rank.total * worker.total
        if RANKS in self.groups and WORKERS in self.groups:  # torch's order for this case
            return Share(rank.number * worker.total + worker.number, total)
        # A rank's share is then the same with any number of workers.
        return Share(worker.number * rank.total + rank.number, total)

    def _at(self, level: SHARDING_PRIORITIES, given: Share | None, found: Share | None) -> Share:
        if not self._handles(level):
            return _WHOLE
        if given is not None:
            return given
        if found is None or found.total < 2 or _is_sharded(list(self._stage_inputs()), level):
            return _WHOLE
        return found


def _is_sharded(sources: list[Pipe], level: SHARDING_PRIORITIES) -> bool:
    """Does every path into `sources` pass a filter for `level`?"""
    sharded: set[int] = set()
    for pipe, inputs in sources_first(sources):
        filters = isinstance(pipe, ShardingFilter) and pipe._handles(level)
        filters = filters or "_sharded_by_loader" in vars(pipe)
        if filters or (inputs and all(id(each) in sharded for each in inputs)):
            sharded.add(id(pipe))
    return bool(sources) and all(id(each) in sharded for each in sources)


__getattr__ = former_names.find
