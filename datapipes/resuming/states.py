"""`state_dict()` and `load_state_dict()`. docs/resuming.md describes the format.

A state is a set of shares. Its keys are the same at every moment, as some checkpoint tools fill in
only the keys that a fresh state has. So whatever varies is kept as JSON text or in a tuple.
"""

from __future__ import annotations

import copy
import json
import warnings
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from _native.pipes.combinators import Wrap
from datapipes.core.graph import registered
from datapipes.core.pipe import Pipe
from datapipes.epoch import opening
from datapipes.epoch.jobs import Job
from datapipes.epoch.upstream import upstream_of
from datapipes.resuming import description, migration, own, snapshots
from datapipes.resuming.demand import AT_ANOTHER_SIZE, EVERYTHING, Demand, ResumeError
from datapipes.resuming.place import Place

VERSION = 2
_KEYS = {
    1: ("job", "pipeline", "position", "passes", "shared", "epochs"),
    2: ("pipeline", "shares"),
}
_OWN = "own state"


def state_of(pipe: Pipe, place: Place, items: int) -> dict[str, Any]:
    """It never refuses, as a loader takes states whether or not anybody will load one."""
    if place.loaded is not None:
        return copy.deepcopy(place.loaded)
    if place.description is None:
        place.description = json.dumps([] if place.is_a_piece else description.of_pipeline(pipe))
    upstream, epoch, position = upstream_of(pipe), place.epoch, place.demand.start + items
    progress = snapshots.take(place, position, upstream) | {
        "epoch": epoch.to_state(upstream.random),
        "seed": place.whole.seed,
        "next": [seeds.to_state() for seeds in upstream.seeds],
        "old": epoch.old and epoch.old.state,
    }
    for reason in snapshots.refusals(progress)[: not place.is_a_piece]:
        warnings.warn(f"this state will not load. {reason}.", stacklevel=3)
    return _state(place.description, epoch.job, position, progress)


def _state(pipeline: str, job: Job, position: int, progress: dict[str, Any]) -> dict[str, Any]:
    users: list[Any] = []

    def set_aside(state: own.Own) -> dict[str, int]:
        users.append(copy.deepcopy(state.value))
        return {_OWN: len(users) - 1}

    text = json.dumps(progress, default=set_aside, separators=(",", ":"))
    share = {**_whose(job), "position": position, "progress": text, "own": tuple(users)}
    return {"version": VERSION, "pipeline": pipeline, "shares": (share,)}


def _whose(job: Job) -> dict[str, int]:
    return {
        "ranks": job.rank.total,
        "workers": job.worker.total if job.in_worker else 0,
        "rank": job.rank.number,
        "worker": job.worker.number,
    }


def resume(pipe: Any, earlier: Place, state: Any) -> tuple[Place, Iterator[Any]]:
    """A pass that catches up when its first item is asked for, which a profile calls start-up."""
    place, start = _load(pipe, earlier, state)
    return place, Wrap(lambda: start() or pipe._begin_again(place))


def replay(pipe: Any, earlier: Place, state: Any) -> None:
    """A pipe that is its own iterator has nothing in front of it that could wait."""
    (place, start), stage = _load(pipe, earlier, state), registered(pipe)
    demand, place.demand, stage.resumed_at = place.demand, EVERYTHING, None
    start()
    items = islice(own.calls_of(pipe._begin_again(place, True)), demand.start)
    for _ in place.select(items, 0, demand):
        pass
    stage.resumed_at = stage.calls


