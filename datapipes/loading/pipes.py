"""How a pipe's work is divided, which depends on the pipe alone and never on the workers.

Where it ends in maps, the loop's process reads the head before those, and workers apply them. Where
it does other work after its sharding filter, such as reading files, it runs as several shares.
"""

from __future__ import annotations

import dis
import math
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

from _native.stages.proxies import call
from _native.stages.stage import enclosing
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
from datapipes.epoch.upstream import WORKERS, upstream_of
from datapipes.iter.batching import Batcher
from datapipes.iter.collating import Collator
from datapipes.iter.mapping import Mapper
from datapipes.iter.parallel import ParallelMapper, Prefetcher
from datapipes.loading import seeding
from datapipes.loading.recording import Steps
from datapipes.loading.samplers import Source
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
    shares: int = 1


def divide(pipe: Pipe, is_batched: bool, wanted_shares: int | None) -> Division:
    registered(pipe)
    division = _by_its_tail(pipe, is_batched)
    filters = [each for each, _ in sources_first([division.head]) if each._levels() & WORKERS]
    later = [each for one in filters for each in readers_of(one, division.head)]
    works = any(each._yields or users_function(each) or own_methods(each) for each in later)
    if (wanted_shares is None and not works) or wanted_shares == 1:
        return division
    if (reason := _against_shares(pipe)) is not None:
        if wanted_shares is not None:
            raise ValueError(f"shares={wanted_shares} cannot be had, as {reason}")
        return division
    count = wanted_shares or _even_count(filters)
    return Division(pipe, [], shares=count) if count > 1 else division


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
    """Passes over the same objects run side by side, so none of them may keep a pass's state."""
    if any(shares.undivided(root)) or not upstream_of(root).partly_divided & WORKERS:
        return "not all of the pipe's sources have a sharding_filter() after them"
    for pipe, _ in sources_first([root]):
        is_shared = pipe._is_branch or pipe._own_counters() or pipe._iterates_users_code()
        has_pool = isinstance(pipe, ParallelMapper) and (pipe._has_processes() or pipe.executor)
        counts = pipe._counts_items() and upstream_of(pipe).partly_divided and not pipe._yields
        if is_shared or has_pool or counts or (own_methods(pipe) and _keeps_state(pipe)):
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
    if division.shares == 1:
        with jobs.assuming(in_loader=True):
            return len(root)  # type: ignore[arg-type]
    total = 0
    for share in range(division.shares):
        with jobs.assuming(worker=Share(share, division.shares), in_worker=True, in_loader=True):
            total += arguments.length_of(root, root)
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


class Head(Source):
    """`size` items at a time, or single ones for None."""

    def __init__(self, division: Division, size: int | None, drop_last: bool, seed: int) -> None:
        self._size, self._drop_last = size, drop_last
        pipes = [each for each, _ in sources_first([division.head])]
        is_plain = not any(
            users_function(e) or own_methods(e) or e._iterates_users_code() or e._is_indexed
            for e in pipes
        )
        self.subject = None if is_plain else division.head
        self._random = seeding.Stream(seed)
        self._rank = jobs.current().rank.number * bool(upstream_of(division.head).partly_divided)
        self._items: Iterator[Any] = self._run(iter, division.head)
        self._is_plain = is_plain

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        token = enclosing.set(None)  # its epochs are its own, even within a pipeline
        try:
            with jobs.assuming(in_loader=True):
                return self._random.run(function, *args)
        finally:
            enclosing.reset(token)

    def take(self, steps: Steps) -> Any:
        return self._next() if self._is_plain else self._run(self._next)

    def _next(self) -> Any:
        if self._size is None:
            return next(self._items)
        items = list(map(next, repeat(self._items, self._size)))
        if len(items) < self._size:
            self._items = iter(())
            if not items or self._drop_last:
                raise StopIteration
        return items

    def number_of(self, indices: Any) -> int:
        return self._rank
