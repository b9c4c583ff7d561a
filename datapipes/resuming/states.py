"""`state_dict()` and `load_state_dict()`. docs/resuming.md describes the format."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from _native.pipes.combinators import Wrap
from datapipes import epochs, unseeded
from datapipes.core.graph import own_methods, registered, sources_first
from datapipes.core.pipe import Pipe
from datapipes.resuming import description, own, snapshots
from datapipes.resuming.demand import Demand, ResumeError
from datapipes.resuming.place import Place
from datapipes.resuming.upstream import has_state, upstream_of
from instrument.base import topology

VERSION = 1
_KEYS = ("version", "job", "pipeline", "position", "passes", "shared", "epochs")


def state_of(pipe: Pipe, place: Place, items: int) -> dict[str, Any]:
    """It never refuses, as a loader takes states whether or not anybody will load one."""
    if place.loaded is not None:
        return copy.deepcopy(place.loaded)
    if place.description is None:
        place.description = description.of_pipeline(pipe)
    position = place.demand.start + items
    state = {
        "version": VERSION,
        "job": description.of_job(),
        "pipeline": {number: dict(stage) for number, stage in place.description.items()},
        "position": position,
        **snapshots.take(place, position, upstream_of(pipe)),
    }
    if topology.loader_worker() is not None:
        state["in_worker"] = epochs.of_this_worker()
    for reason in snapshots.refusals(state)[:1]:
        warnings.warn(f"this state will not load. {reason}.", stacklevel=3)
    return state


def resume(pipe: Any, earlier: Place, state: Any) -> tuple[Place, Iterator[Any]]:
    """A pass that catches up when its first item is asked for, which a profile calls start-up."""
    registered(pipe)
    upstream, described = upstream_of(pipe), description.of_pipeline(pipe)
    _check(state, described)
    state = copy.deepcopy(dict(state))
    if len(state["epochs"]["now"]) != len(upstream.counters):
        raise ResumeError("the state is from another pipeline: its random stages differ")
    if earlier.steps is not None:
        earlier.steps.forget()
    if state["position"]:
        _warn_of_unseeded(pipe)
    if "in_worker" in state:
        epochs.resume_this_worker(state["in_worker"])
    place, shared = snapshots.places(state, upstream)
    place.demand, place.loaded, place.description = Demand((), state["position"]), state, described
    snapshots.wind(state, upstream, "now")

    def begin() -> Any:
        snapshots.start(state, upstream, shared)
        place.loaded = None
        return pipe._begin_again(place)

    return place, Wrap(begin)


def replay(pipe: Any, place: Place) -> None:
    """A pipe that is its own iterator has nothing in front of it that could wait."""
    state, place.loaded = place.loaded, None
    assert state is not None
    snapshots.wind(state, upstream_of(pipe), "then")
    stage = registered(pipe)
    stage.resumed_at = None
    for _ in place.select(islice(own.calls_of(iter(pipe)), state["position"]), 0):
        pass
    stage.resumed_at = stage.calls


def _check(state: Any, described: dict[str, Any]) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ResumeError(f"this {type(state).__name__} is no state of a pipe's iterator")
    if state["version"] != VERSION:
        raise ResumeError(
            f"the state has version {state['version']!r}, and this pipespan reads {VERSION}"
        )
    if missing := [key for key in _KEYS if key not in state]:
        raise ResumeError(f"the state lacks {', '.join(missing)}")
    difference = (
        description.job_difference(state["job"], description.of_job())
        or description.pipeline_difference(state["pipeline"], described)
        or next(iter(snapshots.refusals(state)), None)
    )
    if difference:
        raise ResumeError(difference)


def _warn_of_unseeded(root: Pipe) -> None:
    for pipe, _ in sources_first([root]):
        replays = own_methods(pipe) and not has_state(pipe)
        if unseeded.in_code(pipe) or (replays and unseeded.holds_generator(pipe)):
            warnings.warn(
                f"{registered(pipe).name} draws random numbers that the state does not hold. If "
                "they decide which items come or in what order, the resumed pass will repeat or "
                "lose some. Seed them from the item or the epoch.",
                stacklevel=4,
            )
