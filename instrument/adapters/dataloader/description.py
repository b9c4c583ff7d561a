"""A DataLoader as a stage, with what advice has to know of it."""

from __future__ import annotations

import multiprocessing
import sys
from typing import Any

from instrument.base import locations, machine
from instrument.stage import Stage


def settings(loader: Any) -> tuple[object, ...]:
    """Beside its workers and pinning, what a loader must have in common to share a stage."""
    kinds = map(type, (loader, loader.dataset, _users_sampler(loader)))
    sizes = (loader.batch_size, loader.prefetch_factor, loader.persistent_workers)
    return *(kind.__name__ for kind in kinds), *sizes, _start_method(loader.multiprocessing_context)


def register(loader: Any, line: str | None) -> Stage:
    workers, variant = int(loader.num_workers), type(loader.dataset).__name__
    own = loader._stage_traits() if is_ours(loader) else {}
    data = sys.modules.get("torch.utils.data")
    iterable = data is not None and isinstance(loader.dataset, data.IterableDataset)
    pinning = []
    if loader.pin_memory and not own:
        pinning = [Stage().register("pin_memory", variant=variant, relay=True)]
    traits: dict[str, Any] = {
        "shards": not iterable,  # a map-style dataset's indices are dealt out
        "iterable": iterable,
        "persistent": bool(loader.persistent_workers),
        "start_method": _start_method(loader.multiprocessing_context),
        "inputs": pinning,
    }
    stage = Stage()
    stage.register(
        "DataLoader",
        variant=(variant, line),
        queue="loader",
        processes=True,
        workers=workers,
        buffer=workers * int(loader.prefetch_factor or 0),
        dataset=variant,
        batch_size=_batch_size(loader),
        replaceable=data is not None and type(loader) is data.DataLoader,
        resident=machine.resident_bytes(),
        line=line,
        **traits | own,
    )
    for each in (stage, *pinning):
        each.quiet = True
    stage.marks_passes = False  # its start does
    stage.register_part("start", "DataLoader start")
    sampler = type(_users_sampler(loader))
    source = locations.source_of(getattr(sampler, "__iter__", None))
    stage.register_part("sampler", f"Sampler({sampler.__name__})", source)
    return stage


def is_ours(loader: Any) -> bool:
    return any(base.__module__ == "datapipes.loading.loader" for base in type(loader).__mro__)


def index_sampler(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _batch_size(loader: Any) -> int:
    """From the sampler's `__dict__`, as a property would run the user's code."""
    size = loader.batch_size or getattr(loader.batch_sampler, "__dict__", {}).get("batch_size")
    return size if type(size) is int else 0


def _users_sampler(loader: Any) -> object:
    sampler = index_sampler(loader)
    is_torchs = type(sampler).__name__ == "BatchSampler" and type(sampler).__module__.startswith(
        ("torch", "datapipes.")
    )
    return sampler.sampler if is_torchs else sampler


def _start_method(context: Any) -> str:
    """Asking for the default outright would fix it for good."""
    chosen: str | None = (context or multiprocessing).get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]
