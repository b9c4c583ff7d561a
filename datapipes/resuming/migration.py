"""States of version 1, whose epoch must finish under the seeds and the dealing that it began with.

There each random stage counted its own passes, and the count made its seed. While `Epoch.old` is
set, that counting goes on here, and no share moves away from its filter.
"""

from __future__ import annotations

import copy
import json
import os
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from datapipes.core.graph import registered, sources_first
from datapipes.core.pipe import Pipe, is_pipe
from datapipes.epoch import jobs
from datapipes.epoch.opening import WholePass
from datapipes.epoch.seeds import Seeds, draw, mix, own_seeds, seeds_of
from datapipes.epoch.upstream import Attribute, upstream_of
from datapipes.epoch.value import Epoch
from datapipes.resuming import description
from datapipes.resuming.demand import ResumeError
from datapipes.resuming.own import Own
from datapipes.resuming.sizes import old_name
from instrument.stage import digest

_MOST_REMEMBERED = 1024  # of a stage's passes that follow no rule


class OldSeeds:
    """`state` is plain data, so that this epoch can be broken off and resumed again.

    For each stage it has the `next` count, the seeds `drawn` from a global generator, and the
    `runs` of laps that have had their counts: the first lap, its count, and how many followed.
    """

    def __init__(self, state: dict[str, Any], root: Pipe, whole: WholePass) -> None:
        self.state, self.stamp = state, whole.stamp
        self._stages: weakref.WeakKeyDictionary[Seeds, Any] = weakref.WeakKeyDictionary()
        self.meet(root)

    @classmethod
    def at_the_start(cls, root: Pipe, epoch: Epoch, whole: WholePass) -> OldSeeds:
        base_seed = jobs.base_seed() if epoch.job.in_worker else None
        return cls({"base_seed": base_seed, "stages": {}}, root, whole)

    def meet(self, root: Pipe) -> None:
        for seeds, key, position, pipe in _random_stages(root):
            self._stages.setdefault(seeds, (key, position, registered(pipe).shape))

    def converted(self, snapshot: dict[str, Any], root: Pipe) -> dict[str, Any]:
        """For the pipe that a `flatmap` was in."""
        stages, carried = _counts(snapshot["epochs"], root)
        self.state["stages"] |= stages
        return snapshot | {"carried": carried}

    def seed(self, seeds: Seeds, epoch: Epoch) -> int:
        (key, position, shape), job, stage = self._stages[seeds], epoch.job, epoch.stages[seeds]
        first = stage.number if seeds.seed is not None else epoch.number
        counted = int(job.in_worker)  # there the epoch stood still, and repeats were counted
        is_fresh = seeds.stamp > self.stamp
        if is_fresh and (seeds.seed is not None or (job.has_ranks and not job.in_worker)):
            count = [stage.number, 0]
            count[counted] += epoch.counted(0, stage.skipped_laps)
        else:
            empty = {"next": [first, 0], "drawn": {}, "runs": []}
            record = self.state["stages"].setdefault(key, empty)
            lap = epoch.counted(0) + (mix(epoch.side) if any(epoch.side) else 0)
            count = _count_for(record, lap, counted)
        if seeds.seed is not None:
            return mix(seeds.seed, *count) if any(count) else seeds.seed
        if job.has_ranks:
            return mix(position, *count)
        if job.in_worker:
            return mix(self.state["base_seed"], shape, *count)
        drawn = record["drawn"]
        if str(count[0]) not in drawn:
            drawn[str(count[0])] = draw()
        if len(drawn) > _MOST_REMEMBERED:
            del drawn[next(iter(drawn))]
        return int(drawn[str(count[0])])


def _count_for(record: dict[str, Any], lap: int, counted: int) -> list[int]:
    runs = record["runs"]
    for first, count, length in reversed(runs):
        if first <= lap < first + length:
            return [each + (lap - first) * (at == counted) for at, each in enumerate(count)]
    count = list(record["next"])
    record["next"][counted] += 1
    if runs and lap - runs[-1][0] == runs[-1][2] == count[counted] - runs[-1][1][counted]:
        runs[-1][2] += 1
    else:
        runs[:] = [*runs[1 - _MOST_REMEMBERED :], [lap, count, 1]]
    return list(count)


def _random_stages(root: Pipe) -> Iterator[tuple[Seeds, str, tuple[str, int], Pipe]]:
    kinds: Counter[str] = Counter()
    for pipe, _ in sources_first([root]):
        position = type(pipe).__name__, kinds[type(pipe).__name__]
        kinds[position[0]] += 1
        if _has_seeds(pipe):
            yield seeds_of(pipe), _key(root, position), position, pipe


def _has_seeds(pipe: Pipe) -> bool:
    return (own_seeds(pipe) or registered(pipe).seeds) in upstream_of(pipe).random


def _key(root: Pipe, position: tuple[str, int]) -> str:
    """Not the pipeline's shape, which has line numbers that may change before the next load."""
    return digest(position, *(type(pipe).__name__ for pipe, _ in sources_first([root])))


