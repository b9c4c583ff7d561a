"""What a pass needs to know of the pipes before it, worked out once for each pipe."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple, Protocol

from datapipes.core.graph import own_methods, sources_first, streams_of, users_function
from datapipes.core.pipe import Pipe, has_own, has_state, stage_of
from datapipes.epoch.jobs import Job
from datapipes.epoch.seeds import Seeds, own_seeds, seeds_of


class Level(Enum):
    """Among whom items are divided."""

    RANKS = 1
    WORKERS = 2
    RANKS_IN_A_LOADER = 3  # only a loader tells a user's pipe its share


Levels = frozenset[Level]
NOBODY: Levels = frozenset()
RANKS, WORKERS = frozenset({Level.RANKS}), frozenset({Level.WORKERS})
RANKS_IN_A_LOADER = frozenset({Level.RANKS_IN_A_LOADER})


class Counter(Protocol):
    """Something that a pass leaves changed for the next."""

    def read(self) -> Any: ...
    def restore(self, value: Any) -> None: ...
    def has_changed(self) -> bool: ...


class Upstream(NamedTuple):
    """Of a pipe and all before it. Where inputs meet, tuples are joined and any flag counts."""

    seeds: tuple[Seeds, ...] = ()  # of the sources and the random pipes
    random: tuple[Seeds, ...] = ()
    direct: tuple[object, ...] = ()  # the random pipes' seeds and the branches, up to any junction
    twice: tuple[object, ...] = ()  # those of them that several paths lead to
    counters: tuple[Counter, ...] = ()
    junctions: tuple[Any, ...] = ()
    cached: tuple[Any, ...] = ()  # the junctions that have a cache after them
    # For each of these things and each branch: the junction that all paths to it pass, if any.
    owners: dict[object, Any] = {}  # noqa: RUF012 (never changed)
    divided: Levels = NOBODY  # on every path
    partly_divided: Levels = NOBODY  # on some path
    tangled: bool = False  # this pipe's inputs share something that they cannot resume apart
    unordered: bool = False
    keeps_state: bool = False  # a user's pipe has a state of its own
    mapped: bool = False  # a user's function may have changed the items at random
    endless: bool = False
    opens_other_pipes: bool = False
    seeds_users_code: bool = False

    def divided_in(self, job: Job, partly: bool = False) -> Levels:
        levels = self.partly_divided if partly else self.divided
        return levels | RANKS if job.in_loader and levels & RANKS_IN_A_LOADER else levels

    def open_junctions(self) -> list[Any]:
        """Those with a branch that is no part of this pipeline."""
        return [
            junction
            for junction in self.junctions
            if any((junction, n) not in self.owners for n in range(junction.num_instances))
        ]


NOTHING = Upstream()


def upstream_of(pipe: Pipe) -> Upstream:
    stage = stage_of(pipe)
    if stage.upstream is None:
        for each, inputs in sources_first([pipe], lambda each: stage_of(each).upstream is None):
            found = _merged([stage_of(source).upstream or NOTHING for source in inputs])
            if len(inputs) > 1:
                streams = [stage_of(s).upstream or NOTHING for s in streams_of(each) or inputs]
                found = found._replace(
                    divided=frozenset.intersection(*(s.divided for s in streams))
                )
            stage_of(each).upstream = _of_pipe(each, found)
    return stage.upstream  # type: ignore[no-any-return]


def divides_itself(pipe: Pipe) -> bool:
    """Is it a user's pipe that a loader tells its share?"""
    return has_own(pipe, "apply_sharding") and bool(own_methods(pipe))


def _merged(inputs: list[Upstream]) -> Upstream:
    if len(inputs) < 2:
        only = inputs[0] if inputs else NOTHING
        return only._replace(tangled=False) if only.tangled else only
    owners: dict[object, Any] = {}
    tangled, twice = False, []
    for number, each in enumerate(inputs):
        for thing, owner in each.owners.items():
            tangled |= thing in owners and (owner is None or owners[thing] is not owner)
            owners[thing] = owner
        if tangled:
            twice += [x for x in each.direct if any(x in other.direct for other in inputs[:number])]
    merged = Upstream(*map(_joined, zip(*inputs, strict=True)))
    return merged._replace(owners=owners, tangled=tangled, twice=(*merged.twice, *twice))


