"""The room left in /dev/shm, through which workers pass their tensors."""

from __future__ import annotations

import os

from _native.stages import tallies
from _native.system.errors import pass_on_interrupt
from instrument.reading.tallies import SHARED_MEMORY, Room
from instrument.stage import Stage

FOLDER = "/dev/shm"


def note(stage: Stage) -> None:
    """Keeps the least room that was seen, once half is gone."""
    try:
        status = os.statvfs(FOLDER)
    except OSError as error:
        pass_on_interrupt(error)  # a TimeoutError is one
        return
    room = Room(status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize)
    if 2 * room.free < room.size:
        tallies.put(
            stage, SHARED_MEMORY, min(room, Room(*tallies.get(stage, SHARED_MEMORY) or room))
        )
