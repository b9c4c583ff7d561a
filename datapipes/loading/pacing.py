"""How many workers `num_workers="auto"` has, if any. Plain numbers in and out, with no clock."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

from datapipes.pools.sizing import FIRST_REST, FULL, STARVED, PoolSizer, Room, Window
from instrument.base.sizes import Why

HANDING_OVER_S = 150e-6  # what a batch from a worker costs at least
STARTING_S = 0.03  # what starting and stopping workers does
BETTER = 0.97  # a step has to be this much shorter for the loader to move
FIRST_WORKERS, MOST_WORKERS = 8, 32
COMPUTES = 0.7  # of its time: the rest may be a wait for a core


class Stretch(NamedTuple):
    """Some steps, in seconds."""

    seconds: float
    steps: int
    in_loader: float  # the loop's time in `next()`
    waited: float  # the part of it that it waited for workers
    busy: float  # making batches, wherever that was
    cpu: float  # the same
    own_cpu: float  # of the loop's process, but for the threads that load

    @property
    def period(self) -> float:
        return self.seconds / self.steps


_NO_STEPS = Stretch(0, 0, 0, 0, 0, 0, 0)


class Pace:
    """`workers` is the choice. During a trial without them, `kept` of them idle."""

    def __init__(self, needs_workers: bool) -> None:
        self.workers, self.kept, self.why = 0, 0, Why.STARTING
        self.load = 0.0  # of a batch
        self.latest = 1  # the number of workers when there last were any
        self.needs_workers, self.most = needs_workers, MOST_WORKERS
        self._stretch = _NO_STEPS
        self._sizer: PoolSizer | None = None
        self._to_beat: float | None = None  # a step's time before the trial that is under way
        self._rest, self._next_rest = 0, FIRST_REST

    def estimate(self, load: float, cpu: float, batches: float, room: Room) -> None:
        """With no workers, a batch takes `load`, and so many more are to come."""
        share = cpu / load if load else 1.0
        self.load, computing = load, 1.0 if share > COMPUTES else max(share, 0.01)
        if self.needs_workers:
            pass
        elif load < HANDING_OVER_S or load * batches < 2 * STARTING_S:
            self.why = Why.CHEAP
            return
        elif room.workers < 1:
            self.why = Why.MEMORY
            return
        # No more at first than can start while a batch is made.
        first = max(FIRST_WORKERS, round(load / STARTING_S * 2))
        self.most = max(self.most, math.ceil(room.cores))
        size = max(1, min(round(room.cores / computing), first, room.workers, self.most))
        self._sizer = PoolSizer(size, self.most, share_a_gil=False)
        self.workers, self.latest, self.why, self._stretch = size, size, Why.STARTING, _NO_STEPS

    def add(self, step: Stretch) -> Stretch:
        """Returns all steps since the last choice. They may be of several short epochs."""
        self._stretch = Stretch(*map(operator.add, self._stretch, step))
        return self._stretch

    def update(self, batches: float, room: Room) -> None:
        to_beat, self._to_beat = self._to_beat, None
        stretch, self._stretch = self._stretch, _NO_STEPS
        if to_beat is not None:
            without, within = (stretch.period, to_beat) if self.kept else (to_beat, stretch.period)
            self._end_trial(without < BETTER * within)
        elif self.workers:
            self._with_workers(stretch, room)
        elif self._rest:
            self._rest -= 1
        else:
            self.estimate(stretch.busy / stretch.steps, stretch.cpu / stretch.steps, batches, room)
            self._to_beat = stretch.period if self.workers else None
        self.latest = self.workers or self.latest

    def _end_trial(self, is_better_without: bool) -> None:
        if is_better_without:
            self.workers, self.why = 0, Why.IN_PROCESS
        else:
            self.workers = self.workers or self.kept
        self.kept = 0
        self._rest, self._next_rest = self._next_rest, 4 * self._next_rest

    def _with_workers(self, stretch: Stretch, room: Room) -> None:
        assert self._sizer is not None
        seconds, own_cores = stretch.seconds, stretch.own_cpu / stretch.seconds
        self.load = stretch.busy / stretch.steps
        # Workers also slow the step down, by at most all of it, if they take its cores.
        is_crowded = own_cores + stretch.cpu / seconds > FULL * room.cores and own_cores > 1
        cost = seconds if is_crowded else stretch.in_loader
        self._rest = max(0, self._rest - 1)
        running = stretch.cpu * max(1.0, (self.workers + own_cores) / room.cores)
        computes = running > COMPUTES * stretch.busy
        alone = stretch.cpu if computes else stretch.busy
        if alone < cost * BETTER and not (self._rest or self.needs_workers):
            self._to_beat, self.kept, self.workers = stretch.period, self.workers, 0
            return
        # Cores also idle at an epoch's ends, which more workers that only compute do not mend.
        is_enough = computes and round(room.cores) <= self.workers <= room.workers
        if is_enough and stretch.waited > STARVED * seconds:
            self.why = Why.CORES
            return
        window = Window(seconds, stretch.steps, stretch.waited, stretch.busy, stretch.cpu)
        left = room._replace(cores=max(1.0, room.cores - own_cores))
        self.workers, self.why = self._sizer.update(window, left), self._sizer.why
