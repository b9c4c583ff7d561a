"""What happens when a pass over a pipe begins."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from _native.pipes.combinators import Wrap
from _native.stages.proxies import as_pass, call_next
from _native.stages.stage import enclosing, watch
from datapipes.core.graph import own_methods, registered, streams_of
from datapipes.core.pipe import Pipe, has_own, has_state, stage_of
from datapipes.epoch import opening, shares
from datapipes.epoch.seeds import own_seeds
from datapipes.epoch.upstream import NOBODY, RANKS, WORKERS, divides_itself, upstream_of
from datapipes.resuming import own, taps
from datapipes.resuming.own_inputs import OwnInputs
from datapipes.resuming.place import Place
from instrument.writing import lines


def iterate_alone(pipe: Any) -> Any:
    """The `__iter__` of a built-in pipe, as a subclass's own reaches it through `super()`."""
    place = opened(pipe, Place())
    place.open(upstream_of(pipe), registered(pipe).name)
    return pipe._open_pass(place)


def opened(pipe: Pipe, place: Place) -> Place:
    """`place`, with the epoch of a pass that `iter()` has begun."""
    upstream, outer = upstream_of(pipe), enclosing.get() or _reader_on_another_thread(pipe)
    is_part = outer is not None and upstream.seeds[0] in outer.whole.upstream.seeds
    within = NOBODY if outer is None else outer.epoch.within if is_part else outer.levels()
    if outer is not None and (is_part or outer.covers):
        epoch = opening.open_within(outer.handed, outer.whole, pipe, outer.opened)
        is_tangled = epoch.is_tangled or bool(outer.upstream and outer.upstream.junctions)
        place.opener, place.reader = outer, outer.tap
        if outer.tap is not None and (upstream.random or upstream.partly_divided):
            outer.tap.stays = True
        return place.within(epoch._replace(within=within, is_tangled=is_tangled), outer.whole)
    epoch, whole = opening.open_epoch(pipe), opening.WholePass(pipe)
    if within:
        epoch = epoch._replace(within=within)
    if epoch.job.has_old_state:
        from datapipes.resuming.migration import OldSeeds

        epoch = epoch._replace(old=OldSeeds.at_the_start(pipe, epoch, whole))
    whole.is_wrapped = epoch.job.is_shared and shares.is_opened_by_a_dataset()
    whole.prepare(pipe, epoch)
    place.is_root = True
    return place.within(epoch, whole)


def _reader_on_another_thread(pipe: Pipe) -> Place | None:
    """A thread that the user's pipe has started does not know which pass it works for."""
    if stage_of(pipe).reader is None or threading.current_thread() is threading.main_thread():
        return None
    place: Place | None = stage_of(pipe).reader()
    return None if place is None or place.ended_as else place


def iterate(pipe: Any, method: Callable[[Any], Any]) -> Any:
    """A pass that `iter()` has begun."""
    iterator = begin(pipe, method, place := Place(), True)
    opener = place.opener
    if opener is not None and opener is enclosing.get() and opener.own_inputs is not None:
        opener.own_inputs.note_opened(pipe, place, iterator)
    return iterator


def begin(pipe: Any, method: Callable[[Any], Any], place: Place, staged: bool) -> Any:
    """The pass's iterator. Without `staged`, another one makes its spans."""
    stage, upstream = registered(pipe), upstream_of(pipe)
    if stage.resumed_at is not None and not place.is_input:
        resumed_at, stage.resumed_at = stage.resumed_at, None
        if resumed_at == stage.calls:  # the `iter()` of a loop over it, right after loading
            return pipe
    if not hasattr(place, "whole"):
        opened(pipe, place)
    place.open(upstream, stage.name)
    if place.finished:
        return as_pass(Wrap(tuple), stage if staged else None, pipe, place if staged else None)
    if (deal := place.epoch.deal) is not None:
        if not (upstream.random and shares.passes_shares(pipe)):
            return as_pass(place.dealt(pipe, deal), None, pipe, place)
        rotates = not (pipe._keeps_keys or pipe._merges)  # reading on would mix up the keys
        place.handed = place.epoch._replace(deal=deal._replace(rotates=rotates))
    is_scope = bool(own_methods(pipe)) or (pipe._opens_other_pipes and not pipe._yields)
    if type(split := place.whole.plan.get(id(pipe))) is shares.Split and not place.is_undivided:
        place.tap, iterator = taps.of_root(pipe, place, None), _split(pipe, place, split)
    else:
        place.tap = taps.for_pass(pipe, place, is_scope)
        iterator = _open(pipe, method, place, is_scope)
    job = place.epoch.job  # a divided pass lets any filter within its functions find it
    is_scope = is_scope or bool(place.is_root and job.is_shared and upstream.divided_in(job))
    scope = place if is_scope else None
    if iterator is pipe and staged and not place.is_input:
        stage.place, stage.watched_calls = place, None
        return pipe
    stage.place = None
    # A pipe that is its own iterator makes its spans in `__next__`.
    makes_spans = staged and not stage.is_own_iterator
    is_replayed = place.facts is not None and place.demand.start  # `own.replayed` has its tap
    tap = None if is_replayed else place.tap
    if staged or place.is_undivided:
        iterator = as_pass(iterator, stage if makes_spans else None, pipe, place)
    elif scope or tap:  # a resumed pass, whose first iterator makes the spans
        iterator = as_pass(iterator, None, None, None)
    if scope or tap:
        watch(iterator, scope, tap)
    return iterator


