"""What happens when a pass over a pipe begins."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from _native.pipes.combinators import Wrap
from _native.stages.proxies import as_pass
from _native.stages.stage import outermost_pipe, watch
from datapipes.core.graph import registered
from datapipes.core.pipe import Pipe
from datapipes.epoch import ranks
from datapipes.resuming.place import Place
from datapipes.resuming.upstream import Upstream, has_state, upstream_of
from instrument.base import topology
from instrument.writing import lines

# On the thread of a parallel stage: the pipe that the loop reads, or else True.
working_for: ContextVar[Any] = ContextVar("working_for", default=None)


def enclosing_pipe() -> Pipe | None:
    """The pipe that the loop reads, if it shards or is random and this code runs within it."""
    found = working_for.get()
    return found if isinstance(found, Pipe) else outermost_pipe()


def iterate_alone(pipe: Any) -> Any:
    """The `__iter__` of a built-in pipe, as a subclass's own reaches it through `super()`."""
    return pipe._open_pass(Place())


def begin(pipe: Any, method: Callable[[Any], Any], place: Place, staged: bool) -> Any:
    """The pass's iterator. Without `staged`, another one makes its spans."""
    stage, upstream = registered(pipe), upstream_of(pipe)
    if stage.resumed_at is not None and not place.is_input:
        resumed_at, stage.resumed_at = stage.resumed_at, None
        if resumed_at == stage.calls:  # the `iter()` of a loop over it, right after loading
            return pipe
    place.open(upstream, stage.name)
    if place.finished:
        return as_pass(Wrap(tuple), stage if staged else None, pipe, place if staged else None)
    if callable(getattr(type(pipe), "reset", None)):
        pipe.reset()
    if "_loader_seeds" in vars(pipe):
        from datapipes import protocols

        protocols.give_seed(pipe)
    lines.prepare(stage.functions)
    if method is iterate_alone and not upstream.tangled and not has_state(pipe):
        iterator = pipe._open_pass(place)
    else:
        from datapipes.resuming import own

        iterator = own.begin(pipe, lambda pipe: _iterate(pipe, method), place)
    if not staged:
        return iterator
    if iterator is pipe and not place.is_input:
        stage.place = place
        return pipe
    if stage.is_own_iterator:
        return as_pass(iterator, None, pipe, place)  # its `__next__` makes the spans
    made = as_pass(iterator, stage, pipe, place)
    if (upstream.shards or upstream.counters) and not place.is_input:
        _watch(made, place, upstream)
    return made


def _iterate(pipe: Any, method: Callable[[Any], Any]) -> Any:
    iterator = method(pipe)
    if iterator is pipe:
        stage = registered(pipe)
        stage.calls, stage.is_own_iterator = 0, True
    return iterator


def _watch(iterator: Any, place: Place, upstream: Upstream) -> None:
    if topology.loader_worker_info() is not None:
        watch(iterator, None)
    elif ranks.are_several() and working_for.get() is None:
        from datapipes.peeks import Steps

        place.steps = Steps(upstream)
        watch(iterator, place.steps)
        if outermost_pipe() is None:
            place.steps.catch_up(zip(upstream.counters, place.counts, strict=True))
