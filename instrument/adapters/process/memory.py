"""A worker's memory as its work goes on, and how much of what it inherited it has copied."""

from __future__ import annotations

import mmap
import resource

from _native.stages import tallies
from _native.system.clock import now_ns
from instrument.base import machine, topology
from instrument.reading.tallies import MEMORY, MEMORY_POINTS, WorkerMemory
from instrument.stage import Stage

# Counting private pages takes about 30 ms a gigabyte, so it needs a reason, and then a rest.
WORTH_COUNTING = 32 << 20
REST = 300
SUCCESSORS_REST_NS = 3_000_000_000  # the first worker in a place has shown what a young one copies


class Memory:
    """`inherited` is the anonymous memory that a fork began with, or else 0."""

    def __init__(self, inherited: int) -> None:
        self.inherited = inherited
        self.looks = self.copied = self.counts = self.rest_until = 0
        self.stride = 1
        self.points: list[int] = []

    def note(self, stage: Stage) -> None:
        now = machine.anonymous_bytes()
        if self.looks % self.stride == 0:
            if len(self.points) == MEMORY_POINTS:
                self.points, self.stride = self.points[::2], 2 * self.stride
            self.points.append(now)
        self.looks += 1
        earlier = WorkerMemory.of(tallies.get(stage, MEMORY))
        if self.looks == 1 and earlier.looks > 1:
            self.rest_until = now_ns() + SUCCESSORS_REST_NS
        if self.inherited and not topology.worker():  # the others copy about as much
            self._count_copies(grown=max(0, now - self.inherited))
        # Of the workers that have had this place, the one that lived longest says most.
        kept = earlier if earlier.looks > self.looks else WorkerMemory(0, self.looks, self.points)
        tallies.put(stage, MEMORY, kept._replace(copied=max(self.copied, earlier.copied)).numbers())

    def _count_copies(self, grown: int) -> None:
        """A page also becomes private when the parent writes to it, but with no fault here."""
        faulted = resource.getrusage(resource.RUSAGE_SELF).ru_minflt * mmap.PAGESIZE - grown
        began = now_ns()
        if faulted < self.copied + WORTH_COUNTING or began < self.rest_until:
            return
        private, shared = machine.dirty_bytes()
        self.copied = max(self.copied, min(faulted, private - grown, self.inherited - shared))
        self.counts += 1
        self.rest_until = now_ns() + min(REST, 25 << self.counts) * (now_ns() - began)
