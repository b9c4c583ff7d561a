"""Giving each sample to one worker of one rank."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import islice
from typing import Any, TypeVar

from _native import combinators
from datapipes import arguments
from datapipes.base import IterDataPipe, functional_datapipe
from datapipes.graph import sources_first
from datapipes.pipe import Pipe
from instrument import place
from instrument.place import Share

T = TypeVar("T")


class SHARDING_PRIORITIES(IntEnum):
    DEFAULT = 1
    DISTRIBUTED = 2  # among ranks
    MULTIPROCESSING = 3  # among a DataLoader's workers


DEFAULT, RANKS, WORKERS = SHARDING_PRIORITIES
_WHOLE = Share(0, 1)


@functional_datapipe("sharding_filter")
class ShardingFilter(IterDataPipe[T]):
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
        self._covers_workers = sharding_group == DEFAULT and place.loader_worker() is not None

    def __iter__(self) -> Iterator[T]:
        number, total = self._share()
        if total > 1 and (fault := self._fault()):
            warnings.warn(f"sharding_filter() will lose samples: {fault}", stacklevel=3)
        return combinators.Wrap(lambda: islice(self.source_datapipe, number, None, total))

    def __len__(self) -> int:
        number, total = self._share()
        return len(range(number, arguments.length_of(self.source_datapipe, self), total))

    _covers_workers = False

    @property
    def _shards_workers(self) -> bool:
        return self._handles(WORKERS)

    def _stage_traits(self) -> dict[str, Any]:
        return {"shards": self._shards_workers}

    def _fault(self) -> str | None:
        """Every worker and rank must see the same items in the same order, to divide them."""
        for pipe, _ in sources_first(self._stage_inputs()):
            if not pipe._has_one_order():
                return "with ordered=False before it, each worker has another order. Shard first."
            if isinstance(pipe, ShardingFilter) and self._levels() & pipe._levels():
                return "only some of its inputs are sharded already. Shard each of them, once."
        return None

    def _levels(self) -> set[SHARDING_PRIORITIES]:
        """Those at which it divides the items by itself."""
        found = {RANKS: place.rank(), WORKERS: place.loader_worker()}
        return {level for level in found if self._at(level, None, found[level]) != _WHOLE}

    def _handles(self, level: SHARDING_PRIORITIES) -> bool:
        return self.sharding_group_filter in (None, DEFAULT, level)

    def _share(self) -> Share:
        rank = self._at(RANKS, self.groups.get(RANKS) or self.groups.get(DEFAULT), place.rank())
        given = _WHOLE if self._covers_workers else self.groups.get(WORKERS)
        worker = self._at(WORKERS, given, place.loader_worker())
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
        if filters or (inputs and all(id(each) in sharded for each in inputs)):
            sharded.add(id(pipe))
    return bool(sources) and all(id(each) in sharded for each in sources)