def _joined(values: tuple[Any, ...]) -> Any:
    if type(values[0]) is bool:
        return any(values)
    return type(values[0])(dict.fromkeys(each for value in values for each in value))


def _of_pipe(pipe: Pipe, before: Upstream) -> Upstream:
    found, is_users = before, bool(own_methods(pipe))
    if (junction := pipe._junction()) is not None:
        branch = junction, vars(pipe)["instance_id"]
        owners = {thing: owner or junction for thing, owner in found.owners.items()}
        owners |= {junction: junction, branch: None}
        junctions = (*found.junctions, junction)
        found = found._replace(junctions=junctions, owners=owners, direct=(branch,))
    random = (seeds_of(pipe),) if own_seeds(pipe) or has_own(pipe, "set_seed") else ()
    counters = (*pipe._own_counters(), *(_attributes(pipe) if is_users else ()))
    if random or counters:
        found = found._replace(
            random=found.random + random,
            direct=found.direct + random,
            counters=found.counters + counters,
            owners=found.owners | dict.fromkeys(counters + random),
            cached=found.junctions if pipe._own_counters() else found.cached,
        )
    if random or not found.seeds:
        found = found._replace(seeds=(*found.seeds, seeds_of(pipe)))
    if found.junctions and (is_users or found.tangled or pipe._opens_inputs_itself):
        found = found._replace(owners=dict.fromkeys(found.owners))
    levels = WORKERS | RANKS_IN_A_LOADER if divides_itself(pipe) else pipe._levels()
    levels |= pipe._comes_divided()
    for inner in pipe._pipes_within():
        if upstream_of(inner).divided - WORKERS:
            levels |= RANKS
    if levels:
        found = found._replace(
            divided=found.divided | levels, partly_divided=found.partly_divided | levels
        )
    has_function = users_function(pipe) is not None
    flags = {
        "unordered": not pipe._has_one_order(),
        "keeps_state": has_state(pipe) or has_state(vars(pipe).get("iterable")),
        "mapped": pipe._changes_items()
        or (has_function and (pipe._one_for_one or pipe._opens_other_pipes)),
        "endless": pipe._is_endless(),
        "opens_other_pipes": pipe._opens_other_pipes,
        "seeds_users_code": pipe._seeds_users_code(),
    }
    new = {name: True for name, flag in flags.items() if flag and not getattr(found, name)}
    return found._replace(**new) if new else found  # type: ignore[arg-type]


def _attributes(pipe: Pipe) -> Iterator[Attribute]:
    generator = getattr(sys.modules.get("random"), "Random", None)
    for name, value in () if has_state(pipe) else list(vars(pipe).items()):
        is_epoch = name.endswith("epoch") and not name.endswith("per_epoch")
        if type(value) is generator or (is_epoch and type(value) is int):
            yield Attribute(pipe, name)


class Attribute:
    """The epoch or the `random.Random` that a user's pipe keeps."""

    def __init__(self, pipe: Pipe, name: str) -> None:
        self.pipe, self.name = weakref.ref(pipe), name
        self.first = self.read()

    def read(self) -> Any:
        value = getattr(self.pipe(), self.name, None)
        if hasattr(value, "getstate"):
            version, words, spare = value.getstate()  # type: ignore[union-attr]
            return [version, list(words), spare]
        return value if type(value) is int else None

    def restore(self, value: Any) -> None:
        if type(value) is list:
            getattr(self.pipe(), self.name).setstate((value[0], tuple(value[1]), value[2]))
        elif value is not None:
            setattr(self.pipe(), self.name, value)

    def has_changed(self) -> bool:
        """An integer that never has is a setting, such as `stop_epoch`, and no part of a state."""
        is_a_count = self.name.lstrip("_") in ("epoch", "current_epoch")
        return type(self.first) is list or is_a_count or self.read() != self.first
