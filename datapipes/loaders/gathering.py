"""The states of all ranks as one, for tools that keep a single state for a job."""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

from datapipes.core import arguments
from datapipes.epoch import jobs
from datapipes.loaders.ballots import Ballot
from datapipes.resuming.demand import AT_ANOTHER_SIZE, ResumeError
from instrument.base.topology import Share

VERSION = 2
TIMEOUT_S = 600.0
_GATHER = "Save datapipes.JobState(loader), or pass the states of all ranks in a list"
_ballot = Ballot("JobState", TIMEOUT_S)
_meetings = Counter[Any]()  # by the job's process group


class JobState:
    """Stands for a loader in a checkpoint. Its state has those of all ranks in it.

    >>> from datapipes import IterableWrapper
    >>> first, again = (iter(IterableWrapper("abc")) for _ in range(2))
    >>> next(first)
    'a'
    >>> JobState(again).load_state_dict(JobState(first).state_dict())
    >>> list(again)
    ['b', 'c']

    All ranks must call `state_dict()`. If some have not within `timeout` seconds, it raises.
    """

    def __init__(self, loader: Any, timeout: float = TIMEOUT_S) -> None:
        self.loader, self.timeout = loader, arguments.amount("timeout", timeout)

    def state_dict(self) -> dict[str, Any]:
        return gathered(self.loader.state_dict(), self.timeout)

    def load_state_dict(self, state: Any) -> None:
        self.loader.load_state_dict(own_part(state))


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One state of those that the `datapipes.DataLoader` of each rank has given at one step."""
    entries = entries_of(list(states))
    require_all(entries)
    return of_entries(entries)


def of_entries(entries: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Checkpoint tools fill in only the keys that a fresh state has, and leave a tuple whole."""
    return {"version": VERSION, "ranks": tuple(entries)}


def is_of_a_job(state: Any) -> bool:
    return isinstance(state, Mapping) and isinstance(state.get("ranks"), list | tuple)


def entries_of(state: Any, are_together: bool = False) -> list[dict[str, Any]]:
    """One for each rank that divides the samples, in their order."""
    is_a_list = isinstance(state, list | tuple)
    by_rank: dict[int, dict[str, Any]] = {}
    texts: dict[str, str] = {}  # pickle stores an object once
    for part in state if is_a_list else [state]:
        if not (is_of_a_job(part) and part["ranks"]):
            raise ResumeError(f"this {type(part).__name__} is no state of a datapipes.DataLoader")
        if part.get("version") != VERSION:
            raise ResumeError(
                f"the state has version {part.get('version')!r}, and this pipespan reads {VERSION}"
            )
        for entry in part["ranks"]:
            if "loader" in entry:
                entry = entry | {"loader": texts.setdefault(entry["loader"], entry["loader"])}
            _require_one_step(by_rank.setdefault(entry["rank"], entry), entry, are_together)
    entries = [by_rank[rank] for rank in sorted(by_rank)]
    if not entries:
        raise ResumeError("the list of states is empty")
    furthest = max(entries, key=lambda each: each.get("steps", 0))
    for entry in entries:
        _require_one_step(furthest, entry, are_together or not is_a_list)
    return entries


def _require_one_step(one: dict[str, Any], other: dict[str, Any], are_together: bool) -> None:
    """A rank whose pass has ended may have had fewer steps."""
    names = ["ranks"] + ["steps"] * (other.get("progress") is not None)
    names += ["passes"] * (not are_together)
    if different := [name for name in names if one.get(name) != other.get(name)]:
        name = different[0]
        raise ResumeError(
            f"the states are not from one step of one job: that of rank {one['rank']} counts "
            f"{one[name]} {name}, and that of rank {other['rank']} counts {other[name]}"
        )


def require_all(entries: list[dict[str, Any]]) -> None:
    total, have = entries[0]["ranks"], {each["rank"] for each in entries}
    if len(have) < total:
        missing = itertools.filterfalse(have.__contains__, range(total))
        raise ResumeError(
            f"the job had {total} ranks, and the state lacks {total - len(have)} of them, such as "
            f"rank {next(missing)}. {_GATHER}"
        )


def entry_of(entries: list[dict[str, Any]], rank: Share) -> dict[str, Any]:
    for entry in entries:
        if entry["rank"] == rank.number:
            return entry
    raise ResumeError(
        f"the state is that of rank {entries[0]['rank']}, and this is rank {rank.number}. {_GATHER}"
    )


def own_part(state: Any) -> Any:
    """Our loader takes a whole job's state. Anything else takes only its own rank's."""
    if not is_of_a_job(state) or "loader" in state["ranks"][0]:
        return state
    entries, rank = entries_of(state), jobs.current().rank
    if entries[0]["ranks"] != rank.total:
        raise ResumeError(
            f"the state was taken with {entries[0]['ranks']} ranks, and there are now "
            f"{rank.total}. {AT_ANOTHER_SIZE}"
        )
    return entry_of(entries, rank)["state"]


def gathered(state: Any, timeout: float = TIMEOUT_S) -> dict[str, Any]:
    job, dist = jobs.current(), sys.modules.get("torch.distributed")
    if not is_of_a_job(state):
        state = of_entries([{"rank": job.rank.number, "ranks": job.rank.total, "state": state}])
    states = [state]
    if dist is not None and dist.is_initialized() and dist.get_world_size() > 1:
        _meet(dist, timeout)
        states = [None] * dist.get_world_size()
        dist.all_gather_object(states, state, _ballot.group())
    entries = entries_of(states, are_together=True)
    if len(entries) < entries[0]["ranks"]:
        raise RuntimeError(
            "JobState needs a process group that has all ranks. Without one, let each rank save "
            "loader.state_dict(), and load a list of them all"
        )
    return of_entries(entries)


def _meet(dist: Any, timeout: float) -> None:
    """A collective that some ranks never join could not be left again."""
    store, world = dist.distributed_c10d._get_default_store(), id(dist.group.WORLD)
    key, ranks = f"pipespan/state/{_meetings[world]}", dist.get_world_size()
    if store.add(key, 1) == ranks:
        store.set(f"{key}/all", "")
    try:
        store.wait([f"{key}/all"], timedelta(seconds=timeout))
    except RuntimeError:
        if (present := store.add(key, -1) + 1) < ranks:
            raise TimeoutError(
                f"only {present} of {ranks} ranks asked for the job's state within {timeout:g} s. "
                "Call it on all of them, also where only one writes the checkpoint"
            ) from None
    _meetings[world] += 1
