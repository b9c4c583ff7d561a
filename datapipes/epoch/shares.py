"""Where in a pipeline its items are divided. A sharding filter says among whom.

Ranks may have made different numbers of passes, so their part moves ahead of the shuffles. Where
there are fewer files than readers, a part moves behind the stage that makes samples of a file.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from datapipes.core import arguments
from datapipes.core.graph import own_methods, readers_of, sources_first, streams_of, users_function
from datapipes.core.pipe import Pipe
from datapipes.epoch.jobs import WHOLE, Job
from datapipes.epoch.upstream import NOBODY, RANKS, WORKERS, Levels, upstream_of
from datapipes.epoch.value import Deal, ShardingError
from instrument.base import locations
from instrument.base.topology import Share

_GENERATOR = 0x20  # a flag of a code


class SHARDING_PRIORITIES(IntEnum):
    DEFAULT = 1
    DISTRIBUTED = 2  # among ranks
    MULTIPROCESSING = 3  # among a DataLoader's workers


class Division(NamedTuple):
    """A filter's share: first the rank's or one that was set by hand, then the worker's of that."""

    outer: Share = WHOLE
    inner: Share = WHOLE
    outer_levels: Levels = NOBODY  # whose streams must be alike for that
    inner_levels: Levels = NOBODY

    @property
    def share(self) -> Share:
        return within(self.outer, self.inner)

    @property
    def levels(self) -> Levels:
        return self.outer_levels | self.inner_levels


def is_opened_by_a_dataset() -> bool:
    """Such code may need items together, as a pipe of the user's may."""
    frame: Any = sys._getframe(1)
    while frame is not None and locations.is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and (
        frame.f_code.co_name == "__iter__" or frame.f_code.co_flags & _GENERATOR > 0
    )


class Split(NamedTuple):
    """How those who have the same file divide what a stage makes of it."""

    deal: Deal
    comparison: object


def within(outer: Share, inner: Share) -> Share:
    """So numbered that a rank's share is the same with any number of workers."""
    return Share(inner.number * outer.total + outer.number, outer.total * inner.total)


def passes_shares(pipe: Pipe) -> bool:
    """Is a share of its input as good as a share of its output, and as large?"""
    is_plain = not pipe._by_position and not own_methods(pipe)
    return is_plain and (pipe._one_for_one or pipe._rearranges)


def can_pass_all_random(sources: list[Pipe]) -> bool:
    """Is there a random stage before these, and can a share move ahead of every one?"""
    random: set[int] = set()
    for pipe, inputs in sources_first(sources):
        if pipe._is_random() or not random.isdisjoint(map(id, inputs)):
            if not passes_shares(pipe) or upstream_of(pipe).tangled:
                return False
            random.add(id(pipe))
    return bool(random)


def shifted(deal: Deal, source: Any, passes: int = 1) -> Deal:
    """For what comes after `source`. With no length, 1 sends the left-over items round too."""
    length = arguments.length_if_any(source)
    return deal._replace(offset=deal.offset + passes * (1 if length is None else length))


def tell_share(pipe: Any, total: int, number: int, group: Any = None) -> None:
    import inspect

    if len(inspect.signature(pipe.apply_sharding).parameters) < 3:
        pipe.apply_sharding(total, number)
    else:
        default = SHARDING_PRIORITIES.DEFAULT
        pipe.apply_sharding(total, number, sharding_group=default if group is None else group)


def require_placed(job: Job) -> None:
    if job.unplaced_tasks:
        raise ShardingError(
            f"this is one of {job.unplaced_tasks} tasks of a launcher such as srun or mpirun, with "
            "no process group, so each would read every sample. Call "
            'datapipes.set_data_parallel("launcher") to divide the samples among them, or '
            "set_data_parallel(rank=0, size=1) if they are separate jobs."
        )


def count_of(pipe: Any, limit: int) -> int | None:
    while isinstance(pipe, Pipe) and passes_shares(pipe) and not pipe._opens_inputs_itself:
        if len(streams := streams_of(pipe)) != 1:
            break
        [pipe] = streams
    if type(pipe) in (list, tuple, range):
        return len(pipe)
    return pipe._count(limit) if isinstance(pipe, Pipe) and not own_methods(pipe) else None


