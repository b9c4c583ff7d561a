"""What a pass needs to know of the pipes before it, worked out once for each pipe."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from datapipes.core.graph import own_methods, sources_first
from datapipes.core.pipe import Pipe, stage_of
from datapipes.epoch.seeds import EpochSeeds, SeedCounter


class Counter(Protocol):
    """Something that a pass leaves changed for the next."""

    def read(self) -> Any: ...
    def restore(self, value: Any) -> None: ...


class Upstream(NamedTuple):
    """Of a pipe and all before it."""

    counters: tuple[Counter, ...] = ()
    junctions: tuple[Any, ...] = ()
    # For each counter, junction and branch: the junction that all paths to it pass, if any.
    owners: dict[object, Any] = {}  # noqa: RUF012 (never changed)
    tangled: bool = False  # this pipe's inputs share something that they cannot resume apart
    unordered: bool = False
    keeps_state: bool = False  # a user's pipe has a state of its own
    shards: bool = False
    shards_at_random: bool = False


NOTHING = Upstream()


def upstream_of(pipe: Pipe) -> Upstream:
    stage = stage_of(pipe)
    if stage.upstream is None:
        for each, inputs in sources_first([pipe], lambda each: stage_of(each).upstream is None):
            found = [stage_of(source).upstream or NOTHING for source in inputs]
            stage_of(each).upstream = _of_pipe(each, _merged(found))
    return stage.upstream  # type: ignore[no-any-return]


def has_own(thing: object, *methods: str) -> bool:
    """Does the user's class define all of these?"""
    found = [getattr(type(thing), name, None) for name in methods]
    modules = [str(getattr(each, "__module__", "datapipes.")) for each in found]
    return all(map(callable, found)) and not any(m.startswith("datapipes.") for m in modules)


def has_state(thing: object) -> bool:
    return has_own(thing, "state_dict", "load_state_dict")


def _merged(inputs: list[Upstream]) -> Upstream:
    if not inputs:
        return NOTHING
    if len(inputs) == 1 and not inputs[0].tangled:
        return inputs[0]
    owners: dict[object, Any] = {}
    tangled = False
    for each in inputs:
        for thing, owner in each.owners.items():
            tangled |= thing in owners and (owner is None or owners[thing] is not owner)
            owners[thing] = owner
    counters, junctions, _, _, *flags = zip(*inputs, strict=True)
    distinct = (
        tuple(dict.fromkeys(x for part in each for x in part)) for each in (counters, junctions)
    )
    return Upstream(next(distinct), next(distinct), owners, tangled, *map(any, flags))


def _of_pipe(pipe: Pipe, before: Upstream) -> Upstream:
    found, is_users = before, bool(own_methods(pipe))
    if (junction := pipe._junction()) is not None:
        owners = {thing: owner or junction for thing, owner in found.owners.items()}
        owners |= {junction: junction, (junction, vars(pipe)["instance_id"]): None}
        found = found._replace(junctions=(*found.junctions, junction), owners=owners)
    if counters := tuple(_counters(pipe, is_users)):
        owners = found.owners | dict.fromkeys(counters)
        found = found._replace(counters=found.counters + counters, owners=owners)
    if found.junctions and (is_users or found.tangled or pipe._opens_inputs_itself):
        found = found._replace(owners=dict.fromkeys(found.owners))
    if not pipe._has_one_order():
        found = found._replace(unordered=True)
    if has_state(pipe) or has_state(vars(pipe).get("iterable")):
        found = found._replace(keeps_state=True)
    if hasattr(type(pipe), "apply_sharding"):
        at_random = any(type(each) is SeedCounter for each in found.counters)
        found = found._replace(shards=True, shards_at_random=at_random)
    return found


def _counters(pipe: Pipe, is_users: bool) -> Iterator[Counter]:
    yield from pipe._own_counters()
    attributes = vars(pipe)
    if "_seeds" not in attributes and has_own(pipe, "set_seed"):
        attributes.setdefault("_loader_seeds", EpochSeeds())
    generator = getattr(sys.modules.get("random"), "Random", None)
    for name, value in list(attributes.items()):
        if type(value) is EpochSeeds:
            yield SeedCounter(value, stage_of(pipe))
        elif is_users and not has_state(pipe):
            is_epoch = name.endswith("epoch") and not name.endswith("per_epoch")
            if type(value) is generator or (is_epoch and type(value) is int):
                yield _Attribute(pipe, name)


class _Attribute:
    """The epoch or the `random.Random` that a user's pipe keeps."""

    def __init__(self, pipe: Pipe, name: str) -> None:
        self.pipe, self.name = weakref.ref(pipe), name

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
