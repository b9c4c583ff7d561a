"""How a pipe's work is divided, which depends on the pipe alone and never on the workers.

Where it ends in maps, the loop's process reads the head before those, and workers apply them. Where
it does other work after its sharding filter, such as reading files, it runs as several shares.
"""

from __future__ import annotations

import dis
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from _native.stages.proxies import call
from datapipes.core import arguments, columns
from datapipes.core.graph import (
    own_methods,
    readers_of,
    registered,
    sources_first,
    streams_of,
    users_function,
)
from datapipes.core.pipe import Pipe, has_own, is_pipe, stage_of
from datapipes.epoch import jobs, shares
from datapipes.epoch.jobs import Job
from datapipes.epoch.upstream import RANKS, WORKERS, upstream_of
from datapipes.iter.batching import Batcher
from datapipes.iter.collating import Collator
from datapipes.iter.mapping import Mapper
from datapipes.iter.parallel import ParallelMapper, Prefetcher
from instrument.adapters.dataloader import bytecode
from instrument.adapters.dataloader.dataset_state import Container, state_of
from instrument.base import locations
from instrument.base.portable import portable
from instrument.base.topology import Share

MOST_SHARES = 8  # each has its own buffers, such as a shuffle's
_MOST_COUNTED = 10_000
_LOADERS_HOOKS = ("__next__", "reset", "state_dict", "apply_sharding", "set_seed")


class Division(NamedTuple):
    head: Pipe
    maps: list[Any]
    batcher: Any = None
    batch_maps: tuple[Any, ...] = ()
    shares: int = 1  # of each rank
    job_shares: int | None = None  # if their number is fixed for all ranks together
    works: bool = False  # the head does, after its filter

    def batcher_in(self, loader: Any) -> Any:
        """What has the `batch_size` and `drop_last`."""
        return loader if self.batcher is None else self.batcher


def divide(pipe: Pipe, is_batched: bool, wanted_shares: int | None) -> Division:
    registered(pipe)
    division = _by_its_tail(pipe, is_batched)
    head = division.head
    filters = [each for each, _ in sources_first([head]) if each._levels() & WORKERS]
    later = [each for one in filters for each in readers_of(one, head)]
    works = any(each._yields or users_function(each) or own_methods(each) for each in later)
    division = division._replace(works=works)
    if wanted_shares is None and not works:
        return division
    ranks, reason = jobs.current().rank.total, _against_shares(head)
    if wanted_shares is None:
        return division if reason else division._replace(shares=_even_count(filters))
    if wanted_shares == ranks == 1:
        return division
    if reason is None and not upstream_of(head).divided >= RANKS:
        reason = "its sharding_filter() does not divide among ranks"
    if reason is not None:
        raise ValueError(f"shares={wanted_shares} cannot be had, as {reason}")
    return division._replace(shares=math.ceil(wanted_shares / ranks), job_shares=wanted_shares)


def jobs_of(division: Division, job: Job) -> list[Job]:
    """Whose shares a new epoch has: this rank's, or with a fixed number, those of all ranks."""
    job = job._replace(in_loader=True, worker=jobs.WHOLE, in_worker=False)
    if (count := division.job_shares) is not None:
        job = job._replace(has_ranks=True, in_worker=True)
        return [job._replace(rank=Share(number, count)) for number in range(count)]
    if (count := division.shares) == 1:
        return [job]
    return [job._replace(worker=Share(number, count), in_worker=True) for number in range(count)]


def runs_in_shares(division: Division, pieces: int) -> bool:
    """Or else the loop's process reads the head."""
    if division.job_shares is not None:
        return True
    return pieces > 1 and division.works and against_passes_at_once(division.head) is None


def _by_its_tail(pipe: Any, is_batched: bool) -> Division:
    while type(pipe) is Prefetcher and is_pipe(pipe.source_datapipe):  # the loader reads ahead
        pipe = pipe.source_datapipe
    pipe, maps = _without_maps(pipe)
    batcher, batch_maps = None, []
    if type(pipe) is Batcher and not is_batched and is_pipe(pipe.datapipe):
        batcher, batch_maps = pipe, maps
        pipe, maps = _without_maps(pipe.datapipe)
    return Division(pipe, maps, batcher, tuple(batch_maps))


