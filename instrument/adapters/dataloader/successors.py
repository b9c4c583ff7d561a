"""Each DataLoader's stage. One that is built anew for each evaluation takes over the last one's."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

from _native.stages import running
from instrument.adapters.dataloader import description, places
from instrument.stage import Stage


@dataclass
class _Holder:
    stage: Stage
    likeness: tuple[object, ...]
    first_read_at: int = field(default_factory=places.moments.__next__)


_holders: dict[int, _Holder] = {}  # by the id of the loader


def stage_of(loader: Any, in_use: set[Stage]) -> Stage:
    """`in_use` has the stages with a pass under way."""
    workers, pins = int(loader.num_workers), bool(loader.pin_memory)
    holder = _holders.get(id(loader))
    if holder is not None and holder.likeness[:2] == (workers, pins):
        return holder.stage
    line, built_at = places.line_of(loader), places.built_at(loader)
    likeness = (workers, pins, line, description.is_ours(loader), *description.settings(loader))
    # Loaders that one line builds side by side, before any is read, keep their own stages.
    for key, earlier in list(_holders.items()):
        done = earlier.first_read_at < built_at and earlier.stage not in in_use
        if done and earlier.likeness == likeness:
            _holders.pop(key, None)
            stage = earlier.stage
            break
    else:
        stage = description.register(loader, line)
    _holders[id(loader)] = _Holder(stage, likeness)
    weakref.finalize(loader, _holders.pop, id(loader), None)
    running.add(stage.part("start"), loaders=1)
    return stage
