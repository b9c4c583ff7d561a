"""What a loader's sampler or stream is meant to do, by its classes, settings and code."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import Any

from instrument.adapters.dataloader import bytecode
from instrument.adapters.dataloader.dataset_state import state_of
from instrument.adapters.dataloader.description import index_sampler
from instrument.adapters.stages import attributes
from instrument.base import locations
from instrument.base.topology import Share

_SHUFFLING = {"shuffle", "randperm", "permutation"}
_DRAWING = {"choice", "choices", "multinomial"}
_SWITCH = re.compile(r"(shuffl\w*|\._enabled)$", re.I)
# How torch, Megatron, accelerate, torchtitan and others call a rank's share.
_SHARES = (
    ("rank", "num_replicas"),
    ("data_parallel_rank", "data_parallel_size"),
    ("process_index", "num_processes"),
    ("dp_rank", "dp_world_size"),
    ("rank", "world_size"),
)


def samplers_of(loader: Any) -> list[object]:
    """Outermost first. A trainer wraps the program's sampler in its own."""
    found = [index_sampler(loader)]
    for _ in range(4):
        own = attributes(found[-1])
        inner = [own[n] for n in ("batch_sampler", "sampler") if own.get(n) is not None]
        found += inner[:1]
    return found


def sampler_shuffles(samplers: list[object]) -> bool:
    switches = [own["shuffle"] for own in map(attributes, samplers) if "shuffle" in own]
    if switches:
        return all(each is True for each in switches)
    names = [base.__name__ for each in samplers for base in type(each).__mro__]
    if any("Random" in name or "Shuffl" in name for name in names):
        return True
    return not _SHUFFLING.isdisjoint(_programs_names(set(map(type, samplers))))


def sampler_draws(samplers: list[object]) -> bool:
    """Then chance decides what an epoch repeats and misses."""
    own = [attributes(each) for each in samplers]
    if any(each.get("replacement") is True or "weights" in each for each in own):
        return True
    if any(type(each.get("_num_samples")) is int for each in own):  # of a RandomSampler
        return True
    return not _DRAWING.isdisjoint(_programs_names(set(map(type, samplers))))


def size_divided(samplers: list[object]) -> int:
    """How many indices torch's DistributedSampler deals out to all ranks; 0 for any other."""
    theirs = sys.modules["torch.utils.data"].DistributedSampler.__iter__
    method = locations.python_function(getattr(type(samplers[-1]), "__iter__", None))
    size = attributes(samplers[-1]).get("total_size")
    return size if method is locations.python_function(theirs) and type(size) is int else 0


def declared_share(loader: Any) -> Share | None:
    dataset = attributes(loader.dataset)
    holders = (*samplers_of(loader), loader, loader.dataset, dataset.get("_distributed"))
    for own in map(attributes, holders):
        for number, total in _SHARES:
            if type(own.get(number)) is int and type(own.get(total)) is int and own[total] > 0:
                return Share(own[number], own[total])
    return None


def stream_shuffles(dataset: object) -> bool:
    state = state_of(dataset)
    for path, value in state.values.items():
        if type(value) in (bool, int) and not value and _SWITCH.search(path):
            return False
    if any("Shuffl" in kind.__name__ for kind in state.classes):
        return True
    return not _SHUFFLING.isdisjoint(_programs_names(state.classes))


def stream_draws(dataset: object) -> bool:
    classes = state_of(dataset, summarises=False).classes
    if any(re.search("Resampl|RandomlyCycling|RandomMix", kind.__name__) for kind in classes):
        return True
    return not (_DRAWING | {"randint", "randrange", "integers"}).isdisjoint(
        _programs_names(classes)
    )


def _programs_names(classes: set[type]) -> Iterator[str]:
    """A library's code has a branch for every option, and so says nothing."""
    for code in bytecode.reading_code(classes):
        if locations.is_the_programs(code.co_filename):
            for names in bytecode.names_read(code):
                yield from names