def _counters(root: Pipe) -> Iterator[Any]:
    """All that version 1 counted, in its order."""
    attributes = [each for each in upstream_of(root).counters if type(each) is Attribute]
    for pipe, _ in sources_first([root]):
        yield from pipe._own_counters()
        mine = {each.name: each for each in attributes if each.pipe() is pipe}
        yield from (
            mine.get(name, value)
            for name, value in vars(pipe).items()
            if name in mine or type(value) is Seeds
        )
        if _has_seeds(pipe) and not own_seeds(pipe):
            yield seeds_of(pipe)


def _counts(epochs: dict[str, Any], root: Pipe) -> tuple[dict[str, Any], list[Any]]:
    """The records of `OldSeeds`, and what version 2 calls carried."""
    counters = list(_counters(root))
    if len(counters) != len(epochs["now"]):
        raise ResumeError("the state is from another pipeline: its random stages differ")
    then, now, drawn = (
        dict(zip(counters, epochs[k], strict=True)) for k in ("then", "now", "drawn")
    )
    for pipe, _ in reversed(list(sources_first([root]))):
        for filling in pipe._own_counters():  # a cache was filled in the epoch that it names
            pinned, then[filling], now[filling] = now[filling] or then[filling], None, None
            if pinned := pinned and json.loads(pinned):
                before = [each for each in _counters(pipe) if each is not filling]
                then |= zip(before, pinned["epochs"], strict=True)
                drawn |= zip(before, pinned["drawn"], strict=True)
    stages = {
        key: {"next": then[seeds], "drawn": {str(n): s for n, s in drawn[seeds]}, "runs": []}
        for seeds, key, _, _ in _random_stages(root)
    }
    return stages, [[then[each], now[each]] for each in upstream_of(root).counters]


def progress_of(state: Mapping[str, Any], root: Pipe) -> dict[str, Any]:
    state, upstream = copy.deepcopy(dict(state)), upstream_of(root)
    stages, carried = _counts(state["epochs"], root)
    pairs = zip(_counters(root), state["epochs"]["then"], state["epochs"]["now"], strict=True)
    upcoming = {
        seeds: max(now[0], then[0] + 1) for seeds, then, now in pairs if type(seeds) is Seeds
    }
    in_worker = state.get("in_worker", {})
    number = in_worker.get("epoch", max(upcoming.values(), default=1) - 1)
    unused = [[0, number, True, 0] for _ in upstream.random]
    return _with_own_apart(state) | {
        "carried": carried,
        "epoch": {"number": number, "told": 0, "laps": [], "stages": unused},
        "seed": None,
        "next": [[upcoming.get(seeds, number + 1), 0, None, False] for seeds in upstream.seeds],
        "old": {"base_seed": in_worker.get("base_seed"), "stages": stages},
    }


def _with_own_apart(snapshot: dict[str, Any]) -> dict[str, Any]:
    for entry in snapshot["passes"].values():
        if "own" in entry:
            entry["own"] = Own(entry["own"])
        if "inner" in entry:
            _with_own_apart(entry["inner"])
    return {key: snapshot[key] for key in ("passes", "shared")}


def descriptions(
    state: Mapping[str, Any], root: Pipe, described: list[dict[str, Any]]
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The pipeline then and now, in the terms of version 1."""
    then = [dict(state["pipeline"][str(number)]) for number in range(len(state["pipeline"]))]
    for stage in then:
        if "digest" in stage:
            stage["contents"] = stage.pop("digest")
    pipes = (pipe for pipe, _ in sources_first([root]))
    return then, [new | dict(_old_terms(pipe)) for pipe, new in zip(pipes, described, strict=True)]


def _old_terms(pipe: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(pipe._junction() or pipe).items():
        if type(value) is str:
            yield name, value
        elif type(value) in (list, tuple):
            yield name, repr(value) if len(value) < 20 else digest(*value)
    if hasattr(type(pipe), "num_of_instances") and pipe._levels():
        yield "share", f"{pipe.instance_id} of {pipe.num_of_instances}"
    if isinstance(listed := description.listed_in(pipe), list | tuple | str):
        some = listed[:: 1 + len(listed) // description.MOST_DIGESTED]
        yield "contents", digest("\n".join(map(_old_text, some)))


def _old_text(item: Any) -> str:
    if isinstance(item, str | os.PathLike):
        return old_name(item)
    if type(item) is tuple:
        return " ".join(map(_old_text, item))
    return repr(item) if type(item) in (int, float, bytes, bool, type(None)) else ""


def replay_stateless(iterator: Any, state: Mapping[str, Any], loader: Any) -> None:
    """A StatefulDataLoader's state from before pipes had one. It would start the epoch again."""
    if not is_pipe(loader.dataset) or loader.dataset._is_indexed:
        return
    if loader.num_workers or jobs.current().has_ranks:
        raise ResumeError("the state has no part of pipespan's, so its shares are not known")
    if (
        (state.get("fetcher_state") or {}).get("dataset_iter_state")
        is None
        is state.get("dataset_state")
    ):
        for _ in range(state["_num_yielded"] * (loader.batch_size or 1)):
            next(iterator._dataset_fetcher.dataset_iter, None)
