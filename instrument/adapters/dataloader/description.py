"""A DataLoader as a stage, with what advice has to know of it."""

from __future__ import annotations

import multiprocessing
import os
import re
import sys
import weakref
from typing import Any

from instrument.adapters.patches import Method
from instrument.base import locations, machine
from instrument.stage import Stage

LONGEST_LINE = 60
_built_at: dict[int, str] = {}


def note_where_built(original: Method, loader: Any, *args: Any, **kwargs: Any) -> None:
    """That line tells a training loader from a validation loader, whoever iterates over them."""
    original(loader, *args, **kwargs)
    frame = locations.programs_frame(sys._getframe())
    _built_at[id(loader)] = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    weakref.finalize(loader, _built_at.pop, id(loader), None)


def _line(place: str) -> str | None:
    file, _, number = place.rpartition(":")
    if not number.isdecimal() or not locations.is_the_programs(file):
        return None
    text = re.split(r'[("]', locations.source_line(file, int(number)))[0].strip()
    return f"{os.path.basename(place)}: {text[:LONGEST_LINE]}".removesuffix(": ")


def register(loader: Any) -> Stage:
    workers, variant = int(loader.num_workers), type(loader.dataset).__name__
    iterable = isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)
    inputs = []
    if loader.pin_memory:
        inputs = [Stage().register("pin_memory", variant=variant, relay=True)]
    stage = Stage()
    stage.register(
        "DataLoader",
        inputs,
        variant=variant,
        queue="loader",
        processes=True,
        # A map-style dataset's indices are dealt out.
        shards=not iterable,
        workers=workers,
        buffer=workers * int(loader.prefetch_factor or 0),
        dataset=variant,
        iterable=iterable,
        persistent=bool(loader.persistent_workers),
        start_method=_start_method(loader.multiprocessing_context),
        resident=machine.resident_bytes(),
        line=_line(_built_at.get(id(loader)) or stage.origin),
    )
    for each in (stage, *inputs):
        each.quiet = True
    stage.marks_passes = False  # its start does
    stage.register_part("start", "DataLoader start")
    sampler = type(_users_sampler(loader))
    source = locations.source_of(getattr(sampler, "__iter__", None))
    stage.register_part("sampler", f"Sampler({sampler.__name__})", source)
    return stage


def index_sampler(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _users_sampler(loader: Any) -> object:
    sampler = index_sampler(loader)
    is_torchs = type(sampler).__name__ == "BatchSampler" and type(sampler).__module__[:5] == "torch"
    return sampler.sampler if is_torchs else sampler


def _start_method(context: Any) -> str:
    """Asking for the default outright would fix it for good."""
    chosen: str | None = (context or multiprocessing).get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]
