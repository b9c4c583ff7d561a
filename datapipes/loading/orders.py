"""What decides a sampler's order, and how the rest of a DistributedSampler's is divided anew."""

from __future__ import annotations

import contextlib
import copy
import math
import random
from itertools import pairwise
from typing import Any

from datapipes.core import peers
from datapipes.core.pipe import has_state
from datapipes.iter.batching import batch_count
from datapipes.loading import seeding
from instrument.base.topology import Share

_MAKERS = ("torch.utils.data.", "datapipes.loading.")


def is_a(sampler: Any, *names: str) -> bool:
    return type(sampler).__name__ in names and type(sampler).__module__.startswith(_MAKERS)


def inner_of(sampler: Any) -> Any:
    return sampler.sampler if is_a(sampler, "BatchSampler") else sampler


def batches_of(batcher: Any, indices: int) -> int:
    return batch_count(indices, batcher.batch_size, batcher.drop_last)


def share_of(sampler: Any) -> Share | None:
    inner = inner_of(sampler)
    is_one = peers.is_instance(inner, "torch.utils.data", "DistributedSampler")
    return Share(inner.rank, inner.num_replicas) if is_one else None


def _parts(sampler: Any) -> dict[str, Any]:
    """Another batch sampler may hold a sampler too."""
    return {"outer": sampler, "inner": getattr(sampler, "sampler", None)}


def found_by(sampler: Any) -> dict[str, Any]:
    """The epochs, generators and own states that a sampler would go by now."""
    found: dict[str, Any] = {}
    for path, part in _parts(sampler).items():
        its = found[path] = {}
        for name, value in getattr(part, "__dict__", {}).items():
            if name in ("epoch", "_epoch") and type(value) is int:
                its[name] = value
            elif (state := state_of(value)) is not None:
                its[name] = state
        if has_state(part):
            with contextlib.suppress(Exception):  # some have none before their first pass
                its[""] = copy.deepcopy(part.state_dict())
    return found


def restore(sampler: Any, found: dict[str, Any] | None) -> None:
    if found is None:
        return
    for path, part in _parts(sampler).items():
        for name, value in found[path].items():
            if not name:
                part.load_state_dict(copy.deepcopy(value))
            elif type(value) is int:
                setattr(part, name, value)
            else:
                set_state(getattr(part, name, None), value)
    for place, state in found.get("global", ()):
        set_state(seeding.owner_of(place), state)


def set_epoch(sampler: Any, epoch: int) -> None:
    for part in _parts(sampler).values():
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


def epoch_in(found: dict[str, Any]) -> int:
    values = [*found["outer"].items(), *found["inner"].items()]
    return max((value for name, value in values if name and type(value) is int), default=0)


def state_of(generator: Any) -> Any:
    """As plain data. None for anything else than a generator."""
    if type(generator) is random.Random:
        return seeding.plain(generator.getstate())
    if peers.is_instance(generator, "torch", "Generator"):
        return seeding.plain(generator.get_state())
    if peers.is_instance(generator, "numpy.random", "Generator"):
        return seeding.plain(generator.bit_generator.state)
    if peers.is_instance(generator, "numpy.random", "RandomState"):
        return seeding.plain(generator.get_state(legacy=False))
    return None


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif peers.is_instance(generator, "torch", "Generator"):
        generator.set_state(seeding.tensor_of(state))
    elif peers.is_instance(generator, "numpy.random", "Generator"):
        generator.bit_generator.state = state
    elif generator is not None:
        generator.set_state(state)


def bounds(sampler: Any, lead: int) -> list[int]:
    """Where each rank's batches begin and end in its part of what is left after `lead`."""
    inner = inner_of(sampler)
    size = 1 if inner is sampler else sampler.batch_size
    left, ranks = max(0, len(inner.dataset) - lead), inner.num_replicas
    fewest, most = left // ranks, left // ranks if inner.drop_last else math.ceil(left / ranks)
    if inner is not sampler and sampler.drop_last:
        return list(range(0, fewest + 1, size))
    found = [*range(0, most, size), most]
    if len(found) > 2 and size > 1 and found[-2] == fewest:  # some ranks' last would be empty
        found[-2] -= 1
    return found


def dealt_anew(sampler: Any, lead: int, pads: bool) -> list[Any]:
    """All ranks get as many batches. One that is short even so repeats a sample, if it `pads`."""
    inner, whole = inner_of(sampler), copy.copy(inner_of(sampler))
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(inner.dataset)
    order = list(whole)
    mine = order[lead + inner.rank :: inner.num_replicas]
    batches = [mine[a:b] or order[:pads] for a, b in pairwise(bounds(sampler, lead))]
    return [each[0] if inner is sampler else each for each in batches if each]
