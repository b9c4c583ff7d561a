"""Giving each sample to one worker of one rank."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar

from _native.pipes.combinators import Wrap
from _native.stages import tallies
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments, former_names, sets
from datapipes.core.graph import registered, sources_first, streams_of
from datapipes.epoch import jobs, shares
from datapipes.epoch.jobs import WHOLE, Job
from datapipes.epoch.seeds import mix
from datapipes.epoch.shares import SHARDING_PRIORITIES, Division
from datapipes.epoch.upstream import NOBODY, RANKS, RANKS_IN_A_LOADER, WORKERS, Levels, upstream_of
from datapipes.epoch.value import Deal, Epoch, ShardingError
from datapipes.resuming.place import Place
from instrument.base.topology import EMPTY_SHARD, Share

T = TypeVar("T")
DEFAULT, DISTRIBUTED, MULTIPROCESSING = SHARDING_PRIORITIES
_built: Counter[str] = Counter()


@functional_datapipe("sharding_filter")
class ShardingFilter(Resumable[T]):
    """Keeps this worker's and rank's share of the items, which it finds out by itself.

    >>> from datapipes import IterableWrapper
    >>> pipe = IterableWrapper(range(7)).sharding_filter()
    >>> pipe.apply_sharding(3, 1)  # by hand, to show it in one process
    >>> list(pipe), pipe.instance_id, pipe.num_of_instances
    ([1, 4], 1, 3)

    `sharding_group_filter` limits it to ranks, to workers, or to a group of your own, which is any
    other integer. Filters compose: none divides again at a level that an earlier one has covered.

    Random stages after the filter draw different numbers in each share. Readers that get the same
    file divide the rows, lines, samples or batches made from it, and each still reads the whole
    file. What your own function makes of a file, as in `flatmap`, is divided only for a mix, and
    must then be the same in each reader.

    All readers must see the same stream before the filter. A set of strings or paths is sorted for
    you. A `flatmap`, `map_batches` or pipe of your own that changes texts or integers at random
    looks like one that shuffles, so put it after the filter. The streams are compared as they run,
    with these limits:

    - The comparison covers a stage's length, its first 256 items, and ever fewer of the later ones.
    - Items are compared by their texts, integers and file names, so that augmented floats and
      images, and folders that differ between hosts, are allowed. Workers also compare all values of
      the first 16 items from your own code, unless it draws from a global generator.
    - After a `map`, a stage is blamed only if it treats the same inputs differently. That is known
      only for its first 4,096 inputs, and only if they are small, plain values. So put the filter
      before a random `map` that is followed by a sort or a selection.
    - Ranks are compared only if they have a process group and keep in step, and only after 2, 4, 8
      and so on steps. Ranks with no filter may all yield the same items, as for validation.
    - Workers with no filter are not refused if your code asks `get_worker_info()` for their number,
      changes the items at random, or reads the pipeline from within a dataset. If each of them
      shuffles in your own code, that is found only at the end of an epoch of at most 256 items.
    """

    _keeps_keys = _takes_any_items = _leaves_items_alone = _passes_failures = True
    _covers_workers = False

    def __init__(
        self, source_datapipe: Iterable[T], sharding_group_filter: int | None = None
    ) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        if sharding_group_filter is not None:
            arguments.count("sharding_group_filter", sharding_group_filter, least=None)
        self.sharding_group_filter = sharding_group_filter
        self.groups: dict[int, Share] = {}
        # Ranks compare the streams of filters that the same lines have built.
        _built[place := jobs.caller()] += 1
        self._identity = place, _built[place]

    def apply_sharding(
        self,
        num_of_instances: int,
        instance_id: int,
        sharding_group: int = SHARDING_PRIORITIES.DEFAULT,
    ) -> None:
        """Set a share by hand. Any group but the workers' stands in for the rank.

        In a worker, the default group stands for both.
        """
        total = arguments.count("num_of_instances", num_of_instances)
        if arguments.count("instance_id", instance_id, least=0) >= total:
            raise ValueError(f"instance_id must be below {total}, not {instance_id}")
        group = arguments.count("sharding_group", sharding_group, least=None)
        if any((each == DEFAULT) != (group == DEFAULT) for each in self.groups):
            raise RuntimeError("sharding_group cannot be DEFAULT in one call and not in another")
        self.groups[group] = Share(instance_id, total)
        self._covers_workers = group == DEFAULT and jobs.current().in_worker

    @property
    def num_of_instances(self) -> int:
        return self._division(jobs.current()).share.total

    @property
    def instance_id(self) -> int:
        return self._division(jobs.current()).share.number

    def __len__(self) -> int:
        number, total = self._division(jobs.current()).share
        return len(range(number, arguments.length_of(self.source_datapipe, self), total))

    def _open_pass(self, at: Place) -> Iterator[T]:
        epoch, planned = at.epoch, at.whole.plan.get(id(self))
        division: Division = planned or self._division(epoch.job)
        here, levels, deal = division.share, division.levels, None
        jobs.was_consulted |= bool(levels & WORKERS)
        if not planned and not self.groups and levels & (epoch.within | epoch.alike):
            raise _refusal("it is within a pipeline that is sharded already. Shard once.")
        if epoch.old is None and (moved := self._to_move(division, epoch)) is not None:
            salt = 0 if epoch.is_cached else mix(epoch.told, epoch.real_laps)
            deal = Deal(moved.share, moved.levels, salt)
            here = WHOLE if moved is division else division.inner
            levels = NOBODY if moved is division else division.inner_levels
        if levels and upstream_of(self).unordered:
            raise _refusal(
                "with ordered=False before it, each reader has another order. Shard first."
            )
        if division.levels or planned:
            alike = (epoch.alike - division.levels) | levels
            at.handed = epoch._replace(deal=deal, alike=alike, comparison=self._identity)
            self._check_sets()
        items = at.every_nth(self.source_datapipe, *here)
        if division.share.total == 1:
            return items  # type: ignore[no-any-return]
        return Wrap(lambda: chain(items, self._note_if_empty(at.inputs[0], here, division.share)))

    def _to_move(self, division: Division, epoch: Epoch) -> Division | None:
        """The part that must not depend on a shuffle: the rank's, and before a cache all of it."""
        part = (
            division if epoch.is_cached else Division(division.outer, WHOLE, division.outer_levels)
        )
        is_needed = part.share.total > 1 if epoch.is_cached else part.levels & RANKS
        return part if is_needed and shares.can_pass_all_random(streams_of(self)) else None

    def _check_sets(self) -> None:
        for pipe, _ in sources_first([self]):
            if not sets.has_one_order(vars(pipe).get("iterable")):
                raise _refusal("a set of objects has another order in each process. Wrap a list.")

    def _note_if_empty(self, source: Place, here: Share, share: Share) -> Iterator[T]:
        is_empty = source.length is not None and source.length <= here.number
        if is_empty and (
            count := shares.count_of(self.source_datapipe, share.total) or source.length
        ):
            tallies.put(registered(self), EMPTY_SHARD, [count, share.total])
        yield from ()

    def _levels(self) -> Levels:
        group = self.sharding_group_filter
        ranks = RANKS | RANKS_IN_A_LOADER if group in (None, DEFAULT, DISTRIBUTED) else NOBODY
        return ranks | (WORKERS if group in (None, DEFAULT, MULTIPROCESSING) else NOBODY)

    def _stage_traits(self) -> dict[str, Any]:
        return {"shards": bool(self._levels() & WORKERS)}

    def _heeds(self, group: int) -> bool:
        mine = self.sharding_group_filter
        if mine == DEFAULT or (mine == DISTRIBUTED and group == DEFAULT):
            return group in (DEFAULT, DISTRIBUTED, MULTIPROCESSING)
        return mine in (None, group)

    def _division(self, job: Job) -> Division:
        given = {group: share for group, share in sorted(self.groups.items()) if self._heeds(group)}
        if given.keys() - {MULTIPROCESSING}:  # as in torch, the lowest group counts the most
            outer = functools.reduce(lambda high, low: shares.within(low, high), given.values())
            has_workers = self._covers_workers or MULTIPROCESSING in given
            inner = WHOLE if has_workers else self._found(WORKERS, job.worker, job)
        else:
            outer, has_workers = self._found(RANKS, job.rank, job), False
            inner = given.get(MULTIPROCESSING) or self._found(WORKERS, job.worker, job)
        ranks = RANKS if job.has_ranks else NOBODY
        workers = WORKERS if job.worker.total > 1 else NOBODY
        outer_levels = ranks | (workers if has_workers else NOBODY) if outer.total > 1 else NOBODY
        return Division(outer, inner, outer_levels, workers if inner.total > 1 else NOBODY)

    def _found(self, level: Levels, share: Share, job: Job) -> Share:
        if not self._levels() & level or (share.total == 1 and not job.unplaced_tasks):
            return WHOLE
        before = [upstream_of(each) for each in streams_of(self)]
        if before and level & before[0].divided_in(job):
            return WHOLE
        if level == RANKS:
            shares.require_placed(job)
        if before and share.total > 1 and level & before[0].divided_in(job, partly=True):
            raise _refusal("only some of its inputs are sharded already. Shard each of them, once.")
        return share


def _refusal(cause: str) -> ShardingError:
    return ShardingError(f"sharding_filter() would lose samples: {cause}")


__getattr__ = former_names.find