def _load(pipe: Pipe, earlier: Place, state: Any) -> tuple[Place, Any]:
    registered(pipe)
    upstream, job = upstream_of(pipe), earlier.epoch.job
    described = [] if earlier.is_a_piece else description.of_pipeline(pipe)
    position, progress = _checked(state, pipe, described, job)
    place, shared = snapshots.places(progress, upstream)
    whole = opening.WholePass(pipe) if earlier.is_root else earlier.whole
    whole.is_wrapped = earlier.whole.is_wrapped
    epoch = earlier.epoch.as_in(progress["epoch"], upstream.random)
    epoch = epoch._replace(old=progress["old"] and migration.OldSeeds(progress["old"], pipe, whole))
    place.is_root, place.opener = earlier.is_root, earlier.opener
    place.is_a_piece = earlier.is_a_piece
    place.demand, place.description = Demand((), position), json.dumps(described)
    place.loaded = _state(place.description, job, position, progress)
    snapshots.restore(progress, upstream)
    _go_on_from(place.within(epoch, whole), pipe, progress)

    def start() -> None:
        snapshots.start(progress, upstream, shared, whole)
        place.loaded = None

    return place, start


def _go_on_from(place: Place, pipe: Pipe, progress: dict[str, Any]) -> None:
    """Makes later passes follow this one: other laps of its opener, and other epochs."""
    upstream, epoch, opener = upstream_of(pipe), place.epoch, place.opener
    if place.is_root or (opener is not None and opener.keeps_its_own):
        place.whole.seed = progress["seed"]
        place.whole.prepare(place.whole.root_or(pipe), epoch)
        if place.is_a_piece:  # other ranks may now have other pieces
            place.whole.board = None
        elif not epoch.job.in_worker:  # there the parent counts
            for seeds, state in zip(upstream.seeds, progress["next"], strict=True):
                seeds.load(state)
    if opener is not None:
        changes = {"number": epoch.number, "told": epoch.told, "old": epoch.old}
        opener.handed = opener.handed._replace(stages=epoch.stages, **changes)
    if epoch.laps and (opener is not None or epoch.job.in_worker):
        opening.note_opened(upstream, None if opener is None else opener.opened, epoch.laps[-1][0])


def _checked(
    state: Any, pipe: Pipe, described: list[dict[str, Any]], job: Job
) -> tuple[int, dict[str, Any]]:
    """The position and the progress of this process's share."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ResumeError(f"this {type(state).__name__} is no state of a pipe's iterator")
    if state["version"] not in _KEYS:
        raise ResumeError(
            f"the state has version {state['version']!r}, and this pipespan reads 1 to {VERSION}"
        )
    if missing := [key for key in _KEYS[state["version"]] if key not in state]:
        raise ResumeError(f"the state lacks {', '.join(missing)}")
    if state["version"] == 1:
        _share_of([state["job"]], job)
        description.require_same(*migration.descriptions(state, pipe, described))
        position, progress = state["position"], migration.progress_of(state, pipe)
    else:
        share = _share_of(state["shares"], job)
        description.require_same(json.loads(state["pipeline"]), described)
        users = [own.Own(each) for each in copy.deepcopy(share["own"])]
        position = share["position"]
        progress = json.loads(
            share["progress"], object_hook=lambda d: users[d[_OWN]] if _OWN in d else d
        )
    upstream = upstream_of(pipe)
    counts = len(progress["carried"]), len(progress["epoch"]["stages"])
    if counts != (len(upstream.counters), len(upstream.random)):
        raise ResumeError("the state is from another pipeline: its random stages differ")
    for reason in snapshots.refusals(progress):
        raise ResumeError(reason)
    return position, progress


def _share_of(shares: Any, job: Job) -> Any:
    now = _whose(job)
    for share in shares:
        if all(share[key] == now[key] for key in now):
            return share
    if not shares:
        raise ResumeError("the state has no shares")
    then = shares[0]
    for key in ("ranks", "workers"):
        if then[key] != now[key]:
            raise ResumeError(
                f"the state was taken with {then[key]} {key}, and there are now {now[key]}. "
                f"{AT_ANOTHER_SIZE}"
            )
    key = "rank" if then["rank"] != now["rank"] else "worker"
    raise ResumeError(f"the state is that of {key} {then[key]}, and this is {key} {now[key]}")
