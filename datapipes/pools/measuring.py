"""Measures a self-sizing stage as it runs, with no profile open, and applies its sizer's choice."""

from __future__ import annotations

import math
from time import perf_counter
from typing import Any

from _native.stages import tallies
from datapipes.core.footprints import footprint
from datapipes.core.pipe import PipeStage
from datapipes.pools import children
from datapipes.pools.budget import Claim, worker_bytes
from datapipes.pools.sizing import FEWEST_ITEMS, BufferSizer, KindChooser, PoolSizer, Room, Window
from instrument.base.sizes import SIZING

MOST_THREADS, MOST_PROCESSES, MOST_BUFFERED = 128, 32, 1024
AHEAD = 4  # items in flight for each worker
WINDOW_S, SHORTEST_WINDOW_S = 0.06, 0.015


class AutoPool:
    """The next pass begins with the size at which this one ends."""

    def __init__(self, stage: PipeStage, kind: str, buffer_size: int | None) -> None:
        self._stage, self._buffer_size, self._claim = stage, buffer_size, Claim()
        may_move = kind == "auto" and children.against_starting_any() is None
        self._kinds = KindChooser(may_move, may_move and stage.chose_processes)
        self._start(kind == "process" or self._kinds.has_processes, stage.last_size)

    def _start(self, processes: bool, size: int) -> None:
        cores = math.ceil(self._claim.all_cores)
        most = max(cores, MOST_PROCESSES if processes else MOST_THREADS)
        most = min(most, self._buffer_size or most)
        first = min(most, size or (cores if processes else 1))
        self._sizer = PoolSizer(first, most, share_a_gil=not processes)
        self.has_processes, self._worker_bytes = processes, processes * worker_bytes()
        self._unsettled = first
        self._begin()

    @property
    def workers(self) -> int:
        return self._sizer.size

    @property
    def in_flight(self) -> int:
        return self._buffer_size or AHEAD * self._sizer.size

    def _begin(self) -> None:
        self._since, self._items = perf_counter(), 0
        self._waited = self._busy = self._cpu = 0.0

    def finished(self, busy: float, cpu: float) -> None:
        self._items, self._busy, self._cpu = self._items + 1, self._busy + busy, self._cpu + cpu

    def delivered(self, item: Any, waited: float) -> bool:
        """Returns whether the size has changed."""
        self._waited += waited
        if self._unsettled:  # these were begun at another size
            self._unsettled -= 1
            self._begin()
            return False
        seconds, size = perf_counter() - self._since, self._sizer.size
        if self._items < size or seconds < SHORTEST_WINDOW_S:
            return False
        window = Window(seconds, self._items, self._waited, self._busy, self._cpu)
        is_whole = self._items >= max(FEWEST_ITEMS, 2 * size) and seconds >= WINDOW_S
        if not is_whole and not self._sizer.is_plain(window):
            return False
        each = self._worker_bytes + AHEAD * footprint(item)
        room = Room(self._claim.cores_left(), self._claim.memory_left() // each)
        self._stage.last_size = self._sizer.update(window, room)
        self._claim.cores, self._claim.memory = window.cores, each * self.workers
        self._unsettled = 0 if self.workers == size else max(size, self.workers)
        self._begin()
        if moves := self._kinds.moves(window, self._sizer.why, room):
            held = self.in_flight
            self._start(self._kinds.has_processes, 0)
            self._stage.chose_processes, self._stage.last_size = self.has_processes, 0
            self._unsettled += held
        self._store()
        return moves or self.workers != size

    def _store(self) -> None:
        tallies.put(
            self._stage, SIZING, [self.workers, self.in_flight, self._sizer.why, self.has_processes]
        )

    def close(self) -> None:
        self._claim.release()
        self._store()


class AutoBuffer:
    def __init__(self, stage: PipeStage) -> None:
        self._stage, self._claim, self._sizer = stage, Claim(), BufferSizer(stage.last_size or 2)
        self._count, self._room = 0, MOST_BUFFERED

    @property
    def size(self) -> int:
        return self._sizer.size

    def delivered(self, item: Any, ready: int, was_full: bool) -> int:
        """Returns by how much the size has changed."""
        size = self._sizer.size
        if self._count % 32 == 0:
            each = footprint(item)
            self._room = min(MOST_BUFFERED, self._claim.memory_left() // each)
            self._claim.memory = size * each
            self._store()
        self._count += 1
        self._stage.last_size = self._sizer.update(ready, was_full, self._room)
        return self._sizer.size - size

    def _store(self) -> None:
        tallies.put(self._stage, SIZING, [1, self._sizer.size, self._sizer.why])

    def close(self) -> None:
        self._claim.release()
        self._store()