def _split(pipe: Any, place: Place, split: shares.Split) -> Any:
    epoch, (number, total) = place.epoch, split.deal.share
    place.handed = epoch._replace(
        alike=epoch.alike | split.deal.levels, comparison=split.comparison, is_split=True
    )
    items = place.every_nth(pipe, number, total, staged=False)
    place.inputs[0].is_undivided = True
    return items


def _open(pipe: Any, method: Callable[[Any], Any], place: Place, is_scope: bool) -> Any:
    upstream, whole = upstream_of(pipe), place.whole
    if place.catches and not (pipe._passes_failures and method is iterate_alone):
        place.caught_before = ()
    for counter in list(whole.to_restore):
        if counter in upstream.counters and not any(
            counter in upstream_of(each).counters for each in pipe._stage_inputs()
        ):
            counter.restore(whole.to_restore.pop(counter))
    token = enclosing.set(place) if is_scope else None
    try:
        if callable(getattr(type(pipe), "reset", None)):
            pipe.reset()
        if place.epoch.job.in_loader:
            _do_as_a_loader_would(pipe, place)
        lines.prepare(stage_of(pipe).functions)
        if method is not iterate_alone:
            for each in streams_of(pipe):
                stage_of(each).reader = weakref.ref(place)
            place.own_inputs = OwnInputs(pipe)
            return own.begin(pipe, functools.partial(_iterate, method), place)
        place.has_sides = place.epoch.is_tangled and len(streams_of(pipe)) > 1
        if not upstream.tangled and not has_state(pipe):
            return pipe._open_pass(place)
        again = place.hand(Place(), place.handed._replace(is_tangled=True))
        again.open(upstream, place.name)
        again.has_sides = upstream.tangled
        return own.begin(pipe, lambda pipe: pipe._open_pass(again), place)
    finally:
        if token is not None:
            enclosing.reset(token)


def _iterate(method: Callable[[Any], Any], pipe: Any) -> Any:
    iterator = method(pipe)
    if iterator is pipe:
        stage = registered(pipe)
        stage.calls, stage.is_own_iterator = 0, True
    return iterator


def _do_as_a_loader_would(pipe: Any, place: Place) -> None:
    """Calls the user's `apply_sharding` and `set_seed`, unless they have in this process."""
    stage, epoch = stage_of(pipe), place.epoch
    if divides_itself(pipe):
        if stage.sharded_by_hand != os.getpid():
            shares.require_placed(epoch.job)
            number, total = shares.within(epoch.job.rank, epoch.job.worker)
            shares.tell_share(pipe, total, number)
            stage.sharded_by_hand = 0
        levels = RANKS if epoch.job.rank.total > 1 else NOBODY
        levels |= WORKERS if epoch.job.worker.total > 1 else NOBODY
        place.within(epoch._replace(alike=epoch.alike | levels), place.whole)
    if has_own(pipe, "set_seed") and not own_seeds(pipe) and stage.seeded_by_hand != os.getpid():
        pipe.set_seed(place.seed(pipe) % (1 << 32))
        stage.seeded_by_hand = 0


def _call(method: Callable[[Any], Any], pipe: Pipe) -> Any:
    return call_next(stage_of(pipe), method, pipe)


def next_of(pipe: Pipe, method: Callable[[Any], Any]) -> Any:
    """The `__next__` of a pipe that is its own iterator."""
    stage = registered(pipe)
    if stage.place is None or stage.place.tap is None or stage.place.tap.is_done:
        return call_next(stage, method, pipe)
    if stage.watched_calls is None:
        alive: Any = weakref.ref(pipe)
        calls = map(functools.partial(_call, method), iter(alive, None))
        stage.watched_calls = as_pass(calls, None, None, None)
        watch(stage.watched_calls, stage.place, stage.place.tap)
    return next(stage.watched_calls)