def plan_for_few_files(root: Pipe, job: Job) -> dict[int, Any]:
    """By the ids of pipes: a filter's smaller `Division`, a `Split`, and None for those between."""
    plan: dict[int, Any] = {}
    filters: list[Any] = [pipe for pipe, _ in sources_first([root]) if pipe._levels()]
    for each in filters:
        whole: Division = each._division(job)
        chain = _chain_to_samples(each, root) if whole.levels and not each.groups else []
        files = count_of(each.source_datapipe, whole.share.total) if chain else None
        if not files or files >= whole.share.total:
            continue
        rank, of_rank = _grouped(whole.outer, files)
        worker, of_worker = _grouped(whole.inner, len(range(rank.number, files, rank.total)))
        levels = (RANKS if of_rank.total > 1 else NOBODY) | (WORKERS & whole.levels)
        deal = Deal(within(of_rank, of_worker), levels)
        plan[id(each)] = whole._replace(outer=rank, inner=worker)
        if deal.share.total > 1:
            plan |= dict.fromkeys(map(id, chain))
            plan[id(chain[-1])] = Split(deal, (each._identity, rank, worker))
    return plan


def _grouped(share: Share, files: int) -> tuple[Share, Share]:
    """Which share of the files this reader gets, and its place among those who get the same."""
    if files >= share.total:
        return share, WHOLE
    file = share.number * files // share.total
    first, after = (-(-each * share.total // files) for each in (file, file + 1))
    return Share(file, files), Share(share.number - first, after - first)


def _chain_to_samples(start: Pipe, root: Pipe) -> list[Pipe]:
    """The pipes after `start`, up to the first whose items no later pipe needs all of."""
    later, has_one_item = readers_of(start, root), True
    for at, pipe in enumerate(later):
        is_alone = len(streams_of(pipe)) == 1 and not (pipe._is_branch or own_methods(pipe))
        if not is_alone or upstream_of(pipe).unordered or (pipe._is_random() and not has_one_item):
            return []
        is_users = pipe._opens_other_pipes or (pipe._holds_items and users_function(pipe))
        if is_users and not any(each._merges and each._is_random() for each in later):
            return []  # the function may draw, so only a mix, which needs it, is worth the risk
        if pipe._yields and not pipe._is_random() and _may_divide(pipe, later[at + 1 :]):
            return later[: at + 1]
        has_one_item &= passes_shares(pipe) and not pipe._opens_inputs_itself
    return []


def _may_divide(maker: Pipe, later: list[Pipe]) -> bool:
    may_belong_together, previous = maker._yields == "pieces", maker
    for pipe in later:
        if not any(each is previous for each in streams_of(pipe)) or own_methods(pipe):
            return False  # it is read twice, or by code that may need anything
        if pipe._yields == "batches":
            if may_belong_together:
                return False
        elif not (passes_shares(pipe) or pipe._takes_any_items):
            return False
        may_belong_together &= not pipe._is_random()
        previous = pipe
    return True


def undivided(root: Pipe) -> Iterator[tuple[Pipe, bool]]:
    """Where workers may all yield the same, and whether that is sure.

    It is not at a stage whose items the user's code decides, as that may ask for its worker.
    """
    pending, seen = [root], set()
    while pending:
        pipe = pending.pop()
        upstream, streams = upstream_of(pipe), streams_of(pipe)
        if id(pipe) in seen or upstream.divided & WORKERS:
            continue
        seen.add(id(pipe))
        if upstream.partly_divided & WORKERS:
            pending += streams if pipe._merges or len(streams) == 1 else ()
        elif own_methods(pipe) or (users_function(pipe) and not pipe._one_for_one):
            yield pipe, False
        elif not streams:
            yield pipe, pipe._is_random() or bool(pipe._count(1))
        elif pipe._merges or len(streams) == 1:
            pending += streams
        else:  # pairs differ if any of their parts do
            yield pipe, all(sure for each in streams for _, sure in undivided(each))