def _without_maps(pipe: Any) -> tuple[Any, list[Any]]:
    maps: list[Any] = []
    while type(pipe) in (Mapper, Collator) and is_pipe(pipe.datapipe):
        maps.insert(0, pipe)
        pipe = pipe.datapipe
    return pipe, maps


def _even_count(filters: list[Any]) -> int:
    """No more than this rank has files, and so that all shares get about as many."""
    ranks = jobs.current().rank.total
    counts = [shares.count_of(each.source_datapipe, _MOST_COUNTED) or 0 for each in filters]
    files = min(counts) // ranks
    return math.ceil(files / math.ceil(files / MOST_SHARES)) if files else 1


def _against_shares(root: Pipe) -> str | None:
    if any(shares.undivided(root)) or not upstream_of(root).partly_divided & WORKERS:
        return "not all of the pipe's sources have a sharding_filter() after them"
    for pipe, _ in sources_first([root]):
        if pipe._counts_items() and upstream_of(pipe).partly_divided and not pipe._yields:
            return f"{registered(pipe).name} would count for each share"
    return against_passes_at_once(root)


def against_passes_at_once(root: Pipe) -> str | None:
    """Passes over the same objects run side by side, so none of them may keep a pass's state."""
    for pipe, _ in sources_first([root]):
        is_shared = pipe._is_branch or pipe._own_counters() or pipe._iterates_users_code()
        has_pool = isinstance(pipe, ParallelMapper) and (pipe._has_processes() or pipe.executor)
        if is_shared or has_pool or (own_methods(pipe) and _keeps_state(pipe)):
            return f"{registered(pipe).name} cannot run as several passes at once"
    return None


def _keeps_state(pipe: Pipe) -> bool:
    if any(has_own(pipe, name) for name in _LOADERS_HOOKS) or not streams_of(pipe):
        return True
    own = [value for value in vars(pipe).values() if not is_pipe(value)]
    state = state_of(*own)
    is_filled = any(type(each) is Container and not each.size for each in state.values.values())
    codes = [
        each
        for each in bytecode.reading_code({type(pipe)})
        if not locations.is_ours(each.co_filename)
    ]
    stores = any(
        step.opname == "STORE_ATTR" for each in codes for step in dis.get_instructions(each)
    )
    return bool(is_filled or stores or state.generators or state.opened)


def divides_itself(root: Pipe) -> bool:
    """Does a source ask which worker it is in, or has a loader to tell it?"""
    for pipe, _ in sources_first([root]):
        held = [vars(pipe).get("iterable")] * pipe._iterates_users_code()
        codes = bytecode.reading_code(map(type, [pipe, *held]))
        asks = any("get_worker_info" in each.co_names for each in codes)
        if asks or pipe._comes_divided() & WORKERS or has_own(pipe, "apply_sharding"):
            return True
    return False


def length_of(division: Division, root: Pipe) -> int:
    """In samples."""
    job = jobs.current()
    every = jobs_of(division, job)
    if division.job_shares is not None:
        if division.job_shares % job.rank.total:
            raise TypeError("there is no len() where the number of ranks does not divide `shares`")
        every = every[job.rank.number * division.shares :][: division.shares]
    total = 0
    for each in every:
        with jobs.assuming(**each._asdict()):
            total += arguments.length_of(division.head, root)
    return total


class Tail:
    """Some maps as one function, with their spans."""

    def __init__(self, pipes: list[Any], then: Callable[[Any], Any] | None = None) -> None:
        self.functions = [_Stepper(each) for each in pipes] + ([then] if then else [])

    def __call__(self, item: Any) -> Any:
        for function in self.functions:
            item = function(item)
        return item


class _Stepper:
    """It does not hold the pipe, whose inputs are none of a worker's business."""

    def __init__(self, pipe: Any) -> None:
        is_a_map = isinstance(pipe, Mapper)
        self.stage, self.fn = stage_of(pipe), pipe.fn if is_a_map else pipe.wrapper_class
        self.columns = (pipe.input_col, pipe.output_col) if is_a_map else (None, None)

    def __call__(self, item: Any) -> Any:
        key = item if type(item) in (int, str) else None
        return call(self.stage, columns.rewriting(self.fn, *self.columns), (item,), None, key)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"fn": portable(self.fn)}
