"""Whether an iterator fills the same memory for each item, so that it cannot be read ahead."""

from __future__ import annotations

from _native.stages import tallies
from _native.system.errors import pass_on_interrupt
from instrument.adapters.weighing import Block, weigh
from instrument.base.weak_maps import WeakMap
from instrument.reading.evidence import OBSTACLE
from instrument.stage import Stage

LOOKED_AT = 5  # items, as it may have a few buffers

_given: WeakMap[Stage, list[Block]] = WeakMap()


def note_item(stage: Stage, item: object) -> None:
    earlier = [each for each in _given.get(stage, ()) if not each.is_freed()]
    try:
        blocks = list(weigh(item).blocks.values())
    except Exception as error:  # then nothing is known to speak for reading ahead
        pass_on_interrupt(error)
        tallies.add(stage, OBSTACLE + "buffer", [1])
        return
    if any(old.views & new.views for old in earlier for new in blocks if new.size):
        tallies.add(stage, OBSTACLE + "buffer", [1])
    _given[stage] = (earlier + blocks)[-64:]
